//! Both ways from one side: a captured packet from a frontend to a client becomes what the chosen backend would have sent.
//!
//! Telling a reply from a first packet is also where a made-up gateway gets its Services.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::Duration;

use ahash::AHashMap;
use causeway_dataplane::spec::Protocol;
use causeway_dataplane::{PortableFlow, Summary, inspect, readdress};
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use lru::LruCache;

use super::engine::Engine;
use super::made_up::is_unicast;
use super::offload;
use super::tape::{Count, Feed, Turn};

/// How many fragments may wait for the first of their datagram, and for how long.
const MAX_WAITING: usize = 256;
const MAX_WAIT_NS: u64 = 1_000_000_000;
const DATAGRAMS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// The config allows no shorter timeout, so a flow that was seen within this time is still there.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

/// A flow, as its client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Conversation {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
}

/// A datagram's source, destination and id.
type Datagram = (IpAddr, IpAddr, u32);

fn datagram(summary: &Summary) -> Option<Datagram> {
    Some((summary.source.ip(), summary.destination.ip(), summary.fragment_id?))
}

/// Tells replies from first packets, and turns them round.
pub(super) struct Replies {
    /// The conversations that have a client's packet in the batch `batch`, and whether one of those is an opener.
    queued: AHashMap<Conversation, bool>,
    batch: u64,
    /// What was decided for each datagram's first fragment. Later fragments have no ports, and follow it.
    datagrams: LruCache<Datagram, Turn>,
    waiting: VecDeque<(Datagram, u64, Vec<u8>)>,
}

impl Replies {
    pub fn new() -> Self {
        Self { queued: AHashMap::new(), batch: 0, datagrams: LruCache::new(DATAGRAMS), waiting: VecDeque::new() }
    }

    /// Feeds one captured packet.
    pub fn take(&mut self, frame: &mut [u8], time_ns: u64, feed: &mut Feed) -> io::Result<()> {
        while let Some((_, since, _)) = self.waiting.front()
            && (self.waiting.len() >= MAX_WAITING || time_ns.saturating_sub(*since) > MAX_WAIT_NS)
        {
            self.release_oldest(feed)?;
        }
        self.take_frame(frame, time_ns, Count::Packet, feed)
    }

    /// Feeds the fragments that are still waiting.
    pub fn finish(&mut self, feed: &mut Feed) -> io::Result<()> {
        (0..self.waiting.len()).try_for_each(|_| self.release_oldest(feed))
    }

    fn release_oldest(&mut self, feed: &mut Feed) -> io::Result<()> {
        self.waiting
            .pop_front()
            .map_or(Ok(()), |(_, time_ns, frame)| feed.put(&frame, time_ns, Count::Packet, Turn::Plain))
    }

    fn take_frame(&mut self, frame: &mut [u8], time_ns: u64, count: Count, feed: &mut Feed) -> io::Result<()> {
        let Some(summary) = inspect(frame) else { return feed.put(frame, time_ns, count, Turn::Plain) };
        let turn = match (summary.protocol, datagram(&summary)) {
            (Some(protocol), _) => self.turn_by_ports(protocol, &summary, frame, time_ns, feed)?,
            (None, Some(datagram)) => match self.datagrams.get(&datagram) {
                Some(&turn) => turn,
                None => {
                    self.waiting.push_back((datagram, time_ns, frame.to_vec()));
                    return Ok(());
                }
            },
            (None, None) => {
                // A GSO packet with no length in its header shows its ports only once it is segmented.
                if let Some(segments) = offload::segments(frame, feed.arrival(frame).1) {
                    let mut segments = segments.into_iter().zip(count.then_segments());
                    return segments
                        .try_for_each(|(mut frame, count)| self.take_frame(&mut frame, time_ns, count, feed));
                }
                self.turn_by_quote(&summary, &mut feed.engine)?
            }
        };
        put(frame, time_ns, count, turn, feed)?;

        if let (Some(_), Some(datagram)) = (summary.protocol, datagram(&summary)) {
            self.datagrams.put(datagram, turn);
            while let Some(position) = self.waiting.iter().position(|(theirs, ..)| *theirs == datagram)
                && let Some((_, _, mut frame)) = self.waiting.remove(position)
            {
                put(&mut frame, time_ns, Count::Packet, turn, feed)?;
            }
        }
        Ok(())
    }

