//! Kernel devices between the gateway and a host that is both a client and a backend. `kernels` runs these in guests.

use std::time::{Duration, Instant};

use causeway_control::kernel::{HostSocket, Kernel};
use causeway_dataplane::spec::Protocol;
use causeway_lab::{Client, Dpd, Dual, Family, Netns, Server, Service, Tap, Topology, Veth, eventually, plan};
use causeway_runtime::features::has_tcx;
use serde_json::json;

use crate::site::{WEB, await_server, exercise_service, move_bulk};

const fn address(net: u8, last: u8) -> Dual {
    Dual::new([172, 30, net, last], [0xfd00, 0x30, 0, net as u16], last as u16)
}
/// The ends of the veth `under`, and of the device under test.
const UNDER: [Dual; 2] = [address(0, 1), address(0, 2)];
const ENDS: [Dual; 2] = [address(1, 1), address(1, 2)];
/// A Service whose backend is the far host.
const FAR: Dual = plan::cluster_ip(11);
/// The gateway's own server, which is also a Service that admits nobody here.
const OWN_PORT: u16 = 22;
const GUARDED_PORT: u16 = 8443;

struct Rig {
    net: Topology,
    far: Netns,
    dpd: Dpd,
    servers: Vec<Server>,
}

impl Rig {
    /// With the defaults, and `it` listed, which does not exist yet.
    fn new() -> Self {
        let (net, far, mut config) = (Topology::new(), Netns::new("far"), Topology::config());
        Veth::default().connect((&net.gateway, "under", UNDER[0]), (&far, "under", UNDER[1]));
        config["interfaces"] = ["lan", "pods", "it"].map(|name| json!({"name": name, "scheme": "internal"})).into();
        let guarded = Service::new("guarded", plan::cluster_ip(12)).port(GUARDED_PORT, GUARDED_PORT);
        let sctp = Service::new("sctp", plan::cluster_ip(13)).ports(&[("sctp", "SCTP", 80, plan::BACKEND_PORT)]);
        let services = [
            Service::new("web", WEB).backends([plan::A]),
            Service::new("far", FAR).backends([ENDS[1]]),
            guarded
                .load_balancer([plan::GATEWAY_LAN])
                .backends([plan::GATEWAY_LAN])
                .source_ranges(plan::OFFICE.subnets()),
            sctp.backends([plan::A]),
        ];
        let dpd = Dpd::with_manifests(&net.gateway, config, &services.map(|service| service.objects()).concat());
        let own = [OWN_PORT, GUARDED_PORT].map(|port| plan::GATEWAY_LAN.ports(port)).concat();
        let servers = net.serve_backends().into_iter().chain([Server::start(&net.gateway, "host", &own)]).collect();
        Self { net, far, dpd, servers }
    }

    /// Runs a script in both hosts, where `$own` and `$peer` are 1 and 2 or the reverse. It makes the device `it`.
    fn make(&mut self, script: &str) {
        self.make_each([script; 2]);
    }

    fn make_each(&mut self, scripts: [&str; 2]) {
        for (n, host) in [&self.net.gateway, &self.far].into_iter().enumerate() {
            host.sh(&format!("own={} peer={}\n{}\nip link set it up", n + 1, 2 - n, scripts[n]));
            host.add_address("it", ENDS[n]);
        }
        self.far.default_route(ENDS[0]);
        self.servers.push(Server::start(&self.far, "far", &ENDS[1].ports(plan::BACKEND_PORT)));
        eventually("the device is served", || {
            self.dpd.ctl("status")["interfaces"].to_string().matches("absent").count() == 0
        });
    }

    #[track_caller]
    fn exercise(&self) {
        exercise_service(&self.far, "a", WEB.ports(80));
        exercise_service(&self.net.lan, "far", FAR.ports(80));
        self.assert_only_the_host_is_open();
        assert_eq!(self.dpd.ctl("status")["warnings"], json!([]));
    }

    #[track_caller]
    fn assert_only_the_host_is_open(&self) {
        move_bulk(&self.far, "host", plan::GATEWAY_LAN.ports(OWN_PORT));
        let seen = || self.servers[3].connections() + self.servers[3].datagrams();
        let before = seen();
        Client::assert_all_silent(&Client::both(&self.far), plan::GATEWAY_LAN.ports(GUARDED_PORT));
        self.assert_nothing_arrived_since(before, seen);
    }

    /// An answer that comes later shows that the gateway has dealt with all before it.
    #[track_caller]
    fn assert_nothing_arrived_since(&self, before: usize, seen: impl Fn() -> usize) {
        Client::udp(&self.far).ask(plan::GATEWAY_LAN.port(Family::V4, OWN_PORT));
        assert_eq!(seen(), before + 1);
    }

