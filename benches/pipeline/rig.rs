//! A pipeline on a bench. It times what a worker does with a batch, as `dpctl replay` does, and leaves the frames' making out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use causeway_dataplane::*;
use causeway_runtime::Mapping;

use crate::workload::{Kind, PODS, WAN, Workload, mix, write_frame};

/// Packets in one timed slice: a few milliseconds, short enough to fall between the machine's other work.
pub const SLICE: u32 = 1 << 17;

/// Each link's frames start on their own cache line, as they do in a ring.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Buffer([u8; 64]);

/// Zeroed memory on huge pages, faulted in.
pub fn memory(bytes: usize) -> std::io::Result<Mapping> {
    let mapping = Mapping::anonymous(bytes)?;
    mapping.words().iter().step_by(512).for_each(|word| word.store(0, Ordering::SeqCst));
    Ok(mapping)
}

/// As `memory`, on the ordinary pages that a BPF map has.
#[expect(unsafe_code)]
fn small_pages(bytes: usize) -> std::io::Result<Mapping> {
    let mapping = Mapping::anonymous(bytes)?;
    // SAFETY: the range is the mapping, whose content this advice does not change.
    unsafe { libc::madvise(mapping.words().as_ptr().cast_mut().cast(), bytes, libc::MADV_NOHUGEPAGE) };
    mapping.words().iter().step_by(512).for_each(|word| word.store(0, Ordering::SeqCst));
    Ok(mapping)
}

/// How the frames and the table lie in memory.
#[derive(Clone, Copy)]
pub struct Setting {
    pub batch: usize,
    /// From the start of one frame to that of the next, in bytes.
    pub spacing: usize,
    pub has_huge_index: bool,
    pub has_huge_records: bool,
}

impl Setting {
    pub const REPLAY: Self = Self { batch: MAX_BATCH, spacing: 64, has_huge_index: true, has_huge_records: true };
}

/// One packet: its ends, what it is, and the link that it comes in on.
pub type Packet = ((SocketAddr, SocketAddr), Kind, u32);

pub struct Rig {
    pub workload: Workload,
    pub table: Arc<FlowTable>,
    pub tables: Tables,
    pub clock: Duration,
    pipeline: Pipeline,
    setting: Setting,
    buffers: Vec<Buffer>,
    random: u64,
}

impl Rig {
    /// Also gives the builder of its tables, for changing them.
    pub fn new(workload: Workload, max_flows: u32) -> (Self, TablesBuilder) {
        Self::with(Setting::REPLAY, workload, max_flows)
    }

    pub fn with(setting: Setting, workload: Workload, max_flows: u32) -> (Self, TablesBuilder) {
        let size = TableSize::new(max_flows as usize);
        let pages = |are_huge| if are_huge { memory } else { small_pages };
        let mut storage = Storage::allocate(size, pages(setting.has_huge_records)).expect("memory for the flow table");
        storage.index = Box::new(pages(setting.has_huge_index)(size.index * TableSize::LINE_BYTES).expect("an index"));
        let table = Arc::new(FlowTable::new(size, HashKey::fixed(), storage));
        let (network, policy) = workload.network();
        table.count_clients(&policy.limits, memory).expect("memory for the counts");
        if workload.is_logged {
            table
                .set_tallies(Box::new(memory(8 * layout::TALLY_WORDS * size.records).expect("memory for the tallies")));
            table.keep_tallies(true);
        }
        let mut builder = TablesBuilder::new(Vec::new());
        if workload.is_replicated {
            Replicator::new(&table);
            builder.set_fleet(Some(FleetSpec { share: Some(0), ..FleetSpec::default() }));
        }
        builder.change_names(&workload.names());
        builder.set_host(&network, &policy, &Wiring::default());
        builder.set_routing(causeway_dataplane::Routing::plain(&network), &[]);
        let services = (0..workload.services).map(|n| workload.service(n, 0..workload.backends));
        builder.set_services(services.map(|service| (service.name.clone(), Some(service))));
        builder.set_readiness(Readiness::Synced);
        (Self::on(setting, workload, table, builder.tables().clone()), builder)
    }

