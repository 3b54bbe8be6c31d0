//! Reads and writes the kernel's own connections. The attributes are `linux/netfilter/nfnetlink_conntrack.h`'s.

use std::net::SocketAddr;

use causeway_dataplane::spec::Protocol;
use causeway_dataplane::{Connection, Remains};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::error::{Context, Refusal, Result, tolerate};
use super::netlink::{NETFILTER_HEADER_LEN, Netlink, Request, address, attribute, big_endian, nest, octets, put};
use super::sysctl;

const NEW: i32 = 0;
const GET: i32 = 1;
const DELETE: i32 = 2;
const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOINFO: u16 = 4;
const NAT_SRC: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const NAT_DST: u16 = 13;
const ZONE: u16 = 18;
const PROTOINFO_TCP: u16 = 1;
const PROTOINFO_SCTP: u16 = 3;
const SEEN_REPLY: u32 = 2;
const ASSURED: u32 = 4;
const CONFIRMED: u32 = 8;
/// `ESTABLISHED` of TCP and of SCTP, and the first of TCP's states in which both sides have finished.
const TCP_ESTABLISHED: u8 = 3;
const SCTP_ESTABLISHED: u8 = 4;
const TCP_LAST_ACK: u8 = 6;
/// `SACK_PERM` and `BE_LIBERAL`, as flags and as their mask: conntrack has not seen the windows, and must believe any.
const LIBERAL: [u8; 2] = [0x0a; 2];
/// The first packet that passes sets the kernel's own timeout.
const CONNECTION_SECONDS: u32 = 86_400;
const DATAGRAM_SECONDS: u32 = 180;
/// A packet may make an entry anew between its removal and its replacement.
const ATTEMPTS: usize = 4;

const PROTOCOLS: [(Protocol, i32); 3] =
    [(Protocol::Tcp, libc::IPPROTO_TCP), (Protocol::Udp, libc::IPPROTO_UDP), (Protocol::Sctp, libc::IPPROTO_SCTP)];

pub struct Conntrack(Netlink);

impl Conntrack {
    pub fn open() -> Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self).context(|| "reach conntrack")
    }

    /// Whether the kernel tracks any connection. Asking for them would load its modules.
    pub fn has_entries() -> bool {
        sysctl::read("net/netfilter/nf_conntrack_count").is_ok_and(|count| count != "0")
    }

    /// The open connections of TCP, UDP and SCTP in the default zone.
    pub fn connections(&self) -> Result<Vec<Connection>> {
        self.0.dump(request(GET, 0, None, &[]), parse).context(|| "list the kernel's connections")
    }

    /// Leaves the kernel what it must know of a connection that has become ours.
    pub fn release(&self, connection: &Connection, remains: Remains) -> Result<()> {
        let released = match remains {
            Remains::Nothing => self.remove(connection),
            Remains::BridgedReplies if connection.protocol != Protocol::Tcp => Ok(()),
            Remains::BridgedReplies => {
                let attributes = [original(connection), protocol_info(connection)];
                tolerate(self.0.change(request(NEW, 0, Some(connection), &attributes)), &[libc::ENOENT])
            }
            Remains::Untranslated(to) => {
                let plain =
                    Connection { frontend: to, backend: to, translated_client: connection.client, ..*connection };
                self.replace(connection, &Connection { is_replied: true, ..plain })
            }
        };
        released.context(|| format!("take over the kernel's connection from {}", connection.client))
    }

    /// Has the kernel's NAT carry a connection that was ours.
    pub fn hand_back(&self, connection: &Connection) -> Result<()> {
        // With a backend on the host, the kernel knows the connection as we gave it the packets.
        let as_delivered =
            Connection { client: connection.translated_client, frontend: connection.backend, ..*connection };
        self.replace(&as_delivered, connection)
            .context(|| format!("give the kernel the connection from {}", connection.client))
    }

    fn remove(&self, connection: &Connection) -> Result<(), Refusal> {
        tolerate(self.0.change(request(DELETE, 0, Some(connection), &[original(connection)])), &[libc::ENOENT])
    }

    fn replace(&self, old: &Connection, new: &Connection) -> Result<(), Refusal> {
        let attempt = || self.remove(old).and(self.remove(new)).and_then(|()| self.0.change(creation(new)));
        let mut outcomes = (0..ATTEMPTS).map(|_| attempt());
        let settled = outcomes.find(|outcome| !outcome.as_ref().is_err_and(|refusal| refusal.is(libc::EEXIST)));
        settled.unwrap_or_else(attempt)
    }
}