    /// Sends the guarded port a datagram with a group MAC that stays on the link, out of each of the far host's links.
    #[track_caller]
    fn assert_link_local_frames_are_dropped(&self, links: &[&str]) {
        let builder = etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 9], [1, 0x80, 0xc2, 0, 0, 0x0e]);
        let mut frame = Vec::new();
        let datagram = builder.ipv4(ENDS[1].v4.octets(), plan::GATEWAY_LAN.v4.octets(), 64).udp(9, GUARDED_PORT);
        datagram.write(&mut frame, b"round the hook").unwrap();
        self.net.gateway.sh("sysctl -w net.ipv4.conf.all.rp_filter=0");
        let before = self.servers[3].datagrams();
        links.iter().for_each(|link| Tap::open(&self.far, link).send(&frame));
        self.assert_nothing_arrived_since(before, || self.servers[3].datagrams());
    }
}

fn exercise(script: &str) -> Rig {
    let mut rig = Rig::new();
    rig.make(script);
    rig.exercise();
    rig
}

#[test]
#[ignore = "runs in guests"]
fn wireguard() {
    exercise(
        r#"key() { echo "key $1" | openssl dgst -sha256 -binary | base64; }
        ip link add it type wireguard
        key $own | wg set it listen-port 51820 private-key /dev/stdin \
            peer "$(key $peer | wg pubkey)" endpoint 172.30.0.$peer:51820 allowed-ips 0.0.0.0/0,::/0"#,
    );
}

#[test]
#[ignore = "runs in guests"]
fn vlans() {
    exercise("ip link add outer link under up type vlan proto 802.1ad id 5; ip link add it link outer type vlan id 7");
}

#[test]
#[ignore = "runs in guests"]
fn a_bond_and_its_failover() {
    let mut rig = Rig::new();
    ["one", "two"].into_iter().for_each(|name| Veth::default().join((&rig.net.gateway, name), (&rig.far, name)));
    rig.make(
        "ip link add it type bond mode active-backup miimon 100
        for port in one two; do ip link set $port down; ip link set $port master it; done
        # Or the two ends may each choose another port.
        ip link set it type bond primary one",
    );
    rig.exercise();
    rig.assert_link_local_frames_are_dropped(&["one", "two"]);
    let mut open = WEB.ports(80).map(|to| Client::tcp(&rig.far).open(to));
    rig.far.ip("link set one down");
    open.iter_mut().for_each(|connection| connection.echo(1 << 20));
}

#[test]
#[ignore = "runs in guests"]
fn ipip() {
    exercise("ip link add it type sit mode any local 172.30.0.$own remote 172.30.0.$peer");
}

/// As Calico has it: one device for all nodes, and the node as each route's next hop.
#[test]
#[ignore = "runs in guests"]
fn ipip_to_any_node() {
    let rig = Rig::new();
    let hosts = [
        (&rig.net.gateway, ENDS[0], UNDER[1], ENDS[1].v4.to_string()),
        (&rig.far, ENDS[1], UNDER[0], "default".into()),
    ];
    for (host, own, node, pods) in hosts {
        host.sh(&format!(
            "modprobe ipip; ip link set tunl0 up; ip address add {} dev tunl0; ip route add {pods} via {} dev tunl0 onlink",
            own.v4, node.v4
        ));
    }
    let _server = Server::start(&rig.far, "far", &[ENDS[1].port(Family::V4, plan::BACKEND_PORT)]);
    exercise_service(&rig.net.lan, "far", [FAR.port(Family::V4, 80); 2]);
    move_bulk(&rig.far, "host", [plan::GATEWAY_LAN.port(Family::V4, OWN_PORT)]);
}

/// Clients in the VRF reach a backend in it, to which the main table has no route.
#[test]
#[ignore = "runs in guests"]
fn a_vrf() {
    let mut rig = Rig::new();
    rig.net.gateway.ip("link add red up type vrf table 9");
    rig.make_each(["ip link add it link under master red type macvlan", "ip link add it link under type macvlan"]);
    for (link, own) in [("lan", plan::GATEWAY_LAN), ("pods", plan::GATEWAY_PODS)] {
        rig.net.gateway.ip(&format!("address flush dev {link} scope global\nlink set {link} master red"));
        rig.net.gateway.add_address(link, own);
    }
    exercise_service(&rig.far, "a", WEB.ports(80));
    exercise_service(&rig.net.lan, "far", FAR.ports(80));
    let from_main = Client::tcp(&rig.net.pod).probe(FAR.port(Family::V4, 80), Duration::from_secs(2));
    assert_eq!(from_main.server(), None);
}

#[test]
#[ignore = "runs in guests"]
fn vxlan() {
    exercise("ip link add it mtu 1450 type vxlan id 42 local 172.30.0.$own remote 172.30.0.$peer dstport 4789");
}

