//! The same seeded conversations through `dpd` and through nftables: the endpoints must see the same.
//!
//! `CAUSEWAY_SEED` and `CAUSEWAY_CASES` choose other conversations, and more of them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;

use causeway_lab::{Client, Conversation, DEADLINE, Dual, Family, Netns, Tap, Topology, plan, wait_for};
use nix::sys::socket::{setsockopt, sockopt};

use super::wire::{data, udp_header};
use super::{KEPT, NODE_PORT, WEB, WEB_CLUSTER_IP, gateway, udp_socket};

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Small, about one packet, or many packets.
    fn size(&mut self) -> usize {
        let (least, spread) = self.pick(&[(1, 100), (1420, 100), (1500, 4000), (5000, 40_000)]);
        least + self.below(spread)
    }
}

/// What the two Services and the egress rule mean, in the kernel's terms.
fn install_nftables(gateway: &Netns) {
    for (family, ip, cluster) in
        [(Family::V4, "ip", plan::CLUSTER_CIDRS[0]), (Family::V6, "ip6", plan::CLUSTER_CIDRS[1])]
    {
        let [web, cluster_ip, kept, node] = [WEB, WEB_CLUSTER_IP, KEPT, plan::GATEWAY_LAN].map(|it| it.of(family));
        let dnat = format!("meta l4proto {{ tcp, udp }} dnat to {}", plan::A.port(family, plan::BACKEND_PORT));
        let frontends = format!(
            "{ip} daddr {{ {web}, {cluster_ip}, {kept} }} {dnat}
             {ip} daddr {node} meta l4proto {{ tcp, udp }} th dport {NODE_PORT} {dnat}"
        );
        gateway.nft(&format!(
            "table {ip} yardstick {{
                chain arriving {{ type nat hook prerouting priority dstnat; {frontends}; }}
                chain leaving {{
                    type nat hook postrouting priority srcnat
                    ct original {ip} daddr {{ {web}, {node} }} masquerade
                    ct original {ip} daddr {cluster_ip} {ip} saddr != {cluster} masquerade
                    oifname wan {ip} saddr {cluster} masquerade
                }}
            }}"
        ));
    }
}

/// One host's view of a conversation.
struct End<'a> {
    host: &'a Netns,
    tap: Tap,
}

struct Talk<'a> {
    ends: [&'a End<'a>; 2],
    frontend: SocketAddr,
    server: SocketAddr,
    seen: Vec<String>,
}

fn outcome<T>(result: io::Result<T>) -> Result<T, io::ErrorKind> {
    result.map_err(|error| error.kind())
}

fn mark(socket: &impl AsFd, family: Family, tos: i32, ttl: i32) {
    match family {
        Family::V4 => setsockopt(socket, sockopt::Ipv4Tos, &tos).and(setsockopt(socket, sockopt::Ipv4Ttl, &ttl)),
        Family::V6 => setsockopt(socket, sockopt::Ipv6TClass, &tos).and(setsockopt(socket, sockopt::Ipv6Ttl, &ttl)),
    }
    .unwrap();
}

