//! A gateway's folder in bpffs, where the next process finds its programs and maps by their ids.
//!
//! The folder is `causeway-HASH`, with the CRC-32C of `stateDir`. A map is pinned as `map-ID`, and a program under its id.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use libbpf_rs::{MapHandle, Program, libbpf_sys};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nix::unistd::{AccessFlags, access};

use crate::tcx::checked;

const BPFFS: &str = "/sys/fs/bpf";
/// Names another mount of it. A container runtime's AppArmor profile forbids writing under `/sys/fs`.
const BPFFS_VARIABLE: &str = "CAUSEWAY_BPFFS";

/// What can be pinned. Each kind has ids of its own.
#[derive(Clone, Copy)]
pub enum Pinned {
    Program,
    Map,
}

impl Pinned {
    fn prefix(self) -> &'static str {
        match self {
            Self::Program => "",
            Self::Map => "map-",
        }
    }
}

/// Why nothing can be pinned.
#[derive(Debug, thiserror::Error)]
pub enum NoPins {
    #[error("no bpffs is mounted on {0}; run `mount -t bpf bpffs {0}`")]
    NotMounted(String),
    #[error("cannot write in {0} ({1}); allow dpd to")]
    Denied(String, io::Error),
}

#[derive(Clone)]
pub struct Pins {
    bpffs: PathBuf,
    folder: PathBuf,
}

impl Pins {
    pub fn of(state_dir: &Path) -> Self {
        let bpffs = PathBuf::from(std::env::var_os(BPFFS_VARIABLE).unwrap_or(BPFFS.into()));
        // A slash more or less must not lose the pins.
        let state_dir = PathBuf::from_iter(state_dir.components());
        let folder = bpffs.join(format!("causeway-{:08x}", crc32c::crc32c(state_dir.as_os_str().as_bytes())));
        Self { bpffs, folder }
    }

    /// Makes the folder, or says why it cannot be used.
    pub fn prepare(&self) -> Result<(), NoPins> {
        let name = || self.bpffs.display().to_string();
        if !statfs(&self.bpffs).is_ok_and(|system| system.filesystem_type() == BPF_FS_MAGIC) {
            return Err(NoPins::NotMounted(name()));
        }
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.and_then(|()| Ok(access(&self.folder, AccessFlags::W_OK)?)).map_err(|cause| NoPins::Denied(name(), cause))
    }

    pub fn path(&self, kind: Pinned, id: u32) -> PathBuf {
        self.folder.join(format!("{}{id}", kind.prefix()))
    }

    pub fn add(&self, kind: Pinned, object: BorrowedFd<'_>, id: u32) -> io::Result<()> {
        self.prepare().map_err(io::Error::other)?;
        let path = CString::new(self.path(kind, id).as_os_str().as_bytes())?;
        // SAFETY: the string ends in NUL, and outlives the call.
        checked(unsafe { libbpf_sys::bpf_obj_pin(object.as_raw_fd(), path.as_ptr()) })
    }

    pub fn open_program(&self, id: u32) -> Option<OwnedFd> {
        Program::fd_from_pinned_path(self.path(Pinned::Program, id)).ok()
    }

    /// A map that has lost its pin lives as long as the programs that use it, and `CAP_SYS_ADMIN` can still get at it.
    pub(crate) fn open_map(&self, id: u32) -> Option<MapHandle> {
        MapHandle::from_pinned_path(self.path(Pinned::Map, id)).or_else(|_| MapHandle::from_map_id(id)).ok()
    }

    pub(crate) fn ids(&self, kind: Pinned) -> impl Iterator<Item = u32> {
        let pins = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        pins.filter_map(move |pin| pin.file_name().to_str()?.strip_prefix(kind.prefix())?.parse().ok())
    }

    /// Lets the others of this kind go, and with the last pin the folder.
    pub fn retain(&self, kind: Pinned, is_wanted: impl Fn(u32) -> bool) {
        self.ids(kind).filter(|&id| !is_wanted(id)).for_each(|id| _ = fs::remove_file(self.path(kind, id)));
        fs::remove_dir(&self.folder).ok();
    }
}
