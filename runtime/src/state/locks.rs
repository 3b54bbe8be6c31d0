//! Keeps a second `dpd` out of a state directory, and out of a network namespace.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::{Duration, Instant};

use super::{StateError, private};

pub(super) const LOCK: &str = "lock";
/// An abstract socket is one per network namespace, and goes with its process.
const NAMESPACE_LOCK: &str = "causeway-dpd";
/// How long a process that has been killed may take to let go of its locks.
const PATIENCE: Duration = Duration::from_secs(1);

/// Proof that no other `dpd` is running in this network namespace.
pub struct NamespaceLock {
    _socket: UnixDatagram,
}

/// Retries `attempt` for a while if it finds a lock held.
fn patiently<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            outcome => return Ok(outcome),
        }
    }
}

impl NamespaceLock {
    pub fn take() -> Result<Self, StateError> {
        let attempt = || match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(NAMESPACE_LOCK)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            outcome => outcome.map(Some),
        };
        let socket = patiently(attempt).map_err(|cause| StateError::Io(NAMESPACE_LOCK.into(), cause))?;
        Ok(Self { _socket: socket.ok_or(StateError::NamespaceInUse)? })
    }
}

/// Makes the directory if need be, and locks it.
pub(super) fn lock(path: &Path) -> Result<File, StateError> {
    let lock = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let file = private().create(true).open(path.join(LOCK))?;
        let locked = patiently(|| match file.try_lock() {
            Ok(()) => Ok(Some(())),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        });
        Ok(locked?.map(|()| file))
    };
    lock().map_err(|cause| StateError::Io(path.into(), cause))?.ok_or_else(|| StateError::InUse(path.into()))
}
