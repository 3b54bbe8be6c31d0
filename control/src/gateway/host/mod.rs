//! Owns what the kernel has: follows its network into the datapath, and keeps our hooks, routes and rules in it.
//!
//! | Module | Job |
//! |---|---|
//! | `modes`, `links`, `interfaces` | Decide how each link is served, keep its programs in place, and say why |
//! | `devices` | Keeps the DPDK devices open |
//! | `routes`, `firewall` | Follow routes, IPsec policies and netfilter between reconciliations, at a `pace` |
//! | `lost_routes`, `listeners`, `vacancies` | Remember what one reading of routes, sockets or neighbours cannot show |
//! | `snat_ports` | Keeps the host's sockets off the SNAT ports |
//! | `starting` | The steps of a start |

mod devices;
mod firewall;
mod interfaces;
mod links;
mod listeners;
mod lost_routes;
mod modes;
mod pace;
mod routes;
mod snat_ports;
mod starting;
mod vacancies;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use causeway_dataplane::spec::{Forwarding, IpsecSpec, LinkKind, LinkSpec, PolicySpec, ServiceSpec};
use causeway_dataplane::{Tables, TablesBuilder};
use ipnet::IpNet;

use self::devices::Devices;
use self::firewall::Consultation;
use self::interfaces::Interfaces;
use self::links::Links;
use self::listeners::Listeners;
use self::lost_routes::LostRoutes;
use self::pace::Pace;
use self::snat_ports::SnatPorts;
use self::vacancies::Vacancies;
use super::datapath::{Datapath, FIRST_UNPRIVILEGED, LinkMode};
use super::error::{GatewayError, check_build};
use super::notices::{Notices, Topic};
use crate::config::Config;
use crate::kernel::{self, Changes, Confinement, HostNetwork, HostPort, Kernel, KernelError, LastingRules, Monitor};
use crate::plan::{self, HostFacts, Planner};

/// The MTU of the service routes while no listed interface exists, and the least that IPv6 allows.
const USUAL_MTU: u32 = 1500;
const LEAST_MTU: u32 = 1280;

/// Beyond its `gc_thresh1`, which is this by default, the kernel frees stale neighbours.
const MOST_VERIFIED: usize = 128;

pub(super) struct Host {
    config: Config,
    kernel: Kernel,
    monitor: Monitor,
    network: HostNetwork,
    ipsec: IpsecSpec,
    /// Limits how often a change of routes causes a full reconciliation.
    pace: Pace,
    firewall: Consultation,
    policy: PolicySpec,
    facts: HostFacts,
    links: Links,
    devices: Devices,
    lost_routes: LostRoutes,
    listeners: Listeners,
    vacancies: Vacancies,
    snat_ports: SnatPorts,
    /// The port, the ranges and the MTU that were last routed.
    service_routes: Option<(HostPort, Vec<IpNet>, u32)>,
    /// The frontends that were closed at the boot have been left to the programs.
    has_reopened: bool,
    notices: Notices,
}

impl Host {
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    pub fn links(&self) -> &[LinkSpec] {
        &self.network.spec.links
    }

    pub fn host_port(&self) -> HostPort {
        self.links.modes.wanted.host_port
    }

    pub fn policy(&self) -> &PolicySpec {
        &self.policy
    }

    /// What the planner must know of the host. A reconciliation changes it, and so does reading the sockets.
    pub fn facts(&self) -> &HostFacts {
        &self.facts
    }

    pub fn interfaces<'a>(&'a self, datapath: &'a Datapath) -> Interfaces<'a> {
        Interfaces {
            config: &self.config,
            network: &self.network,
            links: &self.links,
            devices: &self.devices,
            datapath,
        }
    }

    /// Waits for the kernel to announce a change. Safe to cancel.
    pub async fn changed(&mut self) -> Changes {
        self.monitor.changed().await
    }

    /// The changes of IPsec and of the firewall that the kernel has announced by now, if any.
    pub fn changed_policies(&self) -> Option<Changes> {
        Some(self.monitor.changed_policies()).filter(|changes| *changes != Changes::default())
    }

