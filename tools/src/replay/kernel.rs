//! Plays the kernel's part for egress rules: routes each packet, unless it answers a conversation that came in without us.
//!
//! In live traffic the steering programs remember those conversations, so that their replies never depend on `dpd`.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use causeway_dataplane::spec::{EgressSpec, Protocol};
use causeway_dataplane::{Arrival, Tables, inspect};
use lru::LruCache;

const CONVERSATIONS: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();
/// How long an inbound conversation other than TCP may be silent.
const TIMEOUT: Duration = Duration::from_secs(180);

pub(super) struct Kernel {
    rules: Vec<EgressSpec>,
    /// When each inbound conversation was last seen, by the protocol, source and destination of its replies.
    inbound: LruCache<(Option<Protocol>, SocketAddr, SocketAddr), Duration>,
}

impl Kernel {
    /// `None` with no rules, since routing then changes nothing.
    pub fn new(rules: &[EgressSpec]) -> Option<Self> {
        (!rules.is_empty()).then(|| Self { rules: rules.to_vec(), inbound: LruCache::new(CONVERSATIONS) })
    }

    /// The arrival with which the pipeline is to see a frame.
    pub fn route(&mut self, tables: &Tables, frame: &[u8], arrival: Arrival, now: Duration) -> Arrival {
        let Some(packet) = inspect(frame) else { return arrival };
        let routed = tables.routed(arrival, packet.destination.ip());
        // The first fragment decides for its datagram.
        if packet.is_later_fragment {
            return routed;
        }
        // An ICMP error goes against the packet that it quotes.
        let quoted = packet.quotes.map(|(protocol, source, destination)| (Some(protocol), destination, source));
        let key @ (protocol, source, destination) =
            quoted.unwrap_or((packet.protocol, packet.source, packet.destination));
        let comes_in_against = |rule: &EgressSpec| {
            tables.link_index(arrival.link()) == Some(rule.link)
                && rule.from.iter().any(|it| it.contains(&destination.ip()))
        };
        if self.rules.iter().any(comes_in_against) {
            self.inbound.put((protocol, destination, source), now);
            return routed;
        }
        let is_known = |&seen: &Duration| protocol == Some(Protocol::Tcp) || now - seen <= TIMEOUT;
        let is_answer = if packet.is_syn { packet.is_ack } else { self.inbound.get(&key).is_some_and(is_known) };
        if !is_answer {
            return routed;
        }
        self.inbound.put(key, now);
        arrival
    }
}
