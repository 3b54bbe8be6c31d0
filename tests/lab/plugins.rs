//! Stand-ins for network plugins, which do to a host's hooks what those plugins' sources do.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use causeway_lab::Netns;
use causeway_runtime::set_option;
use libbpf_rs::{Program, TC_EGRESS, TC_INGRESS, TcHookBuilder, Xdp, XdpFlags, libbpf_sys as sys};

fn descriptor(raw: i32) -> Option<OwnedFd> {
    // SAFETY: each caller passes what a call has just returned: a new descriptor, or an error.
    (raw >= 0).then(|| unsafe { OwnedFd::from_raw_fd(raw) })
}

fn returning(verdict: i32, kind: sys::bpf_prog_type) -> OwnedFd {
    let instruction = |code, imm| sys::bpf_insn { code, imm, ..Default::default() };
    let code = [instruction(0xb7, verdict), instruction(0x95, 0)];
    let (name, licence) = (c"cil_entry".as_ptr(), c"Apache-2.0".as_ptr());
    // SAFETY: the strings end in NUL, the count is that of `code`, and the options may be null.
    descriptor(unsafe { sys::bpf_prog_load(kind, name, licence, code.as_ptr(), 2, std::ptr::null_mut()) }).unwrap()
}

/// Cilium's programs on one link. Dropping them lets traffic pass.
pub struct Cilium {
    host: Netns,
    link: u32,
    tcx: Vec<OwnedFd>,
}

impl Cilium {
    pub const ACCEPT: i32 = 0;
    pub const DROP: i32 = 2;

    /// As its `pkg/datapath/loader/tc.go`: last in line on tcx, and then away with every classic filter. Without tcx, a
    /// filter with the first priority.
    pub fn attach(host: &Netns, name: &str, verdict: i32) -> Self {
        let (link, program) = (host.index(name), returning(verdict, sys::BPF_PROG_TYPE_SCHED_CLS));
        let append = |hook| {
            // SAFETY: the options may be null.
            descriptor(unsafe { sys::bpf_link_create(program.as_raw_fd(), link as i32, hook, std::ptr::null()) })
        };
        let tcx = host.enter(|| [sys::BPF_TCX_INGRESS, sys::BPF_TCX_EGRESS].into_iter().filter_map(append).collect());
        let attached = Self { host: host.clone(), link, tcx };
        if attached.tcx.is_empty() {
            attached.set_filters(&program);
        } else {
            host.sh(&format!("for side in ingress egress; do tc filter del dev {name} $side || true; done"));
        }
        attached
    }

    fn set_filters(&self, program: &OwnedFd) {
        let mut hooks = TcHookBuilder::new(program.as_fd());
        hooks.ifindex(self.link as i32).priority(1).handle(1).replace(true);
        self.host.enter(|| [TC_INGRESS, TC_EGRESS].map(|side| hooks.hook(side).create().unwrap().attach().unwrap()));
    }

    /// Replaces whatever XDP program the link has, and returns its own one's id.
    pub fn take_xdp(host: &Netns, name: &str) -> u32 {
        let (link, program) = (host.index(name), returning(sys::XDP_PASS as i32, sys::BPF_PROG_TYPE_XDP));
        host.enter(|| Xdp::new(program.as_fd()).attach(link as i32, XdpFlags::DRV_MODE)).unwrap();
        Program::id_from_fd(program.as_fd()).unwrap()
    }
}

impl Drop for Cilium {
    fn drop(&mut self) {
        if self.tcx.is_empty() {
            self.set_filters(&returning(Self::ACCEPT, sys::BPF_PROG_TYPE_SCHED_CLS));
        }
    }
}

/// As Felix's `xdp_state.go` does every 90 s: removes each XDP program, since none is its own. Says how many there were.
pub fn calico_resync(host: &Netns) -> usize {
    let links = host.ip_json("link");
    let with_xdp = links.as_array().unwrap().iter().filter(|link| link.get("xdp").is_some());
    with_xdp.map(|link| host.ip(&format!("link set {} xdpdrv off", link["ifname"].as_str().unwrap()))).count()
}

/// As the bandwidth plugin's `ifb_creator.go`, which fails the pod if a step does: sends what the pod sends through an
/// ifb device, and limits both ways.
pub fn shape_as_bandwidth_plugin(host: &Netns, veth: &str) {
    let limit = "root handle 1: tbf rate 1gbit burst 1m latency 25ms";
    host.sh(&format!(
        "tc qdisc add dev {veth} {limit}
        ip link add bwp0 up type ifb
        tc qdisc add dev {veth} ingress
        tc filter add dev {veth} ingress priority 1 protocol all u32 match u32 0 0 action mirred egress redirect dev bwp0
        tc qdisc add dev bwp0 {limit}"
    ));
}

/// Binds an AF_XDP socket to the link's first queue, as a userspace network plugin would.
pub fn hold_queue(host: &Netns, name: &str) -> impl Sized {
    // SAFETY: the call takes no pointer.
    let socket = host
        .enter(|| descriptor(unsafe { libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) }))
        .unwrap();
    let frames = vec![0u8; 1 << 17];
    let area = [(frames.as_ptr() as u64).next_multiple_of(1 << 16), 1 << 16, 4096];
    set_option(socket.as_fd(), libc::SOL_XDP, libc::XDP_UMEM_REG, area).unwrap();
    for ring in [libc::XDP_RX_RING, libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_COMPLETION_RING] {
        set_option(socket.as_fd(), libc::SOL_XDP, ring, 16).unwrap();
    }
    let address = [libc::AF_XDP as u32, host.index(name), 0, 0];
    // SAFETY: the pointer and the length describe `address`, which is laid out as a `sockaddr_xdp`.
    assert_eq!(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), size_of_val(&address) as u32) }, 0);
    (socket, frames)
}
