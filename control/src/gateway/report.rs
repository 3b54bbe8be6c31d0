//! Answers the control socket's requests from what the gateway knows.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use causeway_dataplane::spec::{LinkSpec, ServiceName, ServiceSpec};
use causeway_dataplane::{DropReason, LinkId, Tally, Traffic};
use causeway_runtime::worker::{self, WorkerReport};

use super::links::Role;
use super::{Gateway, Topic};
use crate::api::{self, Attachment, Call, Reply, Request};
use crate::config::name_matches;
use crate::kernel;
use crate::plan::ServiceInfo;

fn counters(tally: &Tally) -> api::Counters {
    let Tally { bytes, forwarded, passed, answered, .. } = *tally;
    api::Counters { packets: tally.packets(), bytes, forwarded, passed, answered, dropped: tally.dropped() }
}

fn by_reason(drops: &[u64]) -> BTreeMap<String, u64> {
    let seen = DropReason::ALL.iter().zip(drops).filter(|(_, count)| **count > 0);
    seen.map(|(reason, &count)| (reason.name().to_owned(), count)).collect()
}

fn probe_result(info: &ServiceInfo, address: SocketAddr) -> Option<api::Probe> {
    let (_, failure) = &info.probes[info.probes.binary_search_by_key(&address, |(probe, _)| probe.address).ok()?];
    Some(api::Probe { healthy: failure.is_none(), error: failure.clone() })
}

impl Gateway {
    pub(super) fn answer(&mut self, call: Call) {
        let reply = match &call.request {
            Request::Status => Reply::Status(Box::new(self.status())),
            Request::Stats => return self.send_stats(call),
            Request::Services(name) => {
                let services = self.services(name.as_ref());
                return self.send_services(services, call);
            }
            Request::Flows(query) => return self.send_flows(query.clone(), call),
            Request::Samples(query) => return self.send_samples(query.clone(), call),
            Request::Explain(request) => {
                let answer =
                    request.answer(&self.builder, &self.policy.node_ports.addresses, self.flows.table(), worker::now());
                answer.map_or_else(|error| Reply::Error(error.to_string()), Reply::Explanation)
            }
            &Request::Drain(draining) => self.drain(draining),
        };
        call.answer(reply);
    }

    /// Draining outlasts a restart, since maintenance is what it is for.
    fn drain(&mut self, draining: bool) -> Reply {
        if std::mem::replace(&mut self.draining, draining) != draining {
            tracing::info!("{}", if draining { "draining" } else { "no longer draining" });
        }
        self.store_marks();
        self.update_health();
        self.update_fleet();
        Reply::Status(Box::new(self.status()))
    }

