//! The programs and sockets that a link has in each mode.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use causeway_dataplane::Wiring;
use causeway_dataplane::spec::LinkSpec;
use causeway_runtime::steering::{Hooked, Sockets, Steering};
use causeway_runtime::worker::{Carriage, Queues, Workers};

use crate::gateway::error::GatewayError;
use crate::kernel::{HostNetwork, HostPort, Kernel, Programs};

const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const QUEUE_RETRY: Duration = Duration::from_millis(2);

/// How a link is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::gateway) enum LinkMode {
    Xdp {
        zero_copy: bool,
    },
    Tc,
    /// A tap that stands for a DPDK device. Its programs get only what the workers leave to the kernel.
    Dpdk,
    /// A port of a bridge or bond, or an ipvlan's parent. `Some` names the link on whose behalf its programs take packets
    /// for frontends. `None` is for a bond, a team, or a bridge that filters VLANs: they take only what would not go up.
    Port(Option<u32>),
    /// An ifb device, through which another's classic filter may send a link's packets before ours has seen them.
    Shaper,
    Loopback,
    KernelEnd,
    WorkerEnd {
        has_xdp: bool,
    },
}

impl LinkMode {
    pub(super) fn programs(self, steering: &Steering) -> Programs<'_> {
        let all = &steering.programs;
        let (xdp, ingress, egress) = match self {
            Self::Xdp { .. } => (Some(&all.xdp), Some(&all.ingress), Some(&all.egress)),
            Self::Tc | Self::Dpdk => (None, Some(&all.ingress), Some(&all.egress)),
            Self::Port(_) => (None, Some(&all.ingress), None),
            Self::Shaper => (None, None, Some(&all.ingress)),
            Self::Loopback => (None, None, Some(&all.egress)),
            Self::KernelEnd => (None, Some(&all.orders), Some(&all.egress)),
            Self::WorkerEnd { has_xdp } => return worker_end_programs(&steering.sockets, has_xdp),
        };
        let [xdp, ingress, egress] = [xdp, ingress, egress].map(|program| program.map(|program| program.handle()));
        Programs { xdp, ingress, egress }
    }

    /// What the link's sockets are for, if it has any.
    pub(super) fn carriage(self) -> Option<Carriage> {
        match self {
            Self::Xdp { zero_copy } => Some(if zero_copy { Carriage::ZeroCopy } else { Carriage::Copy }),
            Self::WorkerEnd { has_xdp } => {
                Some(if has_xdp { Carriage::HostPort } else { Carriage::HostPortWithoutXdp })
            }
            _ => None,
        }
    }

    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp { .. })
    }

    /// Whether the workers send on the link past the kernel.
    pub fn is_direct(self) -> bool {
        self.is_xdp() || self == Self::Dpdk
    }

    /// Whether flows come and go by the link itself.
    pub fn is_interface(self) -> bool {
        self.is_direct() || self == Self::Tc
    }

    pub fn is_host_port(self) -> bool {
        matches!(self, Self::KernelEnd | Self::WorkerEnd { .. })
    }
}

/// These need no steering maps, so they can be attached before those are loaded.
pub(super) fn worker_end_programs(sockets: &Sockets, has_xdp: bool) -> Programs<'_> {
    Programs { xdp: has_xdp.then(|| sockets.xdp.handle()), ingress: Some(sockets.rest.handle()), egress: None }
}

/// The mode that each link is to have, by its index.
#[derive(Default)]
pub(in crate::gateway) struct LinkModes {
    pub by_link: BTreeMap<u32, LinkMode>,
    pub host_port: HostPort,
}

impl LinkModes {
    pub fn of(&self, link: u32) -> Option<LinkMode> {
        self.by_link.get(&link).copied()
    }

    /// The links whose mode is `chosen`.
    pub fn with(&self, chosen: impl Fn(LinkMode) -> bool) -> Vec<u32> {
        self.by_link.iter().filter(|&(_, &mode)| chosen(mode)).map(|(&link, _)| link).collect()
    }

    /// What the tables must know of the links.
    pub(super) fn wiring(&self) -> Wiring {
        Wiring {
            direct: self.with(LinkMode::is_direct),
            uncarried: self.with(|mode| matches!(mode, LinkMode::Xdp { zero_copy: true } | LinkMode::Dpdk)),
            hooked: self.with(|mode| mode.is_interface() || mode == LinkMode::Loopback),
            host_port: Some(self.host_port.kernel_end),
        }
    }

    /// What the steering programs must know of the links that they are on.
    pub(super) fn hooked(&self, network: &HostNetwork) -> Vec<Hooked> {
        let hooked = |(&link, &mode): (&u32, &LinkMode)| {
            let owner = match mode {
                LinkMode::Xdp { .. } | LinkMode::Tc | LinkMode::Dpdk | LinkMode::Loopback => Some(link),
                LinkMode::Port(owner) => owner,
                LinkMode::Shaper | LinkMode::KernelEnd | LinkMode::WorkerEnd { .. } => return None,
            };
            Some(Hooked { link, owner, has_sockets: mode.is_xdp(), is_preceded: network.details[&link].is_preceded })
        };
        self.by_link.iter().filter_map(hooked).collect()
    }
}

pub(super) fn open_sockets(
    workers: &mut Workers,
    sockets: &Sockets,
    kernel: &Kernel,
    link: &LinkSpec,
    mode: LinkMode,
) -> Result<(), GatewayError> {
    // Drivers refuse a socket while they are down.
    let Some(carriage) = mode.carriage().filter(|_| link.up || mode.is_host_port()) else { return Ok(()) };
    // Queues are counted only now, since attaching XDP may change their number.
    let queues = Queues { link: link.index, count: kernel.rx_queues(link.index)?, mtu: link.mtu, carriage };
    workers.serve(sockets, queues).map_err(|cause| GatewayError::Sockets { link: link.name.clone(), cause })
}

/// Repeats `open` while it finds a queue busy. The kernel frees a dead process's within about a tenth of a second.
pub(in crate::gateway) fn when_free(mut open: impl FnMut() -> Result<(), GatewayError>) -> Result<(), GatewayError> {
    let deadline = Instant::now() + QUEUE_PATIENCE;
    loop {
        match open() {
            Err(error) if error.is_queue_busy() && Instant::now() < deadline => std::thread::sleep(QUEUE_RETRY),
            outcome => return outcome,
        }
    }
}
