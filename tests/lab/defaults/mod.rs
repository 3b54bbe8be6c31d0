//! What a config that says little must get right.

mod claims;
mod leaks;
mod pods;
mod stored;

use causeway_lab::Topology;
use serde_json::Value;

/// The standard config, with these keys left to their defaults.
fn config_without(keys: &[&str]) -> Value {
    let mut config = Topology::config();
    config.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
    config
}
