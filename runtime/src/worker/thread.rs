//! One worker's life: go round the ports while there are packets, and sleep when there are none.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use causeway_dataplane::{Holds, Pipeline, Tables, Tick};
use crossbeam::channel::{Receiver, Sender, TryRecvError};
use crossbeam::queue::ArrayQueue;
use hdrhistogram::Histogram;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;

use super::batch::{Attached, Batch, Kind, Source};
use super::{Tap, monotonic, new_histogram};
use crate::Reports;
use crate::port::{BATCH, FRAMES, FramePool, Holder};

/// After a round with at least this many packets, more are likely to come sooner than a sleep would end.
const LOADED: usize = 16;
/// A worker that never empties its rings still lets new flows in again after this many packets.
const LONGEST_ROUND: usize = 4096;
const SPIN: Duration = Duration::from_micros(25);
/// No spinning for this long after a spin that found nothing. The packets come in bursts, or from a NAPI thread that
/// needs this very core.
const SPIN_PAUSE: Duration = Duration::from_millis(4);
const BUSY_POLL_TURN: Duration = IDLE;
/// The frames that each socket gets while more sockets are expected, and how long after the last that is.
const FIRST_FILL: u32 = 256;
const BETWEEN_SOCKETS: Duration = Duration::from_millis(100);
/// The longest sleep: often enough to show that the worker is alive, and to end its held fragments in time.
const IDLE: Duration = Duration::from_millis(250);
/// A DPDK device wakes nobody. Its worker polls it for this long after a packet, and from then on takes such naps.
const DEVICE_SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(50);
/// The sleep while a device has frames of ours that it has not taken.
const STALLED: Duration = Duration::from_millis(1);
/// A device that has taken nothing for this many sleeps is down, and is tried again at the idle pace.
const MAX_STALLS: u32 = 100;

pub(super) enum Command {
    /// Runs with the worker's pool, to give a port that is about to be added its first frames.
    Lend(Box<dyn FnOnce(&mut FramePool) + Send>),
    Add(Attached),
    Remove(Holder),
    Reclaim(Holder),
    /// Gives the worker the socket for the firewall's answers.
    Listen(Box<Reports>),
    /// The sender is told once the worker has stopped. It goes on when the receiver loses its own sender.
    Pause(Sender<()>, Receiver<()>),
}

/// What a worker shows of itself, and the bell that wakes it. The worker's stores are relaxed: they publish nothing.
pub(super) struct Gauges {
    pub batches: AtomicU64,
    pub busy_nanos: AtomicU64,
    pub free_frames: AtomicU64,
    alive_at_millis: AtomicU64,
    has_commands: AtomicBool,
    bell: EventFd,
    /// Two histograms take turns: the worker fills one while the other is read and emptied.
    filled: ArrayQueue<Histogram<u64>>,
    emptied: ArrayQueue<Histogram<u64>>,
}

impl Gauges {
    pub fn new() -> io::Result<Self> {
        let emptied = ArrayQueue::new(1);
        emptied.force_push(new_histogram());
        Ok(Self {
            batches: AtomicU64::new(0),
            busy_nanos: AtomicU64::new(0),
            free_frames: AtomicU64::new(FRAMES as u64),
            alive_at_millis: AtomicU64::new(monotonic().as_millis() as u64),
            has_commands: AtomicBool::new(false),
            bell: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            filled: ArrayQueue::new(1),
            emptied,
        })
    }

    pub fn ring_bell(&self) {
        self.has_commands.store(true, Ordering::SeqCst);
        self.bell.write(1).ok();
    }

    pub fn silent_for(&self) -> Duration {
        monotonic().saturating_sub(Duration::from_millis(self.alive_at_millis.load(Ordering::SeqCst)))
    }

    pub fn collect_latency(&self, into: &mut Histogram<u64>) {
        if let Some(mut histogram) = self.filled.pop() {
            *into += &histogram;
            histogram.reset();
            self.emptied.force_push(histogram);
        }
    }
}

