//! The stream of samples behind `trace` and `capture`, which ends at a count, a deadline or a signal.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, process, thread};

use anyhow::bail;
use causeway_control::api::{Reply, Request, Sample, SampleQuery};
use causeway_tools::client::{Client, ClientError, Replies};
use nix::sys::signal::{SigSet, Signal};
use serde::Serialize;

use crate::cli::{FilterArgs, parse_seconds};
use crate::output::note;

/// How long an interrupted command may wait for a blocked reader to take the rest of its output.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
#[group(id = "sampling")]
pub struct Args {
    /// Stop after this many packets
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    duration: Option<Duration>,
    /// Only dropped packets
    #[arg(long)]
    drops: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

/// How many packets were handed over, and how many samples the daemon had to leave out.
#[derive(Default, Serialize)]
pub struct Tally {
    pub packets: u64,
    pub lost: u64,
}

pub struct Sampling {
    replies: Replies,
    limit: u64,
    stopped: Arc<AtomicBool>,
}

impl Sampling {
    pub fn start(args: Args, snap_length: u32, client: &Client) -> anyhow::Result<Self> {
        let query = SampleQuery { filter: args.filter.into(), drops_only: args.drops, snap_length };
        let replies = client.stream(&Request::Samples(query))?;
        let stopped = Arc::new(AtomicBool::new(false));
        let stopper = || replies.connection().map(|connection| Stopper { connection, stopped: stopped.clone() });

        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        let on_signal = stopper()?;
        thread::spawn(move || {
            let _ = signals.wait();
            on_signal.stop();
            thread::sleep(GRACE);
            process::exit(1);
        });
        if let Some(duration) = args.duration {
            let on_time = stopper()?;
            thread::spawn(move || {
                thread::sleep(duration);
                on_time.stop();
            });
        }
        Ok(Self { replies, limit: args.count.unwrap_or(u64::MAX), stopped })
    }

    /// Calls `take` with each message's samples, and with the number newly lost before them. `greeting` is
    /// shown once `dpd` has begun to sample.
    pub fn run(self, greeting: &str, mut take: impl FnMut(&[Sample], u64) -> io::Result<()>) -> anyhow::Result<Tally> {
        let (mut tally, mut greeting) = (Tally::default(), Some(greeting));
        for reply in self.replies {
            let mut message = match reply {
                Ok(Reply::Samples(message)) => message,
                Ok(_) => bail!(ClientError::unexpected()),
                Err(_) if self.stopped.load(Ordering::SeqCst) => return Ok(tally),
                Err(error) => bail!(error),
            };
            greeting.take().into_iter().for_each(note);
            message.samples.truncate(usize::try_from(self.limit - tally.packets).unwrap_or(usize::MAX));
            take(&message.samples, message.lost.saturating_sub(tally.lost))?;
            tally = Tally { packets: tally.packets + message.samples.len() as u64, lost: message.lost };
            if tally.packets == self.limit {
                return Ok(tally);
            }
        }
        bail!("dpd ended the stream; `dpctl status` tells whether it is still running")
    }
}

struct Stopper {
    connection: UnixStream,
    stopped: Arc<AtomicBool>,
}

impl Stopper {
    fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        let _ = self.connection.shutdown(Shutdown::Both);
    }
}
