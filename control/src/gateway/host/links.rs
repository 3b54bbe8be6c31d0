//! Keeps each link's programs and sockets in place, as its mode asks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use causeway_dataplane::spec::LinkSpec;

use super::modes::{Modes, Refused};
use crate::config::{Attach, Config};
use crate::gateway::datapath::{Datapath, LinkMode, when_free};
use crate::gateway::error::GatewayError;
use crate::gateway::notices::Notices;
use crate::kernel::{self, HostNetwork, Kernel, KernelError};

/// How long one reconciliation may spend on attaching. Some kernels wait for a grace period at each new hook.
const ATTACHING_TURN: Duration = Duration::from_millis(200);
/// After this, a link's busy queue is taken to be another program's.
const BUSY_PATIENCE: Duration = Duration::from_secs(10);

/// What keeps a link from having its programs and sockets.
enum Setback {
    Failed(GatewayError),
    /// Somebody has removed an XDP program that we can do without.
    XdpRemoved,
}

#[derive(Default)]
pub(super) struct Links {
    pub host_port_queues: u32,
    pub modes: Modes,
    attached: BTreeMap<u32, LinkMode>,
    /// Links that have a busy queue, and since when.
    busy: BTreeMap<u32, Instant>,
    /// Why links lack their programs or their sockets.
    pub failures: BTreeMap<u32, String>,
    /// A queue was still busy, or a link has not had its turn, so another try is needed soon.
    pub is_unsettled: bool,
    notices: Notices,
}

impl Links {
    pub fn new(notices: &Notices) -> Self {
        Self { notices: notices.clone(), ..Self::default() }
    }

    pub fn attached(&self) -> Vec<u32> {
        self.attached.keys().copied().collect()
    }

    /// The link's mode, if its programs are in place.
    pub fn mode(&self, link: u32) -> Option<LinkMode> {
        self.attached.get(&link).copied().filter(|_| !self.failures.contains_key(&link))
    }

