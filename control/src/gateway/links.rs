//! Which links are served and how, and keeping their programs and sockets in place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use causeway_dataplane::Wiring;
use causeway_dataplane::spec::{LinkKind, LinkSpec};
use causeway_runtime::steering::{Sockets, Steering};
use causeway_runtime::worker::{Queues, WorkerError, Workers};

use super::GatewayError;
use crate::config::{Attach, Config};
use crate::kernel::{self, HostNetwork, HostPort, Kernel, KernelError, Programs};

const REPAIRS_SHOWN: usize = 16;
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const QUEUE_RETRY: Duration = Duration::from_millis(2);

/// The programs that a link gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Xdp,
    Tc,
    Loopback,
    KernelEnd,
    WorkerEnd,
}

impl Role {
    fn programs(self, steering: &Steering) -> Programs<'_> {
        let all = &steering.programs;
        let (xdp, ingress, egress) = match self {
            Self::Xdp => (Some(&all.xdp), Some(&all.ingress), Some(&all.egress)),
            Self::Tc => (None, Some(&all.ingress), Some(&all.egress)),
            Self::Loopback => (None, None, Some(&all.egress)),
            Self::KernelEnd => (None, Some(&all.orders), Some(&all.egress)),
            Self::WorkerEnd => return worker_end_programs(&steering.sockets),
        };
        let [xdp, ingress, egress] = [xdp, ingress, egress].map(|program| program.map(|program| program.handle()));
        Programs { xdp, ingress, egress }
    }
}

/// These need no steering, so they can be attached before it is loaded.
pub(super) fn worker_end_programs(sockets: &Sockets) -> Programs<'_> {
    Programs { xdp: Some(sockets.program.handle()), ingress: None, egress: None }
}

/// Why a link that asks for XDP is served by tc.
struct Refused {
    message: String,
    /// Another MTU is worth another try.
    mtu: u32,
    /// It had our program, and has lost it.
    is_loss: bool,
}

/// Whether a link is listed, asks for XDP, and is of a kind that can have it.
pub(super) fn wants_xdp(config: &Config, network: &HostNetwork, link: &LinkSpec) -> bool {
    // A NIC may strip a VLAN's tag before XDP sees the frame, which would then pass for the NIC's own.
    link.kind == LinkKind::Ethernet
        && config.interface(&link.name).is_some_and(|interface| interface.attach == Attach::Xdp)
        && network.details.get(&link.index).is_some_and(|details| details.master.is_none() && !details.has_vlans)
}

/// Repeats `open` while it finds a queue busy. The kernel frees a dead process's within about a tenth of a second.
pub(super) fn when_free(mut open: impl FnMut() -> Result<(), GatewayError>) -> Result<(), GatewayError> {
    let deadline = Instant::now() + QUEUE_PATIENCE;
    loop {
        match open() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => std::thread::sleep(QUEUE_RETRY),
            outcome => return outcome,
        }
    }
}

fn is_busy(error: &GatewayError) -> bool {
    matches!(error, GatewayError::Sockets { cause: WorkerError::Busy(_), .. })
}

fn name_of(network: &HostNetwork, link: u32) -> String {
    network.link(link).map_or_else(|| link.to_string(), |link| link.name.clone())
}

pub(super) struct Links {
    workers: u32,
    pub host_port: HostPort,
    wanted: BTreeMap<u32, Role>,
    attached: BTreeMap<u32, Role>,
    /// Links on which an earlier run left programs that have not been replaced or removed yet.
    inherited: BTreeSet<u32>,
    /// Links that backends are reached by. One stays for as long as it exists, since flows outlive backends.
    towards_backends: BTreeSet<u32>,
    refused: BTreeMap<u32, Refused>,
    failures: BTreeMap<u32, String>,
    /// A queue was still busy, so the sockets need another try soon.
    pub is_unsettled: bool,
    pub repairs: VecDeque<(Instant, String)>,
    pub repairs_total: u64,
}

impl Links {
    /// `hooked` are the links on which an earlier run left programs.
    pub fn new(workers: u32, hooked: Vec<u32>) -> Self {
        Self {
            workers,
            host_port: HostPort { kernel_end: 0, worker_end: 0 },
            wanted: BTreeMap::new(),
            attached: BTreeMap::new(),
            inherited: hooked.into_iter().collect(),
            towards_backends: BTreeSet::new(),
            refused: BTreeMap::new(),
            failures: BTreeMap::new(),
            is_unsettled: false,
            repairs: VecDeque::new(),
            repairs_total: 0,
        }
    }

    pub fn note_repair(&mut self, message: String) {
        tracing::warn!("{message}");
        self.repairs_total += 1;
        self.repairs.push_back((Instant::now(), message));
        self.repairs.drain(..self.repairs.len().saturating_sub(REPAIRS_SHOWN));
    }

