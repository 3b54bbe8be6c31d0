//! Loads parts of the compiled steering programs into the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libbpf_rs::{MapCore, MapHandle, Object, ObjectBuilder, OpenObject, PrintLevel};
use parking_lot::Mutex;

use super::SteeringError;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steering.o"));

/// libbpf's complaints, which it only ever prints.
static COMPLAINTS: Mutex<String> = Mutex::new(String::new());

/// A loaded program.
pub struct Program {
    fd: OwnedFd,
    id: u32,
}

impl Program {
    /// Its descriptor, and the kernel's id for it.
    pub fn handle(&self) -> (BorrowedFd<'_>, u32) {
        (self.fd.as_fd(), self.id)
    }
}

pub(super) struct Loaded(Object);

impl Loaded {
    pub fn map(&self, name: &str) -> libbpf_rs::Result<MapHandle> {
        MapHandle::try_from(&self.0.maps().find(|map| map.name() == name).ok_or_else(missing)?)
    }

    pub fn program(&self, name: &str) -> libbpf_rs::Result<Program> {
        let program = self.0.progs().find(|program| program.name() == name).ok_or_else(missing)?;
        let fd = program.as_fd().try_clone_to_owned()?;
        Ok(Program { id: libbpf_rs::Program::id_from_fd(fd.as_fd())?, fd })
    }
}

fn missing() -> io::Error {
    io::ErrorKind::NotFound.into()
}

/// Loads what `choose` leaves of the object, and has `take` pick the handles out.
pub(super) fn load<T>(
    choose: impl FnOnce(&mut OpenObject) -> libbpf_rs::Result<()>,
    take: impl FnOnce(&Loaded) -> libbpf_rs::Result<T>,
) -> Result<T, SteeringError> {
    fn collect(_: PrintLevel, message: String) {
        COMPLAINTS.lock().push_str(&message);
    }
    libbpf_rs::set_print(Some((PrintLevel::Warn, collect)));
    let attempt = || {
        let mut object = ObjectBuilder::default().open_memory(OBJECT)?;
        choose(&mut object)?;
        take(&Loaded(object.load()?))
    };
    attempt().map_err(|cause| {
        let complaints = std::mem::take(&mut *COMPLAINTS.lock());
        // The verifier gives its reason just before its statistics.
        let before_statistics = complaints.lines().take_while(|line| !line.starts_with("processed ")).last();
        let detail = if complaints.contains("\nprocessed ") { before_statistics } else { complaints.lines().next() };
        SteeringError::Load { cause, detail: detail.unwrap_or_default().to_owned() }
    })
}
