//! What the tests share: one packet builder, one small network, and a gateway that sits in it.
//!
//! Tests write every address in IPv4 notation, and `Family` widens it, so one dialogue serves both families.

mod arbitrary;
mod gateway;
mod kernel;
mod message;
mod network;
mod talk;
mod wire;

pub use arbitrary::*;
pub use gateway::*;
pub use message::*;
pub use network::*;
use proptest::test_runner::{Config, RngSeed};
pub use talk::*;
pub use wire::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// The seed of every random test: `CAUSEWAY_SEED`, else a fixed one.
pub fn seed() -> u64 {
    setting("CAUSEWAY_SEED", 1)
}

/// How many cases a random test tries: `CAUSEWAY_CASES`, else few enough to be quick.
pub fn cases() -> u32 {
    setting("CAUSEWAY_CASES", 256).try_into().expect("CAUSEWAY_CASES must fit 32 bits")
}

/// The configuration of every property test. The seed reproduces a failure, so nothing is written to disk.
pub fn seeded() -> Config {
    Config { cases: cases(), rng_seed: RngSeed::Fixed(seed()), failure_persistence: None, ..Config::default() }
}