    /// Makes the host port or puts it right.
    pub fn ensure_host_port(&mut self, kernel: &Kernel) -> Result<(), GatewayError> {
        let old = std::mem::replace(&mut self.host_port, kernel.ensure_host_port(self.workers)?);
        if old.kernel_end != 0 && old != self.host_port {
            self.note_repair(format!("the host port {} was removed, and has been made again", kernel::KERNEL_END));
        }
        Ok(())
    }

    /// Notes links that lead to backends, and says whether one of them is not served yet.
    pub fn lead_to_backends(&mut self, links: impl Iterator<Item = u32>) -> bool {
        links.filter(|&link| self.towards_backends.insert(link) && !self.wanted.contains_key(&link)).count() > 0
    }

    /// Whether a link that has our hooks, and still exists, is no longer wanted.
    pub fn would_let_go(&self, network: &HostNetwork) -> bool {
        let mut hooked = self.inherited.iter().chain(self.attached.keys());
        hooked.any(|link| !self.wanted.contains_key(link) && network.link(*link).is_some())
    }

    /// Decides each link's role. An unlisted link is served if replies or local pods' packets come in by it.
    pub fn plan(&mut self, config: &Config, network: &HostNetwork) {
        self.towards_backends.retain(|&link| network.link(link).is_some());
        self.refused.retain(|&link, refused| network.link(link).is_some_and(|link| link.mtu == refused.mtu));
        let to_pods = (network.spec.routes.iter())
            .filter(|route| config.cluster_cidrs.iter().any(|range| range.contains(&route.destination)))
            .flat_map(|route| route.next_hops.iter().map(|next| next.link));
        let implied: BTreeSet<u32> = to_pods.chain(self.towards_backends.iter().copied()).collect();
        let role = |link: &LinkSpec| match () {
            () if link.index == self.host_port.kernel_end => Some(Role::KernelEnd),
            () if link.index == self.host_port.worker_end => Some(Role::WorkerEnd),
            () if link.kind == LinkKind::Loopback => Some(Role::Loopback),
            () if kernel::is_own_link(&link.name) || is_port(network, link) => None,
            () if wants_xdp(config, network, link) && !self.refused.contains_key(&link.index) => Some(Role::Xdp),
            () => (config.interface(&link.name).is_some() || implied.contains(&link.index)).then_some(Role::Tc),
        };
        self.wanted = network.spec.links.iter().filter_map(|link| Some((link.index, role(link)?))).collect();
    }

    /// Gives links that refused XDP another try.
    pub fn forget_refusals(&mut self) {
        self.refused.clear();
    }

    pub fn wiring(&self) -> Wiring {
        let with = |roles: &[Role]| {
            self.wanted.iter().filter(|(_, role)| roles.contains(role)).map(|(&link, _)| link).collect()
        };
        Wiring {
            direct: with(&[Role::Xdp]),
            hooked: with(&[Role::Xdp, Role::Tc, Role::Loopback]),
            host_port: Some(self.host_port.kernel_end),
        }
    }

