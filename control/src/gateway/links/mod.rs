//! Keeps the links' programs and sockets in place. `roles` decides which each gets, and `account` says why.

mod account;
mod roles;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use causeway_dataplane::spec::LinkSpec;
use causeway_runtime::steering::{Sockets, Steering};
use causeway_runtime::worker::{Carriage, Queues, WorkerError, Workers};

pub(super) use self::roles::Role;
use super::GatewayError;
use crate::config::{Attach, Config};
use crate::kernel::{self, HostNetwork, HostPort, Kernel, KernelError};

const REPAIRS_SHOWN: usize = 16;
/// How long one reconciliation may spend on attaching. Some kernels wait for a grace period at each new hook.
const ATTACHING_TURN: Duration = Duration::from_millis(200);
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
/// After this, a link's busy queue is taken to be another program's.
const BUSY_PATIENCE: Duration = Duration::from_secs(10);
const QUEUE_RETRY: Duration = Duration::from_millis(2);

/// Why a link that was to have XDP is served by tc.
struct Refused {
    cause: String,
    /// The cause, with the link's name and a remedy.
    message: String,
    /// A change of either is worth another try.
    mtu: u32,
    attach: Attach,
}

/// What keeps a link from having its programs and sockets.
enum Setback {
    Failed(GatewayError),
    /// Somebody has removed an XDP program that we can do without.
    XdpRemoved,
}