    fn on(setting: Setting, workload: Workload, table: Arc<FlowTable>, tables: Tables) -> Self {
        let (pipeline, buffers) =
            (Pipeline::new(table.clone()), vec![Buffer([0; 64]); setting.batch * setting.spacing / 64]);
        Self { workload, table, tables, clock: Duration::from_secs(1000), pipeline, setting, buffers, random: 0 }
    }

    /// Another worker on the same table.
    pub fn second_worker(&self) -> Self {
        Self {
            clock: self.clock,
            random: 1 << 40,
            ..Self::on(self.setting, self.workload, self.table.clone(), self.tables.clone())
        }
    }

    pub fn tally(&self) -> Tally {
        self.pipeline.counters().total()
    }

    /// Runs `count` packets, shows each frame that results to `left`, and returns the nanoseconds per packet.
    pub fn run(&mut self, count: u32, mut packet: impl FnMut(u32) -> Packet, mut left: impl FnMut(&Frame<'_>)) -> f64 {
        let (now, mut timed) = (Tick::at(self.clock), Duration::ZERO);
        for first in (0..count).step_by(self.setting.batch) {
            let mut frames: Vec<_> = (self.buffers.iter_mut().step_by(self.setting.spacing / 64).zip(first..count))
                .map(|(Buffer(bytes), n)| {
                    let (ends, kind, link) = packet(n);
                    let len = write_frame(bytes, ends, kind);
                    Frame::new(&mut bytes[..len], self.tables.wire_arrival(link))
                })
                .collect();
            let started = Instant::now();
            self.pipeline.run(&self.tables, now, &mut frames);
            self.pipeline.counters().record(&frames);
            timed += started.elapsed();
            frames.iter().for_each(&mut left);
        }
        timed.as_nanos() as f64 / f64::from(count)
    }

    /// As `run`, for packets that must all be forwarded.
    pub fn forward(&mut self, count: u32, packet: impl FnMut(u32) -> Packet) -> f64 {
        self.run(count, packet, |frame| assert_eq!(frame.outcome.verdict(), Verdict::Forwarded))
    }

    /// Sends the first packet of each flow in `flows`, and returns the nanoseconds per flow and the ends of their replies.
    pub fn open(&mut self, flows: std::ops::Range<u32>, kind: Kind) -> (f64, Vec<(SocketAddr, SocketAddr)>) {
        let (workload, mut replies) = (self.workload, Vec::with_capacity(flows.len()));
        let nanos = self.run(
            flows.len() as u32,
            |n| (workload.ends(flows.start + n), kind, WAN),
            |frame| {
                assert_eq!(frame.outcome.verdict(), Verdict::Forwarded);
                replies.extend(inspect(frame.bytes).map(|sent| (sent.destination, sent.source)));
            },
        );
        (nanos, replies)
    }

    /// Opens all the workload's flows, answers each, and has the client confirm. Returns the ends of the replies.
    pub fn establish(&mut self, [first, answer, confirm]: [Kind; 3]) -> Vec<(SocketAddr, SocketAddr)> {
        let workload = self.workload;
        let (_, replies) = self.open(0..workload.flows, first);
        self.forward(workload.flows, |n| (replies[n as usize], answer, PODS));
        self.forward(workload.flows, |n| (workload.ends(n), confirm, WAN));
        replies
    }

    /// One slice of packets, each for a flow taken at random.
    pub fn slice(&mut self, mut packet: impl FnMut(u32) -> Packet) -> f64 {
        let (flows, start) = (u64::from(self.workload.flows), self.random);
        self.random += u64::from(SLICE);
        self.forward(SLICE, |n| packet((mix(start + u64::from(n)) % flows) as u32))
    }

    /// One slice of UDP requests.
    pub fn requests(&mut self) -> f64 {
        let workload = self.workload;
        self.slice(|flow| (workload.ends(flow), Kind::Udp, WAN))
    }
}
