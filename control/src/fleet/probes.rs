//! Asks backends whether they are well, for Services with `causeway/health-check`.

use std::io;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use http::{Request, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use crate::config::ProbeConfig;
use crate::plan::{Probe, ProbeKind};

/// Runs probes, and sends each one's first verdict and every change of it, for `Planner::set_probe`.
///
/// A verdict is the cause of failure, or `None` for a pass.
pub struct Prober {
    config: ProbeConfig,
    verdicts: mpsc::Sender<(Probe, Option<String>)>,
    slots: Arc<Slots>,
    running: AHashMap<Probe, AbortHandle>,
    tasks: JoinSet<()>,
}

/// A probe that timed out last time needs one of each, so silent backends leave half of the slots to the others.
struct Slots {
    all: Semaphore,
    silent: Semaphore,
}

impl Prober {
    pub fn new(config: ProbeConfig, verdicts: mpsc::Sender<(Probe, Option<String>)>) -> Self {
        let slots = Arc::new(Slots {
            all: Semaphore::new(config.concurrency),
            silent: Semaphore::new(config.concurrency.div_ceil(2)),
        });
        Self { config, verdicts, slots, running: AHashMap::new(), tasks: JoinSet::new() }
    }

    /// Takes what `Planner::take_probes` gives. Probes that already run keep their counts. Needs a tokio runtime.
    pub fn set_probes(&mut self, probes: Vec<Probe>) {
        let wanted: AHashSet<_> = probes.into_iter().collect();
        self.running.extract_if(|probe, _| !wanted.contains(probe)).for_each(|(_, task)| task.abort());
        while self.tasks.try_join_next().is_some() {}
        for probe in wanted {
            self.running.entry(probe).or_insert_with_key(|probe| {
                self.tasks.spawn(run(probe.clone(), self.config, self.slots.clone(), self.verdicts.clone()))
            });
        }
    }

    pub fn set_config(&mut self, config: ProbeConfig) {
        if config != self.config {
            let probes = self.running.keys().cloned().collect();
            *self = Self::new(config, self.verdicts.clone());
            self.set_probes(probes);
        }
    }
}

/// Turns results into verdicts.
#[derive(Default)]
struct Streak {
    passed: bool,
    length: u32,
    verdict: Option<bool>,
}

impl Streak {
    /// Whether this result changes the verdict to its own.
    fn record(&mut self, passed: bool, config: &ProbeConfig) -> bool {
        self.length = if passed == self.passed { self.length.saturating_add(1) } else { 1 };
        self.passed = passed;
        self.length >= if passed { config.rise } else { config.fall } && self.verdict.replace(passed) != Some(passed)
    }
}

async fn run(probe: Probe, config: ProbeConfig, slots: Arc<Slots>, verdicts: mpsc::Sender<(Probe, Option<String>)>) {
    // A random phase spreads many probes over the interval.
    let mut ticks = interval_at(Instant::now() + config.interval.mul_f64(fastrand::f64()), config.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut streak, mut told, mut is_silent) = (Streak::default(), None, false);
    loop {
        ticks.tick().await;
        let result = {
            let _silent_slot = if is_silent { Some(slots.silent.acquire().await) } else { None };
            let _slot = slots.all.acquire().await;
            let answer = timeout(config.timeout, ask(&probe)).await;
            is_silent = answer.is_err();
            answer.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {:?}", config.timeout))))
        };
        // The gateway's own shortage says nothing about the backend.
        let errno = result.as_ref().err().and_then(io::Error::raw_os_error);
        if matches!(errno, Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)) {
            continue;
        }
        let before = streak.verdict;
        let is_news = streak.record(result.is_ok(), &config);
        if is_news {
            let Probe { address, kind } = &probe;
            match &result {
                Err(error) => tracing::warn!("backend {address} fails the `{kind}` probe: {error}"),
                Ok(()) if before.is_some() => tracing::info!("backend {address} passes the `{kind}` probe again"),
                Ok(()) => {}
            }
        }
        let failure = result.err().map(|error| error.to_string());
        if is_news || told.is_some() && failure.is_some() && failure != told {
            told.clone_from(&failure);
            if verdicts.send((probe.clone(), failure)).await.is_err() {
                return;
            }
        }
    }
}

/// As the kubelet has it, any status from 200 to 399 passes. A redirect is not followed.
async fn ask(probe: &Probe) -> io::Result<()> {
    /// What an annotation may hold, and a request may not.
    const UNSAFE: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');
    let stream = TcpStream::connect(probe.address).await?;
    let ProbeKind::Http(path) = &probe.kind else { return Ok(()) };
    let request = Request::get(utf8_percent_encode(path, UNSAFE).to_string())
        .header(header::HOST, probe.address.to_string())
        .header(header::USER_AGENT, "causeway-probe")
        .header(header::CONNECTION, "close");
    let request = request.body(String::new()).map_err(io::Error::other)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    // The connection ends once the answer is dropped.
    let status = async { sender.send_request(request).await.map(|answer| answer.status().as_u16()) };
    match tokio::join!(status, connection).0 {
        Ok(200..400) => Ok(()),
        Ok(status) => Err(io::Error::other(format!("it answered with status {status}"))),
        Err(error) if error.is_parse() => Err(io::Error::other("its answer is not plain HTTP")),
        Err(_) => Err(io::Error::other("it closed the connection without an answer")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_takes_its_count_in_a_row_and_is_given_once() {
        let time = std::time::Duration::ZERO;
        let config = ProbeConfig { interval: time, timeout: time, rise: 2, fall: 3, concurrency: 1 };
        let mut streak = Streak::default();
        let results = "+++--+----+-+++";
        let verdicts = results.chars().map(|result| if streak.record(result == '+', &config) { result } else { ' ' });
        assert_eq!(verdicts.collect::<String>(), " +      -    + ");
    }
}