    fn status(&self) -> api::Status {
        let general = self
            .notices
            .lines(|topic| !topic.is_fault())
            .map(|line| api::Warning { service: None, message: line.clone() });
        let of_services = self.planner.services().into_iter().flat_map(|info| {
            info.warnings.into_iter().map(move |message| api::Warning { service: Some(info.name.clone()), message })
        });
        let ports = || self.builder.services().flat_map(|service| &service.ports);
        let repairs = self
            .links
            .repairs
            .iter()
            .map(|(at, message)| api::Repair { seconds_ago: at.elapsed().as_secs(), message: message.clone() });
        api::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            node_name: self.planner.node_name().into(),
            pid: std::process::id(),
            uptime_seconds: self.started.elapsed().as_secs(),
            config_path: self.config_path.display().to_string(),
            ready: self.is_ready(),
            draining: self.draining,
            drain_error: self.notices.lines(|topic| topic == Topic::Drain).next().cloned(),
            announcer: self.fleet.announcer(&self.config.node_name),
            faults: self.notices.lines(Topic::is_fault).cloned().collect(),
            unapplied: self.notices.lines(Topic::is_unapplied).count(),
            reload_error: self.reload_error.clone(),
            restart_needed: self.restart_needed.iter().map(|&key| key.to_owned()).collect(),
            sources: self.source_statuses(),
            interfaces: self.interface_statuses(),
            workers: self.workers.counters().len(),
            services: self.builder.services().count(),
            backends: ports().map(|port| port.backends.len()).sum(),
            flows: self.flows.table().len() as u64,
            max_flows: self.config.conntrack.max_flows.into(),
            flows_restored: self.flows_restored as u64,
            warnings: general.chain(self.health_check_failures.borrow().iter().cloned()).chain(of_services).collect(),
            repairs: repairs.collect(),
            repairs_total: self.links.repairs_total,
            log_lines_lost: self.upkeep.log_lines_lost,
        }
    }

    fn source_statuses(&self) -> Vec<api::SourceStatus> {
        let status = self.sources.status();
        let api = status.api.map(|api| api::SourceStatus {
            name: "api".into(),
            synced: self.planner.is_synced(),
            error: api.last_error,
        });
        let broken: Vec<_> = status.broken_files.iter().map(ToString::to_string).collect();
        let error = (!broken.is_empty()).then(|| broken.join("; "));
        let manifests = api::SourceStatus { name: "manifests".into(), synced: self.manifests_read, error };
        api.into_iter().chain((!self.config.manifests.is_empty()).then_some(manifests)).collect()
    }

    /// The listed links, and the unlisted ones that are served.
    fn shown_links(&self) -> impl Iterator<Item = &LinkSpec> {
        let is_shown = |link: &&LinkSpec| {
            let is_served = self.links.role(link.index) == Some(Role::Tc) || self.links.has_failed(link.index);
            self.config.interface(&link.name).is_some() || is_served && !kernel::is_own_link(&link.name)
        };
        self.network.spec.links.iter().filter(is_shown)
    }

    fn interface_statuses(&self) -> Vec<api::InterfaceStatus> {
        let present = self.shown_links().map(|link| {
            let sockets = self.workers.link(link.index);
            let role = self.links.role(link.index).filter(|role| !matches!(role, Role::Port(_) | Role::Shaper));
            api::InterfaceStatus {
                name: link.name.clone(),
                scheme: self.config.interface(&link.name).map(|interface| interface.scheme),
                attachment: match role {
                    Some(Role::Xdp(_)) if sockets.is_zero_copy => Attachment::XdpZeroCopy,
                    Some(Role::Xdp(_)) => Attachment::XdpCopy,
                    None => Attachment::Failed,
                    Some(_) => Attachment::Tc,
                },
                up: link.up,
                queues: sockets.queues,
                mtu: link.mtu,
                reason: role.map(|_| self.links.reason(&self.config, &self.network, &self.workers, link)),
                note: self.links.note(&self.config, &self.network, &self.workers, link),
            }
        });
        // A pattern also matches the ports of a bridge, which are served through it.
        let present = present.filter(|status| status.attachment != Attachment::Failed || status.note.is_some());
        let is_absent = |pattern: &str| !self.network.spec.links.iter().any(|link| name_matches(pattern, &link.name));
        let absent = self.config.interfaces.iter().filter(|interface| is_absent(&interface.name)).map(|interface| {
            api::InterfaceStatus {
                name: interface.name.clone(),
                scheme: Some(interface.scheme),
                attachment: Attachment::Absent,
                up: false,
                queues: 0,
                mtu: 0,
                reason: None,
                note: None,
            }
        });
        present.chain(absent).collect()
    }

    fn services(&self, name: Option<&ServiceName>) -> Vec<api::Service> {
        let infos =
            name.map_or_else(|| self.planner.services(), |name| self.planner.service(name).into_iter().collect());
        let describe = |info: ServiceInfo| {
            let probe = |address| probe_result(&info, address);
            let unserved = || ServiceSpec::without_ports(info.name.clone()).into();
            let mut service =
                api::Service::new(&info.spec.clone().unwrap_or_else(unserved), info.warnings.clone(), probe);
            for &(port, address) in &info.left_out {
                let backend =
                    api::Backend { address, in_cluster_set: false, in_local_set: false, probe: probe(address) };
                service.ports[port].backends.push(backend);
            }
            service
        };
        infos.into_iter().map(describe).collect()
    }

    /// Everything but the Services' open flows, which take a walk through the table.
    pub(super) fn stats(&mut self) -> api::Stats {
        let reports = self.workers.reports();
        let tallies: Vec<Tally> = reports.iter().map(|report| report.counters.total()).collect();
        let mut total = Tally::default();
        tallies.iter().for_each(|&tally| total += tally);
        let latency = reports.iter().map(|report| report.latency.clone()).reduce(|sum, more| sum + more);
        let worker = |(id, (report, tally)): (usize, (&WorkerReport, &Tally))| api::WorkerStats {
            id,
            core: Some(report.core),
            counters: counters(tally),
            drops: by_reason(&tally.drops),
            flows_created: tally.flows_created,
            batches: report.batches,
            busy_seconds: report.busy.as_secs_f64(),
            latency: (&report.latency).into(),
        };
        api::Stats {
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            total: counters(&total),
            drops: by_reason(&total.drops),
            flows: self.flows.table().len() as u64,
            max_flows: self.config.conntrack.max_flows.into(),
            flows_created: total.flows_created,
            flows_evicted: self.flows.table().evicted(),
            free_frames: reports.iter().map(|report| report.free_frames as u64).sum(),
            total_frames: reports.iter().map(|report| report.total_frames as u64).sum(),
            samples_lost: self.taps.lost(),
            latency: latency.as_ref().map(Into::into).unwrap_or_default(),
            workers: reports.iter().zip(&tallies).enumerate().map(worker).collect(),
            interfaces: self.interface_stats(&reports),
            services: self.builder.services().filter_map(|service| self.service_stats(&service.name)).collect(),
        }
    }

    /// The host's own traffic, and the losses of the host port, stand under the host port's name.
    fn interface_stats(&self, reports: &[WorkerReport]) -> Vec<api::InterfaceStats> {
        let ids: BTreeMap<u32, LinkId> = self.builder.tables().links().map(|(id, _, index)| (index, id)).collect();
        let served =
            self.shown_links().filter(|link| matches!(self.links.role(link.index), Some(Role::Xdp(_) | Role::Tc)));
        let links = served.filter_map(|link| Some((link.name.as_str(), *ids.get(&link.index)?, link.index, [0; 2])));
        let host = (
            kernel::KERNEL_END,
            LinkId::HOST,
            self.links.host_port.worker_end,
            [self.steering.sockets.unserved(), self.steering.sockets.uncarried()],
        );
        let stats = |(name, id, index, [no_socket, uncarried]): (&str, LinkId, u32, [u64; 2])| {
            let (mut tally, lost) = (Tally::default(), self.workers.link(index).drops);
            reports.iter().for_each(|report| tally += report.counters.link(id));
            api::InterfaceStats {
                name: name.to_owned(),
                rx_packets: tally.packets(),
                rx_bytes: tally.bytes,
                tx_packets: tally.sent_packets,
                tx_bytes: tally.sent_bytes,
                dropped: tally.dropped(),
                drops: by_reason(&tally.drops),
                flows_created: tally.flows_created,
                kernel_drops: api::KernelDrops {
                    ring_full: lost.ring_full,
                    no_frame: lost.no_frame,
                    no_socket,
                    invalid: lost.invalid + uncarried,
                },
            }
        };
        links.chain([host]).map(stats).collect()
    }

    fn service_stats(&self, name: &ServiceName) -> Option<api::ServiceStats> {
        let (totals, info) = (self.builder.service_totals(name)?, self.planner.service(name)?);
        // A backend may serve several ports, and one that fails its probe has no counts left.
        let mut backends: BTreeMap<SocketAddr, Traffic> =
            info.probes.iter().map(|(probe, _)| (probe.address, Traffic::default())).collect();
        for backend in totals.backends.iter().filter(|backend| backend.traffic != Traffic::default()) {
            *backends.entry(backend.address).or_default() += backend.traffic;
        }
        let backend = |(address, traffic): (SocketAddr, Traffic)| api::BackendStats {
            address,
            packets: traffic.packets.iter().sum(),
            bytes: traffic.bytes.iter().sum(),
            flows_created: traffic.flows_created,
            probe_healthy: probe_result(&info, address).map(|probe| probe.healthy),
        };
        Some(api::ServiceStats {
            name: name.clone(),
            packets: totals.traffic.packets.iter().sum(),
            bytes: totals.traffic.bytes.iter().sum(),
            flows: 0,
            flows_created: totals.traffic.flows_created,
            dropped: totals.drops.iter().sum(),
            drops: by_reason(&totals.drops),
            backends: backends.into_iter().map(backend).collect(),
        })
    }
}