pub(super) struct Setup {
    pub id: usize,
    pub core: usize,
    pub pipeline: Pipeline,
    pub tables: Arc<ArcSwap<Tables>>,
    pub taps: Arc<ArcSwap<Vec<Arc<Tap>>>>,
    pub holds: Arc<Holds>,
    /// The programs carry open flows.
    pub is_carried: bool,
    pub inbox: Receiver<Command>,
    pub release: Sender<(usize, Attached)>,
    pub gauges: Arc<Gauges>,
    pub busy_poll: bool,
}

struct Worker {
    setup: Setup,
    ports: Vec<Attached>,
    has_device: bool,
    reports: Option<Box<Reports>>,
    /// The ports' descriptors, then that of the reports, and last the bell's.
    waiting_on: Vec<libc::pollfd>,
    pool: FramePool,
    batch: Batch,
    latency: Histogram<u64>,
    /// Sockets come in groups, one by one. Until then, more are expected.
    more_sockets_until: Duration,
}

pub(super) fn main(setup: Setup, pool: FramePool) {
    // `Frames::near` has just run on this core. Should it be gone since, a worker elsewhere is better than none.
    super::pin_to(setup.core);
    let batch = Batch::new(setup.id);
    let (ports, has_device, reports, waiting_on, more_sockets_until) = Default::default();
    let latency = new_histogram();
    Worker { setup, ports, has_device, reports, waiting_on, pool, batch, latency, more_sockets_until }.run();
}

impl Worker {
    fn run(mut self) {
        let gauges = self.setup.gauges.clone();
        let (mut spin_until, mut next_spin, mut stalls, mut slept) = (Duration::ZERO, Duration::ZERO, 0, true);
        let mut unreported = 1;
        loop {
            if (slept || gauges.has_commands.load(Ordering::SeqCst)) && !self.obey() {
                return;
            }
            let now = monotonic();
            gauges.alive_at_millis.store(now.as_millis() as u64, Ordering::Relaxed);
            self.setup.holds.note_alive(now);
            let (packets, stalled) = self.round(now, slept);
            unreported += packets;
            if unreported > 0 && packets < BATCH || unreported >= LONGEST_ROUND {
                self.setup.holds.finish_round();
                unreported = 0;
            }
            if packets > 0 && self.has_device {
                spin_until = spin_until.max(now + DEVICE_SPIN);
            } else if packets >= LOADED && now >= next_spin {
                spin_until = spin_until.max(monotonic() + SPIN);
            }
            stalls = if stalled && packets == 0 { stalls + 1 } else { 0 };
            slept = packets == 0 && now >= spin_until;
            if slept && self.setup.busy_poll {
                // The NIC's interrupts stay off only while it is polled, so this does a sleep's chores without waiting.
                self.sleep(Duration::ZERO);
                spin_until = now + BUSY_POLL_TURN;
            } else if slept {
                if std::mem::take(&mut spin_until) != Duration::ZERO {
                    next_spin = now + SPIN_PAUSE;
                }
                self.sleep(match stalls {
                    _ if self.has_device => NAP,
                    1..MAX_STALLS => STALLED,
                    _ => IDLE,
                });
            } else if packets == 0 {
                std::hint::spin_loop();
            }
        }
    }

    /// One batch from each port. Returns the packets taken, and whether a device has yet to take some that were sent.
    fn round(&mut self, now: Duration, slept: bool) -> (usize, bool) {
        let is_reported = slept && self.waiting_on.iter().nth_back(1).is_some_and(|reports| reports.revents != 0);
        let Self { setup, ports, reports, pool, batch, latency, .. } = self;
        // A quarter of the frames are kept for sending, so no full ring can starve the others.
        let share = (FRAMES * 3 / 4 / ports.len().max(1)) as u32;
        // A socket never gives frames back while it is idle, so the first few must not take the share of those to come.
        let fill_target = if now < self.more_sockets_until { share.min(FIRST_FILL) } else { share };
        let (mut packets, mut started) = (0, now);
        for at in 0..=ports.len() {
            // The firewall comes last, and has mostly answered by then what the ports' packets have just asked.
            let source = match (ports.get_mut(at), reports.as_deref_mut()) {
                (Some(attached), _) => attached.port.poll().then_some(Source::Port(at)),
                (None, reports) => reports.filter(|_| is_reported || setup.pipeline.is_asking()).map(Source::Firewall),
            };
            let Some(source) = source else { continue };
            let (tables, taps) = (setup.tables.load(), setup.taps.load());
            let count = batch.forward(source, ports, pool, &mut setup.pipeline, &tables, &taps, Tick::at(now));
            if count == 0 {
                continue;
            }
            flush(ports, pool);
            if setup.is_carried && ports.get(at).is_none_or(|it| it.kind != Kind::Device) {
                setup.pipeline.release_holds(&setup.holds);
            }
            ports.get_mut(at).into_iter().for_each(|it| it.port.replenish(pool, fill_target));

            let finished = monotonic();
            let nanos = finished.saturating_sub(std::mem::replace(&mut started, finished)).as_nanos() as u64;
            latency.saturating_record_n(nanos.max(1), count as u64);
            add(&setup.gauges.busy_nanos, nanos);
            add(&setup.gauges.batches, 1);
            packets += count;
        }
        let stalled = flush(ports, pool);
        for Attached { port, .. } in ports {
            port.replenish(pool, fill_target);
            packets += port.relay(now, slept);
        }
        if !latency.is_empty()
            && let Some(empty) = setup.gauges.emptied.pop()
        {
            setup.gauges.filled.force_push(std::mem::replace(latency, empty));
        }
        (packets, stalled)
    }

