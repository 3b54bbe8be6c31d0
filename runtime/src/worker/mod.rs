//! The worker threads, as the control thread sees them.
//!
//! `thread` is a worker's life, `batch` one trip from a receive ring through the pipeline to the transmit rings, and
//! `tap` how samples of its packets get out. Queue `n` of every link belongs to worker `n` modulo their number.

mod batch;
mod tap;
mod thread;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use causeway_dataplane::{Counters, FlowTable, Pipeline, Tables, Tick};
use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use hdrhistogram::Histogram;
use nix::time::{ClockId, clock_gettime};

pub use self::tap::{Sample, Seen, Tap};
use self::thread::{Command, Gauges, Port, Setup};
use crate::steering::{SocketPlace, Sockets, SteeringError};
use crate::xsk::{FRAMES, FrameArea, FramePool, Holder, Socket, SocketHandle};
use crate::{Publisher, SocketDrops};

/// How long the kernel may go on using a closed socket's frames.
const QUARANTINE: Duration = Duration::from_secs(1);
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

/// A link whose queues are to have sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    pub link: u32,
    pub count: u32,
    pub mtu: u32,
    /// It is the workers' end of the host port.
    pub is_host_port: bool,
}

/// How one link is served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkReport {
    pub queues: u32,
    pub is_zero_copy: bool,
    pub drops: SocketDrops,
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

struct Served {
    mtu: u32,
    sockets: Vec<(Holder, Arc<SocketHandle>)>,
    places: Vec<SocketPlace>,
}

/// The frames of the workers to come, each with its worker's core.
pub struct Frames(Vec<(usize, FramePool)>);

impl Frames {
    /// Takes each core's frames while running on it, since pages come from the NUMA node of whoever touches them first.
    pub fn near(cores: &[usize]) -> Result<Self, WorkerError> {
        let allocate = |core| if pin_to(core) { Ok((core, FramePool::new()?)) } else { Err(WorkerError::Core(core)) };
        std::thread::scope(|scope| {
            let threads: Vec<_> = cores.iter().map(|&core| scope.spawn(move || allocate(core))).collect();
            let join = |thread: ScopedJoinHandle<'_, _>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            threads.into_iter().map(join).collect::<Result<_, _>>().map(Self)
        })
    }
}

