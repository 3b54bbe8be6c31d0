//! A gateway wired as a live one is, with a clock that tests move.
//!
//! It has a twin that is given the same frames one at a time, and never takes a shortcut. The two must always agree,
//! so every dialogue also holds the fast path equal to the general one, and a batch equal to its frames.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::conntrack::ArrivalId;
use crate::cpu::Cpu;
use crate::spec::{Mac, ServiceSpec};
use crate::*;

/// How a frame reaches the workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From this interface, by XDP if it has that and else by its ingress hook.
    In(u32),
    /// From the DPDK device of this interface, unseen by any program.
    Device(u32),
    /// It came out of the IPsec tunnel with the second number.
    Decrypted(u32, u32),
    /// The kernel forwarded it from the first interface, and it was about to leave by the second.
    Routed(u32, u32),
    /// The host sent it, and it was about to leave by this interface.
    Host(u32),
    Loopback,
    Capture,
}

/// How a frame leaves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// By AF_XDP, to this MAC.
    Wire(u32, Mac),
    /// The rest are orders to the kernel's end of the host port.
    Out(u32),
    Inject(u32),
    Send(u32, Mac),
    /// For the kernel to route, and perhaps to encrypt.
    Route(u32),
}

/// What became of one frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effect {
    pub verdict: Verdict,
    /// What was sent because of it.
    pub frames: Vec<Vec<u8>>,
    /// For each of those: its link's index, and whether it goes there through the host port.
    out_ports: Vec<(u32, bool)>,
}

impl Effect {
    /// The one packet that was sent, put together again if it left in fragments.
    #[track_caller]
    fn message(&self, verdict: Verdict) -> Message {
        assert_eq!(self.verdict, verdict);
        match &self.frames[..] {
            [whole] => Message::read(whole),
            fragments => Message::read(&join(fragments)),
        }
    }

    #[track_caller]
    pub fn forwarded(&self) -> Message {
        self.message(Verdict::Forwarded)
    }

    #[track_caller]
    pub fn answered(&self) -> Message {
        self.message(Verdict::Answered)
    }

    #[track_caller]
    pub fn passed(&self) -> Message {
        self.message(Verdict::Passed)
    }

    /// Requires silence, for this reason.
    #[track_caller]
    pub fn dropped(&self, reason: DropReason) {
        assert_eq!((self.verdict, self.frames.len()), (Verdict::Dropped(reason), 0));
    }

    /// Requires a drop for want of a route, of which the sender is told.
    #[track_caller]
    pub fn unreachable(&self) {
        assert_eq!(self.message(Verdict::Dropped(DropReason::NoRoute)).kind, Kind::Error(Problem::HostUnreachable));
    }

    #[track_caller]
    pub fn exit(&self) -> Exit {
        let ((link, by_host_port), frame) = (self.out_ports[0], &self.frames[0]);
        let (to, from): (Mac, Mac) = (frame[..6].try_into().unwrap(), frame[6..12].try_into().unwrap());
        assert!(self.frames.iter().all(|other| other[..12] == frame[..12]));
        if !by_host_port {
            assert_eq!(from, link_mac(link));
            return Exit::Wire(link, to);
        }
        assert_eq!((from[0], &from[2..]), (2, &link.to_le_bytes()[..]));
        match from[1] {
            1 => Exit::Out(link),
            2 if to == link_mac(link) => Exit::Inject(link),
            3 => Exit::Send(link, to),
            order if order == crate::layout::ORDER_ROUTE => Exit::Route(link),
            _ => panic!("no such label: {:02x?}", &frame[..12]),
        }
    }
}

/// One pipeline over a flow table, driven as a worker drives it.
pub struct Worker {
    pub table: Arc<FlowTable>,
    pub pipeline: Pipeline,
    takes_shortcuts: bool,
}

impl Worker {
    pub fn new(table: Arc<FlowTable>) -> Self {
        Self { pipeline: Pipeline::new(table.clone()), table, takes_shortcuts: true }
    }

    pub fn run(&mut self, tables: &Tables, now: Tick, batch: &[(Way, Vec<u8>)]) -> Vec<Effect> {
        let mut buffers = batch.to_vec();
        let mut frames: Vec<_> = (buffers.iter_mut())
            .map(|(way, bytes)| {
                let mut arrival = arrive(tables, *way, bytes);
                if !self.takes_shortcuts {
                    arrival.id = ArrivalId::NONE;
                }
                Frame::new(bytes, arrival)
            })
            .collect();
        self.pipeline.run(tables, now, &mut frames);
        self.pipeline.counters().record(&frames);

        let new =
            |frame: &Frame<'_>| Effect { verdict: frame.outcome.verdict(), frames: Vec::new(), out_ports: Vec::new() };
        let mut outcomes: Vec<_> = frames.iter().map(new).collect();
        let in_place = frames
            .iter()
            .enumerate()
            .filter_map(|(at, frame)| frame.outgoing().map(|(out_port, len)| (at, out_port, &frame.bytes[..len])));
        for (at, out_port, bytes) in in_place.chain(self.pipeline.outbox().iter()) {
            outcomes[at].frames.push(bytes.to_vec());
            outcomes[at].out_ports.push((tables.link_index(out_port.link()).unwrap(), out_port.is_host_port()));
        }
        outcomes
    }
}

