//! BPF programs that only return a constant.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use causeway_control::kernel::{Program, Programs};
use netlink_packet_core::{NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption};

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

pub struct Loaded {
    fd: OwnedFd,
    pub id: u32,
}

impl Loaded {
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

    pub fn program(&self) -> Option<Program<'_>> {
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

/// The programs of one run of `dpd`.
pub struct Generation {
    pub xdp: Loaded,
    pub ingress: Loaded,
    pub egress: Loaded,
}

impl Generation {
    pub fn load() -> Self {
        Self { xdp: Loaded::xdp(), ingress: Loaded::tc(), egress: Loaded::tc() }
    }

    pub fn all(&self) -> Programs<'_> {
        Programs { xdp: self.xdp.program(), ..self.tc() }
    }

    /// Renames its ingress filter to say whose the XDP program is, as the first release did.
    pub fn name_as_first_release(&self, link: u32) {
        let mut message = TcMessage::default();
        (message.header.index, message.header.handle) = (link as i32, 0xca05.into());
        message.header.parent = TcHandle { major: u16::MAX, minor: TcHandle::MIN_INGRESS };
        message.header.info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let options = [
            TcFilterBpfOption::ProgFd(self.ingress.fd.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(format!("causeway:clsact:xdp={}", self.xdp.id)),
        ];
        message.attributes =
            vec![TcAttribute::Kind("bpf".into()), TcAttribute::Options(options.map(TcOption::Bpf).into())];
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewTrafficFilter(message));
        request.header.flags = NLM_F_REQUEST | NLM_F_REPLACE;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE).unwrap().send(&bytes, 0).unwrap();
    }

    pub fn tc(&self) -> Programs<'_> {
        Programs { xdp: None, ingress: self.ingress.program(), egress: self.egress.program() }
    }
}
