//! Runs a capture through the pipeline, with no kernel and no cluster.
//!
//! Each captured packet is made into what would have come off a wire (`offload`), turned round if it is a reply that
//! was captured on the client's side (`replies`), and queued for the `engine`, which runs and times batches as a worker
//! does, with `kernel` for the hooks that are not there. `tape` keeps the frames for later passes. `gateway` holds the
//! tables: a config's, or `made_up` ones.
//!
//! | Captured | Replayed |
//! |---|---|
//! | An unfinished checksum | Finished, as on a veth. A corrupt one stays corrupt |
//! | A snapped packet | Padded with zeros to its length, with a checksum that fits them. Fragmented UDP over IPv4 gets no checksum; other fragments keep theirs |
//! | A TCP packet above its arriving interface's `mtu` (1500 by default, and for the host) | Segmented, BIG TCP too |
//! | A timestamp earlier than the latest so far | The clock stands still |
//! | A file cut off in mid-packet | Its whole packets, and a warning |
//!
//! | Limit | Value | Past it |
//! |---|---|---|
//! | A packet, captured or original | 1 MiB | Refused at once |
//! | A pcapng block | 16 MiB | Refused at once |
//! | Interfaces in a pcapng section | 65,536 | Refused |
//! | Made-up Services, without `--loop` | 16,384 | The oldest is removed, and returns if it is addressed again |
//!
//! Without `--loop`, memory does not grow with the file. With it, each frame takes its own length and 8 bytes, and a
//! turned reply 68 more.
//!
//! The times leave out reading the file, copying frames in, segmenting, turning replies, writing, and faulting in the
//! flow table. A batch ends early when the clock moves to its next tick, or when a reply needs a flow that the batch
//! has yet to make. Turning a reply brings its flow into the cache. With `--loop` the clock is held at the first
//! packet's time.

mod engine;
mod gateway;
mod kernel;
mod made_up;
mod memory;
mod offload;
mod replies;
mod tape;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroU32;

use causeway_control::api::Latency;
use serde::Serialize;

use crate::capture::{CaptureError, Packet, Reader, Writer};
use engine::Engine;
pub use gateway::{Gateway, GatewayError};
use replies::Replies;
use tape::{Count, Feed, Tape, Turn};

/// How a capture is replayed.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Always on for a made-up gateway.
    pub both_ways: bool,
    pub passes: NonZeroU32,
}

/// What became of a capture's packets, over all passes. Each has one verdict, however many frames it became.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub packets: u64,
    pub forwarded: u64,
    pub passed: u64,
    pub answered: u64,
    pub dropped: u64,
    /// Only the reasons that occurred.
    pub drops: BTreeMap<&'static str, u64>,
    pub flows_created: u64,
    pub first_pass_ns_per_packet: f64,
    /// The mean over the passes after the first.
    pub ns_per_packet: Option<f64>,
    /// Of the captured packets, as Ethernet frames.
    #[serde(skip)]
    pub bytes: u64,
    /// The time that a batch took: in the later passes, if there are any.
    #[serde(skip)]
    pub batch_time: Latency,
}

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("after {packets} packets: {cause}")]
    Read { packets: u64, cause: CaptureError },
    #[error("there is no memory for the flow table: {0}; lower `conntrack.maxFlows`")]
    Memory(io::Error),
    #[error(transparent)]
    Write(#[from] io::Error),
}

/// Where what leaves is saved.
pub type Sink = Writer<Box<dyn Write>>;

/// Replays `capture`. `on_pass` is called with the number of each pass after the first, as it starts.
pub fn replay(
    gateway: Gateway,
    capture: &mut Reader,
    options: Options,
    sink: Option<&mut Sink>,
    mut on_pass: impl FnMut(u32),
) -> Result<Summary, ReplayError> {
    let passes = options.passes.get();
    let mut replies = (options.both_ways || gateway.is_made_up()).then(Replies::new);
    let tape = (passes > 1).then(|| Tape::new(sink.is_some()));
    let mut feed = Feed { engine: Engine::new(gateway, sink).map_err(ReplayError::Memory)?, tape };

    let (mut packets, mut bytes, mut frame) = (0, 0, Vec::new());
    while let Some(packet) = capture.next_packet().map_err(|cause| ReplayError::Read { packets, cause })? {
        if passes == 1 || packets == 0 {
            feed.engine.advance_clock(packet.time_ns)?;
        }
        packets += 1;
        bytes += packet.frame.len() as u64;
        restore(&packet, &mut frame);
        match &mut replies {
            Some(replies) => replies.take(&mut frame, packet.time_ns, &mut feed)?,
            None => feed.put(&frame, packet.time_ns, Count::Packet, Turn::Plain)?,
        }
    }
    replies.map_or(Ok(()), |mut replies| replies.finish(&mut feed))?;

    let Feed { mut engine, tape } = feed;
    let first_pass = engine.end_pass()?;
    let mut later_passes = None;
    if let Some(mut tape) = tape {
        engine.forget_batch_times();
        tape.seal(&engine);
        for pass in 2..=passes {
            on_pass(pass);
            tape.play(&mut engine)?;
            *later_passes.get_or_insert_default() += engine.end_pass()?;
        }
    }
    let per_packet =
        |time: std::time::Duration, passes: u32| time.as_nanos() as f64 / (packets * u64::from(passes)).max(1) as f64;
    Ok(Summary {
        packets: packets * u64::from(passes),
        bytes: bytes * u64::from(passes),
        first_pass_ns_per_packet: per_packet(first_pass, 1),
        ns_per_packet: later_passes.map(|time| per_packet(time, passes - 1)),
        ..engine.finish()?
    })
}

/// Copies the packet into `frame`. Zeros in place of snapped bytes get a checksum that fits them.
fn restore(packet: &Packet, frame: &mut Vec<u8>) {
    frame.clear();
    frame.extend_from_slice(packet.frame);
    if packet.padding > 0 {
        offload::fill_checksum(frame);
    }
}