/// Labels the frame as the steering program would, and has the tables say how it came.
fn arrive(tables: &Tables, way: Way, frame: &mut [u8]) -> Arrival {
    let (hook, ingress, exit) = match way {
        Way::Capture => {
            let ends = inspect(frame).map(|summary| (summary.source.ip(), summary.destination.ip()));
            let arrival = tables.captured_arrival(ends.map(|(source, _)| source));
            return ends.map_or(arrival, |(source, destination)| tables.routed(arrival, source, destination));
        }
        Way::In(link @ (WAN | LAN | PODS)) => return tables.wire_arrival(link),
        Way::Device(link) => return tables.device_arrival(link),
        Way::In(link) => (1, link, 0),
        Way::Decrypted(link, tunnel) => (crate::layout::HOOK_DECRYPTED, link, tunnel),
        Way::Routed(from, to) => (if to == LO { 3 } else { 2 }, from, to),
        Way::Host(to) => (2, 0, to),
        Way::Loopback => (3, 0, LO),
    };
    let label = [&[2, hook][..], &exit.to_le_bytes(), &[2, 0], &ingress.to_le_bytes()].concat();
    frame.iter_mut().zip(label).for_each(|(byte, label)| *byte = label);
    tables.host_port_arrival(frame)
}

pub struct Gateway {
    pub family: Family,
    pub builder: TablesBuilder,
    pub worker: Worker,
    twin: Worker,
    /// As `worker`, with none of the instructions that only some processors have.
    portable: Worker,
    host: Host,
    clock: Duration,
}

/// Runs a dialogue once in each family, each time with a new gateway whose Service web has the backend `A`.
pub fn in_both_families(dialogue: impl Fn(&mut Gateway)) {
    with_room_for(1024, dialogue);
}

pub fn with_room_for(max_flows: usize, dialogue: impl Fn(&mut Gateway)) {
    for family in Family::BOTH {
        println!("in {family:?}");
        dialogue(&mut Gateway::new(family, max_flows));
    }
}

impl Gateway {
    pub fn new(family: Family, max_flows: usize) -> Self {
        let [worker, twin, mut portable] = [(); 3].map(|()| Worker::new(Arc::new(FlowTable::on_heap(max_flows))));
        portable.pipeline.cpu = Cpu::PORTABLE;
        let mut gateway = Self {
            family,
            builder: TablesBuilder::new(vec![worker.pipeline.counters().clone()]),
            worker,
            twin: Worker { takes_shortcuts: false, ..twin },
            portable,
            host: Host::default(),
            clock: Duration::from_secs(1000),
        };
        gateway.configure(|_| {});
        gateway.serve(service(0, &[A]));
        gateway.builder.set_readiness(Readiness::Synced);
        gateway
    }

    /// Keeps only what `adopt` makes of the flow table. Like a new process, the gateway then has no Services.
    pub fn restart(&mut self, adopt: impl Fn(FlowTable) -> FlowTable) {
        for worker in [&mut self.worker, &mut self.twin, &mut self.portable] {
            let Worker { table, pipeline, takes_shortcuts } =
                std::mem::replace(worker, Worker::new(FlowTable::on_heap(1).into()));
            let cpu = pipeline.cpu;
            drop(pipeline);
            *worker = Worker { takes_shortcuts, ..Worker::new(adopt(Arc::into_inner(table).unwrap()).into()) };
            worker.pipeline.cpu = cpu;
        }
        self.builder = TablesBuilder::new(vec![self.worker.pipeline.counters().clone()]);
        self.configure(|_| {});
    }

    pub fn tables(&self) -> &Tables {
        self.builder.tables()
    }

    /// The gateway's own flow table first, and then those that must agree with it.
    pub fn flow_tables(&self) -> [&FlowTable; 3] {
        [&self.worker, &self.twin, &self.portable].map(|worker| &*worker.table)
    }

