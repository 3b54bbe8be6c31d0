//! Plays the kernel's part for egress rules: routes each packet, unless it answers a conversation that came in without us.
//!
//! In live traffic the steering programs remember those conversations, so that their replies never depend on `dpd`.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::time::Duration;

use causeway_dataplane::spec::{EgressSpec, Protocol};
use causeway_dataplane::{Arrival, Summary, Tables, inspect};
use lru::LruCache;

const CONVERSATIONS: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
/// How long an inbound conversation other than TCP may be silent.
const TIMEOUT: Duration = Duration::from_secs(180);

pub(super) struct Kernel {
    rules: Vec<EgressSpec>,
    /// When each inbound conversation was last seen, by the protocol, source and destination of its replies.
    inbound: LruCache<(u8, SocketAddr, SocketAddr), Duration>,
    /// Whether each fragmented datagram is such a reply, as its first fragment showed.
    datagrams: LruCache<(IpAddr, IpAddr, u32), bool>,
}

impl Kernel {
    /// `None` with no rules, since routing then changes nothing.
    pub fn new(rules: &[EgressSpec]) -> Option<Self> {
        (!rules.is_empty()).then(|| Self {
            rules: rules.to_vec(),
            inbound: LruCache::new(CONVERSATIONS),
            datagrams: LruCache::new(CONVERSATIONS),
        })
    }

    /// The arrival with which the pipeline is to see a frame.
    pub fn route(&mut self, tables: &Tables, frame: &[u8], arrival: Arrival, now: Duration) -> Arrival {
        let Some(packet) = inspect(frame) else { return arrival };
        let datagram = packet.fragment_id.map(|id| (packet.source.ip(), packet.destination.ip(), id));
        let is_answer = if packet.is_later_fragment {
            datagram.is_some_and(|datagram| self.datagrams.get(&datagram) == Some(&true))
        } else {
            self.answers_inbound(&packet, tables.link_index(arrival.link()), now)
        };
        datagram.into_iter().for_each(|datagram| _ = self.datagrams.put(datagram, is_answer));
        if is_answer { arrival } else { tables.routed(arrival, packet.source.ip(), packet.destination.ip()) }
    }

    /// Notes the packet if it comes in against a rule, and says whether it answers a conversation that did.
    fn answers_inbound(&mut self, packet: &Summary, link: Option<u32>, now: Duration) -> bool {
        // An ICMP error goes against the packet that it quotes.
        let quoted = packet.quotes.map(|(protocol, from, to)| (protocol.number(to.is_ipv6()), to, from));
        let key @ (protocol, source, destination) =
            quoted.unwrap_or((packet.ip_protocol, packet.source, packet.destination));
        let covers =
            |rule: &EgressSpec| Some(rule.link) == link && rule.from.iter().any(|it| it.contains(&destination.ip()));
        if self.rules.iter().any(covers) {
            self.inbound.put((protocol, destination, source), now);
            return false;
        }
        let is_known = |&seen: &Duration| protocol == Protocol::Tcp.number(false) || now - seen <= TIMEOUT;
        let is_answer = if packet.is_syn { packet.is_ack } else { self.inbound.get(&key).is_some_and(is_known) };
        if is_answer {
            self.inbound.put(key, now);
        }
        is_answer
    }
}
