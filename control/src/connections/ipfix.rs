//! Sends records as IPFIX over UDP (RFC 7011), with the elements for NAT (RFC 8158) and for the reverse direction (RFC 5103).
//!
//! | What | Elements |
//! |---|---|
//! | Every record | Addresses, ports, protocol, `ingressInterface` and times; the name as `userName`, and the Service as `applicationName` |
//! | `open`, `close` | `natEvent` 4 and 5 (IPv6: 1 and 2), the `postNAT` addresses and ports, and the counts with their reverse elements |
//! | `refused` | `firewallEvent` 3 |

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use causeway_dataplane::spec::Protocol;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::patience::Patience;
use super::record::{Kind, Parties, Record, Totals, Translation, millis};

const VERSION: u16 = 10;
const HEADER_BYTES: usize = 16;
const TEMPLATE_SET: u16 = 2;
const FIRST_TEMPLATE: u16 = 256;
/// With its headers, a message fits the smallest MTU of IPv6.
const MESSAGE_BYTES: usize = 1232;
/// A collector that starts after us can read nothing for this long.
const TEMPLATE_INTERVAL: Duration = Duration::from_secs(5);
const VARIABLE: u16 = 0xffff;
/// Marks an element as an enterprise's. Ours are all those that mean "of the reverse direction".
const REVERSE: u16 = 0x8000;
const REVERSE_ENTERPRISE: u32 = 29305;

/// Shows `put` each element of a record, with its number and its value, and whether its length varies.
fn elements(record: &Record<'_>, mut put: impl FnMut(u16, &[u8], bool)) {
    let mut fixed = |id, value: &[u8]| put(id, value, false);
    let mut end = |[v4, v6, port]: [u16; 3], end: SocketAddr| {
        match end.ip() {
            IpAddr::V4(ip) => fixed(v4, &ip.octets()),
            IpAddr::V6(ip) => fixed(v6, &ip.octets()),
        }
        fixed(port, &end.port().to_be_bytes());
    };
    // source... and destination..., and the same after postNAT... and postNAPT...
    end([8, 27, 7], record.client);
    end([12, 28, 11], record.frontend);
    if let Some(Translation { backend, source }) = record.translation {
        end([225, 281, 227], source);
        end([226, 282, 228], backend);
    }
    let (time, is_v6, is_close) = (millis(record.time), record.client.is_ipv6(), record.event == Kind::Close);
    let totals = record.totals.unwrap_or(Totals::new([time; 2], Default::default()));
    // protocolIdentifier, ingressInterface, observationTimeMilliseconds, flowStartMilliseconds, flowEndMilliseconds
    fixed(4, &[record.protocol.number(is_v6)]);
    fixed(10, &record.parties.interface_index.to_be_bytes());
    fixed(323, &time.to_be_bytes());
    fixed(152, &totals.span[0].to_be_bytes());
    fixed(153, &totals.span[1].to_be_bytes());
    if record.translation.is_some() {
        // natEvent: a NAT44 session's, or for IPv6, which has none of its own, a translation's
        fixed(230, &[if is_v6 { 1 } else { 4 } + u8::from(is_close)]);
        // octetDeltaCount and packetDeltaCount
        fixed(1, &totals.client_bytes.to_be_bytes());
        fixed(2, &totals.client_packets.to_be_bytes());
        fixed(REVERSE | 1, &totals.backend_bytes.to_be_bytes());
        fixed(REVERSE | 2, &totals.backend_packets.to_be_bytes());
    } else {
        // firewallEvent: denied
        fixed(233, &[3]);
    }
    // userName and applicationName
    put(371, record.parties.client_name.as_deref().unwrap_or_default().as_bytes(), true);
    put(96, record.parties.service.as_deref().unwrap_or_default().as_bytes(), true);
}

fn template_of(record: &Record<'_>) -> u16 {
    FIRST_TEMPLATE + 2 * u16::from(record.translation.is_none()) + u16::from(record.client.is_ipv6())
}

/// The content of the set of all templates.
fn templates() -> Vec<u8> {
    let (mut set, parties) = (Vec::new(), &Parties::default());
    for any in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()].map(|ip| SocketAddr::new(ip, 0)) {
        for translation in [Some(Translation { backend: any, source: any }), None] {
            let refusal = Record::new(Kind::Refused, SystemTime::UNIX_EPOCH, Protocol::Tcp, [any; 2], parties);
            let (record, mut fields, mut count) = (Record { translation, ..refusal }, Vec::<u8>::new(), 0);
            elements(&record, |id, value, varies| {
                fields.extend(
                    [id, if varies { VARIABLE } else { value.len() as u16 }].map(u16::to_be_bytes).as_flattened(),
                );
                fields.extend((id & REVERSE != 0).then_some(REVERSE_ENTERPRISE.to_be_bytes()).iter().flatten());
                count += 1;
            });
            set.extend([template_of(&record), count].map(u16::to_be_bytes).as_flattened());
            set.extend(fields);
        }
    }
    set
}