    pub fn pipelines(&mut self) -> [&mut Pipeline; 3] {
        [&mut self.worker, &mut self.twin, &mut self.portable].map(|worker| &mut worker.pipeline)
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut Host)) {
        let routes = |host: &Host| (host.network.routes.clone(), host.network.lost_routes.clone(), host.rules.clone());
        let (before, ipsec) = (routes(&self.host), self.host.ipsec.clone());
        change(&mut self.host);
        self.builder.set_host(&self.host.network, &self.host.policy, &self.host.wiring);
        self.builder.set_routing(self.host.routing(), &self.host.network.lost_routes);
        self.builder.set_ipsec(&self.host.ipsec);
        for worker in [&self.worker, &self.twin, &self.portable] {
            let Ok(()) = worker.table.count_clients(&self.host.policy.limits, zeros);
        }
        if routes(&self.host) != before || self.host.ipsec != ipsec {
            self.builder.restamp_all();
        }
    }

    pub fn serve(&mut self, spec: ServiceSpec) {
        self.builder.set_services([(spec.name.clone(), Some(Arc::new(spec)))]);
    }

    /// Changes the Service web.
    pub fn edit(&mut self, change: impl FnOnce(&mut ServiceSpec)) {
        let mut spec = ServiceSpec::clone(self.builder.service(&service_name(0)).unwrap());
        change(&mut spec);
        self.serve(spec);
    }

    pub fn backends(&mut self, backends: &[At]) {
        self.edit(|web| set_backends(web, backends, &[]));
    }

    pub fn delete_service(&mut self) {
        self.builder.set_services([(service_name(0), None)]);
    }

    pub fn now(&self) -> Tick {
        Tick::at(self.clock)
    }

    pub fn wait(&mut self, seconds: u32) {
        self.wait_for(Duration::from_secs(seconds.into()));
    }

    pub fn wait_for(&mut self, time: Duration) {
        self.clock += time;
    }

    pub fn sweep(&self) {
        for worker in [&self.worker, &self.twin, &self.portable] {
            worker.table.sweep(0..usize::MAX, self.now(), self.tables().lifetimes(), self.tables().stamps());
        }
    }

    /// The flows that have not expired.
    pub fn flows(&self) -> Vec<PortableFlow> {
        let [flows, twins] = [&self.worker, &self.twin].map(|worker| {
            let mut flows = Vec::new();
            worker.table.visit(0..usize::MAX, self.now(), self.tables().lifetimes(), |flow| {
                flows.push(*flow);
                false
            });
            flows
        });
        assert_eq!(flows, twins, "the fast and the general path left different flows");
        flows
    }

    pub fn delete_flows(&self) {
        for worker in [&self.worker, &self.twin, &self.portable] {
            worker.table.visit(0..usize::MAX, self.now(), self.tables().lifetimes(), |_| true);
        }
    }

    pub fn total(&self) -> Tally {
        let total = self.worker.pipeline.counters().total();
        assert_eq!(total, self.twin.pipeline.counters().total(), "the fast and the general path counted differently");
        total
    }

    pub fn drop_held_fragments(&mut self) {
        self.worker.pipeline.drop_held_fragments();
        self.twin.pipeline.drop_held_fragments();
        self.portable.pipeline.drop_held_fragments();
    }

    /// The way by which an honest sender's packet comes.
    pub fn way_of(&self, message: &Message) -> Way {
        let towards = |address: At| self.tables().links_towards(self.family.ip(*address.ip())).next();
        let is_own = |address: At| self.tables().network.is_local(self.family.ip(*address.ip()).into());
        match (is_own(message.from), towards(message.to)) {
            (false, _) => Way::In(towards(message.from).unwrap_or(WAN)),
            (true, Some(link)) => Way::Host(link),
            (true, None) => Way::Loopback,
        }
    }

    #[track_caller]
    pub fn send(&mut self, message: &Message) -> Effect {
        self.send_by(self.way_of(message), message)
    }

    #[track_caller]
    pub fn send_by(&mut self, way: Way, message: &Message) -> Effect {
        self.send_frame(way, &message.frame(self.family))
    }

    #[track_caller]
    pub fn send_frame(&mut self, way: Way, frame: &[u8]) -> Effect {
        self.batch(&[(way, frame.to_vec())]).remove(0)
    }

    /// Sends the messages as one batch.
    #[track_caller]
    pub fn send_all(&mut self, messages: impl IntoIterator<Item = Message>) -> Vec<Effect> {
        let batch: Vec<_> = messages.into_iter().map(|one| (self.way_of(&one), one.frame(self.family))).collect();
        self.batch(&batch)
    }

    #[track_caller]
    pub fn batch(&mut self, batch: &[(Way, Vec<u8>)]) -> Vec<Effect> {
        let (tables, now) = (self.builder.tables(), self.now());
        let outcomes = self.worker.run(tables, now, batch);
        assert_eq!(outcomes, self.portable.run(tables, now, batch), "the portable build differs");
        for (sent, outcome) in batch.chunks(1).zip(outcomes.chunks(1)) {
            assert_eq!(
                outcome,
                self.twin.run(tables, now, sent),
                "the fast and the general path differ on {sent:02x?}"
            );
        }
        outcomes
    }
}

/// Memory for `Storage::allocate`.
pub fn zeros(bytes: usize) -> Result<Vec<std::sync::atomic::AtomicU64>, std::convert::Infallible> {
    Ok(bytemuck::zeroed_vec(bytes / 8))
}
