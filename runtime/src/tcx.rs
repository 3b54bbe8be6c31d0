//! The kernel's tcx hooks, and getting hold of the programs that an earlier process attached.
//!
//! Programs are attached without a link, so they stay when the process ends.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libbpf_rs::{Program, libbpf_sys as sys};

/// The kernel's `BPF_MPROG_MAX`.
const MOST_PROGRAMS: usize = 64;
/// How the names of the functions in `bpf/steering.c` begin.
const NAME_PREFIX: &[u8] = b"causeway_";

/// One of a link's two tc hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// libbpf returns an error number negated.
pub(crate) fn checked(status: i32) -> io::Result<()> {
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(()) }
}

/// The programs on one hook when it was read. A change fails with `ESTALE` if the hook has changed since.
pub struct Line {
    link: i32,
    hook: sys::bpf_attach_type,
    revision: u64,
    /// Their ids, in the order in which they run.
    pub programs: Vec<u32>,
}

impl Line {
    /// Fails with `EINVAL` on a kernel without tcx.
    pub fn read(link: u32, side: Side) -> io::Result<Self> {
        let (link, hook) =
            (link as i32, if side == Side::Ingress { sys::BPF_TCX_INGRESS } else { sys::BPF_TCX_EGRESS });
        let mut programs = vec![0; MOST_PROGRAMS];
        let sz = size_of::<sys::bpf_prog_query_opts>() as _;
        let mut query = sys::bpf_prog_query_opts { sz, prog_ids: programs.as_mut_ptr(), ..Default::default() };
        query.__bindgen_anon_1.count = MOST_PROGRAMS as u32;
        // SAFETY: the kernel writes at most `count` ids, for which `programs` has room.
        checked(unsafe { sys::bpf_prog_query_opts(link, hook, &mut query) })?;
        // SAFETY: both members of the union are the same integer.
        programs.truncate(unsafe { query.__bindgen_anon_1.count } as usize);
        Ok(Self { link, hook, revision: query.revision, programs })
    }

    pub fn prepend(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        self.attach(program, sys::BPF_F_BEFORE, 0)
    }

    /// Each packet meets exactly one of the two, and the kernel waits for no grace period.
    pub fn replace(&self, old: BorrowedFd<'_>, new: BorrowedFd<'_>) -> io::Result<()> {
        self.attach(new, sys::BPF_F_REPLACE, old.as_raw_fd())
    }

    fn attach(&self, program: BorrowedFd<'_>, flags: u32, replaced: i32) -> io::Result<()> {
        let sz = size_of::<sys::bpf_prog_attach_opts>() as _;
        let mut options =
            sys::bpf_prog_attach_opts { sz, flags, expected_revision: self.revision, ..Default::default() };
        options.__bindgen_anon_1.replace_prog_fd = replaced;
        // SAFETY: `options` outlives the call, and holds no pointer.
        checked(unsafe { sys::bpf_prog_attach_opts(program.as_raw_fd(), self.link, self.hook, &options) })
    }

    /// Names the program by its place, which needs no descriptor. The kernel waits for a grace period.
    pub fn remove(&self, position: usize) -> io::Result<()> {
        let (flags, relative_id) = match position.checked_sub(1) {
            Some(before) => (sys::BPF_F_AFTER, self.programs[before]),
            None => (sys::BPF_F_BEFORE, 0),
        };
        let (sz, expected_revision) = (size_of::<sys::bpf_prog_detach_opts>() as _, self.revision);
        let options = sys::bpf_prog_detach_opts { sz, flags, relative_id, expected_revision, ..Default::default() };
        // SAFETY: `options` outlives the call, and holds no pointer.
        checked(unsafe { sys::bpf_prog_detach_opts(0, self.link, self.hook, &options) })
    }
}

/// The program with this id, if it is a steering program. Asking by id takes `CAP_SYS_ADMIN`.
pub fn open_steering_program(id: u32) -> Option<OwnedFd> {
    let program = Program::fd_from_id(id).ok()?;
    let (mut info, mut len) = (sys::bpf_prog_info::default(), size_of::<sys::bpf_prog_info>() as u32);
    // SAFETY: `len` is the size of `info`, whose pointers are all null.
    checked(unsafe { sys::bpf_prog_get_info_by_fd(program.as_fd().as_raw_fd(), &mut info, &mut len) }).ok()?;
    info.name.map(|letter| letter.to_ne_bytes()[0]).starts_with(NAME_PREFIX).then_some(program)
}