    /// Deals with the changes that need no reconciliation, and says whether the others need one.
    pub fn follow(&mut self, changes: Changes, datapath: &mut Datapath) -> bool {
        let needs_rules = changes.ipsec && self.follow_ipsec(datapath);
        if changes.firewall || needs_rules {
            self.note_ruleset(datapath);
        }
        if changes.routes {
            datapath.set_routes(self.take_routes());
            datapath.publish();
        }
        if changes.links || changes.addresses || changes.tc || needs_rules || self.pace.is_due() {
            return true;
        }
        if changes.neighbours {
            // A failure here is met again, and reported, by the next reconciliation.
            if self.kernel.refresh_neighbours(&mut self.network).unwrap_or(false) {
                datapath.set_neighbours(&self.network, &self.policy, &self.links.modes.wanted);
            }
            self.verify_neighbours().ok();
        }
        changes.neighbours && self.links.modes.has_newcomer_ready(&self.network)
    }

    /// Looks for changes of routes that the kernel has not announced.
    pub fn verify_routes(&mut self) {
        self.monitor.verify();
    }

    /// Whether some link or route is waiting for another reconciliation.
    pub fn is_unsettled(&self) -> bool {
        self.pace.is_due()
            || self.links.is_unsettled
            || self.lost_routes.has_overdue(Instant::now())
            || self.links.modes.has_newcomer_ready(&self.network)
    }

    /// Whether every link still has its programs. The kernel announces no change of a tcx hook.
    pub fn has_all_programs(&self, datapath: &Datapath) -> bool {
        self.links.are_attached(&self.kernel, datapath)
    }

    /// Reads the kernel afresh, and makes everything of ours agree with it and with the config.
    pub fn reconcile(&mut self, planner: &Planner, datapath: &mut Datapath) {
        let started = Instant::now();
        self.devices.make_stand_ins(&self.config, &self.kernel);
        let readings = [
            self.links.ensure_host_port(&self.kernel),
            self.read_network(),
            self.kernel.refresh_neighbours(&mut self.network).map(drop),
        ];
        loop {
            let warnings = self.compile(planner, datapath);
            self.notices.set(Topic::Policy, warnings);
            datapath.publish();
            if !self.links.reconcile(&self.config, &self.kernel, &self.network, datapath) {
                break;
            }
        }
        datapath.retry_steering();
        self.devices.follow(&self.config, (&self.kernel, &self.network, &self.links), datapath);
        Devices::remove_spare_stand_ins(&self.config, &self.kernel, &self.network);
        let interfaces = self.interfaces(datapath);
        let unread = readings.into_iter().filter_map(Result::err).map(|error| error.to_string());
        self.notices.set(Topic::Hooks, unread.chain(interfaces.failures(true)));
        self.notices.set(Topic::LesserHooks, interfaces.failures(false));
        self.notices.set(Topic::Links, interfaces.warnings());
        self.notices.set(Topic::Tracked, interfaces::tracked_down(&self.config, &self.network));

        let steps = [
            self.route_service_range(planner.service_cidrs()),
            self.set_lasting_rules(datapath),
            self.snat_ports.reserve(&self.kernel, &self.config, &self.config.snat.ports),
            self.verify_neighbours(),
        ];
        let failures = steps.into_iter().filter_map(Result::err);
        self.notices.set(Topic::Kernel, failures.filter(|error| !error.is_link_gone()));
        let HostFacts { listening, listened, vacant, .. } = std::mem::take(&mut self.facts);
        self.facts = HostFacts { listening, listened, vacant, ..HostFacts::new(&self.config, &self.network.spec) };
        self.pace.catch_up(started.elapsed());
    }

    /// Brings new blocks into the rules that outlast the process.
    pub fn follow_blocks(&self, datapath: &mut Datapath) {
        if datapath.take_blocks_changed() {
            // A failure here is met again, and reported, by the next reconciliation.
            self.set_lasting_rules(datapath).ok();
        }
    }