/// The running workers. They end when this is dropped.
pub struct Workers {
    handles: Vec<Handle>,
    links: BTreeMap<u32, Served>,
    taps: Publisher<Vec<Arc<Tap>>>,
    /// Sockets that workers have let go of, with each worker's number. Closing one blocks, so it is done here.
    released: Receiver<(usize, Socket)>,
    quarantined: Vec<(Instant, usize, Holder)>,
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
        busy_poll: bool,
    ) -> Result<Self, WorkerError> {
        let taps = Publisher::new(Vec::new());
        let (release, released) = unbounded();
        let mut handles = Vec::new();
        for (id, (core, pool)) in frames.0.into_iter().enumerate() {
            let (commands, inbox) = unbounded();
            let (gauges, pipeline) = (Arc::new(Gauges::new()?), Pipeline::new(table.clone()));
            let (counters, area) = (pipeline.counters().clone(), pool.area());
            let (tables, taps, release) = (tables.clone(), taps.reader(), release.clone());
            let setup = Setup { id, core, pipeline, tables, taps, inbox, release, gauges: gauges.clone(), busy_poll };
            std::thread::Builder::new().name(format!("worker-{id}")).spawn(move || thread::main(setup, pool))?;
            let latency = [new_histogram(), new_histogram()];
            handles.push(Handle { core, area, counters, gauges, commands, latency });
        }
        let (links, quarantined) = Default::default();
        Ok(Self {
            handles,
            links,
            taps,
            released,
            quarantined,
            next_holder: 0,
            busy_poll,
            window_started: Instant::now(),
        })
    }

    pub fn counters(&self) -> Vec<Arc<Counters>> {
        self.handles.iter().map(|handle| handle.counters.clone()).collect()
    }

    /// Gives each of the link's queues a socket, if it has none. After `Busy`, calling again carries on from there.
    pub fn serve(&mut self, map: &Sockets, wanted: Queues) -> Result<(), WorkerError> {
        let unfit =
            |served: &Served| served.sockets.len() > wanted.count as usize || !Socket::suits(served.mtu, wanted.mtu);
        if self.links.get(&wanted.link).is_some_and(unfit) {
            self.release(map, wanted.link);
        }
        let served = self.links.entry(wanted.link).or_insert(Served {
            mtu: wanted.mtu,
            sockets: Vec::new(),
            places: Vec::new(),
        });
        for queue in served.sockets.len() as u32..wanted.count {
            let worker = &self.handles[queue as usize % self.handles.len()];
            self.next_holder += 1;
            let (holder, busy_poll) = (Holder(self.next_holder), self.busy_poll && !wanted.is_host_port);
            let socket =
                Socket::open(&worker.area, holder, (wanted.link, queue), served.mtu, busy_poll).map_err(|cause| {
                    if cause.raw_os_error() == Some(libc::EBUSY) {
                        WorkerError::Busy(queue)
                    } else {
                        WorkerError::Socket(queue, cause)
                    }
                })?;
            let handle = socket.handle.clone();
            let (filled, is_filled) = bounded(1);
            worker.send(Command::Add(Box::new(Port::new(socket, wanted)), filled));
            // A socket with no frames to receive into would lose the first packets.
            is_filled.recv_timeout(Duration::from_secs(1)).ok();
            served.sockets.push((holder, handle.clone()));
            let link = (!wanted.is_host_port).then_some(wanted.link);
            served.places.push(map.set(link, queue, handle.as_fd())?);
        }
        Ok(())
    }

    /// Stops steering packets to the link's sockets at once, and closes them soon.
    pub fn release(&mut self, map: &Sockets, link: u32) {
        let Some(Served { sockets, places, .. }) = self.links.remove(&link) else { return };
        places.into_iter().for_each(|place| map.clear(place));
        for (worker, (holder, _)) in self.handles.iter().cycle().zip(sockets) {
            worker.send(Command::Remove(holder));
        }
    }

    /// Stops every worker between two batches, until the result is dropped. `None` if one of them is stuck.
    pub(crate) fn pause(&self) -> Option<impl Sized> {
        let ((stopped, have_stopped), (paused, until)) = (unbounded(), bounded(0));
        self.handles.iter().for_each(|handle| handle.send(Command::Pause(stopped.clone(), until.clone())));
        self.handles.iter().all(|_| have_stopped.recv_timeout(Duration::from_secs(1)).is_ok()).then_some(paused)
    }

    /// The links that have sockets.
    pub fn links(&self) -> impl Iterator<Item = u32> {
        self.links.keys().copied()
    }

    pub fn link(&self, link: u32) -> LinkReport {
        let mut report = LinkReport::default();
        for (_, socket) in self.links.get(&link).iter().flat_map(|served| &served.sockets) {
            report.queues += 1;
            report.is_zero_copy = socket.is_zero_copy;
            report.drops += socket.drops();
        }
        report
    }

    /// Closes released sockets, frees their frames and gathers latencies. Call it a few times a second.
    pub fn maintain(&mut self) {
        let now = Instant::now();
        for (worker, socket) in self.released.try_iter() {
            self.quarantined.push((now + QUARANTINE, worker, socket.holder));
            // The kernel waits out a grace period in `close`, and a hundred pods may leave at once.
            std::thread::Builder::new().name("closing".into()).spawn(move || drop(socket)).ok();
        }
        for (_, worker, holder) in self.quarantined.extract_if(.., |(due, ..)| *due <= now) {
            self.handles[worker].send(Command::Reclaim(holder));
        }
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
