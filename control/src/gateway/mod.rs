//! The running gateway: one loop on one thread, which moves events between four owners.
//!
//! None of these modules imports a later one. Of the owners, `host` and `roster` call `datapath`, and no other calls another.
//!
//! | Module | Job |
//! |---|---|
//! | `error`, `notices` | Why a start fails, and what is wrong while the gateway runs |
//! | `documents`, `flags`, `reloading` | The stored JSON files, those that say "draining" and "leading", and the config file |
//! | `datapath` | Owns the workers, the steering programs, the flow table and the tables |
//! | `host` | Owns what the kernel has: links and their hooks, routes, neighbours, sockets and reserved ports |
//! | `catalogue` | Owns the Services: their sources, the planner, the probes and the stored copies |
//! | `roster` | Owns the clients' names and the blocks |
//! | `fleet` | Announces, exports and allocates addresses, and replicates flows, with the other gateways |
//! | `servers`, `report` | The health, metrics and control sockets, and what they are told |
//! | `start` | Brings the owners up, open flows first |
//! | `control_loop` | Waits for each event, and hands it on |

mod catalogue;
mod control_loop;
mod datapath;
mod documents;
mod error;
mod flags;
mod fleet;
mod host;
mod notices;
mod reloading;
mod report;
mod roster;
mod servers;
mod start;

use std::path::Path;

use causeway_runtime::heap;
use causeway_runtime::state::{Document, NamespaceLock, StateDir};
use tokio::task::LocalSet;

use self::control_loop::Gateway;
pub use self::error::{GatewayError, check_build};
use crate::api;
use crate::config::Config;
use crate::kernel::{self, Kernel};

/// Runs the gateway until SIGTERM or SIGINT. Its programs and its state stay, for the next start.
///
/// `log_lines_lost` counts the lines that the log's reader was too slow for.
pub fn run(config_path: &Path, config: Config, log_lines_lost: impl Fn() -> u64) -> Result<(), GatewayError> {
    heap::share_between_threads();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(GatewayError::Runtime)?;
    let outcome = LocalSet::new().block_on(&runtime, async {
        Gateway::start(config_path, config)?.run(log_lines_lost).await;
        Ok(())
    });
    // A name lookup may hang on a blocking thread, and must not hold the exit up.
    runtime.shutdown_background();
    outcome
}

/// Hands the open flows to the kernel, and removes what a gateway with this config put there and into its directories.
pub fn cleanup(config: &Config) -> Result<(), GatewayError> {
    kernel::check_capabilities()?;
    let state = StateDir::open(&config.state_dir)?;
    let _alone = NamespaceLock::take()?;
    let kernel = Kernel::open()?;
    state.stored_flows().iter().for_each(|flows| datapath::move_out(flows, &config.conntrack.timeouts, &kernel));
    kernel.cleanup(state.path()).and(kernel.reopen_frontends())?;
    if config.data_dir.exists() {
        StateDir::open_lasting(&config.data_dir)?.clear(&[])?;
    }
    Ok(state.clear(&[api::SOCKET_NAME])?)
}

/// Closes the frontends that are stored in a data directory, until a gateway starts. After one has, this does nothing.
pub fn close_last_frontends(path: &Path) -> Result<(), GatewayError> {
    let kernel = Kernel::open()?;
    if kernel.has_host_port()? || !path.exists() {
        return Ok(());
    }
    let dir = StateDir::open_lasting(path)?;
    let Some(stored) = dir.read(Document::Frontends)? else { return Ok(()) };
    let mut frontends: kernel::Frontends =
        serde_json::from_slice(&stored).map_err(|error| dir.reject(Document::Frontends, error.to_string()))?;
    frontends.confined.blocked = roster::Roster::stored_blocks(&dir);
    Ok(kernel.close_frontends(&frontends)?)
}
