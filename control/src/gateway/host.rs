//! Follows the kernel and the config into the tables, the steering maps and the hooks.

use std::time::Instant;

use super::{Gateway, GatewayError, Topic};
use crate::config::Config;
use crate::kernel::{self, Changes, KernelError};
use crate::plan::{self, HostFacts};

/// The MTU of the service routes while no listed interface exists, and the least that IPv6 allows.
const USUAL_MTU: u32 = 1500;
const LEAST_MTU: u32 = 1280;

impl Gateway {
    pub(super) fn follow_kernel(&mut self, changes: Changes) {
        if changes.rules {
            self.check_host_policy();
        }
        if changes.links || changes.addresses || changes.routes || changes.tc {
            self.reconcile();
        } else if changes.neighbours {
            self.follow_neighbours();
        }
    }

    fn follow_neighbours(&mut self) {
        let wiring = self.links.wiring();
        // A failure here is met again, and reported, by the next full reconciliation.
        if self.kernel.refresh_neighbours(&mut self.network).unwrap_or(false) {
            self.builder.set_host(&self.network.spec, &self.policy, &wiring);
            self.publish();
        }
        self.kernel.refresh_stale(&wiring.direct).ok();
        if self.links.has_newcomer_ready(&self.network) {
            self.reconcile();
        }
    }

    /// A rule or an IPsec policy that appears later stops all our traffic, which might otherwise leave in the clear.
    fn check_host_policy(&mut self) {
        let conflicts = self
            .kernel
            .policy_conflicts(&self.config.routing.ignore_rules)
            .unwrap_or_else(|error| vec![error.to_string()]);
        self.builder.set_halted(!conflicts.is_empty());
        self.notices.set(Topic::HostPolicy, conflicts);
        self.publish();
    }

    /// Reads the kernel afresh, and makes everything of ours agree with it and with the config.
    pub(super) fn reconcile(&mut self) {
        let mut faults = Vec::new();
        let mut attempt = |step: Result<(), GatewayError>| faults.extend(step.err().map(|error| error.to_string()));
        attempt(self.links.ensure_host_port(&self.kernel));
        attempt(self.kernel.refresh_links(&mut self.network).map(drop).map_err(Into::into));
        attempt(self.kernel.refresh_neighbours(&mut self.network).map(drop).map_err(Into::into));
        loop {
            self.compile_host();
            self.publish();
            if !self.links.reconcile(&self.config, (&self.kernel, &self.network), &self.steering, &mut self.workers) {
                break;
            }
        }
        self.retry_steering();
        let [vital, lesser] = [true, false].map(|is_vital| self.links.failures(&self.config, &self.network, is_vital));
        faults.extend(vital);
        self.notices.set(Topic::Hooks, faults);
        self.notices.set(Topic::LesserHooks, lesser);
        let served = self.network.spec.links.iter().filter(|link| !self.links.has_failed(link.index));
        let notes = served.filter_map(|link| self.links.note(&self.config, &self.network, &self.workers, link));
        self.notices.set(Topic::Links, notes.collect::<Vec<_>>());

        let steps = [
            self.route_service_range(),
            self.kernel.hold_back_resets(self.config.snat.ports.clone(), &self.links.attached()),
            self.reserve_ports(self.config.snat.ports.clone()),
            self.kernel.refresh_stale(&self.links.wiring().direct).map(drop),
        ];
        self.notices
            .set(Topic::Kernel, steps.into_iter().filter_map(Result::err).filter(|error| !error.is_link_gone()));
        self.facts = HostFacts {
            listening: std::mem::take(&mut self.facts.listening),
            listened: std::mem::take(&mut self.facts.listened),
            vacant: std::mem::take(&mut self.facts.vacant),
            ..HostFacts::new(&self.config, &self.network.spec)
        };
        self.tell_planner_about_host();
        let addresses = &self.policy.node_ports.addresses;
        self.health_checks
            .send_if_modified(|checks| std::mem::replace(&mut checks.addresses, addresses.clone()) != *addresses);
        self.notices.set(Topic::Policy, std::mem::take(&mut self.policy_warnings));
        self.fleet.is_stale = true;
    }

