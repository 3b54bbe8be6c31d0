//! The Services that the twins serve, and conversations with them whose packets are ordinary or odd.

use etherparse::{PacketBuilder, TcpOptionElement};
use fastrand::Rng;

use super::twins::{LAN, PODS, PORT, WAN, Way, mac};
use super::*;

/// Each Service's address, forwarding and backends.
const SERVICES: [(&str, Forwarding, &[&str]); 4] = [
    ("10.43.0.1:80", Forwarding::Snat, &["10.42.0.11:8080", "10.42.0.12:8080"]),
    ("10.43.0.2:80", Forwarding::Nat, &["10.42.0.11:8081", "10.42.0.12:8081"]),
    ("10.43.0.3:80", Forwarding::Dsr, &["10.42.0.11:80"]),
    ("10.43.0.4:80", Forwarding::Nat, &["192.168.50.1:8080"]),
];

/// With at most so many backends each, and closed to these sources.
pub fn services(backends: usize, deny: &[&str]) -> Vec<(ServiceName, Option<Arc<ServiceSpec>>)> {
    let service = |(frontend, forwarding, addresses): (&str, _, &[&str])| {
        let port = |family: Family, protocol| {
            let backend = |at| BackendSpec {
                address: family.at(at),
                in_cluster_set: true,
                in_local_set: true,
                node_address: None,
            };
            PortSpec {
                name: String::new(),
                port: 80,
                protocol,
                ipv6: family == Family::V6,
                frontends: vec![FrontendSpec {
                    kind: FrontendKind::IngressIp,
                    address: family.at(frontend),
                    exclusive: true,
                }],
                backends: addresses.iter().copied().take(backends).map(backend).collect(),
            }
        };
        let ports =
            Family::BOTH.into_iter().flat_map(|it| [port(it, Protocol::Tcp), port(it, Protocol::Udp)]).collect();
        let name = ServiceName { namespace: "default".into(), name: frontend.into() };
        let access = AccessSpec { deny: nets(deny), ..AccessSpec::default() };
        let spec =
            ServiceSpec { ports, access, forwarding: Some(forwarding), ..ServiceSpec::without_ports(name.clone()) };
        (name, Some(Arc::new(spec)))
    };
    SERVICES.map(service).into()
}

/// A TCP segment's fields, of which a datagram has only the last three.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Of "SAFR".
    pub flags: &'static str,
    pub numbers: [u32; 2],
    pub options: Vec<TcpOptionElement>,
    pub payload: usize,
    pub ttl: u8,
    pub checksum: Option<u16>,
}

impl Segment {
    pub fn new(flags: &'static str, numbers: [u32; 2], payload: usize) -> Self {
        Self { flags, numbers, options: Vec::new(), payload, ttl: 64, checksum: None }
    }
}

pub struct Talk {
    pub is_tcp: bool,
    /// For each direction: how its packets come, and their source and destination. The backend's is learned.
    pub sides: [Option<(Way, SocketAddr, SocketAddr)>; 2],
    next: [u32; 2],
    step: usize,
}

impl Talk {
    pub fn new(is_tcp: bool, way: Way, from: SocketAddr, to: SocketAddr) -> Self {
        Self { is_tcp, sides: [Some((way, from, to)), None], next: [u32::MAX - 3000, 7], step: 0 }
    }

    pub fn any(rng: &mut Rng, port: u16) -> Self {
        let (family, wire) = (Family::BOTH[rng.usize(..2)], if rng.bool() { Way::Xdp } else { Way::Tc });
        let service = SERVICES[rng.usize(..SERVICES.len())].0;
        let (way, from, to) = match rng.u8(..8) {
            0 => (Way::Routed(0, PORT), OWN, service),
            1 => (Way::Routed(PODS, WAN), "10.42.0.11", SITE),
            2 | 3 => (wire(WAN), "198.51.100.8", service),
            _ => (wire(LAN), "192.168.50.7", service),
        };
        Self::new(rng.u8(..3) > 0, way, SocketAddr::new(family.at(from).ip(), port), family.at(to))
    }

    /// Learns the backend from a client's packet that has left by `link`.
    pub fn learn(&mut self, sent: &[u8], link: u32) {
        let (seen, (way, _, frontend)) = (inspect(sent).unwrap(), self.sides[0].unwrap());
        let back = match way {
            _ if Family::BOTH.iter().any(|it| it.at(OWN).ip() == seen.destination.ip()) => {
                Way::Routed(0, if link == LOOPBACK { LAN } else { link })
            }
            Way::Xdp(_) => Way::Xdp(link),
            _ => Way::Tc(link),
        };
        let is_direct = seen.destination == frontend && link != WAN;
        self.sides[1] = (!is_direct).then_some((back, seen.destination, seen.source));
    }

