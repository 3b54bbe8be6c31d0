//! The kernel is the oracle: whatever framing gets a denied client through with no `dpd` must fail with one, up or down.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use causeway_lab::{
    Client, DEADLINE, Dpd, Dual, Family, Netns, RawSocket, SILENCE, Service, Tap, Topology, Veth, bridge, plan,
};
use fastrand::Rng;
use serde_json::json;

use super::framing::{Framing, Mac};
use super::{GATEWAY_GUEST, GUEST, LOOPBACK, dnat};
use crate::traffic::udp_socket;
use crate::traffic::wire::Packet;

const CASES: usize = 3000;
/// The host listens on both. The first is a frontend on its own address, and the second no business of ours.
const FRONTEND_PORT: u16 = 8443;
const HOST_PORT: u16 = 9000;
const NODE_PORT: u16 = 30080;
const EXTERNAL: Dual = plan::ingress_ip(2);
/// The host's by a `local` route alone.
const ROUTED_LOCAL: Dual = Dual::new([198, 19, 1, 5], [0x2001, 0xdb8, 0x19, 1], 5);
const GATEWAY_BRIDGED: Dual = Dual::new([172, 31, 0, 1], [0xfd00, 0x31, 0, 0], 1);
const BRIDGED: Dual = Dual::new([172, 31, 0, 2], [0xfd00, 0x31, 0, 0], 2);
const INTERFACES: [&str; 3] = ["wan", "guest", "br0"];
const TCP: u8 = 6;
const UDP: u8 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Party {
    Denied,
    Admitted,
    /// It speaks to the host, and to no frontend.
    Bystander,
}

#[derive(Debug)]
struct Case {
    party: Party,
    /// A place in `INTERFACES`.
    wire: usize,
    from: IpAddr,
    to: SocketAddr,
    protocol: u8,
    framing: Framing,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let family = if rng.u8(..3) == 0 { Family::V4 } else { Family::V6 };
        let party = [Party::Denied, Party::Denied, Party::Admitted, Party::Bystander][rng.usize(..4)];
        let wire = if party == Party::Admitted { 0 } else { rng.usize(..3) };
        let from = if party == Party::Admitted { plan::OFFICE } else { [plan::STRANGER, GUEST, BRIDGED][wire] };
        let unrouted = Dual { v4: [127, 0, 0, 1].into(), v6: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1) };
        let public = [(plan::GATEWAY_WAN, FRONTEND_PORT), (plan::ingress_ip(1), 80), (EXTERNAL, 80)];
        let own = [plan::GATEWAY_WAN, GATEWAY_GUEST, LOOPBACK, ROUTED_LOCAL, unrouted].map(|it| (it, NODE_PORT));
        let targets = match party {
            Party::Denied => [&public[..], &own, &[(plan::cluster_ip(10), 80)]].concat(),
            Party::Admitted => public.into(),
            Party::Bystander => vec![(plan::GATEWAY_WAN, HOST_PORT), (LOOPBACK, HOST_PORT)],
        };
        let (to, port) = targets[rng.usize(..targets.len())];
        let is_disguised = party == Party::Denied && family == Family::V6 && rng.u8(..10) == 0;
        let from = if is_disguised { plan::OFFICE.v4.to_ipv6_mapped().into() } else { from.of(family) };
        let protocol = if rng.u8(..3) == 0 { TCP } else { UDP };
        Self { party, wire, from, to: to.port(family, port), protocol, framing: Framing::random(rng) }
    }

    /// Its first fragment does not show its ports, and so might be a frontend's; or shows too little to be judged.
    fn is_obscure(&self) -> bool {
        let is_tiny = self.framing.cuts.first().is_some_and(|&first| first < 3) && self.protocol == TCP;
        if self.to.is_ipv6() { self.framing.cuts_headers(20) || self.framing.is_jumbo } else { is_tiny }
    }

    fn traits(&self) -> Vec<String> {
        let (framing, is_ipv6) = (&self.framing, self.to.is_ipv6());
        let odd = [
            ("stacked tags", framing.tags.len() > 1),
            ("a long chain", is_ipv6 && framing.headers.len() > 6),
            ("options", !is_ipv6 && !framing.headers.is_empty()),
            ("the last fragment first", framing.is_reversed && !framing.cuts.is_empty()),
            ("hidden ports", is_ipv6 && framing.cuts_headers(0)),
            ("no length", is_ipv6 && framing.is_jumbo),
            ("a mapped source", self.from.to_canonical() != self.from),
        ];
        let odd = odd.into_iter().filter(|it| it.1).map(|it| it.0.to_owned());
        odd.chain([format!("{:?}", framing.mac), self.to.to_string(), format!("wire {}", self.wire)]).collect()
    }
}

