//! Which links are served and how, and keeping their programs and sockets in place.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use causeway_dataplane::Wiring;
use causeway_dataplane::spec::{LinkKind, LinkSpec};
use causeway_runtime::steering::{Hooked, Sockets, Steering};
use causeway_runtime::worker::{Queues, WorkerError, Workers};

use super::GatewayError;
use crate::config::{Attach, Config};
use crate::kernel::{self, HostNetwork, HostPort, Kernel, KernelError, Programs};

const REPAIRS_SHOWN: usize = 16;
/// Every socket holds frames of its worker's, so further links are served by tc.
const MOST_BY_XDP: usize = 16;
/// How long one reconciliation may spend on attaching. Some kernels wait for a grace period at each new hook.
const ATTACHING_TURN: Duration = Duration::from_millis(200);
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
const QUEUE_RETRY: Duration = Duration::from_millis(2);

/// The programs that a link gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Xdp,
    Tc,
    /// Beneath this bridge or ipvlan: only what goes to a frontend is taken. With none, only what would not go up.
    Port(Option<u32>),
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
            Self::Port(_) => (None, Some(&all.ingress), None),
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
    refused: BTreeMap<u32, Refused>,
    failures: BTreeMap<u32, String>,
    /// A queue was still busy, or a link has not had its turn, so another try is needed soon.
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

    /// Decides each link's role. Whatever a link is, the kernel would take a frontend's packets from it, so all have one.
    pub fn plan(&mut self, config: &Config, network: &HostNetwork) {
        self.refused.retain(|&link, refused| network.link(link).is_some_and(|link| link.mtu == refused.mtu));
        // A plugin makes a pod's end of a veth here and moves it while it is down, and our programs would go along.
        let stays = |link: &&LinkSpec| {
            is_named(config, link)
                || network.details[&link.index].is_enabled
                || self.wanted.contains_key(&link.index)
                || self.inherited.contains(&link.index)
                || link.kind == LinkKind::Loopback
        };
        let links = || network.spec.links.iter().filter(stays);
        let mut by_xdp: Vec<_> =
            links().filter(|link| network.wants_xdp(config, link) && !self.refused.contains_key(&link.index)).collect();
        by_xdp.sort_by_key(|link| (!is_named(config, link), self.wanted.get(&link.index) != Some(&Role::Xdp)));
        by_xdp.truncate(MOST_BY_XDP);
        // An ipvlan shares its parent's MAC, so the parent's hook cannot leave its frames to it.
        let listed = links().filter(|link| config.interface(&link.name).is_some());
        let ipvlans: BTreeMap<u32, u32> =
            listed.filter_map(|link| Some((network.details[&link.index].ipvlan_parent?, link.index))).collect();
        let role = |link: &LinkSpec| match network.details[&link.index].master {
            _ if link.index == self.host_port.kernel_end => Some(Role::KernelEnd),
            _ if link.index == self.host_port.worker_end => Some(Role::WorkerEnd),
            _ if link.kind == LinkKind::Loopback => Some(Role::Loopback),
            _ if kernel::is_own_link(&link.name) => None,
            // It shapes other links' packets, which have yet to meet the firewall.
            _ if network.details[&link.index].kind.as_deref() == Some("ifb") => None,
            Some(master) => role_under(network, master),
            None if config.interface(&link.name).is_none() && ipvlans.contains_key(&link.index) => {
                Some(Role::Port(Some(ipvlans[&link.index])))
            }
            None => Some(if by_xdp.iter().any(|it| it.index == link.index) { Role::Xdp } else { Role::Tc }),
        };
        self.wanted = links().filter_map(|link| Some((link.index, role(link)?))).collect();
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

    /// What the steering programs must know of the links that they are on.
    pub fn hooked(&self) -> Vec<Hooked> {
        let hooked = |(&link, &role): (&u32, &Role)| match role {
            Role::Xdp | Role::Tc | Role::Loopback => {
                Some(Hooked { link, owner: Some(link), has_sockets: role == Role::Xdp })
            }
            Role::Port(owner) => Some(Hooked { link, owner, has_sockets: false }),
            Role::KernelEnd | Role::WorkerEnd => None,
        };
        self.wanted.iter().filter_map(hooked).collect()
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

    /// At the start: attaches every link whose role is `chosen`. Only the host port fails it; `reconcile` tells of others.
    pub fn attach_all(
        &mut self,
        kernel: &Kernel,
        steering: &Steering,
        chosen: impl Fn(Role) -> bool,
    ) -> Result<(), KernelError> {
        for (link, role) in self.in_order().into_iter().filter(|&(_, role)| chosen(role)) {
            match kernel.attach(link, role.programs(steering)) {
                Ok(()) => _ = self.attached.insert(link, role),
                Err(error) if matches!(role, Role::KernelEnd | Role::WorkerEnd) => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// At the start: gives the queues their sockets. Only the host port's fail it, or make it wait for long.
    pub fn open_all_sockets(
        &self,
        kernel: &Kernel,
        steering: &Steering,
        workers: &mut Workers,
        network: &HostNetwork,
    ) -> Result<(), GatewayError> {
        let mut open = |link, role| open_sockets(link, role, kernel, &steering.sockets, workers, network);
        when_free(|| open(self.host_port.worker_end, Role::WorkerEnd))?;
        let is_waiting = |opened: &Result<(), GatewayError>| opened.as_ref().is_err_and(is_busy);
        let mut all =
            || self.attached.iter().map(|(&link, &role)| open(link, role)).filter(is_waiting).reduce(Result::and);
        when_free(|| all().unwrap_or(Ok(()))).ok();
        Ok(())
    }

    /// Whether every link still has its programs. The kernel announces no change of a tcx hook.
    pub fn are_attached(&self, kernel: &Kernel, steering: &Steering) -> bool {
        self.attached.iter().all(|(&link, role)| {
            self.failures.contains_key(&link) || kernel.is_attached(link, role.programs(steering)).unwrap_or(true)
        })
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
        let (refusals, started) = (self.refused.len(), Instant::now());
        for (link, role) in self.in_order() {
            if !self.attached.contains_key(&link) && started.elapsed() > ATTACHING_TURN {
                self.is_unsettled = true;
                continue;
            }
            let served = self.ensure_attached(link, role, kernel, steering, network).map_err(GatewayError::from);
            match served.and_then(|()| open_sockets(link, role, kernel, &steering.sockets, workers, network)) {
                Ok(()) => {}
                Err(GatewayError::Kernel(error)) if error.is_link_gone() => {}
                // Meanwhile the tc hook serves the queue.
                Err(error) if is_busy(&error) && role == Role::Xdp => self.is_unsettled = true,
                Err(error) if role == Role::Xdp => {
                    let mtu = network.link(link).map_or(0, |link| link.mtu);
                    self.refused.insert(link, Refused { message: error.to_string(), mtu });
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

    pub fn attached(&self) -> Vec<u32> {
        self.attached.keys().copied().collect()
    }

    pub fn has_failed(&self, link: u32) -> bool {
        self.failures.contains_key(&link)
    }

    /// The link's role, if its programs are in place.
    pub fn role(&self, link: u32) -> Option<Role> {
        self.attached.get(&link).copied().filter(|_| !self.failures.contains_key(&link))
    }

    /// Why links lack their programs: those that the gateway cannot do without if `is_vital`, else the others.
    pub fn failures(&self, config: &Config, network: &HostNetwork, is_vital: bool) -> Vec<String> {
        let is_needed = |link: &u32| {
            matches!(self.wanted.get(link), Some(Role::KernelEnd | Role::WorkerEnd))
                || network.link(*link).is_some_and(|link| is_named(config, link))
        };
        self.failures.iter().filter(|(link, _)| is_needed(link) == is_vital).map(|(_, why)| why.clone()).collect()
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
        if !interface.is_pattern() && network.wants_xdp(config, link) && self.role(link.index) == Some(Role::Tc) {
            return Some(format!(
                "{name:?} is served by tc, as {MOST_BY_XDP} interfaces have XDP; set `attach: tc` to say so"
            ));
        }
        (details.has_vlans && interface.attach == Attach::Xdp && link.kind == LinkKind::Ethernet)
            .then(|| format!("{name:?} carries VLANs, which XDP may not tell apart, so it is served by tc; set `attach: tc` to say so"))
    }
}

/// Whether `interfaces` lists the link by its own name, and not by a pattern.
pub(super) fn is_named(config: &Config, link: &LinkSpec) -> bool {
    config.interface(&link.name).is_some_and(|interface| !interface.is_pattern())
}

/// The role of a link that has a master. A switch's ports need none, as all their traffic becomes another link's.
fn role_under(network: &HostNetwork, master: u32) -> Option<Role> {
    let details = network.details.get(&master)?;
    match details.kind.as_deref()? {
        "bridge" if !details.filters_vlans => Some(Role::Port(Some(master))),
        "bridge" | "bond" | "team" => Some(Role::Port(None)),
        "vrf" => Some(Role::Tc),
        _ => None,
    }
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
