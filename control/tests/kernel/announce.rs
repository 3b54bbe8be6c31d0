//! ARP and NDP, as a neighbour's kernel sees them.

use std::net::IpAddr;
use std::thread;

use causeway_control::fleet::announce::{Announcement, Announcer};
use causeway_lab::{Netns, SILENCE, Tap, Veth, eventually, plan};
use tokio::sync::watch;

use crate::{parse, runtime};

const FRONTENDS: [&str; 2] = ["192.168.50.200", "fd00:50::200"];

/// A gateway with a running announcer, and a neighbour on its link.
struct Link {
    gateway: Netns,
    neighbour: Netns,
    wanted: watch::Sender<Vec<Announcement>>,
}

impl Link {
    fn new() -> Self {
        let (gateway, neighbour) = (Netns::new("gateway"), Netns::new("neighbour"));
        Veth::default().connect((&gateway, "lan", plan::GATEWAY_LAN), (&neighbour, "eth0", plan::LAN));
        let (wanted, followed) = watch::channel(Vec::new());
        let runtime = runtime();
        gateway.enter(|| {
            let announcer = runtime.block_on(async { Announcer::open().unwrap() });
            thread::spawn(move || runtime.block_on(announcer.run(followed)));
        });
        Self { gateway, neighbour, wanted }
    }

    fn announce(&self, addresses: &[&str], prefixes: &[&str]) {
        self.wanted.send_replace(vec![Announcement {
            link: self.gateway.index("lan"),
            mac: self.gateway.mac("lan"),
            only_answers: false,
            addresses: addresses.iter().map(|address| parse(address)).collect(),
            prefixes: prefixes.iter().map(|prefix| parse(prefix)).collect(),
        }]);
    }

    /// The neighbour's entry for `address`, if it has the gateway's MAC.
    fn entry(&self, address: &str) -> Option<String> {
        let mac = self.gateway.mac("lan").map(|byte| format!("{byte:02x}")).join(":");
        Some(self.neighbour.ip(&format!("neigh show {address}"))).filter(|entry| entry.contains(&mac))
    }

    fn ask(&self, address: &str) {
        self.neighbour.ip(&format!("neigh replace {address} dev eth0 use"));
    }

    /// Only an answer to its own question makes an entry reachable; an announcement leaves it stale.
    fn expect_answer(&self, address: &str) {
        eventually(&format!("{address} is answered for"), || {
            self.ask(address);
            self.entry(address).is_some_and(|entry| entry.contains("REACHABLE"))
        });
    }

    fn expect_silence(&self, address: &str) {
        self.neighbour.ip("neigh flush dev eth0");
        self.ask(address);
        thread::sleep(SILENCE);
        assert_eq!(self.entry(address), None);
    }
}

#[test]
fn addresses_and_prefixes_are_answered_for_only_while_they_are_held() {
    let link = Link::new();
    link.neighbour.ip("route add 10.43.0.0/16 dev eth0\nroute add fd00:43::/112 dev eth0");
    link.announce(&FRONTENDS, &["10.43.0.0/16", "fd00:43::/112"]);
    for address in FRONTENDS.iter().chain(&["10.43.7.7", "fd00:43::707"]) {
        link.expect_answer(address);
    }
    for address in ["192.168.50.201", "fd00:50::201"] {
        link.expect_silence(address);
    }
    let memberships = || link.gateway.sh("ip maddr show dev lan; cat /sys/class/net/lan/flags");
    assert!(memberships().contains("ff02::1:ff00:200") && memberships().contains("0x1203"), "{}", memberships());

    link.wanted.send_replace(Vec::new());
    eventually("the groups are left", || !memberships().contains("ff00:200") && memberships().contains("0x1003"));
    for address in FRONTENDS.iter().chain(&["10.43.7.7"]) {
        link.expect_silence(address);
    }
}

#[test]
fn a_takeover_corrects_the_neighbours_unasked() {
    let link = Link::new();
    for address in FRONTENDS {
        link.neighbour.ip(&format!("neigh add {address} lladdr 02:00:00:00:00:99 dev eth0 nud reachable"));
    }
    link.announce(&FRONTENDS, &[]);
    eventually("both entries change", || FRONTENDS.iter().all(|address| link.entry(address).is_some()));
}

#[test]
fn a_held_address_is_defended_against_duplicate_detection() {
    let link = Link::new();
    link.announce(&[], &["fd00:50::200/128"]);
    link.expect_answer(FRONTENDS[1]);
    link.neighbour.sysctl("net/ipv6/conf/eth0/accept_dad", "1");
    link.neighbour.sysctl("net/ipv6/conf/eth0/dad_transmits", "30");
    link.neighbour.ip("addr add fd00:50::200/64 dev eth0");
    eventually("detection fails", || link.neighbour.ip("addr show dev eth0").contains("dadfailed"));
}

#[test]
fn another_gateways_announcement_is_not_contested() {
    let link = Link::new();
    link.announce(&[], &["192.168.50.200/31"]);
    link.expect_answer(FRONTENDS[0]);
    let (tap, mac) = (Tap::open(&link.neighbour, "eth0"), link.neighbour.mac("eth0"));
    let request = |sender: [u8; 4], target: [u8; 4]| {
        [&[0xff; 6][..], &mac, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &mac, &sender, &[0; 6], &target].concat()
    };
    let (taken, asked) = ([192, 168, 50, 200], [192, 168, 50, 201]);
    tap.send(&request(taken, taken));
    tap.send(&request([192, 168, 50, 10], asked)[..30]);
    tap.send(&request([192, 168, 50, 10], asked));
    let first = tap.expect("an ARP reply", |frame| (frame[12..14] == [8, 6]).then(|| frame[28..32].to_vec()));
    assert_eq!(first, asked);
}

#[test]
fn more_groups_are_joined_than_one_socket_can_hold() {
    let link = Link::new();
    let addresses = Vec::from_iter((1..=3000).map(|n| IpAddr::from([0xfd00, 0x50, 0, 0, 0, 0, 1, n]).to_string()));
    link.announce(&Vec::from_iter(addresses.iter().map(String::as_str)), &[]);
    link.expect_answer(&addresses[2999]);
    assert!(link.gateway.ip("maddr show dev lan").matches("ff02::1:ff01:").count() >= 3000);
}