    fn set_lasting_rules(&self, datapath: &Datapath) -> Result<(), KernelError> {
        let (hooked, links) = (self.links.attached(), self.network.spec.links.iter().map(|link| link.index));
        let is_left_alone =
            |link: &u32| self.network.details[link].is_enabled && self.links.modes.wanted.of(*link).is_none();
        self.kernel.set_lasting_rules(LastingRules {
            snat_ports: self.config.snat.ports.clone(),
            settled: links.filter(is_left_alone).chain(hooked.clone()).collect(),
            hooked,
            confined: Confinement::new(&self.policy, datapath.blocks()),
            routed_from: self.may_route_by_kernel().then_some(self.host_port().kernel_end),
        })
    }

    /// DPDK announces no change of a link, so call this at every tick.
    pub fn follow_devices(&mut self, datapath: &mut Datapath) {
        if self.devices.follow(&self.config, (&self.kernel, &self.network, &self.links), datapath) {
            self.notices.set(Topic::Links, self.interfaces(datapath).warnings());
        }
    }

    /// Works out the policy and the links' modes, and gives them to the datapath for its next tables.
    ///
    /// Returns the warnings about the policy.
    pub fn compile(&mut self, planner: &Planner, datapath: &mut Datapath) -> Vec<String> {
        self.lost_routes.follow(&self.config, &self.network, Instant::now());
        self.network.spec.lost_routes = self.lost_routes.lost(self.monitor.mirror());
        let (policy, warnings) = plan::policy(&self.config, &self.network.spec, planner);
        self.policy = policy;
        self.links.modes.choose(&self.config, &self.network);
        datapath.set_host(&self.network, &self.policy, &self.links.modes.wanted);
        datapath.set_routes(self.take_routes());
        warnings
    }

    /// The policy that there would be under another config.
    pub fn policy_under(&self, config: &Config, planner: &Planner) -> PolicySpec {
        plan::policy(config, &self.network.spec, planner).0
    }

    fn refresh_links(&mut self) -> Result<(), KernelError> {
        self.links.ensure_host_port(&self.kernel)?;
        self.read_network()
    }

    /// The links come first, so that the routes that went with one are seen to be gone.
    fn read_network(&mut self) -> Result<(), KernelError> {
        let read = self.kernel.refresh_links(&mut self.network);
        self.monitor.catch_up();
        self.network.set_routes(self.monitor.mirror());
        read
    }

    /// Lets the host reach ClusterIPs with no default route.
    fn route_service_range(&mut self, ranges: &[IpNet]) -> Result<(), KernelError> {
        let listed = self.policy.interfaces.iter().filter_map(|interface| self.network.link(interface.link));
        let mtu = listed.map(|link| link.mtu).max().unwrap_or(USUAL_MTU).max(LEAST_MTU);
        let wanted = (self.host_port(), ranges.to_vec(), mtu);
        let changed = self.kernel.set_service_routes(wanted.0, ranges, mtu, &self.network.spec.routes)?;
        if self.service_routes.replace(wanted.clone()) == Some(wanted) && changed {
            self.notices.note_repair(format!("a route into {} was removed, and has been put back", kernel::KERNEL_END));
        }
        Ok(())
    }

    /// The kernel announces no socket, so call this every second.
    pub fn read_sockets(&mut self, datapath: &mut Datapath) -> Result<(), KernelError> {
        if self.snat_ports.search(&self.config, datapath) {
            // A failure here is met again, and reported, by the next reconciliation.
            self.snat_ports.reserve(&self.kernel, &self.config, &self.config.snat.ports).ok();
        }
        let current = self.kernel.host_sockets()?;
        self.facts.listened = self.listeners.follow([&self.facts.listening, &current], Instant::now());
        self.facts.listening = current;
        let privileged =
            self.facts.listening.iter().map(|it| it.address.port()).filter(|&port| port < FIRST_UNPRIVILEGED);
        datapath.set_host_ports(&Vec::from_iter(
            privileged.chain(self.kernel.ports_in_use(self.config.snat.ports.clone())?),
        ));
        Ok(())
    }

