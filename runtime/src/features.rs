//! What this kernel can do, found by trying. Distributions backport features, so its version does not tell.

use causeway_dataplane::layout::LOOPBACK_INDEX;
use libbpf_rs::{ProgramType, libbpf_sys as sys};

use crate::port::xsk;
use crate::tcx::{Line, Side};

/// The newest things that the steering programs use, each with a helper that came with it.
const NEEDED: [(&str, ProgramType, sys::bpf_func_id); 2] = [
    ("loops in BPF", ProgramType::SchedCls, sys::BPF_FUNC_loop),
    ("multi-buffer XDP", ProgramType::Xdp, sys::BPF_FUNC_xdp_get_buff_len),
];

/// What `dpd` cannot do without, and the kernel lacks. The answer is right only for a process with `dpd`'s capabilities.
pub fn missing() -> Vec<&'static str> {
    let lacks = |(_, kind, helper): &&(_, ProgramType, _)| !kind.is_helper_supported(*helper).unwrap_or(false);
    let sockets = xsk::takes_multi_buffer().is_err().then_some("AF_XDP sockets");
    NEEDED.iter().filter(lacks).map(|(name, ..)| *name).chain(sockets).collect()
}

/// Whether an AF_XDP socket can take a packet that is longer than one frame. One who may open none is told that it can.
pub fn has_multi_buffer_sockets() -> bool {
    xsk::takes_multi_buffer().unwrap_or(true)
}

pub fn has_tcx() -> bool {
    Line::read(LOOPBACK_INDEX, Side::Ingress).is_ok()
}
