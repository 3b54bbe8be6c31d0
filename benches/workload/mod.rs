//! The traffic of the benchmarks: clients on `wan`, load balancers with source ranges, and backends behind SNAT on `pods`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use causeway_dataplane::spec::*;
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use ipnet::IpNet;
use serde_json::{Value, json};

/// With the four bytes of the frame check, 64 on the wire.
const FRAME_LEN: usize = 60;
pub const FRONTEND_PORT: u16 = 80;
pub const BACKEND_PORT: u16 = 8080;
pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// That of every neighbour.
pub const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x99];
pub const WAN: u32 = 2;
pub const PODS: u32 = 3;
const ZONES: u32 = 100;
const CLIENTS: u32 = 0x0a00_0000;
const FRONTENDS: u32 = 0xc612_0001;
const CLUSTER_IPS: u32 = 0x6441_0001;
const BACKENDS: u32 = 0xac14_0001;

pub fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16
}

/// A permutation of `0..len`.
pub fn shuffled(n: u32, len: u32) -> u32 {
    let bits = len.next_power_of_two().trailing_zeros();
    let round = |x: u32| {
        let x = x.wrapping_mul(0x9e37_79b1).wrapping_add(12345) & ((1 << bits) - 1);
        x ^ x >> (bits / 2 + 1)
    };
    std::iter::successors(Some(n), |&x| Some(round(round(x))))
        .skip(1)
        .find(|&x| x < len)
        .expect("a cycle returns to its start")
}

/// What a packet is.
#[derive(Clone, Copy)]
pub enum Kind {
    Udp,
    Syn,
    SynAck,
    /// With this sequence number.
    Data(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub flows: u32,
    pub services: u32,
    /// These two are per Service.
    pub backends: u32,
    pub ranges: u32,
    pub v6: bool,
    pub protocol: Protocol,
    /// Each client has both kinds of limit, and reaches neither.
    pub has_limits: bool,
    /// Each client has a name, which puts it into one of a hundred zones, each with grants of its own.
    pub has_access: bool,
    /// Each flow's packets are counted for the connection log.
    pub is_logged: bool,
    /// Sources are translated to addresses that a fleet shares, and changes are marked for its peers.
    pub is_replicated: bool,
}

impl Workload {
    /// UDP over IPv4 to 16 Services of 16 backends.
    pub fn of(flows: u32) -> Self {
        let (v6, has_limits, has_access, is_logged, is_replicated) = Default::default();
        Self {
            flows,
            services: 16,
            backends: 16,
            ranges: 1,
            protocol: Protocol::Udp,
            v6,
            has_limits,
            has_access,
            is_logged,
            is_replicated,
        }
    }

    pub fn address(&self, bits: u32) -> IpAddr {
        if self.v6 {
            Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(bits)).into()
        } else {
            Ipv4Addr::from_bits(bits).into()
        }
    }

    pub fn prefix(&self, bits: u32, len: u8) -> IpNet {
        IpNet::new(self.address(bits), len + if self.v6 { 96 } else { 0 }).expect("a short enough prefix")
    }

    pub fn frontend(&self, service: u32) -> IpAddr {
        self.address(FRONTENDS + service)
    }

    pub fn backend(&self, service: u32, backend: u32) -> IpAddr {
        self.address(BACKENDS + service * self.backends + backend)
    }

    /// The client and the frontend of flow `n`. No two flows have the same.
    pub fn ends(&self, n: u32) -> (SocketAddr, SocketAddr) {
        const PORTS: u32 = 64512;
        let (service, turn) = (n % self.services, n / self.services);
        let client = self.address(CLIENTS + (turn / PORTS + 1) * 4096 + mix(n.into()) as u32 % 4096);
        ((client, (1024 + turn % PORTS * 7919 % PORTS) as u16).into(), (self.frontend(service), FRONTEND_PORT).into())
    }

    /// The clients' network, among others that no client is in.
    pub fn source_ranges(&self, service: u32) -> Vec<IpNet> {
        let other = |n: u32| {
            self.prefix((11 << 24) + ((mix(u64::from(service) << 32 | u64::from(n)) as u32 % (89 << 16)) << 8), 24)
        };
        (1..self.ranges).map(other).chain([self.prefix(CLIENTS, 8)]).collect()
    }

