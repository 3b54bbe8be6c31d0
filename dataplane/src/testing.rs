//! A packet builder and a small gateway for tests.