    pub fn frame(&self, side: usize, segment: &Segment) -> Vec<u8> {
        let (way, from, to) = self.sides[side].unwrap();
        let (Way::Tc(link) | Way::Xdp(link) | Way::Routed(_, link)) = way;
        let link = PacketBuilder::ethernet2(mac(link), mac(link));
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), segment.ttl),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), segment.ttl),
            _ => panic!("{from} and {to} are of two families"),
        };
        let (mut frame, payload) = (Vec::new(), Vec::from_iter((0..segment.payload).map(|n| n as u8)));
        if self.is_tcp {
            let mut tcp = TcpHeader::new(from.port(), to.port(), segment.numbers[0], 1000);
            [tcp.syn, tcp.ack, tcp.fin, tcp.rst] = ['S', 'A', 'F', 'R'].map(|flag| segment.flags.contains(flag));
            tcp.acknowledgment_number = segment.numbers[1];
            tcp.set_options(&segment.options).unwrap();
            ip.tcp_header(tcp).write(&mut frame, &payload).unwrap();
        } else {
            ip.udp(from.port(), to.port()).write(&mut frame, &payload).unwrap();
        }
        if let Some(checksum) = segment.checksum {
            let at = ETHERNET_LEN + if from.is_ipv6() { 40 } else { 20 } + if self.is_tcp { 16 } else { 6 };
            frame[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
        }
        frame
    }

    /// The next packet: a handshake, and then mostly data, with every kind of oddity now and then.
    pub fn speak(&mut self, rng: &mut Rng) -> (usize, Way, Vec<u8>) {
        const ODD_FLAGS: [&str; 9] = ["AF", "AF", "AF", "AF", "R", "AR", "S", "SA", "F"];
        let (side, flags) = match self.step {
            0 => (0, "S"),
            1 if rng.u8(..8) > 0 => (1, "SA"),
            2 if rng.u8(..8) > 0 => (0, "A"),
            _ => (rng.usize(..2), if rng.u8(..8) == 0 { ODD_FLAGS[rng.usize(..ODD_FLAGS.len())] } else { "A" }),
        };
        let side = if self.sides[side].is_some() { side } else { 0 };
        self.step += 1;
        let payload = if flags.contains('S') { 0 } else { [0, 1, 100, 1300, 1340 + rng.usize(..160)][rng.usize(..5)] };
        // The distances at which a sequence number starts or ceases to count.
        let edges: [u32; 6] = [1 << 14, 1 << 16, 5 << 14, 1 << 20, 0u32.wrapping_sub(1 << 16), 1 << 31];
        let mut jump = || if rng.u8(..6) == 0 { edges[rng.usize(..6)].wrapping_add_signed(rng.i32(-1..=1)) } else { 0 };
        let numbers = [side, 1 - side].map(|of| self.next[of].wrapping_add(jump()));
        if rng.bool() {
            self.next[side] = numbers[0].wrapping_add(rng.u32(..2) * payload as u32);
        }
        let mut segment = Segment::new(flags, numbers, payload);
        let mss = TcpOptionElement::MaximumSegmentSize([536, 1360, 1460, 8960][rng.usize(..4)]);
        segment.options = match rng.u8(..6) {
            0 => Vec::new(),
            _ if !flags.contains('S') => vec![TcpOptionElement::Timestamp(1, 2)],
            1 => vec![TcpOptionElement::Noop, mss],
            _ => vec![mss, TcpOptionElement::WindowScale(7)],
        };
        match rng.u8(..24) {
            0 => segment.ttl = rng.u8(..3),
            1 => segment.checksum = Some(0),
            2 => segment.checksum = Some(rng.u16(..)),
            _ => {}
        }
        let (mut frame, mut way) = (self.frame(side, &segment), self.sides[side].unwrap().0);
        match rng.u8(..32) {
            0..8 => frame.resize(frame.len().max(60), 0xaa),
            8 if payload > 0 => _ = frame.pop(),
            9 => way = Way::Tc([LAN, PODS, WAN][rng.usize(..3)]),
            10 => way = Way::Routed([LAN, PODS, 0][rng.usize(..3)], WAN),
            _ => {}
        }
        (side, way, frame)
    }
}

const LOOPBACK: u32 = causeway_dataplane::layout::LOOPBACK_INDEX;
