//! Stored state across restarts, damage and changes of size.