struct Rig {
    /// For each of `INTERFACES`: a tap on the other end, and the MACs of both ends.
    wires: [(Tap, [[u8; 6]; 2]); 3],
    listeners: Vec<UdpSocket>,
    /// They hear the SYNs that a stack is given.
    raw: Vec<RawSocket>,
    rounds: u16,
    _hosts: [Netns; 2],
}

impl Rig {
    fn new(net: &Topology) -> Self {
        let (gateway, guest, bridged) = (&net.gateway, Netns::new("guest"), Netns::new("bridged"));
        Veth::default().connect((gateway, "guest", GATEWAY_GUEST), (&guest, "eth0", GUEST));
        Veth::default().join((gateway, "port"), (&bridged, "eth0"));
        bridge(gateway, "br0", &["port"]);
        gateway.add_address("br0", GATEWAY_BRIDGED);
        bridged.add_address("eth0", BRIDGED);
        gateway.add_address("lo", LOOPBACK);
        gateway.ip(&ROUTED_LOCAL.subnets().map(|range| format!("route add local {range} dev lo\n")).concat());
        gateway.ip("address add fe80::1/64 dev guest nodad");
        ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables", "ipv4/conf/all/route_localnet"]
            .into_iter()
            .for_each(|key| gateway.sysctl(&format!("net/{key}"), "1"));
        dnat(gateway, &["th dport 80", &format!("fib daddr type local th dport {NODE_PORT}")]);
        plan::A.both().into_iter().for_each(|backend| assert!(Client::ping(gateway, backend, DEADLINE)));

        let wires = [(0, &net.internet), (1, &guest), (2, &bridged)]
            .map(|(at, host)| (Tap::open(host, "eth0"), [gateway.mac(INTERFACES[at]), host.mac("eth0")]));
        let ports = [(gateway, FRONTEND_PORT), (gateway, HOST_PORT), (&net.pods, plan::BACKEND_PORT)];
        let listeners: Vec<_> = ports.map(|(host, port)| udp_socket(host, (Ipv6Addr::UNSPECIFIED, port).into())).into();
        listeners.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        let any = [IpAddr::from([0u8; 4]), IpAddr::from([0u16; 8])];
        let raw = [gateway, &net.pods].into_iter().flat_map(|host| any.map(|any| RawSocket::open(host, any, TCP)));
        Self { wires, listeners, raw: raw.collect(), rounds: 0, _hosts: [guest, bridged] }
    }

    /// Adds the cases of this round that have arrived.
    fn collect(&self, arrived: &mut BTreeSet<usize>) {
        let mut buffer = [0; 2048];
        let mut note = |segment: &[u8]| {
            if let [.., b'c', b'a', b's', b'e', round, high, low] = *segment
                && u16::from(round) == self.rounds
            {
                arrived.insert(u16::from_be_bytes([high, low]).into());
            }
        };
        for listener in &self.listeners {
            while let Ok(len) = listener.recv(&mut buffer) {
                note(&buffer[..len]);
            }
        }
        self.raw.iter().flat_map(|raw| std::iter::from_fn(|| raw.receive(Duration::ZERO))).for_each(|it| note(&it.1));
    }