    /// The workers' packets on the XDP and DPDK links bypass the kernel, which would leave their neighbours stale.
    ///
    /// A verified entry is never freed, and the kernel's table is small. So among many neighbours only the routers are
    /// verified. The kernel then frees the others once they are stale, and resolves them again for the next packet.
    fn verify_neighbours(&self) -> Result<(), KernelError> {
        let (links, spec) = (self.links.modes.wanted.with(LinkMode::is_direct), &self.network.spec);
        if links.is_empty() {
            return Ok(());
        }
        let are_few = spec.neighbours.iter().filter(|it| links.contains(&it.link)).count() <= MOST_VERIFIED;
        let hops = spec.routes.iter().flat_map(|route| &route.next_hops);
        let routers = BTreeSet::from_iter(hops.filter_map(|next| Some((next.link, next.gateway?))));
        self.kernel
            .refresh_stale(|link, address| links.contains(&link) && (are_few || routers.contains(&(link, address))))
    }

    /// Asks for the neighbours that the Services need, or whose addresses they might take. Call it once a second.
    pub fn ask_neighbours(&mut self, builder: &TablesBuilder) {
        self.facts.vacant = self.vacancies.follow(&self.kernel, &self.network, &self.facts, builder);
        self.resolve_direct_neighbours(builder.services(), builder.tables());
    }

    /// Direct server return addresses a neighbour that the packet does not name, so the kernel cannot be left to find it.
    pub fn resolve_direct_neighbours<'a>(
        &self,
        services: impl IntoIterator<Item = &'a Arc<ServiceSpec>>,
        tables: &Tables,
    ) {
        let direct = services.into_iter().filter(|service| service.forwarding == Some(Forwarding::Dsr));
        let backends = direct.flat_map(|service| &service.ports).flat_map(|port| &port.backends);
        self.resolve(backends.filter_map(|it| tables.direct_neighbour(it.address.ip(), it.node_address)).collect());
    }

    /// Has the kernel find the MACs of these neighbours, each with its link, and keep them fresh.
    pub fn resolve(&self, wanted: BTreeSet<(u32, IpAddr)>) {
        let mut cold = wanted.clone();
        self.network.spec.neighbours.iter().for_each(|known| _ = cold.remove(&(known.link, known.address)));
        // One that cannot be asked shows as `no-neighbour` drops, and is asked again in a second.
        cold.into_iter().for_each(|(link, address)| _ = self.kernel.resolve(link, address));
        if !wanted.is_empty() {
            self.kernel.refresh_stale(|link, address| wanted.contains(&(link, address))).ok();
        }
    }

    /// Fails if a reloaded config cannot be served here. Otherwise its SNAT ports are reserved.
    pub fn prepare_for(&mut self, new: &Config) -> Result<(), GatewayError> {
        check(new, &self.network)?;
        if new.snat.ports != self.config.snat.ports {
            self.snat_ports.leave(self.config.snat.ports.clone());
            self.snat_ports.reserve(&self.kernel, &self.config, &new.snat.ports)?;
        }
        Ok(())
    }

    /// Takes a reloaded config, which holds from the next reconciliation.
    pub fn set_config(&mut self, config: &Config) {
        self.config = config.clone();
        self.links.modes.forget_refusals();
    }
}

fn check(config: &Config, network: &HostNetwork) -> Result<(), GatewayError> {
    check_build(config)?;
    let links =
        network.spec.links.iter().filter(|link| link.kind != LinkKind::Loopback && !kernel::is_own_link(&link.name));
    if config.devices().next().is_none() && !links.clone().any(|link| config.interface(&link.name).is_some()) {
        let quoted = |names: Vec<&String>| names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
        let present = quoted(links.map(|link| &link.name).take(16).collect());
        return Err(GatewayError::NoInterface {
            listed: quoted(config.interfaces.iter().map(|interface| &interface.name).collect()),
            present: if present.is_empty() { "only loopback".into() } else { present },
        });
    }
    Ok(())
}
