//! What only `dpctl` needs; `dpd` uses none of it. Internal to Causeway: nothing here is a stable interface.
//!
//! Each module uses only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `capture` | reads and writes capture files |
//! | `client` | asks a running `dpd`, through its control socket |
//! | `init` | suggests a config for this machine |
//! | `doctor` | examines a gateway, and gives a remedy for each finding |
//! | `replay` | runs a capture through the pipeline, and stands in for the kernel while it does |

pub mod capture;
pub mod client;
pub mod doctor;
pub mod init;
pub mod replay;
