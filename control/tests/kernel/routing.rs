//! Random rules and tables, changed at random: our answers are the kernel's own, and the mirror is what a fresh read gives.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Instant;

use causeway_control::kernel::{Kernel, Monitor};
use causeway_dataplane::spec::{NextHopSpec, PolicySpec, Protocol};
use causeway_dataplane::{RouteAnswer, RouteQuestion, TablesBuilder, Wiring};
use causeway_lab::{DEADLINE, Netns};
use fastrand::Rng;
use serde_json::Value;

use crate::{parse, runtime};

const HOSTS: u64 = 12;
const ROUNDS: usize = 8;
const CHANGES: usize = 24;
const QUESTIONS: usize = 150;
const LINKS: usize = 4;
const TABLES: [&str; 4] = ["main", "7", "52", "10001"];

struct Dice {
    rng: Rng,
    v6: bool,
}

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn maybe(&mut self, one_in: u8, text: impl FnOnce(&mut Self) -> String) -> String {
        if self.rng.u8(..one_in) == 0 { text(self) } else { String::new() }
    }

    /// One of few, so that prefixes nest and questions meet them.
    fn address(&mut self) -> IpAddr {
        let [a, b] = [self.rng.u8(..3), self.rng.u8(..3)];
        parse(&if self.v6 { format!("fd01:{a}:{b}::9") } else { format!("172.{}.{b}.9", 16 + a) })
    }

    fn prefix(&mut self) -> String {
        let length = self.pick(if self.v6 { &[0, 16, 31, 32, 48, 48, 128] } else { &[0, 12, 15, 16, 24, 24, 32] });
        ipnet::IpNet::new(self.address(), length).unwrap().trunc().to_string()
    }

    fn link(&mut self) -> usize {
        self.rng.usize(..LINKS)
    }

    fn on_link(&self, link: usize, host: u8) -> String {
        if self.v6 { format!("fd00:{link}::{host}") } else { format!("10.{link}.0.{host}") }
    }

    fn via(&mut self) -> String {
        let (link, host) = (self.link(), self.rng.u8(2..5));
        format!("via {} dev link{link}", self.on_link(link, host))
    }

    /// Those up to 3 are single, and the others groups.
    fn object(&mut self, ids: std::ops::RangeInclusive<u8>) -> u8 {
        self.rng.u8(ids) + if self.v6 { 60 } else { 40 }
    }

    fn route(&mut self) -> String {
        let place = format!("{} table {} metric {}", self.prefix(), self.pick(&TABLES), self.pick(&[10, 10, 20]));
        let verb = self.pick(&["add", "replace", "replace", "append"]);
        match self.rng.u8(..14) {
            0..=2 => format!("route del {place}"),
            3 => format!("route {verb} {} {place}", self.pick(&["unreachable", "blackhole", "prohibit", "throw"])),
            4 => format!("route {verb} {place} dev link{}", self.link()),
            5 => format!("route {verb} {place} nexthop {} weight 3 nexthop {}", self.via(), self.via()),
            6 | 7 => format!("route {verb} {place} nhid {}", self.object(1..=5)),
            _ => format!("route {verb} {place} {}", self.via()),
        }
    }

    fn rule(&mut self) -> String {
        let priority = self.rng.u32(1..12);
        let selectors = [
            self.maybe(6, |_| "not".into()),
            self.maybe(3, |dice| format!("from {}", dice.prefix())),
            self.maybe(3, |dice| format!("to {}", dice.prefix())),
            self.maybe(5, |dice| format!("iif {}", dice.pick(&["lo", "link0", "link1", "absent"]))),
            self.maybe(12, |_| "oif link1".into()),
            self.maybe(4, |dice| format!("fwmark {}", dice.pick(&["1", "0x200/0xf00", "0/0xff", "0x4000/0x4000"]))),
            self.maybe(6, |dice| format!("ipproto {}", dice.pick(&["tcp", "udp"]))),
            self.maybe(7, |dice| format!("{} {}", dice.pick(&["sport", "dport"]), dice.pick(&["53", "1000-5000"]))),
            self.maybe(16, |_| "uidrange 100-200".into()),
        ];
        let action = match self.rng.u8(..12) {
            0..=2 => return format!("rule del pref {priority}"),
            3 => self.pick(&["unreachable", "blackhole", "nop"]).into(),
            4 => format!("goto {}", priority + self.rng.u32(1..4)),
            5 => format!("lookup {} suppress_prefixlength {}", self.pick(&TABLES), self.pick(&[0, 16, 32])),
            _ => format!("lookup {}", self.pick(&TABLES)),
        };
        format!("rule add pref {priority} {} {action}", selectors.join(" "))
    }

    /// An `ip` command, which the kernel may well refuse.
    fn change(&mut self) -> String {
        let link = self.link();
        let own = format!("{}/{} dev link{link}", self.on_link(link, 1), if self.v6 { 64 } else { 24 });
        match self.rng.u8(..40) {
            0 => format!("link set {}{link} down", self.pick(&["link", "peer"])),
            1 => format!("address del {own}"),
            2..=5 => format!("link set link{link} up\nlink set peer{link} up\naddress add {own}"),
            6 => format!("nexthop del id {}", self.object(1..=5)),
            7..=9 => format!("nexthop replace id {} {}", self.object(1..=3), self.via()),
            10 => format!(
                "nexthop replace id {} group {},2/{}",
                self.object(4..=5),
                self.object(1..=1),
                self.object(2..=3)
            ),
            11..=18 => self.rule(),
            _ => self.route(),
        }
    }

    fn question(&mut self, host: &Netns) -> (RouteQuestion, String) {
        let (protocol, name) = self.pick(&[(Protocol::Tcp, "tcp"), (Protocol::Udp, "udp")]);
        let [from, to] = [(); 2].map(|()| SocketAddr::new(self.address(), self.pick(&[53, 4000, 40_000])));
        let (link, mark) = (format!("link{}", self.link()), self.pick(&[0, 0, 1, 0x200, 0x4000]));
        let ports = format!("ipproto {name} sport {} dport {}", from.port(), to.port());
        let command = format!("route get {} from {} iif {link} mark {mark} {ports}", to.ip(), from.ip());
        (RouteQuestion { protocol, from, to, link: Some(host.index(&link)), mark }, command)
    }
}

