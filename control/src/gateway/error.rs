//! Why the gateway cannot start.

use std::io;

use causeway_runtime::dpdk::{self, DpdkError};
use causeway_runtime::state::{SetAside, StateError};
use causeway_runtime::steering::SteeringError;
use causeway_runtime::worker::WorkerError;

use crate::api::BindError;
use crate::cluster::ApiError;
use crate::config::Config;
use crate::http::ListenError;
use crate::kernel::KernelError;

/// Each message is one line that names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum GatewayError {
    #[error("none of the `interfaces` ({listed}) exists; this host has {present}")]
    NoInterface { listed: String, present: String },
    #[error("{link:?}: {cause}")]
    Sockets { link: String, cause: WorkerError },
    #[error("{0:?} has `attach: dpdk`, and {not_built}", not_built = DpdkError::NotBuilt)]
    NoDpdk(String),
    #[error("`{key}`: {cause}")]
    Listen { key: &'static str, cause: ListenError },
    #[error("cannot start the control loop: {0}; raise the limits on threads and open files")]
    Runtime(io::Error),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Kernel(#[from] KernelError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error(transparent)]
    SetAside(#[from] SetAside),
    #[error(transparent)]
    Steering(#[from] SteeringError),
    #[error(transparent)]
    Worker(#[from] WorkerError),
    #[error(transparent)]
    ControlSocket(#[from] BindError),
}

impl GatewayError {
    /// Another socket has one of a link's queues.
    pub(super) fn is_queue_busy(&self) -> bool {
        matches!(self, Self::Sockets { cause: WorkerError::Busy(_), .. })
    }
}

/// Fails if the config asks for what this build lacks.
pub fn check_build(config: &Config) -> Result<(), GatewayError> {
    config
        .devices()
        .next()
        .filter(|_| !dpdk::IS_BUILT)
        .map_or(Ok(()), |(name, _)| Err(GatewayError::NoDpdk(name.into())))
}

/// A thread's result, or its panic.
pub(super) fn joined<T>(outcome: std::thread::Result<T>) -> T {
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
