//! BPF programs that only return a constant, to stand for another program's or an earlier `dpd`'s.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_PROG_TYPE_XDP: u32 = 6;
const BPF_F_XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_PASS: i32 = 2;
const TC_ACT_UNSPEC: i32 = -1;

/// `struct bpf_insn`: opcode, registers, offset and constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The start of `union bpf_attr`, as `BPF_PROG_LOAD` reads it.
#[repr(C)]
struct Load {
    kind: u32,
    length: u32,
    instructions: u64,
    licence: u64,
    log_and_version: [u32; 5],
    flags: u32,
}

/// A loaded program that lets every packet pass.
pub struct StubProgram {
    pub fd: OwnedFd,
    pub id: u32,
}

impl StubProgram {
    pub fn xdp() -> Self {
        Self::returning(XDP_PASS, BPF_PROG_TYPE_XDP, BPF_F_XDP_HAS_FRAGS)
    }

    /// One that drivers refuse at an MTU above a page.
    pub fn single_buffer_xdp() -> Self {
        Self::returning(XDP_PASS, BPF_PROG_TYPE_XDP, 0)
    }

    pub fn tc() -> Self {
        Self::returning(TC_ACT_UNSPEC, BPF_PROG_TYPE_SCHED_CLS, 0)
    }

    pub fn program(&self) -> Option<(BorrowedFd<'_>, u32)> {
        Some((self.fd.as_fd(), self.id))
    }

    fn returning(verdict: i32, kind: u32, flags: u32) -> Self {
        let code = [Instruction(0xb7, 0, 0, verdict), Instruction(0x95, 0, 0, 0)];
        let (instructions, licence) = (code.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
        let load = Load { kind, length: 2, instructions, licence, log_and_version: [0; 5], flags };
        // SAFETY: `load` and what it points to outlive the call, and the size is its own.
        let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const load, size_of::<Load>()) };
        assert!(fd >= 0, "cannot load a program: {}", std::io::Error::last_os_error());
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd())).unwrap();
        let id = info.lines().find_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).unwrap();
        Self { fd, id }
    }
}