/// Repeats `open` while it finds a queue busy. The kernel frees a dead process's within about a tenth of a second.
fn when_free(mut open: impl FnMut() -> Result<(), GatewayError>) -> Result<(), GatewayError> {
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
    /// Links that have a busy queue, and since when.
    busy: BTreeMap<u32, Instant>,
    /// Pods' links that have no programs yet, and when each came up.
    newcomers: BTreeMap<u32, Instant>,
    /// Putting the program back would only lose packets again at the next removal.
    host_port_lost_xdp: bool,
    has_met_calico: bool,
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
            busy: BTreeMap::new(),
            newcomers: BTreeMap::new(),
            host_port_lost_xdp: false,
            has_met_calico: false,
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

    /// Gives links that ask for XDP by name, and were refused it, another try.
    pub fn forget_refusals(&mut self) {
        self.refused.retain(|_, refused| refused.attach == Attach::Auto);
    }

    /// The host port first: until its program is there, what the others send to it would reach the kernel.
    fn in_order(&self) -> Vec<(u32, Role)> {
        let mut links: Vec<_> = self.wanted.iter().map(|(&link, &role)| (link, role)).collect();
        links.sort_by_key(|&(_, role)| (!role.is_host_port(), role == Role::KernelEnd));
        links
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Whether an earlier run's programs are on the host port.
    pub fn has_predecessor(&self) -> bool {
        self.inherited.contains(&self.host_port.kernel_end)
    }

    /// At the start: takes the workers' end of the host port over from an earlier run. It waits for a grace period.
    pub fn take_over_host_port(
        &mut self,
        kernel: &Kernel,
        sockets: &Sockets,
        network: &HostNetwork,
    ) -> Result<(), KernelError> {
        let link = self.host_port.worker_end;
        self.host_port_lost_xdp = network.has_multi_buffer_sockets && network.details[&link].xdp.is_none();
        kernel.attach(link, roles::worker_end_programs(sockets, self.host_port_carriage(network)))
    }

    /// At the start: waits until the host port's queues are free, and gives them their sockets.
    pub fn open_host_port(
        &self,
        kernel: &Kernel,
        sockets: &Sockets,
        workers: &mut Workers,
        network: &HostNetwork,
    ) -> Result<(), GatewayError> {
        let role = Role::WorkerEnd(self.host_port_carriage(network));
        when_free(|| open_sockets(self.host_port.worker_end, role, kernel, sockets, workers, network))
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
                Err(error) if role.is_host_port() => return Err(error),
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
        self.open_host_port(kernel, &steering.sockets, workers, network)?;
        let mut open = |link, role| open_sockets(link, role, kernel, &steering.sockets, workers, network);
        let is_waiting = |opened: &Result<(), GatewayError>| opened.as_ref().is_err_and(is_busy);
        let by_xdp = self.attached.iter().filter(|(_, role)| role.is_xdp());
        let mut all = || by_xdp.clone().map(|(&link, &role)| open(link, role)).filter(is_waiting).reduce(Result::and);
        when_free(|| all().unwrap_or(Ok(()))).ok();
        Ok(())
    }

    /// Whether every link still has its programs. The kernel announces no change of a tcx hook.
    pub fn are_attached(&self, kernel: &Kernel, steering: &Steering) -> bool {
        self.attached.iter().all(|(&link, role)| {
            self.failures.contains_key(&link) || kernel.is_attached(link, role.programs(steering)).unwrap_or(true)
        })
    }

    /// Attaches what is missing and removes what is no longer wanted. Says whether the roles must be planned again.
    pub fn reconcile(
        &mut self,
        config: &Config,
        (kernel, network): (&Kernel, &HostNetwork),
        steering: &Steering,
        workers: &mut Workers,
    ) -> bool {
        let has_sockets = |link: &u32| self.wanted.get(link).is_some_and(|role| role.carriage().is_some());
        for link in workers.links().filter(|link| !has_sockets(link)).collect::<Vec<_>>() {
            workers.release(&steering.sockets, link);
        }
        (self.failures, self.is_unsettled) = (BTreeMap::new(), false);
        let (refusals, started, was_busy) = (self.refused.len(), Instant::now(), std::mem::take(&mut self.busy));
        for (link, role) in self.in_order() {
            if !self.attached.contains_key(&link) && started.elapsed() > ATTACHING_TURN {
                self.is_unsettled = true;
                continue;
            }
            let Some(spec) = network.link(link) else { continue };
            let attach = config.interface(&spec.name).map_or(Attach::Auto, |interface| interface.attach);
            let served = self.ensure_attached(spec, (role, attach), kernel, steering).and_then(|()| {
                open_sockets(link, role, kernel, &steering.sockets, workers, network).map_err(Setback::Failed)
            });
            let busy_since = was_busy.get(&link).copied().unwrap_or(started);
            let mut refuse =
                |cause, message| self.refused.insert(link, Refused { cause, message, mtu: spec.mtu, attach });
            match served {
                Ok(()) => {}
                Err(Setback::XdpRemoved) if role.is_host_port() => {
                    self.host_port_lost_xdp = true;
                    let name = &spec.name;
                    self.note_repair(format!("our XDP program was removed from {name:?}, which now does without one"));
                    return true;
                }
                Err(Setback::XdpRemoved) => {
                    _ = refuse("another program has removed or replaced our XDP program".into(), String::new())
                }
                Err(Setback::Failed(GatewayError::Kernel(error))) if error.is_link_gone() => {}
                // Meanwhile the tc hook serves the queue.
                Err(Setback::Failed(error))
                    if is_busy(&error) && role.is_xdp() && busy_since.elapsed() < BUSY_PATIENCE =>
                {
                    self.busy.insert(link, busy_since);
                    self.is_unsettled = true;
                }
                Err(Setback::Failed(error)) if role.is_xdp() => _ = refuse(cause_of(&error), error.to_string()),
                Err(Setback::Failed(error)) => {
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
        LinkSpec { index: link, name, .. }: &LinkSpec,
        (role, attach): (Role, Attach),
        kernel: &Kernel,
        steering: &Steering,
    ) -> Result<(), Setback> {
        let (programs, failed) = (role.programs(steering), |error: KernelError| Setback::Failed(error.into()));
        let was_served = self.attached.get(link) == Some(&role);
        if was_served && kernel.is_attached(*link, programs).map_err(failed)? {
            return Ok(());
        }
        // On most NICs each removal and each return is a reset.
        let yields = role == Role::WorkerEnd(Carriage::HostPort) || role.is_xdp() && attach == Attach::Auto;
        if was_served && yields && !kernel.has_own_xdp(*link).map_err(failed)? {
            return Err(Setback::XdpRemoved);
        }
        kernel.attach(*link, programs).map_err(failed)?;
        self.attached.insert(*link, role);
        if was_served {
            self.note_repair(format!("a program of ours was removed from {name:?}, and has been put back"));
        } else if matches!(role, Role::Xdp(_) | Role::Tc) {
            tracing::info!("serving {name:?} by {}", if role.is_xdp() { "XDP" } else { "tc" });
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
}

/// Whether `interfaces` lists the link by its own name, and not by a pattern.
pub(super) fn is_named(config: &Config, link: &LinkSpec) -> bool {
    config.interface(&link.name).is_some_and(|interface| !interface.is_pattern())
}

/// What kept a link from XDP, with no remedy.
fn cause_of(error: &GatewayError) -> String {
    match error {
        GatewayError::Kernel(KernelError::XdpRefused { refusal, .. }) => format!("its driver refuses XDP: {refusal}"),
        GatewayError::Kernel(KernelError::ForeignXdp { id, .. }) => format!("it has another's XDP program (id {id})"),
        other => other.to_string(),
    }
}

fn open_sockets(
    link: u32,
    role: Role,
    kernel: &Kernel,
    sockets: &Sockets,
    workers: &mut Workers,
    network: &HostNetwork,
) -> Result<(), GatewayError> {
    // Drivers refuse a socket while they are down.
    let Some((spec, carriage)) = network.link(link).filter(|spec| spec.up || role.is_host_port()).zip(role.carriage())
    else {
        return Ok(());
    };
    // Queues are counted only now, since attaching XDP may change their number.
    let queues = Queues { link, count: kernel.rx_queues(link)?, mtu: spec.mtu, carriage };
    workers.serve(sockets, queues).map_err(|cause| GatewayError::Sockets { link: spec.name.clone(), cause })
}