    pub fn worker_end<'a>(&self, network: &'a HostNetwork) -> Option<(&'a LinkSpec, LinkMode)> {
        let wanted = &self.modes.wanted;
        network.link(wanted.host_port.worker_end).zip(wanted.of(wanted.host_port.worker_end))
    }

    /// Makes the host port or puts it right.
    pub fn ensure_host_port(&mut self, kernel: &Kernel) -> Result<(), KernelError> {
        let (old, new) = (self.modes.wanted.host_port, kernel.ensure_host_port(self.host_port_queues)?);
        self.modes.wanted.host_port = new;
        if old.kernel_end != 0 && old != new {
            let name = kernel::KERNEL_END;
            self.notices.note_repair(format!("the host port {name} was removed, and has been made again"));
        }
        Ok(())
    }

    /// The host port first: until its program is there, what the others send to it would reach the kernel.
    fn in_order(&self) -> Vec<(u32, LinkMode)> {
        let mut links = Vec::from_iter(self.modes.wanted.by_link.clone());
        links.sort_by_key(|&(_, mode)| (!mode.is_host_port(), mode == LinkMode::KernelEnd));
        links
    }

    /// At the start: attaches every link whose mode is `chosen`. Only the host port fails it; `reconcile` tells of others.
    pub fn attach_all(
        &mut self,
        kernel: &Kernel,
        datapath: &Datapath,
        chosen: impl Fn(LinkMode) -> bool,
    ) -> Result<(), KernelError> {
        for (link, mode) in self.in_order().into_iter().filter(|&(_, mode)| chosen(mode)) {
            match kernel.attach(link, datapath.programs(mode)) {
                Ok(()) => _ = self.attached.insert(link, mode),
                Err(error) if mode.is_host_port() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// At the start: gives the queues their sockets. Only the host port's fail it, or make it wait for long.
    pub fn open_all_sockets(
        &self,
        kernel: &Kernel,
        network: &HostNetwork,
        datapath: &mut Datapath,
    ) -> Result<(), GatewayError> {
        let mut open = |(link, mode)| datapath.open_sockets(kernel, link, mode);
        when_free(|| self.worker_end(network).map_or(Ok(()), &mut open))?;
        let by_xdp = self.attached.iter().filter(|(_, mode)| mode.is_xdp());
        let by_xdp = by_xdp.filter_map(|(&link, &mode)| Some((network.link(link)?, mode)));
        let is_waiting = |opened: &Result<(), GatewayError>| opened.as_ref().is_err_and(GatewayError::is_queue_busy);
        when_free(|| by_xdp.clone().map(&mut open).filter(is_waiting).fold(Ok(()), Result::and)).ok();
        Ok(())
    }

    /// Whether every link that has not failed still has its programs.
    pub fn are_attached(&self, kernel: &Kernel, datapath: &Datapath) -> bool {
        self.attached.iter().all(|(&link, &mode)| {
            self.failures.contains_key(&link) || kernel.is_attached(link, datapath.programs(mode)).unwrap_or(true)
        })
    }

    /// Attaches what is missing and removes what is no longer wanted. Says whether the modes must be chosen again.
    pub fn reconcile(
        &mut self,
        config: &Config,
        kernel: &Kernel,
        network: &HostNetwork,
        datapath: &mut Datapath,
    ) -> bool {
        datapath.close_spare_sockets(&self.modes.wanted);
        (self.failures, self.is_unsettled) = (BTreeMap::new(), false);
        let (mut has_refused, started, was_busy) = (false, Instant::now(), std::mem::take(&mut self.busy));
        for (link, mode) in self.in_order() {
            if !self.attached.contains_key(&link) && started.elapsed() > ATTACHING_TURN {
                self.is_unsettled = true;
                continue;
            }
            let Some(spec) = network.link(link) else { continue };
            let attach = config.interface(&spec.name).map_or(Attach::Auto, |interface| interface.attach);
            let served = self
                .ensure_attached(spec, (mode, attach), kernel, datapath)
                .and_then(|()| datapath.open_sockets(kernel, spec, mode).map_err(Setback::Failed));
            let busy_since = was_busy.get(&link).copied().unwrap_or(started);
            let mut refuse = |cause, message| {
                has_refused = true;
                self.modes.refused.insert(link, Refused { cause, message, mtu: spec.mtu, attach });
            };
            match served {
                Ok(()) => {}
                Err(Setback::XdpRemoved) if mode.is_host_port() => {
                    self.modes.host_port_lost_xdp = true;
                    let name = &spec.name;
                    self.notices
                        .note_repair(format!("our XDP program was removed from {name:?}, which now does without one"));
                    return true;
                }
                Err(Setback::XdpRemoved) => {
                    refuse("another program has removed or replaced our XDP program".into(), String::new());
                }
                Err(Setback::Failed(GatewayError::Kernel(error))) if error.is_link_gone() => {}
                // Meanwhile the tc hook serves the queue.
                Err(Setback::Failed(error))
                    if error.is_queue_busy() && mode.is_xdp() && busy_since.elapsed() < BUSY_PATIENCE =>
                {
                    self.busy.insert(link, busy_since);
                    self.is_unsettled = true;
                }
                Err(Setback::Failed(error)) if mode.is_xdp() => refuse(cause_of(&error), error.to_string()),
                Err(Setback::Failed(error)) => {
                    self.is_unsettled |= error.is_queue_busy();
                    self.failures.insert(link, error.to_string());
                }
            }
        }
        let known = std::mem::take(&mut self.modes.inherited).into_iter().chain(self.attached());
        for link in known.filter(|&link| self.modes.wanted.of(link).is_none()) {
            self.attached.remove(&link);
            if let Err(error) = kernel.detach(link) {
                tracing::warn!("{error}");
                self.modes.inherited.extend((!error.is_link_gone()).then_some(link));
            }
        }
        has_refused
    }

    fn ensure_attached(
        &mut self,
        LinkSpec { index: link, name, .. }: &LinkSpec,
        (mode, attach): (LinkMode, Attach),
        kernel: &Kernel,
        datapath: &Datapath,
    ) -> Result<(), Setback> {
        let (programs, failed) = (datapath.programs(mode), |error: KernelError| Setback::Failed(error.into()));
        let was_served = self.attached.get(link) == Some(&mode);
        if was_served && kernel.is_attached(*link, programs).map_err(failed)? {
            return Ok(());
        }
        // If another program removes our XDP program, an `auto` link falls back to tc and the host port does without.
        // Putting it back would start a fight, and most NICs reset at each change.
        let yields = mode == LinkMode::WorkerEnd { has_xdp: true } || mode.is_xdp() && attach == Attach::Auto;
        if was_served && yields && !kernel.has_own_xdp(*link).map_err(failed)? {
            return Err(Setback::XdpRemoved);
        }
        kernel.attach(*link, programs).map_err(failed)?;
        self.attached.insert(*link, mode);
        if was_served {
            self.notices.note_repair(format!("a program of ours was removed from {name:?}, and has been put back"));
        } else if mode.is_interface() {
            let way = match mode {
                LinkMode::Xdp { .. } => "XDP",
                LinkMode::Dpdk => "DPDK",
                _ => "tc",
            };
            tracing::info!("serving {name:?} by {way}");
        }
        Ok(())
    }
}

/// What kept a link from XDP, with no remedy.
fn cause_of(error: &GatewayError) -> String {
    match error {
        GatewayError::Kernel(KernelError::XdpRefused { refusal, .. }) => format!("its driver refuses XDP: {refusal}"),
        GatewayError::Kernel(KernelError::ForeignXdp { id, .. }) => format!("it has another's XDP program (id {id})"),
        other => other.to_string(),
    }
}
