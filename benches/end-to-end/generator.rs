//! Feeds and drains a contender's two ports, as the clients on one and the backends on the other, and checks what comes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use causeway_lab::Memif;

use crate::contender::{Contender, Entrant};
use crate::frames::{Arrived, Ends, Sizes, Tape};
use crate::workload::{BACKEND_PORT, Workload, shuffled};

/// A small set of flows is repeated in other orders up to this length, so that no branch predictor learns it.
const LEAST_TAPE: u32 = 64_000;
/// One frame in this many is checked, and timed.
const SAMPLE: u64 = 251;
const WARM_UP: Duration = Duration::from_millis(40);
const PATIENCE: Duration = Duration::from_secs(3);
const CLIENTS: usize = 0;
const BACKENDS: usize = 1;

/// What is sent, and in which buffers.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub workload: Workload,
    pub sizes: Sizes,
    pub buffer_len: usize,
}

/// What came of some time under load.
#[derive(Default)]
pub struct Run {
    /// Packets a second, both ways together.
    pub delivered: f64,
    /// The share of the frames that were put into a ring that the contender had emptied.
    pub starved: f64,
    /// Of the frames that were checked, in microseconds.
    pub latencies: Vec<f64>,
}

pub struct Generator {
    traffic: Traffic,
    translates: bool,
    links: [Memif; 2],
    tapes: [Tape; 2],
    /// By flow, its ends as the backend sees them.
    translated: Vec<Option<Ends>>,
    contender: Contender,
}

impl Generator {
    /// The contender is left stopped, as it is after each method.
    pub fn start(entrant: Entrant<'_>, traffic: Traffic, core: usize) -> Result<Self> {
        let (contender, links) = Contender::start(entrant, traffic.workload, core, traffic.buffer_len)?;
        contender.set_running(false)?;
        let (translates, translated) =
            (!matches!(entrant, Entrant::Testpmd), vec![None; traffic.workload.flows as usize]);
        Ok(Self { traffic, translates, links, tapes: Default::default(), translated, contender })
    }

    /// Each flow `passes` times, each pass in another order, and all in other orders than under another `seed`.
    fn tape(&self, passes: u32, seed: u32, ends: impl Fn(u32) -> Ends) -> Tape {
        let flows = self.traffic.workload.flows;
        let order =
            |pass: u32| (0..flows).map(move |n| shuffled((shuffled(n, flows) + (pass + seed) * 7919) % flows, flows));
        Tape::new(self.traffic.sizes, (0..passes).flat_map(order).map(|flow| (flow, ends(flow))))
    }

    /// Sends each flow's first packet, and returns how many came out a second.
    pub fn open(&mut self) -> Result<f64> {
        self.tapes[CLIENTS] = self.tape(1, 0, |flow| self.traffic.workload.ends(flow));
        self.send_each_flow(SAMPLE)
    }

    /// Learns how each open flow is translated, to answer it.
    pub fn establish(&mut self) -> Result<()> {
        self.send_each_flow(1)?;
        let workload = self.traffic.workload;
        ensure!(self.translated.iter().all(Option::is_some), "a flow has not come out");
        let reply = |flow: u32| self.translated[flow as usize].map_or(workload.ends(flow), |(from, to)| (to, from));
        let passes = (LEAST_TAPE / workload.flows).max(1);
        self.tapes = [self.tape(passes, 100, |flow| workload.ends(flow)), self.tape(passes, 200, reply)];
        // Every flow has spoken both ways a few times before anything is timed.
        self.offer(None, WARM_UP + Duration::from_micros(workload.flows.into())).map(drop)
    }

    fn send_each_flow(&mut self, sample: u64) -> Result<f64> {
        self.contender.set_running(true)?;
        std::thread::sleep(WARM_UP);
        self.links.iter_mut().for_each(|link| _ = link.receive(|_| {}));
        let (flows, started) = (self.traffic.workload.flows as usize, Instant::now());
        let (mut sent, mut received, mut progress, mut samples) = (0, 0, started, Samples::new(sample));
        while received < flows {
            // With no more under way than a ring holds beside the host's own frames, none can be lost.
            let room = (flows - sent).min((Memif::SLOTS - 32 + received).saturating_sub(sent));
            sent += self.links[CLIENTS].send(room, |buffer| self.tapes[CLIENTS].play(buffer, None));
            let (count, now) = (self.links[BACKENDS].receive(|frame| samples.take(frame)), Instant::now());
            if count > 0 {
                (received, progress) = (received + count - std::mem::take(&mut samples.foreign), now);
                samples.drain().try_for_each(|arrived| self.check(BACKENDS, &arrived?))?;
            } else if now - progress > PATIENCE {
                bail!("{received} of {sent} first packets came out:\n{}", self.contender.account()?);
            }
        }
        self.contender.set_running(false)?;
        Ok(flows as f64 / (progress - started).as_secs_f64())
    }