pub(super) struct IpfixSink {
    collector: SocketAddr,
    socket: Option<UdpSocket>,
    patience: Patience,
    /// The sets of the next message, how many records they hold, and where the last of them begins.
    sets: Vec<u8>,
    records: u32,
    last_set: usize,
    /// Counts lost records too, by which a collector knows of them.
    sequence: u32,
    templates_due: Instant,
    /// Why a message has failed, and when.
    failure: Option<(String, Instant)>,
}

impl IpfixSink {
    pub fn new(collector: SocketAddr, patience: Patience) -> Self {
        let templates_due = Instant::now();
        Self {
            collector,
            socket: None,
            patience,
            sets: Vec::new(),
            records: 0,
            last_set: 0,
            sequence: 0,
            templates_due,
            failure: None,
        }
    }

    pub fn note_lost(&mut self, records: u64) {
        self.sequence = self.sequence.wrapping_add(records as u32);
    }

    /// Gives the number of records that could not be sent to make room for it.
    pub fn put(&mut self, record: &Record<'_>) -> u64 {
        let mut encoded = Vec::with_capacity(256);
        elements(record, |_, value, varies| {
            match u8::try_from(value.len()) {
                _ if !varies => {}
                Ok(short) if short < u8::MAX => encoded.push(short),
                _ => encoded.extend([u8::MAX].into_iter().chain((value.len() as u16).to_be_bytes())),
            }
            encoded.extend(value);
        });
        let lost = if HEADER_BYTES + self.sets.len() + 4 + encoded.len() > MESSAGE_BYTES { self.flush() } else { 0 };
        self.append(template_of(record), &encoded);
        self.records += 1;
        lost
    }

    fn append(&mut self, set: u16, content: &[u8]) {
        if !self.sets[self.last_set..].starts_with(&set.to_be_bytes()) {
            self.last_set = self.sets.len();
            self.sets.extend([set.to_be_bytes(), [0; 2]].as_flattened());
        }
        self.sets.extend(content);
        let length = (self.sets.len() - self.last_set) as u16;
        self.sets[self.last_set + 2..][..2].copy_from_slice(&length.to_be_bytes());
    }

    /// Gives the number of records that could not be sent.
    pub fn flush(&mut self) -> u64 {
        if self.records == 0 {
            return 0;
        }
        let (sets, records, now) = (self.take_sets(), std::mem::take(&mut self.records), Instant::now());
        let mut sent = Ok(());
        if self.templates_due <= now {
            self.append(TEMPLATE_SET, &templates());
            let templates = self.take_sets();
            (sent, self.templates_due) = (self.send(&templates), now + TEMPLATE_INTERVAL);
        }
        let sent = sent.and_then(|()| self.send(&sets));
        self.sequence = self.sequence.wrapping_add(records);
        let Err(error) = sent else { return 0 };
        // The socket keeps the source address that it began with, which the host may have lost.
        self.socket.take_if(|_| ![io::ErrorKind::WouldBlock, io::ErrorKind::ConnectionRefused].contains(&error.kind()));
        (self.failure, self.templates_due) = (Some((format!("{}: {error}", self.collector), now)), now);
        records.into()
    }

    fn take_sets(&mut self) -> Vec<u8> {
        self.last_set = 0;
        std::mem::take(&mut self.sets)
    }

    fn send(&mut self, sets: &[u8]) -> io::Result<()> {
        let socket = self.socket.take().map_or_else(|| connect(self.collector), Ok)?;
        let lengths = [VERSION, (HEADER_BYTES + sets.len()) as u16].map(u16::to_be_bytes);
        let numbers = [(millis(SystemTime::now()) / 1000) as u32, self.sequence, 0].map(u32::to_be_bytes);
        let (socket, message) =
            (self.socket.insert(socket), [lengths.as_flattened(), numbers.as_flattened(), sets].concat());
        match socket.send(&message) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let mut room = [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)];
                self.patience.spend(|left| _ = ppoll(&mut room, Some(left.into()), None));
                socket.send(&message).map(drop)
            }
            sent => sent.map(drop),
        }
    }

    /// UDP never shows that all is well, so a failure stands for a while.
    pub fn failure(&self) -> Option<String> {
        self.failure.clone().filter(|(_, at)| at.elapsed() < 2 * TEMPLATE_INTERVAL).map(|(why, _)| why)
    }
}

fn connect(collector: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if collector.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_nonblocking(true).and_then(|()| socket.connect(collector)).map(|()| socket)
}

#[cfg(test)]
mod tests {
    use causeway_lab::Netns;

    use super::*;

    #[test]
    fn a_burst_that_outruns_the_link_waits_for_it() {
        let host = Netns::new("exporter");
        host.run("tc qdisc add dev lo root tbf rate 2mbit burst 4k limit 10m");
        let lost: u64 = host.enter(|| {
            let collector = UdpSocket::bind("127.0.0.1:0").unwrap();
            let (address, parties) = (collector.local_addr().unwrap(), Parties::default());
            let mut sink = IpfixSink::new(address, Patience::new(Duration::from_secs(60)));
            let record = Record::new(Kind::Refused, SystemTime::now(), Protocol::Udp, [address; 2], &parties);
            (0..10_000).map(|_| sink.put(&record)).sum::<u64>() + sink.flush()
        });
        assert_eq!(lost, 0);
    }
}
