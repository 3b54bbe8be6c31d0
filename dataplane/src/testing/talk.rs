//! A conversation through the test gateway, as its two ends see it.

use super::*;
use crate::Phase;
use crate::spec::Protocol;

/// The verification tags that SCTP packets carry towards each end.
pub const CLIENT_TAG: u32 = 0xc1c1;
pub const BACKEND_TAG: u32 = 0xbaba;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Talk {
    pub protocol: Protocol,
    /// How the client's packets come.
    pub way: Way,
    pub client: At,
    pub frontend: At,
    /// The client as the backend sees it.
    pub source: At,
    pub backend: At,
}

impl Talk {
    /// An ordinary packet from the client.
    pub fn up(&self) -> Message {
        match self.protocol {
            Protocol::Tcp => tcp(self.client, self.frontend, ACK),
            Protocol::Udp => udp(self.client, self.frontend),
            Protocol::Sctp => sctp(self.client, self.frontend, Chunk::Data, BACKEND_TAG),
            Protocol::Icmp | Protocol::Other => ping(self.client, self.frontend),
        }
    }

    /// An ordinary packet from the backend.
    pub fn down(&self) -> Message {
        let (from, to) = (self.backend, self.source);
        match self.protocol {
            Protocol::Tcp => {
                message(from, to, Kind::Tcp { flags: ACK, seq: BACKEND_SEQ, ack: CLIENT_SEQ, options: Vec::new() })
            }
            Protocol::Udp => udp(from, to),
            Protocol::Sctp => sctp(from, to, Chunk::Data, CLIENT_TAG),
            Protocol::Icmp | Protocol::Other => pong(from, to),
        }
    }

    /// What the other end should get for a packet from either end, but for its TTL.
    pub fn translated(&self, message: &Message) -> Message {
        if self.is_up(message) {
            message.clone().between(self.source, self.backend)
        } else {
            message.clone().between(self.frontend, self.client)
        }
    }

    fn is_up(&self, message: &Message) -> bool {
        (message.from, message.to) == (self.client, self.frontend)
    }
}

impl Gateway {
    /// Sends a first packet, which must be forwarded.
    #[track_caller]
    pub fn open(&mut self, first: &Message) -> Talk {
        self.open_by(self.way_of(first), first)
    }

    #[track_caller]
    pub fn open_by(&mut self, way: Way, first: &Message) -> Talk {
        let out = self.send_by(way, first).forwarded();
        let protocol = match first.kind {
            Kind::Tcp { .. } => Protocol::Tcp,
            Kind::Udp => Protocol::Udp,
            Kind::Sctp { .. } => Protocol::Sctp,
            _ => Protocol::Icmp,
        };
        assert_eq!(out, first.clone().between(out.from, out.to).ttl(out.ttl));
        Talk { protocol, way, client: first.from, frontend: first.to, source: out.from, backend: out.to }
    }

    /// Sends a first packet and the rest of its protocol's handshake.
    #[track_caller]
    pub fn establish(&mut self, first: &Message) -> Talk {
        let talk = self.open(first);
        self.shake_hands(&talk);
        talk
    }

    #[track_caller]
    pub fn shake_hands(&mut self, talk: &Talk) {
        let (accept, confirm) = match talk.protocol {
            Protocol::Tcp => (talk.down().flags(SYN | ACK), talk.up()),
            Protocol::Sctp => (
                sctp(talk.backend, talk.source, Chunk::InitAck, CLIENT_TAG),
                sctp(talk.client, talk.frontend, Chunk::CookieEcho, BACKEND_TAG),
            ),
            Protocol::Udp | Protocol::Icmp | Protocol::Other => (talk.down(), talk.up()),
        };
        self.relay(talk, &accept);
        self.relay(talk, &confirm);
    }

    #[track_caller]
    pub fn connect(&mut self, client: At, frontend: At) -> Talk {
        self.establish(&syn(client, frontend))
    }

    /// Sends a packet from either end, which must reach the other translated and otherwise unchanged.
    #[track_caller]
    pub fn relay(&mut self, talk: &Talk, message: &Message) -> Effect {
        let outcome = self.send_by(if talk.is_up(message) { talk.way } else { self.way_of(message) }, message);
        let out = outcome.forwarded();
        assert_eq!(out, talk.translated(message).ttl(out.ttl));
        outcome
    }

    /// Requires that both directions work. The second packet each way may take the shortcut that the first left.
    #[track_caller]
    pub fn carries(&mut self, talk: &Talk) {
        for message in [talk.up(), talk.down(), talk.up(), talk.down()] {
            self.relay(talk, &message);
        }
    }

    #[track_caller]
    pub fn close(&mut self, talk: &Talk) {
        for message in [talk.up().flags(FIN | ACK), talk.down().flags(FIN | ACK), talk.up()] {
            self.relay(talk, &message);
        }
    }

    /// The phase of the conversation's flow, unless that has ended or expired.
    pub fn phase(&self, talk: &Talk) -> Option<Phase> {
        let ends = [talk.client, talk.frontend, talk.source, talk.backend].map(|end| self.family.socket(end));
        let is_it = |flow: &crate::PortableFlow| {
            flow.protocol == talk.protocol && [flow.client, flow.frontend, flow.translated_client, flow.backend] == ends
        };
        self.flows().into_iter().find(is_it).map(|flow| flow.phase)
    }
}