    /// Offers this many packets a second, or with no `rate` keeps the rings full. What finds a ring full is lost.
    pub fn offer(&mut self, rate: Option<f64>, time: Duration) -> Result<Run> {
        self.contender.set_running(true)?;
        let run = self.exchange(rate, WARM_UP).and_then(|_| self.exchange(rate, time))?;
        if run.delivered == 0.0 {
            bail!("nothing came out:\n{}", self.contender.account()?);
        }
        self.contender.set_running(false).map(|()| run)
    }

    fn exchange(&mut self, rate: Option<f64>, time: Duration) -> Result<Run> {
        let (started, mut samples, mut run) = (Instant::now(), Samples::new(SAMPLE), Run::default());
        let (mut offered, mut sent, mut starved, mut received) = (0, 0, 0, [0; 2]);
        while let elapsed = started.elapsed()
            && elapsed < time
        {
            let due = rate.map_or(Memif::SLOTS, |rate| (rate / 2.0 * elapsed.as_secs_f64()) as usize - offered);
            offered += due;
            let nanos = rate.map(|_| elapsed.as_nanos() as u32);
            for (from, to) in [(CLIENTS, BACKENDS), (BACKENDS, CLIENTS)] {
                received[to] += self.links[to].receive(|frame| samples.take(frame));
                for arrived in samples.drain() {
                    let (arrived, now) = (arrived?, started.elapsed().as_nanos() as u32);
                    self.check(to, &arrived)?;
                    // The rest were sent before this began.
                    run.latencies.extend(now.checked_sub(arrived.sent_at_nanos).map(|nanos| f64::from(nanos) / 1e3));
                }
                let is_starved = self.links[from].waiting() == 0;
                let count = self.links[from].send(due, |buffer| self.tapes[from].play(buffer, nanos));
                (sent, starved) = (sent + count, starved + if is_starved { count } else { 0 });
            }
        }
        // A contender that serves only one way has done half the job.
        run.delivered = 2.0 * received[CLIENTS].min(received[BACKENDS]) as f64 / started.elapsed().as_secs_f64();
        run.starved = starved as f64 / sent as f64;
        Ok(run)
    }

    /// Fails unless the frame is what should come out on this side.
    fn check(&mut self, side: usize, &Arrived { flow, ends, .. }: &Arrived) -> Result<()> {
        let (workload, (source, destination)) = (self.traffic.workload, ends);
        let (client, frontend) = workload.ends(flow);
        let known = self.translated.get_mut(flow as usize).context("a frame of no flow")?;
        let is_backend = |at| workload.backend(flow % workload.services, at) == destination.ip();
        let is_right = match (side, *known) {
            (CLIENTS, _) => ends == (frontend, client),
            (_, Some(known)) => ends == known,
            _ if !self.translates => ends == (client, frontend),
            _ => {
                (0..workload.backends).any(is_backend)
                    && destination.port() == BACKEND_PORT
                    && source.ip() != client.ip()
            }
        };
        ensure!(is_right, "the flow from {client} to {frontend} came out as {source} to {destination}");
        if side == BACKENDS {
            *known = Some(ends);
        }
        Ok(())
    }
}

/// Reads one frame in so many.
struct Samples {
    one_in: u64,
    until_next: u64,
    taken: Vec<Result<Arrived>>,
    /// How many of those were not the generator's.
    foreign: usize,
}

impl Samples {
    fn new(one_in: u64) -> Self {
        Self { one_in, until_next: 1, taken: Vec::new(), foreign: 0 }
    }

    #[inline]
    fn take(&mut self, frame: &[u8]) {
        self.until_next -= 1;
        if self.until_next == 0 {
            self.until_next = self.one_in;
            match Arrived::read(frame).transpose() {
                Some(arrived) => self.taken.push(arrived),
                None => self.foreign += 1,
            }
        }
    }

    fn drain(&mut self) -> impl Iterator<Item = Result<Arrived>> {
        self.taken.drain(..)
    }
}
