//! The host's steps of a start, in their order.

use std::collections::BTreeSet;
use std::time::Instant;

use causeway_dataplane::spec::{LinkKind, LinkSpec};

use super::devices::Devices;
use super::firewall::Consultation;
use super::links::Links;
use super::listeners::Listeners;
use super::{Host, check};
use crate::config::{Attach, Config};
use crate::gateway::datapath::{Datapath, Handover, LinkMode, Resuming, when_free};
use crate::gateway::error::GatewayError;
use crate::gateway::notices::{Notices, Topic};
use crate::kernel::{HostSocket, Kernel, KernelError, Monitor};
use crate::plan::{self, HostFacts, Planner};

impl Host {
    /// Reads the network, and fails if the config cannot be served on it. It changes nothing.
    pub fn open(config: &Config, notices: &Notices) -> Result<Self, GatewayError> {
        // The monitor is opened before anything is read, so that no change falls in between.
        let (mut monitor, kernel) = (Monitor::open()?, Kernel::open()?);
        let (network, ipsec) = (kernel.network_with(monitor.mirror())?, kernel.ipsec()?);
        check(config, &network)?;
        let (pace, policy, lost_routes, listeners, vacancies, snat_ports) = Default::default();
        Ok(Self {
            config: config.clone(),
            facts: HostFacts::new(config, &network.spec),
            links: Links::new(notices),
            devices: Devices::default(),
            service_routes: None,
            has_reopened: false,
            firewall: Consultation::default(),
            notices: notices.clone(),
            kernel,
            monitor,
            network,
            ipsec,
            pace,
            policy,
            lost_routes,
            listeners,
            vacancies,
            snat_ports,
        })
    }

    /// The number of queues, and the name, of the listed NIC that has the most and may be served by XDP.
    pub fn widest_nic(&self) -> Option<(u32, &str)> {
        let is_spread = |link: &&LinkSpec| self.config.interface(&link.name).is_some_and(|it| it.attach != Attach::Tc);
        let nics = self.network.spec.links.iter().filter(|link| link.kind == LinkKind::Ethernet).filter(is_spread);
        nics.map(|link| (self.kernel.rx_queues(link.index).unwrap_or(1), link.name.as_str())).max()
    }

    /// Looks for an earlier run's programs. The host port will have a queue for each of the `workers`.
    pub fn find_last_run(&mut self, workers: u32) -> Result<(), KernelError> {
        self.kernel.pin_programs_for(&self.config.state_dir);
        self.links.host_port_queues = workers;
        self.links.modes.inherited.extend(self.kernel.hooked_links()?);
        Ok(())
    }

    /// Whether an earlier run's programs are on any link.
    pub fn has_inherited(&self) -> bool {
        !self.links.modes.inherited.is_empty()
    }

    /// Whether an earlier run's programs are on the host port.
    pub fn has_predecessor(&self) -> bool {
        self.links.modes.has_predecessor()
    }

    /// Takes the workers' end of the host port over from an earlier run, if there was one. That waits for a grace
    /// period, and brings no packet until there is a socket.
    pub fn take_over_host_port(&mut self, planner: &Planner, resuming: &mut Resuming) -> Result<(), KernelError> {
        if self.has_inherited() {
            self.refresh_links()?;
        }
        if self.has_predecessor() {
            let has_xdp = self.links.modes.keep_host_port_xdp(&self.network);
            self.kernel.attach(self.host_port().worker_end, resuming.worker_end_programs(has_xdp))?;
            self.links.modes.choose(&self.config, &self.network);
            let (policy, _) = plan::policy(&self.config, &self.network.spec, planner);
            let routing = self.monitor.mirror().routing();
            resuming.set_host(&self.network.spec, &policy, &self.links.modes.wanted, (routing, &self.ipsec));
        }
        Ok(())
    }

    /// Waits until the host port's queues are free, and gives them their sockets.
    pub fn open_host_port(&self, resuming: &mut Resuming) -> Result<(), GatewayError> {
        let Some((link, mode)) = self.links.worker_end(&self.network) else { return Ok(()) };
        when_free(|| resuming.open_sockets(&self.kernel, link, mode))
    }

    /// Reserves the SNAT ports, makes the host port and reads the sockets. `listened` is where the last run saw listeners.
    pub fn prepare(&mut self, listened: &BTreeSet<HostSocket>, datapath: &mut Datapath) -> Result<(), KernelError> {
        self.listeners = Listeners::new(listened, Instant::now());
        datapath.set_ipsec(&self.ipsec);
        self.snat_ports.inherit(&self.kernel, &self.config)?;
        self.snat_ports.search(&self.config, datapath);
        self.snat_ports.reserve(&self.kernel, &self.config, &self.config.snat.ports)?;
        self.devices.make_stand_ins(&self.config, &self.kernel);
        self.refresh_links()?;
        self.survey_firewall(datapath);
        self.read_sockets(datapath)
    }

    /// Puts the new programs in the place of the last run's, and gives the queues their sockets.
    pub fn replace_programs(&mut self, datapath: &mut Datapath) -> Result<Handover, GatewayError> {
        let handover = if !self.policy.egress.is_empty() && self.has_predecessor() {
            datapath.inherit_inbound(self.host_port(), |answers| {
                self.links.attach_all(&self.kernel, datapath, |mode| (mode == LinkMode::KernelEnd) == answers)
            })?
        } else {
            self.links.attach_all(&self.kernel, datapath, |_| true)?;
            None
        };
        self.links.open_all_sockets(&self.kernel, &self.network, datapath)?;
        self.devices.follow(&self.config, (&self.kernel, &self.network, &self.links), datapath);
        Ok(handover)
    }

    /// Undoes `dpd --close`. Call it once the programs know every frontend.
    pub fn reopen_frontends(&mut self) {
        if !self.has_reopened {
            let reopened = self.kernel.reopen_frontends();
            self.has_reopened = reopened.is_ok();
            self.notices.set(Topic::Closed, reopened.err());
        }
    }
}
