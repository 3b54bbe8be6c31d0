//! The worker threads, as the control thread sees them.
//!
//! `thread` is a worker's life, `batch` one trip from a port through the pipeline to other ports, `queues`
//! and `devices` how it gets its ports, and `tap` how samples of its packets get out. Queue `n` of every link belongs to worker `n`
//! modulo their number.

mod batch;
mod devices;
mod queues;
mod tap;
mod thread;

use std::collections::BTreeMap;
use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use causeway_dataplane::{Counters, FlowTable, Holds, Pipeline, Tables, Tick};
use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use hdrhistogram::Histogram;
use nix::time::{ClockId, clock_gettime};

use self::batch::Attached;
use self::devices::Opened;
pub use self::queues::{Carriage, LinkReport, NoZeroCopy, Queues};
use self::queues::{Quarantined, Served};
pub use self::tap::{Sample, Seen, Tap, relay_carried};
use self::thread::{Command, Gauges, Setup};
use crate::Publisher;
use crate::port::{FRAMES, FrameArea, FramePool, FrameSize};
use crate::steering::SteeringError;

/// Latency percentiles rest on the last one to two of these.
const LATENCY_WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("cannot run a worker on CPU {0}; set `workers.cores` to CPUs that this process may use")]
    Core(usize),
    #[error("cannot start a worker: {0}; free some memory, or use fewer `workers.cores`")]
    Start(#[from] io::Error),
    #[error("queue {0} has another AF_XDP socket; stop the program that has it, or set `attach: tc`")]
    Busy(u32),
    #[error(
        "cannot open an AF_XDP socket on queue {0}: {1}; dpd needs CAP_NET_RAW and CAP_IPC_LOCK, or set `attach: tc`"
    )]
    Socket(u32, io::Error),
    #[error("cannot open a packet socket: {0}; dpd needs CAP_NET_RAW, and a kernel with AF_PACKET")]
    PacketSocket(io::Error),
    #[error(transparent)]
    Steering(#[from] SteeringError),
}

fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// The dataplane's time. It counts from boot, so it carries on across restarts.
pub fn now() -> Tick {
    Tick::at(monotonic())
}

/// The CPUs that this process may run on.
pub fn allowed_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect()
}

fn pin_to(core: usize) -> bool {
    core_affinity::set_for_current(core_affinity::CoreId { id: core })
}

fn new_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(1, 10_000_000_000, 2).expect("the bounds are valid")
}

/// How one worker is doing.
pub struct WorkerReport {
    pub core: usize,
    pub counters: Arc<Counters>,
    pub batches: u64,
    pub busy: Duration,
    /// Since it last went round its loop, which it does several times a second even when idle.
    pub silent_for: Duration,
    /// Frames that are free, or waiting to receive.
    pub free_frames: usize,
    pub total_frames: usize,
    /// Nanoseconds from taking a batch off its ring to handing its last frame to the kernel.
    pub latency: Histogram<u64>,
}

struct Handle {
    core: usize,
    area: FrameArea,
    counters: Arc<Counters>,
    gauges: Arc<Gauges>,
    commands: Sender<Command>,
    /// The current window, and the one before.
    latency: [Histogram<u64>; 2],
}

impl Handle {
    fn send(&self, command: Command) {
        // A worker only ends with the process, or when this handle is dropped.
        self.commands.send(command).ok();
        self.gauges.ring_bell();
    }
}

/// The frames of the workers to come, each with its worker's core.
pub struct Frames(Vec<(usize, FramePool)>, FrameSize);

impl Frames {
    /// Takes each core's frames while running on it, since pages come from the NUMA node of whoever touches them first.
    pub fn near(cores: &[usize], size: FrameSize) -> Result<Self, WorkerError> {
        let allocate =
            |core| if pin_to(core) { Ok((core, FramePool::new(size)?)) } else { Err(WorkerError::Core(core)) };
        std::thread::scope(|scope| {
            let threads: Vec<_> = cores.iter().map(|&core| scope.spawn(move || allocate(core))).collect();
            let join = |thread: ScopedJoinHandle<'_, _>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            threads.into_iter().map(join).collect::<Result<_, _>>().map(|pools| Self(pools, size))
        })
    }
}