#[test]
#[ignore = "runs in guests"]
fn an_xfrm_interface() {
    let rig = exercise(
        r#"ip link add it mtu 1400 type xfrm dev under if_id 7
        ends() { echo src 172.30.0.$1 dst 172.30.0.$2 proto esp; }
        for way in "$own $peer" "$peer $own"; do
            ip xfrm state add $(ends $way) spi "${way% *}000" mode tunnel if_id 7 flag af-unspec \
                aead 'rfc4106(gcm(aes))' 0x0102030405060708091011121314151617181920 128
        done
        for all in 0.0.0.0/0 ::/0; do
            ip xfrm policy add src $all dst $all dir out if_id 7 tmpl $(ends $own $peer) mode tunnel
            for dir in in fwd; do
                ip xfrm policy add src $all dst $all dir $dir if_id 7 tmpl $(ends $peer $own) mode tunnel
            done
        done"#,
    );
    let wire = Tap::open(&rig.far, "under");
    Client::udp(&rig.far).ask(WEB.port(Family::V4, 80));
    let is_clear = |frame: &[u8]| frame[12..14] == [8, 0] && frame[23] != libc::IPPROTO_ESP as u8;
    let is_outer = |frame: &[u8]| frame[26..30] == UNDER[0].v4.octets();
    wire.expect("the encrypted answer", |frame| {
        assert!(!is_clear(frame), "{frame:02x?}");
        is_outer(frame).then_some(())
    });
}

#[test]
#[ignore = "runs in guests"]
fn netem_delays_loses_and_reorders() {
    let rig = exercise(
        "ip link add it link under type macvlan
        tc qdisc add dev it root netem delay 20ms",
    );
    let mut flow = Client::udp(&rig.far).open(WEB.port(Family::V4, 80));
    rig.net.gateway.sh("tc qdisc change dev it root netem delay 2s");
    let started = Instant::now();
    flow.ask();
    assert!(started.elapsed() >= Duration::from_secs(2), "the answer went round the qdisc");
    rig.net.gateway.sh("tc qdisc change dev it root netem delay 5ms 3ms loss 1% duplicate 1% reorder 5%");
    move_bulk(&rig.far, "a", WEB.ports(80));
    move_bulk(&rig.far, "host", plan::GATEWAY_LAN.ports(OWN_PORT));
}

#[test]
#[ignore = "runs in guests"]
fn sctp() {
    let mut rig = Rig::new();
    rig.make("ip link add it link under type macvlan");
    await_server(&rig.far, "a", WEB.port(Family::V4, 80));
    let ends = [
        (&rig.net.pods, plan::A, plan::cluster_ip(13), 80),
        (&rig.net.gateway, plan::GATEWAY_LAN, plan::GATEWAY_LAN, 8080),
    ];
    for ((host, own, to, port), (family, digit)) in
        ends.into_iter().flat_map(|end| [(end, (Family::V4, 4)), (end, (Family::V6, 6))])
    {
        // Each end binds one address, since addresses inside chunks are not translated.
        let bind = |address: Dual| address.port(family, 0).to_string().trim_end_matches(":0").to_owned();
        let _server = host.spawn(&format!("socat -t 60 SCTP{digit}-LISTEN:8080,bind={} EXEC:cat", bind(own)));
        let listener = HostSocket { protocol: Protocol::Sctp, address: own.port(family, 8080) };
        eventually("it is known to listen", || {
            host.enter(|| Kernel::open()?.host_sockets()).unwrap().contains(&listener)
        });
        rig.far.sh(&format!(
            "head -c 2M /dev/urandom >/run/sent
            timeout 120 socat -t 60 -,readbytes=2097152!!STDOUT SCTP{digit}:{},bind={},retry=20,shut-none,readbytes=2097152 </run/sent | cmp - /run/sent",
            to.port(family, port),
            bind(ENDS[1])
        ));
    }
}

#[test]
#[ignore = "runs in guests"]
fn an_ipvlan() {
    let mut rig = Rig::new();
    rig.make_each(["ip link add it link under type ipvlan mode l2", "ip link add it link under type macvlan"]);
    // What is not for the ipvlan's own address arrives on its parent.
    rig.net.gateway.sh("sysctl -w net.ipv4.conf.all.rp_filter=0");
    rig.exercise();
}

#[test]
#[ignore = "runs in guests"]
fn a_bridge_that_filters_vlans() {
    let mut rig = Rig::new();
    Veth::default().join((&rig.net.gateway, "one"), (&rig.far, "one"));
    rig.make("ip link add it type bridge vlan_filtering 1 forward_delay 0 mcast_snooping 0; ip link set one master it");
    rig.exercise();
    // Without tcx, a bridge's new veth is left to a pod's plugins for a while.
    eventually("the port has its program", || {
        has_tcx() || !rig.net.gateway.sh("tc filter show dev one ingress").is_empty()
    });
    rig.assert_link_local_frames_are_dropped(&["one"]);
}

#[test]
#[ignore = "runs in guests"]
fn a_vlan_that_keeps_its_tags_lets_nobody_round_a_rule() {
    let mut rig = Rig::new();
    rig.make("ip link add it link under type vlan id 7 reorder_hdr off");
    rig.assert_only_the_host_is_open();
}

#[test]
#[ignore = "runs in guests"]
fn multipoint_gre_lets_nobody_round_a_rule() {
    let mut rig = Rig::new();
    rig.make_each([
        "ip link add it type gre local 172.30.0.1 key 7
        ip link set it up
        for peer in 172.30.1.2 fd00:30:0:1::2; do ip neighbour add $peer lladdr 172.30.0.2 dev it; done",
        "ip link add it type gre local 172.30.0.2 remote 172.30.0.1 key 7",
    ]);
    rig.assert_only_the_host_is_open();
}
