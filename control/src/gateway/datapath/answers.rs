//! What `dpctl` and the metrics are told.

use ahash::AHashMap;
use causeway_dataplane::spec::LinkSpec;
use causeway_dataplane::{CarriedCounts, Consult, LinkId};
use causeway_runtime::worker;

use super::{Datapath, busiest, stats, streams};
use crate::api::{self, Call, ExplainRequest, FlowQuery, Reply, SampleQuery};
use crate::kernel::{self, HostPort};

impl Datapath {
    pub fn worker_count(&self) -> usize {
        self.workers.counters().len()
    }

    /// Whether the programs forward open flows.
    pub fn has_kernel_path(&self) -> bool {
        self.carrying.is_some()
    }

    fn carried_counts(&self) -> Option<&CarriedCounts> {
        self.carrying.as_ref().map(|carrying| &*carrying.path.counts)
    }

    pub fn flow_count(&self) -> usize {
        self.flows.table().len()
    }

    /// How many flows were taken over from the last run.
    pub fn flows_restored(&self) -> usize {
        self.flows_restored
    }

    /// The parts of the stats that the workers, the programs and the flow table know.
    pub fn worker_stats(&mut self) -> api::Stats {
        let (flows, flows_evicted) = (self.flow_count() as u64, self.flows.table().evicted());
        api::Stats {
            flows,
            flows_evicted,
            samples_lost: self.taps.lost(),
            ..stats::of_all(
                &self.workers.reports(),
                self.carried_counts().map(CarriedCounts::total).unwrap_or_default(),
            )
        }
    }

    /// The host's own traffic, and the losses of the host port, stand last, under the host port's name.
    pub fn link_stats<'a>(
        &self,
        links: impl Iterator<Item = &'a LinkSpec>,
        port: HostPort,
    ) -> Vec<api::InterfaceStats> {
        let ids: AHashMap<_, _> = self.tables().links().map(|(id, _, index)| (index, id)).collect();
        let of = |name: &str, id, index| stats::of_link(&self.workers, self.carried_counts(), name, id, index);
        let of_link = |link: &LinkSpec| Some(of(&link.name, *ids.get(&link.index)?, link.index));
        let mut host = of(kernel::KERNEL_END, LinkId::HOST, port.worker_end);
        host.kernel_drops.no_socket = self.steering.sockets.unserved();
        host.kernel_drops.shed = self.steering.sockets.shed();
        host.kernel_drops.invalid += self.steering.sockets.uncarried();
        links.filter_map(of_link).chain([host]).collect()
    }

    pub fn explain(&self, request: &ExplainRequest, consult: Consult<'_>) -> Reply {
        let answer = request.answer(&self.builder, self.flows.table(), worker::now(), consult);
        Reply::of(answer, Reply::Explanation)
    }

    /// Answers with `stats`, once each Service's open flows are counted.
    pub fn send_stats(&self, stats: api::Stats, call: Call) {
        streams::send_stats(stats, self.flows.table().clone(), self.published.current(), call);
    }

    pub fn send_busiest_clients(&self, count: usize, call: Call) {
        busiest::send(count, self.flows.table().clone(), self.published.current(), call);
    }

    pub fn send_flows(&self, query: FlowQuery, call: Call) {
        let FlowQuery { filter, delete } = query;
        streams::send_flows(
            move |_, flow| flow.matches(&filter).then_some(flow),
            delete,
            self.flows.table().clone(),
            &self.published,
            call,
        );
    }

    pub fn send_samples(&mut self, query: SampleQuery, call: Call) {
        let carried = self.carrying.as_ref().map(|carrying| &carrying.path.samples);
        self.taps.send_samples(query, &mut self.workers, carried, &self.published, call);
    }
}