/// Runs every line, whatever becomes of the others, and gives what they print.
fn try_each(host: &Netns, v6: bool, lines: &str) -> String {
    let file = host.run_dir().join("batch");
    std::fs::write(&file, format!("{lines}\n")).unwrap();
    let mut ip = Command::new("ip");
    let output =
        host.enter(|| ip.args([if v6 { "-6" } else { "-4" }, "-json", "-force", "-batch"]).arg(&file).output());
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// The kernel's next hop for each command, by the command's place.
fn kernels_answers(host: &Netns, v6: bool, commands: &[&str]) -> BTreeMap<usize, NextHopSpec> {
    // A failure prints nothing, so each is followed by one that cannot fail.
    let printed = try_each(host, v6, &commands.iter().map(|it| format!("{it}\nlink show lo\n")).collect::<String>());
    let (mut answers, mut place) = (BTreeMap::new(), 0);
    for found in serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(|list| list.unwrap()[0].take()) {
        if let Some(link) = found["dev"].as_str().filter(|&link| link != "lo") {
            answers
                .insert(place, NextHopSpec { link: host.index(link), gateway: found["gateway"].as_str().map(parse) });
        }
        place += usize::from(found["ifname"] == "lo");
    }
    assert_eq!(place, commands.len());
    answers
}

fn new_host(dice: &mut Dice) -> Netns {
    let host = Netns::new("router");
    host.forward();
    host.sysctl("net/ipv4/nexthop_compat_mode", dice.pick(&["0", "1"]));
    let ignores = dice.pick(&["0", "1"]);
    ["ipv4", "ipv6"]
        .into_iter()
        .for_each(|it| host.sysctl(&format!("net/{it}/conf/all/ignore_routes_with_linkdown"), ignores));
    for n in 0..LINKS {
        host.ip(&format!(
            "link add link{n} up type veth peer peer{n}\nlink set peer{n} up
             address add 10.{n}.0.1/24 dev link{n}\naddress add fd00:{n}::1/64 dev link{n}"
        ));
    }
    host
}

#[test]
fn our_answers_are_the_kernels() {
    let first = std::env::var("CAUSEWAY_SEED").map_or(1, |seed| parse(&seed));
    let mut tally = [0; 3];
    for seed in first..first + HOSTS {
        let mut dice = Dice { rng: Rng::with_seed(seed), v6: seed % 2 == 0 };
        let host = new_host(&mut dice);
        host.enter(|| runtime().block_on(async { follow(&host, &mut dice, seed, &mut tally) }));
    }
    let [routed, unreachable, left] = tally;
    assert!(routed > 4000 && unreachable > 1000 && left < routed / 10, "{tally:?} shows too little");
}

/// A route that only one has, of the mirror and a fresh read.
fn difference(monitor: &mut Monitor, kernel: &Kernel) -> Option<String> {
    monitor.catch_up();
    let fresh = kernel.mirror().unwrap();
    let (kept, fresh) = (monitor.mirror().listing(), fresh.listing());
    let [extra, missing] =
        [(&kept, &fresh), (&fresh, &kept)].map(|(these, those)| these.iter().find(|it| !those.contains(it)));
    (kept != fresh).then(|| format!("the mirror has {extra:?}, and lacks {missing:?}"))
}

fn follow(host: &Netns, dice: &mut Dice, seed: u64, tally: &mut [usize; 3]) {
    let (kernel, mut monitor) = (Kernel::open().unwrap(), Monitor::open().unwrap());
    for round in 0..ROUNDS {
        let changes = Vec::from_iter((0..CHANGES).map(|_| dice.change())).join("\n");
        try_each(host, dice.v6, &changes);
        // Asking makes the kernel notice a carrier's change now.
        host.ip(&(0..LINKS).map(|n| format!("link show link{n}\nlink show peer{n}\n")).collect::<String>());
        let state = || {
            let listings = host.sh(&format!(
                "ip -{0} rule; ip -{0} route show table all; ip nexthop; ip -br a",
                if dice.v6 { 6 } else { 4 }
            ));
            format!("seed {seed}, round {round}, after\n{changes}\nwith\n{listings}")
        };
        let started = Instant::now();
        while let Some(difference) = difference(&mut monitor, &kernel) {
            assert!(started.elapsed() < DEADLINE, "{difference}\n{}", state());
        }

        let mut builder = TablesBuilder::new(Vec::new());
        builder.set_routing(monitor.mirror().routing(), &[]);
        builder.set_host(
            &kernel.network_with(monitor.mirror()).unwrap().spec,
            &PolicySpec::default(),
            &Wiring::default(),
        );
        let mut twin = Dice { rng: dice.rng.fork(), v6: dice.v6 };
        let questions = Vec::from_iter((0..QUESTIONS).map(|_| twin.question(host)));
        let answers = kernels_answers(host, dice.v6, &Vec::from_iter(questions.iter().map(|it| &*it.1)));
        for (place, (question, command)) in questions.iter().enumerate() {
            match (builder.tables().route(question), answers.get(&place)) {
                (RouteAnswer::Via(hops), Some(hop)) if hops.contains(hop) => tally[0] += 1,
                (RouteAnswer::Unreachable, None) => tally[1] += 1,
                (RouteAnswer::ByKernel, _) => tally[2] += 1,
                (ours, its) => panic!("`{command}`: we say {ours:?}, and the kernel {its:?}; {}", state()),
            }
        }
    }
}