/// The running workers. They end when this is dropped.
pub struct Workers {
    handles: Vec<Handle>,
    links: BTreeMap<u32, Served>,
    /// By the link that stands for each.
    devices: BTreeMap<u32, Opened>,
    taps: Publisher<Vec<Arc<Tap>>>,
    /// Sockets that workers have let go of, with each worker's number. Closing one blocks, so it is done here.
    released: Receiver<(usize, Attached)>,
    quarantined: Vec<Quarantined>,
    frame_size: FrameSize,
    next_holder: u32,
    busy_poll: bool,
    window_started: Instant,
}

impl Workers {
    /// Starts a worker on each core that has `frames`, with no sockets yet.
    pub fn start(
        frames: Frames,
        table: &Arc<FlowTable>,
        tables: &Arc<ArcSwap<Tables>>,
        holds: &Arc<Holds>,
        is_carried: bool,
        busy_poll: bool,
    ) -> Result<Self, WorkerError> {
        let taps = Publisher::new(Vec::new());
        let (release, released) = unbounded();
        let mut handles = Vec::new();
        for (id, (core, pool)) in frames.0.into_iter().enumerate() {
            let (commands, inbox) = unbounded();
            let (gauges, pipeline) = (Arc::new(Gauges::new()?), Pipeline::new(table.clone()).numbered(id as u8));
            let (counters, area) = (pipeline.counters().clone(), pool.area());
            let (tables, taps, release) = (tables.clone(), taps.reader(), release.clone());
            let holds = holds.clone();
            let setup = Setup {
                id,
                core,
                pipeline,
                tables,
                taps,
                holds,
                is_carried,
                inbox,
                release,
                gauges: gauges.clone(),
                busy_poll,
            };
            std::thread::Builder::new().name(format!("worker-{id}")).spawn(move || thread::main(setup, pool))?;
            let latency = [new_histogram(), new_histogram()];
            handles.push(Handle { core, area, counters, gauges, commands, latency });
        }
        let (links, devices, quarantined) = Default::default();
        Ok(Self {
            handles,
            links,
            devices,
            taps,
            released,
            quarantined,
            frame_size: frames.1,
            next_holder: 0,
            busy_poll,
            window_started: Instant::now(),
        })
    }

    pub fn counters(&self) -> Vec<Arc<Counters>> {
        self.handles.iter().map(|handle| handle.counters.clone()).collect()
    }

    /// Gives each worker in turn its socket for the firewall's answers.
    pub fn listen(&self, reports: Vec<crate::Reports>) {
        self.handles.iter().zip(reports).for_each(|(handle, reports)| handle.send(Command::Listen(reports.into())));
    }

    /// Stops every worker between two batches, until the result is dropped. `None` if one of them is stuck.
    pub fn pause(&self) -> Option<impl Sized> {
        let ((stopped, have_stopped), (paused, until)) = (unbounded(), bounded(0));
        self.handles.iter().for_each(|handle| handle.send(Command::Pause(stopped.clone(), until.clone())));
        self.handles.iter().all(|_| have_stopped.recv_timeout(Duration::from_secs(1)).is_ok()).then_some(paused)
    }

    /// Closes released sockets, frees their frames and gathers latencies. Call it a few times a second.
    pub fn maintain(&mut self) {
        let now = Instant::now();
        self.reclaim_frames(now);
        let turn_over = now - self.window_started > LATENCY_WINDOW;
        if turn_over {
            self.window_started = now;
        }
        for handle in &mut self.handles {
            if turn_over {
                handle.latency.swap(0, 1);
                handle.latency[0].reset();
            }
            handle.gauges.collect_latency(&mut handle.latency[0]);
        }
        self.taps.collect();
    }

    pub fn reports(&mut self) -> Vec<WorkerReport> {
        self.maintain();
        let report = |handle: &Handle| WorkerReport {
            core: handle.core,
            counters: handle.counters.clone(),
            batches: handle.gauges.batches.load(Ordering::SeqCst),
            busy: Duration::from_nanos(handle.gauges.busy_nanos.load(Ordering::SeqCst)),
            silent_for: handle.gauges.silent_for(),
            free_frames: handle.gauges.free_frames.load(Ordering::SeqCst) as usize,
            total_frames: FRAMES,
            latency: handle.latency[0].clone() + &handle.latency[1],
        };
        self.handles.iter().map(report).collect()
    }

    /// For each worker, how long ago it last went round its loop.
    pub fn silences(&self) -> impl Iterator<Item = Duration> {
        self.handles.iter().map(|handle| handle.gauges.silent_for())
    }

    /// Makes these the taps that packets are offered to.
    pub fn set_taps(&mut self, taps: Vec<Arc<Tap>>) {
        self.taps.publish(taps);
    }
}