    fn turn_by_ports(
        &mut self,
        protocol: Protocol,
        summary: &Summary,
        frame: &[u8],
        time_ns: u64,
        feed: &mut Feed,
    ) -> io::Result<Turn> {
        let (source, destination) = (summary.source, summary.destination);
        let answered = Conversation { protocol, client: destination, frontend: source };
        let opens = summary.is_syn && !summary.is_ack;
        if !opens && let Some(flow) = self.settled_flow(&answered, &mut feed.engine)? {
            return Ok(reply(answered, &flow));
        }
        let is_frontend = |feed: &Feed, address| feed.engine.gateway.tables().service_at(protocol, address).is_some();
        if !feed.engine.gateway.is_made_up() {
            if is_frontend(feed, source) && !is_frontend(feed, destination) {
                return Ok(Turn::Orphan);
            }
        } else if protocol != Protocol::Icmp && is_unicast(source.ip()) && is_unicast(destination.ip()) {
            let accepts = summary.is_syn && summary.is_ack;
            let frontend = if accepts { source } else { destination };
            if !is_frontend(feed, frontend) {
                // The packets before this one must not meet its Service.
                feed.engine.flush()?;
                feed.engine.gateway.add_service(protocol, frontend, feed.tape.is_none());
            }
            if accepts && let Some(syn) = missing_syn(&answered, frame) {
                feed.put(&syn, time_ns, Count::MadeUp, Turn::Opener)?;
                feed.engine.flush()?;
                return Ok(Turn::Reply(answered));
            }
        }

        // SCTP's chunks are not looked at, so any of its packets may be an INIT.
        let may_open = opens || protocol == Protocol::Sctp;
        if std::mem::replace(&mut self.batch, feed.engine.batches) != feed.engine.batches {
            self.queued.clear();
        }
        *self.queued.entry(Conversation { protocol, client: source, frontend: destination }).or_default() |= may_open;
        Ok(if may_open { Turn::Opener } else { Turn::Plain })
    }

    /// An ICMP error that the frontend's address sends about a client's packet is a reply too.
    fn turn_by_quote(&mut self, summary: &Summary, engine: &mut Engine) -> io::Result<Turn> {
        let quoted = summary.quotes.map(|(protocol, client, frontend)| Conversation { protocol, client, frontend });
        let ends = (summary.source.ip(), summary.destination.ip());
        let Some(quoted) = quoted.filter(|quoted| (quoted.frontend.ip(), quoted.client.ip()) == ends) else {
            return Ok(Turn::Plain);
        };
        Ok(self.settled_flow(&quoted, engine)?.map_or(Turn::Plain, |flow| reply(quoted, &flow)))
    }

    /// The conversation's flow. The batch is run early only if a packet in it could make or replace that flow.
    fn settled_flow(&self, conversation: &Conversation, engine: &mut Engine) -> io::Result<Option<PortableFlow>> {
        let flow = engine.flow(conversation);
        match self.queued.get(conversation).filter(|_| self.batch == engine.batches) {
            Some(&opens) if opens || flow.as_ref().is_none_or(|flow| flow.idle >= SHORTEST_TIMEOUT) => {
                engine.flush()?;
                Ok(engine.flow(conversation))
            }
            _ => Ok(flow),
        }
    }
}

/// With direct server return a reply does not come our way, so it stays as it is.
fn reply(conversation: Conversation, flow: &PortableFlow) -> Turn {
    if flow.is_direct() { Turn::Plain } else { Turn::Reply(conversation) }
}

/// Feeds a frame, turned round if it is a reply.
fn put(frame: &mut [u8], time_ns: u64, count: Count, turn: Turn, feed: &mut Feed) -> io::Result<()> {
    if let Turn::Reply(conversation) = &turn {
        let Some(flow) = feed.engine.flow(conversation) else { return feed.put(frame, time_ns, count, Turn::Orphan) };
        readdress(frame, flow.backend, flow.translated_client);
    }
    feed.put(frame, time_ns, count, turn)
}

/// The SYN that `syn_ack` answers, for a capture that began just after it.
fn missing_syn(conversation: &Conversation, syn_ack: &[u8]) -> Option<Vec<u8>> {
    const TTL: u8 = 64;
    let Some(TransportSlice::Tcp(answer)) = SlicedPacket::from_ethernet(syn_ack).ok()?.transport else { return None };
    let Conversation { client, frontend, .. } = conversation;
    let ethernet = PacketBuilder::ethernet2([0; 6], [0; 6]);
    let ip = match (client.ip(), frontend.ip()) {
        (IpAddr::V4(client), IpAddr::V4(frontend)) => ethernet.ipv4(client.octets(), frontend.octets(), TTL),
        (IpAddr::V6(client), IpAddr::V6(frontend)) => ethernet.ipv6(client.octets(), frontend.octets(), TTL),
        _ => return None,
    };
    let mut syn = Vec::new();
    let tcp = ip.tcp(client.port(), frontend.port(), answer.acknowledgment_number().wrapping_sub(1), u16::MAX);
    tcp.syn().write(&mut syn, &[]).ok().map(|()| syn)
}