    fn sleep(&mut self, time: Duration) {
        let waiting: u32 = self.ports.iter().map(|it| it.port.lent()).sum();
        self.setup.gauges.free_frames.store(self.pool.free_count() as u64 + u64::from(waiting), Ordering::Relaxed);
        let (fds, count, time) = (self.waiting_on.as_mut_ptr(), self.waiting_on.len() as _, TimeSpec::from(time));
        // SAFETY: the pointer and the count describe the vector, whose descriptors are all open.
        let ready = unsafe { libc::ppoll(fds, count, time.as_ref(), std::ptr::null()) };
        if ready == 0 {
            let Setup { pipeline, tables, taps, .. } = &mut self.setup;
            self.batch.idle(pipeline, &tables.load(), &taps.load(), Tick::at(monotonic()));
        } else if self.waiting_on.last().is_some_and(|bell| bell.revents != 0) {
            self.setup.gauges.bell.read().ok();
        }
    }

    /// Carries out the control thread's commands; `false` if that is gone.
    fn obey(&mut self) -> bool {
        self.setup.gauges.has_commands.store(false, Ordering::SeqCst);
        loop {
            match self.setup.inbox.try_recv() {
                Ok(Command::Lend(lend)) => {
                    self.more_sockets_until = monotonic() + BETWEEN_SOCKETS;
                    lend(&mut self.pool);
                }
                Ok(Command::Add(mut port)) => {
                    port.port.enter();
                    self.more_sockets_until = monotonic() + BETWEEN_SOCKETS;
                    self.ports.push(port);
                }
                Ok(Command::Remove(holder)) => {
                    for port in self.ports.extract_if(.., |port| port.holder == holder) {
                        self.setup.release.send((self.setup.id, port)).ok();
                    }
                }
                Ok(Command::Reclaim(holder)) => self.pool.reclaim(holder),
                Ok(Command::Listen(reports)) => self.reports = Some(reports),
                Ok(Command::Pause(stopped, until)) => _ = stopped.send(()).map(|()| until.recv()),
                Err(TryRecvError::Empty) if !self.waiting_on.is_empty() => return true,
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return false,
            }
            self.has_device = self.ports.iter().any(|it| it.kind == Kind::Device);
            let fds = self.ports.iter().filter_map(|it| it.port.descriptor());
            let fds = fds.chain(self.reports.as_deref().map(AsFd::as_fd)).chain([self.setup.gauges.bell.as_fd()]);
            self.waiting_on =
                fds.map(|fd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 }).collect();
        }
    }
}

/// Sends what the ports hold, and says whether any still holds some.
fn flush(ports: &mut [Attached], pool: &mut FramePool) -> bool {
    let mut stalled = false;
    for attached in ports.iter_mut().filter(|it| it.has_output) {
        attached.has_output = attached.port.flush(pool);
        stalled |= attached.has_output;
    }
    stalled
}

fn add(count: &AtomicU64, more: u64) {
    count.store(count.load(Ordering::Relaxed) + more, Ordering::Relaxed);
}