impl Talk<'_> {
    fn tcp(&mut self, dice: &mut Dice, listener: &TcpListener) {
        let Conversation::Tcp(calling) = Client::tcp(self.ends[0].host).open(self.frontend) else { unreachable!() };
        let (serving, source) = listener.accept().unwrap();
        serving.set_read_timeout(Some(DEADLINE)).unwrap();
        serving.set_nodelay(true).unwrap();
        self.seen.push(format!("a connection from {}", source.ip()));
        let mut streams = [calling, serving];
        let say = |[from, to]: &mut [TcpStream; 2], size| {
            let mut heard = vec![0; size];
            let result = from.write_all(&data(size)).and_then(|()| to.read_exact(&mut heard));
            format!("{size} bytes: {:?}", outcome(result).map(|()| heard == data(size)))
        };
        for _ in 0..dice.below(5) {
            streams.rotate_left(dice.below(2));
            self.seen.push(say(&mut streams, dice.size()));
        }
        streams.rotate_left(dice.below(2));
        if dice.below(2) == 0 {
            streams[0].shutdown(Shutdown::Write).unwrap();
            self.seen.push(format!("half closed: {:?}", outcome(streams[1].read(&mut [0]))));
            streams.rotate_left(1);
            self.seen.push(say(&mut streams, dice.size()));
        }
        let [closing, mut other] = streams;
        let linger = libc::linger { l_onoff: dice.below(2) as i32, l_linger: 0 };
        setsockopt(&closing, sockopt::Linger, &linger).unwrap();
        drop(closing);
        self.seen.push(format!("ended: {:?}", outcome(other.read(&mut [0]))));
    }

    fn udp(&mut self, dice: &mut Dice) {
        let Conversation::Udp(calling) = Client::udp(self.ends[0].host).open(self.frontend) else { unreachable!() };
        let sockets: [UdpSocket; 2] = [calling, udp_socket(self.ends[1].host, self.server)];
        let mut buffer = vec![0; 1 << 16];
        let mut from = 0;
        for _ in 0..=dice.below(5) {
            let (size, to) = (dice.size(), 1 - from);
            self.ends[to].tap.find(Duration::ZERO, |_| None::<()>);
            mark(&sockets[from], Family::of(self.server.ip()), dice.below(256) as i32, 2 + dice.below(250) as i32);
            sockets[from].send(&data(size)).unwrap();
            let (length, source) = sockets[to].recv_from(&mut buffer).unwrap();
            sockets[to].connect(source).unwrap();
            let port = sockets[to].local_addr().unwrap().port();
            let header = self.ends[to].tap.expect("the datagram", |frame| udp_header(frame, port));
            self.seen.push(format!(
                "{size} bytes from {}: {}, {header:?}",
                source.ip(),
                buffer[..length] == data(size)
            ));
            from = dice.below(2);
        }
        // One end turns away, and the other hears of it.
        sockets[1 - from].connect((self.server.ip(), 9)).unwrap();
        sockets[from].send(&data(dice.size())).unwrap();
        self.seen.push(format!("ended: {:?}", outcome(sockets[from].recv(&mut buffer))));
    }
}

/// What the endpoints see of each conversation.
fn transcripts(net: &Topology, seed: u64, cases: u64) -> Vec<Vec<String>> {
    let [internet, lan, pods, pod] =
        [&net.internet, &net.lan, &net.pods, &net.pod].map(|host| End { host, tap: Tap::open(host, "eth0") });
    let listen = |end: &End<'_>, servers: [SocketAddr; 2]| {
        servers.map(|server| wait_for("the address can be bound", || end.host.enter(|| TcpListener::bind(server)).ok()))
    };
    let backend = (&pods, listen(&pods, plan::A.ports(plan::BACKEND_PORT)));
    let site = (&internet, listen(&internet, plan::OFFICE.ports(80)));
    let paths: [(_, Dual, _, _); 7] = [
        (&internet, WEB, 80, &backend),
        (&internet, KEPT, 80, &backend),
        (&lan, WEB_CLUSTER_IP, 80, &backend),
        (&lan, plan::GATEWAY_LAN, NODE_PORT, &backend),
        (&pod, WEB_CLUSTER_IP, 80, &backend),
        (&pod, WEB, 80, &backend),
        (&pod, plan::OFFICE, 80, &site),
    ];
    let mut dice = Dice(seed);
    let converse = |_| {
        let ((client, address, port, (server, listeners)), family) = (dice.pick(&paths), dice.below(2));
        let (frontend, listener) = (address.ports(port)[family], &listeners[family]);
        let seen = vec![format!("from {} to {frontend}", client.host.name())];
        eprintln!("{seen:?}");
        let mut talk = Talk { ends: [client, server], frontend, server: listener.local_addr().unwrap(), seen };
        if dice.below(2) == 0 {
            talk.tcp(&mut dice, listener)
        } else {
            talk.udp(&mut dice)
        }
        talk.seen
    };
    (0..cases).map(converse).collect()
}

#[test]
fn endpoints_see_the_same_as_through_nftables() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().expect("a number"));
    let (seed, cases) = (setting("CAUSEWAY_SEED", 1), setting("CAUSEWAY_CASES", 200));
    let (kernel, ours) = (Topology::new(), Topology::new());
    install_nftables(&kernel.gateway);
    let _dpd = gateway(&ours);
    for (expected, seen) in transcripts(&kernel, seed, cases).into_iter().zip(transcripts(&ours, seed, cases)) {
        assert_eq!(seen, expected);
        assert!(!seen.iter().any(|line| line.contains("false") || line.contains("WouldBlock")), "{seen:?}");
    }
}
