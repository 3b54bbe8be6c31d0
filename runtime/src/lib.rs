//! Internal to Causeway: nothing here is a stable interface.