fn request(kind: i32, flags: u16, about: Option<&Connection>, attributes: &[Vec<u8>]) -> Request {
    let family = about.map_or(libc::AF_UNSPEC, |it| if it.client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 });
    Request::netfilter(libc::NFNL_SUBSYS_CTNETLINK, kind, flags, family, 0, &attributes.concat())
}

fn tuple(kind: u16, protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let first = if from.is_ipv4() { 1 } else { 3 };
    let addresses = nest(1, &[put(first, &octets(from.ip())), put(first + 1, &octets(to.ip()))]);
    let ports =
        [put(1, &[protocol.number(false)]), put(2, &from.port().to_be_bytes()), put(3, &to.port().to_be_bytes())];
    nest(kind, &[addresses, nest(2, &ports)])
}

fn original(connection: &Connection) -> Vec<u8> {
    tuple(TUPLE_ORIG, connection.protocol, connection.client, connection.frontend)
}

fn protocol_info(connection: &Connection) -> Vec<u8> {
    let [client, backend] = connection.tags.map(u32::to_be_bytes);
    let info = match connection.protocol {
        Protocol::Tcp => nest(PROTOINFO_TCP, &[put(1, &[TCP_ESTABLISHED]), put(4, &LIBERAL), put(5, &LIBERAL)]),
        Protocol::Sctp => nest(PROTOINFO_SCTP, &[put(1, &[SCTP_ESTABLISHED]), put(2, &client), put(3, &backend)]),
        _ => return Vec::new(),
    };
    nest(PROTOINFO, &[info])
}

fn creation(connection: &Connection) -> Request {
    let Connection { protocol, client, frontend, translated_client, backend, .. } = *connection;
    let translation = |kind, from: SocketAddr, to: SocketAddr| {
        let (first, port) = (if to.is_ipv4() { 1 } else { 4 }, to.port().to_be_bytes());
        let range =
            [put(first, &octets(to.ip())), put(first + 1, &octets(to.ip())), nest(3, &[put(1, &port), put(2, &port)])];
        if from == to { Vec::new() } else { nest(kind, &range) }
    };
    let status = CONFIRMED | if connection.is_replied { SEEN_REPLY | ASSURED } else { 0 };
    let seconds = if protocol.has_connections() { CONNECTION_SECONDS } else { DATAGRAM_SECONDS };
    let attributes = [
        original(connection),
        tuple(TUPLE_REPLY, protocol, frontend, client),
        put(STATUS, &status.to_be_bytes()),
        put(TIMEOUT, &seconds.to_be_bytes()),
        protocol_info(connection),
        translation(NAT_SRC, client, translated_client),
        translation(NAT_DST, frontend, backend),
    ];
    request(NEW, NLM_F_CREATE | NLM_F_EXCL, Some(connection), &attributes)
}

pub(super) fn parse(payload: &[u8]) -> Option<Connection> {
    let get = |kind| attribute(payload.get(NETFILTER_HEADER_LEN..)?, kind);
    let ends = |kind| {
        let (addresses, transport) = (attribute(get(kind)?, 1)?, attribute(get(kind)?, 2)?);
        let end = |n: u16| {
            let ip = address(attribute(addresses, 1 + n).or_else(|| attribute(addresses, 3 + n))?)?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(*attribute(transport, 2 + n)?.first_chunk()?)))
        };
        let number = i32::from(*attribute(transport, 1)?.first()?);
        Some((PROTOCOLS.iter().find(|it| it.1 == number)?.0, end(0)?, end(1)?))
    };
    let info = |protocol, kind| attribute(attribute(get(PROTOINFO)?, protocol)?, kind);
    if get(ZONE).is_some() || info(PROTOINFO_TCP, 1).is_some_and(|state| state >= &[TCP_LAST_ACK][..]) {
        return None;
    }
    let ((protocol, client, frontend), (_, backend, translated_client)) = (ends(TUPLE_ORIG)?, ends(TUPLE_REPLY)?);
    Some(Connection {
        protocol,
        client,
        frontend,
        translated_client,
        backend,
        is_replied: get(STATUS).and_then(big_endian)? & SEEN_REPLY != 0,
        mark: get(MARK).and_then(big_endian).unwrap_or(0),
        tags: [2, 3].map(|kind| info(PROTOINFO_SCTP, kind).and_then(big_endian).unwrap_or(0)),
    })
}