    /// The host port first: until its program is there, what the others send to it would reach the kernel.
    fn in_order(&self) -> Vec<(u32, Role)> {
        let mut links: Vec<_> = self.wanted.iter().map(|(&link, &role)| (link, role)).collect();
        links.sort_by_key(|&(_, role)| (role != Role::WorkerEnd, role != Role::KernelEnd));
        links
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Whether an earlier run's programs are on the host port.
    pub fn has_predecessor(&self) -> bool {
        self.inherited.contains(&self.host_port.kernel_end)
    }

    /// At the start: attaches every link whose role is `chosen`, or fails.
    pub fn attach_all(
        &mut self,
        kernel: &Kernel,
        steering: &Steering,
        chosen: impl Fn(Role) -> bool,
    ) -> Result<(), KernelError> {
        for (link, role) in self.in_order().into_iter().filter(|&(_, role)| chosen(role)) {
            match kernel.attach(link, role.programs(steering)) {
                Err(error) if !error.is_link_gone() => return Err(error),
                _ => self.attached.insert(link, role),
            };
        }
        Ok(())
    }

    /// At the start: gives every queue its socket, or fails.
    pub fn open_all_sockets(
        &self,
        kernel: &Kernel,
        steering: &Steering,
        workers: &mut Workers,
        network: &HostNetwork,
    ) -> Result<(), GatewayError> {
        self.in_order()
            .into_iter()
            .try_for_each(|(link, role)| open_sockets(link, role, kernel, &steering.sockets, workers, network))
    }

    /// Attaches what is missing and removes what is no longer wanted. Says whether a link must fall back to tc.
    pub fn reconcile(
        &mut self,
        kernel: &Kernel,
        steering: &Steering,
        workers: &mut Workers,
        network: &HostNetwork,
    ) -> bool {
        let has_sockets = |link: &u32| matches!(self.wanted.get(link), Some(Role::Xdp | Role::WorkerEnd));
        for link in workers.links().filter(|link| !has_sockets(link)).collect::<Vec<_>>() {
            workers.release(&steering.sockets, link);
        }
        (self.failures, self.is_unsettled) = (BTreeMap::new(), false);
        let refusals = self.refused.len();
        for (link, role) in self.in_order() {
            let was_served = self.attached.get(&link) == Some(&role);
            let served = self.ensure_attached(link, role, kernel, steering, network).map_err(GatewayError::from);
            match served.and_then(|()| open_sockets(link, role, kernel, &steering.sockets, workers, network)) {
                Ok(()) => {}
                Err(GatewayError::Kernel(error)) if error.is_link_gone() => {}
                // Meanwhile the tc hook serves the queue.
                Err(error) if is_busy(&error) && role == Role::Xdp => self.is_unsettled = true,
                Err(error) if role == Role::Xdp => {
                    let mtu = network.link(link).map_or(0, |link| link.mtu);
                    self.refused.insert(link, Refused { message: error.to_string(), mtu, is_loss: was_served });
                }
                Err(error) => {
                    self.is_unsettled |= is_busy(&error);
                    self.failures.insert(link, error.to_string());
                }
            }
        }
        let known = std::mem::take(&mut self.inherited).into_iter().chain(self.attached.keys().copied());
        for link in known.filter(|link| !self.wanted.contains_key(link)).collect::<Vec<_>>() {
            self.attached.remove(&link);
            if let Err(error) = kernel.detach(link) {
                tracing::warn!("{error}");
            }
        }
        self.refused.len() > refusals
    }

    fn ensure_attached(
        &mut self,
        link: u32,
        role: Role,
        kernel: &Kernel,
        steering: &Steering,
        network: &HostNetwork,
    ) -> Result<(), KernelError> {
        let was_served = self.attached.get(&link) == Some(&role);
        if was_served && kernel.is_attached(link, role.programs(steering))? {
            return Ok(());
        }
        kernel.attach(link, role.programs(steering))?;
        self.attached.insert(link, role);
        let name = name_of(network, link);
        if was_served {
            self.note_repair(format!("a program of ours was removed from {name:?}, and has been put back"));
        } else if matches!(role, Role::Xdp | Role::Tc) {
            tracing::info!("serving {name:?} by {}", if role == Role::Xdp { "XDP" } else { "tc" });
        }
        Ok(())
    }

    /// The link's role, if its programs are in place.
    pub fn role(&self, link: u32) -> Option<Role> {
        self.attached.get(&link).copied().filter(|_| !self.failures.contains_key(&link))
    }

    /// What makes the gateway unhealthy: a link with no hooks, or one whose XDP program has been taken from it.
    pub fn faults(&self) -> impl Iterator<Item = &String> {
        self.failures
            .values()
            .chain(self.refused.values().filter(|refused| refused.is_loss).map(|refused| &refused.message))
    }

    /// Why a link is not served, or not in the way that was asked for.
    pub fn note(&self, config: &Config, network: &HostNetwork, link: &LinkSpec) -> Option<String> {
        let name = &link.name;
        if let Some(failure) = self.failures.get(&link.index) {
            return Some(failure.clone());
        }
        if let Some(refused) = self.refused.get(&link.index) {
            return Some(format!(
                "{}; until then {name:?} is served through the host port, which is slower",
                refused.message
            ));
        }
        let (interface, details) = (config.interface(name)?, network.details.get(&link.index)?);
        if let Some(master) = details.master.filter(|_| !interface.is_pattern()) {
            return Some(format!(
                "{name:?} is a port of {:?}, and is not served; list that in its place",
                name_of(network, master)
            ));
        }
        (details.has_vlans && interface.attach == Attach::Xdp && link.kind == LinkKind::Ethernet)
            .then(|| format!("{name:?} carries VLANs, which XDP may not tell apart, so it is served by tc; set `attach: tc` to say so"))
    }
}

/// A port of a bridge or a bond. Its traffic is its master's.
fn is_port(network: &HostNetwork, link: &LinkSpec) -> bool {
    network.details.get(&link.index).is_some_and(|details| details.master.is_some())
}

pub(super) fn open_sockets(
    link: u32,
    role: Role,
    kernel: &Kernel,
    sockets: &Sockets,
    workers: &mut Workers,
    network: &HostNetwork,
) -> Result<(), GatewayError> {
    // Drivers refuse a socket while they are down, or leave it in copy mode for good.
    let Some(spec) = network.link(link).filter(|spec| role == Role::WorkerEnd || role == Role::Xdp && spec.up) else {
        return Ok(());
    };
    // Queues are counted only now, since attaching XDP may change their number.
    let queues = Queues { link, count: kernel.rx_queues(link)?, mtu: spec.mtu, is_host_port: role == Role::WorkerEnd };
    workers.serve(sockets, queues).map_err(|cause| GatewayError::Sockets { link: spec.name.clone(), cause })
}