    /// Each link's index, name, own address and the prefix that is routed to it.
    pub fn links(&self) -> [(u32, &'static str, IpNet, IpNet); 2] {
        [
            (WAN, "wan", self.prefix(0xc000_0201, 24), self.prefix(CLIENTS, 8)),
            (PODS, "pods", self.prefix(0x6440_0001, 24), self.prefix(BACKENDS, 14).trunc()),
        ]
    }

    pub fn network(&self) -> (NetworkSpec, PolicySpec) {
        // A share of two addresses has as many ports as the host's own gives.
        let shared = [1, 2].map(|n| self.address(0xc612_0000 + n));
        let (mut network, mut policy) = (NetworkSpec::default(), PolicySpec::default());
        for (index, name, own, destination) in self.links() {
            let (kind, addresses) = (LinkKind::Ethernet, vec![own]);
            network.links.push(LinkSpec {
                index,
                name: name.into(),
                kind,
                mac: GATEWAY_MAC,
                mtu: 1500,
                up: true,
                addresses,
                is_virtual: true,
            });
            network.routes.push(RouteSpec {
                destination,
                next_hops: vec![NextHopSpec { link: index, gateway: None }],
                mtu: None,
            });
            policy.interfaces.push(InterfaceSpec {
                link: index,
                scheme: if index == WAN { Scheme::InternetFacing } else { Scheme::Internal },
                internal_sources: Vec::new(),
                snat_addresses: Vec::from_iter(shared.into_iter().filter(|_| self.is_replicated && index == PODS)),
                loose_reverse_path: false,
            });
        }
        let most = self.has_limits.then_some(ClientLimit::MAX_RATE);
        policy.limits.internet_facing = ClientLimit { flows: most, new_flows_per_second: most };
        policy.zones.extend((0..ZONES).filter(|_| self.has_access).map(|n| {
            let grant = |namespace: String| GrantSpec { namespaces: Some(vec![namespace]), ..GrantSpec::default() };
            let grants = Some([format!("team{n}-*"), "bench".into()].map(grant).into());
            let (links, clients) = (Some(vec![WAN]), Some(vec![format!("team{n}-*")]));
            ZoneSpec { name: format!("z{n}"), links, clients, grants, ..ZoneSpec::default() }
        }));
        (network, policy)
    }

    /// Ten thousand, among which are the clients of the first million flows.
    pub fn names(&self) -> Vec<(IpNet, Option<Arc<str>>)> {
        let named = |n: u32| (self.address(CLIENTS + 4096 + n).into(), Some(format!("team{}-{n}", n % ZONES).into()));
        (0..10_000).filter(|_| self.has_access).map(named).collect()
    }

    /// The Services as Kubernetes has them.
    pub fn objects(&self) -> Vec<Value> {
        let (family, protocol) = (if self.v6 { "IPv6" } else { "IPv4" }, self.protocol.to_string().to_uppercase());
        let service = |n: u32| {
            let name = format!("s{n}");
            let endpoints = Vec::from_iter((0..self.backends).map(|at| json!({"addresses": [self.backend(n, at)]})));
            [
                json!({
                    "apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
                    "spec": {
                        "type": "LoadBalancer", "clusterIP": self.address(CLUSTER_IPS + n),
                        "ports": [{"port": FRONTEND_PORT, "protocol": protocol}], "loadBalancerSourceRanges": self.source_ranges(n),
                    },
                    "status": {"loadBalancer": {"ingress": [{"ip": self.frontend(n)}]}},
                }),
                json!({
                    "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family, "endpoints": endpoints,
                    "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                    "ports": [{"port": BACKEND_PORT, "protocol": protocol}],
                }),
            ]
        };
        (0..self.services).flat_map(service).collect()
    }

    /// One Service, with these of its backends.
    pub fn service(&self, n: u32, backends: impl Iterator<Item = u32>) -> Arc<ServiceSpec> {
        let backend = |backend| BackendSpec {
            address: (self.backend(n, backend), BACKEND_PORT).into(),
            in_cluster_set: true,
            in_local_set: false,
            node_address: None,
        };
        let frontend = FrontendSpec {
            kind: FrontendKind::IngressIp,
            address: (self.frontend(n), FRONTEND_PORT).into(),
            exclusive: true,
        };
        let port = PortSpec {
            name: String::new(),
            port: FRONTEND_PORT,
            protocol: self.protocol,
            ipv6: self.v6,
            frontends: vec![frontend],
            backends: backends.map(backend).collect(),
        };
        Arc::new(ServiceSpec {
            access: AccessSpec { allow: Some(self.source_ranges(n)), ..AccessSpec::default() },
            ports: vec![port],
            ..ServiceSpec::without_ports(ServiceName { namespace: "bench".into(), name: format!("s{n}") })
        })
    }
}

/// The headers of a frame for the gateway, up to IP.
pub fn ip_headers(source: IpAddr, destination: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(PEER_MAC, GATEWAY_MAC);
    match (source, destination) {
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        _ => unreachable!("a flow has one family"),
    }
}

/// Writes the smallest frame of its kind, with valid checksums, and returns its length.
pub fn write_frame(to: &mut [u8], (source, destination): (SocketAddr, SocketAddr), kind: Kind) -> usize {
    let ip = ip_headers(source.ip(), destination.ip());
    let (room, mut rest, padding) = (to.len(), to, [0; FRAME_LEN]);
    let payload = |headers: usize| &padding[..FRAME_LEN.saturating_sub(headers)];
    let written = if let Kind::Udp = kind {
        let udp = ip.udp(source.port(), destination.port());
        let payload = payload(udp.size(0));
        udp.write(&mut rest, payload)
    } else {
        let seq = if let Kind::Data(seq) = kind { seq } else { 0 };
        let tcp = ip.tcp(source.port(), destination.port(), seq, 8192);
        let tcp = match kind {
            Kind::Syn => tcp.syn(),
            Kind::SynAck => tcp.syn().ack(1),
            _ => tcp.ack(1),
        };
        let payload = payload(tcp.size(0));
        tcp.write(&mut rest, payload)
    };
    written.expect("room for the frame");
    room - rest.len()
}