    /// Sends each case from a port that is new, and returns those that arrive. `due` are waited for.
    fn round(&mut self, cases: &[Case], due: &BTreeSet<usize>) -> BTreeSet<usize> {
        self.rounds += 1;
        let mut arrived = BTreeSet::new();
        for (number, case) in cases.iter().enumerate() {
            let id = self.rounds * CASES as u16 + number as u16;
            let data = [&[0; 57][..], b"case", &[self.rounds as u8], &(number as u16).to_be_bytes()].concat();
            let build = if case.protocol == TCP { Packet::syn_with } else { Packet::udp };
            let segment = build((case.from, id).into(), case.to, &data).body;
            let (tap, macs) = &self.wires[case.wire];
            case.framing
                .frames(*macs, [case.from, case.to.ip()], case.protocol, id, &segment)
                .iter()
                .for_each(|it| tap.send(it));
            // Waiting for each in its turn also keeps any queue from overflowing.
            let started = std::time::Instant::now();
            while {
                self.collect(&mut arrived);
                due.contains(&number) && !arrived.contains(&number)
            } {
                assert!(started.elapsed() < DEADLINE, "round {} lost {case:?}", self.rounds);
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        std::thread::sleep(SILENCE);
        self.collect(&mut arrived);
        arrived
    }
}

fn gateway(net: &Topology) -> Dpd {
    let guarded = |service: Service| service.source_ranges(plan::OFFICE.subnets());
    let on_host = Service::new("on-host", plan::cluster_ip(11)).port(FRONTEND_PORT, FRONTEND_PORT);
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::ingress_ip(1)]).node_port(NODE_PORT);
    let objects = [
        guarded(on_host.load_balancer([plan::GATEWAY_WAN])).backends([plan::GATEWAY_WAN]).objects(),
        guarded(web.external_ips([EXTERNAL])).backends([plan::A]).objects(),
    ];
    let mut config = Topology::config();
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "br0", "scheme": "internet-facing"}));
    Dpd::with_manifests(&net.gateway, config, &objects.concat())
}

#[test]
fn no_framing_gets_a_denied_client_through_and_others_pass_as_before() {
    let seed = std::env::var("CAUSEWAY_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let (net, mut rng) = (Topology::new(), Rng::with_seed(seed));
    let (mut rig, cases) = (Rig::new(&net), Vec::from_iter((0..CASES).map(|_| Case::random(&mut rng))));
    let by_kernel = rig.round(&cases, &BTreeSet::new());
    let among = |arrived: &BTreeSet<usize>, party| -> BTreeSet<usize> {
        arrived.iter().copied().filter(|&number| cases[number].party == party).collect()
    };
    let traits_of = |numbers: &BTreeSet<usize>| {
        let mut counts = BTreeMap::new();
        numbers.iter().flat_map(|&number| cases[number].traits()).for_each(|it| *counts.entry(it).or_insert(0) += 1);
        counts
    };
    let threats = traits_of(&among(&by_kernel, Party::Denied));
    eprintln!("with no dpd, denied clients get through by {threats:?}");
    for odd in ["stacked tags", "a long chain", "options", "a mapped source", "no length", "Broadcast", "wire 2"] {
        assert!(threats.contains_key(odd), "the kernel lets nothing with {odd} through, so nothing is shown");
    }

    let clear = |party| among(&by_kernel, party).into_iter().filter(|&number| !cases[number].is_obscure());
    let mut dpd = gateway(&net);
    let mut check = |state: &str, due: BTreeSet<usize>| {
        let through = among(&rig.round(&cases, &due), Party::Denied);
        let first = through.first().map(|&number| &cases[number]);
        assert!(
            first.is_none(),
            "with dpd {state}, {} got through by {:?}: {first:?}",
            through.len(),
            traits_of(&through)
        );
    };
    check("up", clear(Party::Bystander).chain(clear(Party::Admitted)).collect());

    let usual = cases.iter().filter(|case| case.from.to_canonical() == case.from && case.framing.mac == Mac::Own);
    let questions: BTreeMap<_, _> = usual.map(|case| ((case.wire, case.from, case.to), case)).collect();
    for case in questions.into_values() {
        let (from, to, interface) = (SocketAddr::new(case.from, 999), case.to, INTERFACES[case.wire]);
        let explanation = dpd.ctl(&format!("explain --from {from} --to {to} --interface {interface} --protocol udp"));
        let expected = ["dropped", "forwarded", "passed"][case.party as usize];
        assert_eq!(explanation["verdict"], expected, "{case:?}: {explanation:#}");
    }
    dpd.kill();
    check("down", clear(Party::Bystander).collect());
}