    /// Puts the network and the policy into the steering maps and the next tables.
    pub(super) fn compile_host(&mut self) {
        self.network.spec.lost_routes = self.lost_routes.follow(&self.config, &self.network, Instant::now());
        (self.policy, self.policy_warnings) = plan::policy(&self.config, &self.network.spec, &self.planner);
        self.planner.take_policy_changed();
        self.links.plan(&self.config, &self.network);
        self.builder.set_host(&self.network.spec, &self.policy, &self.links.wiring());
        if self.policy.egress.iter().flat_map(|rule| &rule.from).any(|from| from.addr().is_ipv6()) {
            self.make_room_for_ipv6();
        }
        let (hooked, host_port) = (self.links.hooked(&self.network), self.links.host_port.kernel_end);
        self.steering.set_host(&self.network.spec, &self.policy, &hooked, host_port);
    }

    pub(super) fn retry_steering(&mut self) {
        let lines = self.steering.retry().map(|(count, error)| format!("{error} ({count} entries wait to be written)"));
        self.notices.set(Topic::Steering, lines);
    }

    pub(super) fn make_room_for_ipv6(&mut self) {
        self.notices.set(Topic::Ipv6, self.flows.make_room_for_ipv6().err());
    }

    /// Lets the host reach ClusterIPs with no default route.
    fn route_service_range(&mut self) -> Result<(), KernelError> {
        let listed = self.policy.interfaces.iter().filter_map(|interface| self.network.link(interface.link));
        let mtu = listed.map(|link| link.mtu).max().unwrap_or(USUAL_MTU).max(LEAST_MTU);
        let wanted = (self.links.host_port, self.planner.service_cidrs().to_vec(), mtu);
        let changed = self.kernel.set_service_routes(wanted.0, &wanted.1, mtu)?;
        if self.service_routes.replace(wanted.clone()) == Some(wanted) && changed {
            self.links.note_repair(format!("a route into {} was removed, and has been put back", kernel::KERNEL_END));
        }
        Ok(())
    }

    /// The kernel announces no socket, so they are read every second.
    pub(super) fn read_host_sockets(&mut self) -> Result<(), KernelError> {
        if self.find_leftover_ports() {
            // A failure here is met again, and reported, by the next full reconciliation.
            self.reserve_ports(self.config.snat.ports.clone()).ok();
        }
        let current = self.kernel.host_sockets()?.into_iter().map(|socket| (socket.protocol, socket.address)).collect();
        self.facts.listened = self.listeners.follow([&self.facts.listening, &current], Instant::now());
        self.facts.listening = current;
        self.tell_planner_about_host();
        if self.builder.set_host_ports(&self.kernel.ports_in_use(self.config.snat.ports.clone())?) {
            self.publish();
        }
        Ok(())
    }

    pub(super) fn tell_planner_about_host(&mut self) {
        self.facts.api_servers = self.sources.status().api.map(|api| api.addresses).unwrap_or_default();
        self.planner.set_host(self.facts.clone());
    }

    /// Reads the config again. A bad one is refused whole.
    pub(super) fn reload(&mut self) {
        let checked = Config::load(&self.config_path).map_err(|error| error.to_string()).and_then(|config| {
            crate::cluster::manifests::check_paths(&config.manifests).map_err(|error| error.to_string())?;
            super::start::check_host(&config, &self.kernel, &self.network).map_err(|error| error.to_string())?;
            if config.snat.ports != self.config.snat.ports {
                self.leftover_ports.add(self.config.snat.ports.clone());
                self.reserve_ports(config.snat.ports.clone()).map_err(|error| error.to_string())?;
            }
            Ok(config)
        });
        let config = match checked {
            Ok(config) => config,
            Err(error) => return self.refuse_reload(error),
        };
        self.reload_error = None;
        self.restart_needed = config.keys_needing_restart(&self.config);
        self.config = config.reloaded_over(&self.config);
        self.planner.set_config(&self.config);
        self.sources.reconfigure(&self.config);
        self.prober.set_config(self.config.probes);
        self.links.forget_refusals();
        self.workers.retry_zero_copy(&self.steering.sockets);
        self.check_host_policy();
        self.reconcile();
        self.read_host_sockets().ok();
        self.end_refused(|refuser| !refuser.is_closed);
        match self.restart_needed.as_slice() {
            [] => tracing::info!("the config is reloaded"),
            keys => tracing::warn!("the config is reloaded, but for what needs a restart: {}", keys.join(", ")),
        }
    }
}
