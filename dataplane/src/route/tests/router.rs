//! The test host's network, with more rules and routes that are written much as `ip` takes them.

use super::*;
use crate::PrefixTable;
use crate::address::Tuple;

/// A packet that is about to be routed.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub protocol: Protocol,
    pub from: At,
    pub to: At,
    pub link: Option<u32>,
    pub mark: u32,
}

/// With no more rules or routes, it leaves by `wan`.
pub const OUTBOUND: Probe = Probe { protocol: Protocol::Tcp, from: POD, to: REMOTE, link: Some(PODS), mark: 0 };

pub struct Router {
    pub family: Family,
    pub network: Network,
}

/// The default host with these lines, in each family.
pub fn routers(lines: &[&str]) -> [Router; 2] {
    routers_on(&Host::default(), lines)
}

pub fn routers_on(host: &Host, lines: &[&str]) -> [Router; 2] {
    Family::BOTH.map(|family| Router::new(family, host, lines))
}

impl Router {
    /// A line is `rule PRIORITY WORDS` or `route TABLE PREFIX WORDS`, and holds for this family alone.
    pub fn new(family: Family, host: &Host, lines: &[&str]) -> Self {
        let mut routing = host.routing();
        let mut rules = routing.rules.to_vec();
        for line in lines {
            match &Vec::from_iter(line.split(' '))[..] {
                ["rule", priority, words @ ..] => rules.push(rule(family, host, priority, words)),
                ["route", id, prefix, words @ ..] => {
                    let place = Some(routing.ways.len() as u32);
                    routing.tables.entry(table(id)).or_default().set(family.net(prefix).trunc(), place);
                    routing.ways.push(way(family, host, words).into());
                }
                _ => panic!("`{line}` is neither a rule nor a route"),
            }
        }
        rules.sort_by_key(|rule| rule.priority);
        routing.tables.values_mut().for_each(PrefixTable::seal);
        let mut network = Network::new(&host.network, &host.policy, &host.wiring, &mut LinkIds::default());
        network.set_routing(Routing { rules: rules.into(), ..routing });
        network.ipsec = Ipsec::new(&host.ipsec).into();
        Self { family, network }
    }

    pub fn addr(&self, at: At) -> Addr {
        self.family.ip(*at.ip()).into()
    }

    pub fn id(&self, index: u32) -> LinkId {
        self.network.link_id(index)
    }

    pub fn tuple(&self, probe: Probe) -> Tuple {
        Tuple::new(probe.protocol, self.family.socket(probe.from), self.family.socket(probe.to))
    }

    pub fn key(&self, probe: Probe) -> Key {
        Key::new(&self.tuple(probe), probe.link.map_or(LinkId::HOST, |index| self.id(index))).marked(probe.mark)
    }

    pub fn route(&self, probe: Probe) -> Route<'_> {
        self.network.lookup(&self.key(probe))
    }

    pub fn exit(&self, probe: Probe) -> Option<Exit> {
        self.network.exit_by(&self.route(probe), [probe.from, probe.to].map(|at| self.addr(at)), LinkId::UNKNOWN)
    }

    /// The names of the links, with spaces between them.
    pub fn names(&self, links: impl Iterator<Item = LinkId>) -> String {
        Vec::from_iter(links.map(|id| &*self.network.link(id).unwrap().name)).join(" ")
    }

    /// The links that the packet leaves by, or `local`, `unreachable` or `kernel`.
    pub fn answer(&self, Probe { protocol, from, to, link, mark }: Probe) -> String {
        let [from, to] = [from, to].map(|at| self.family.socket(at));
        match self.network.answer(&RouteQuestion { protocol, from, to, link, mark }) {
            RouteAnswer::Local => "local".into(),
            RouteAnswer::Unreachable => "unreachable".into(),
            RouteAnswer::ByKernel => "kernel".into(),
            RouteAnswer::Via(hops) => self.names(hops.iter().map(|hop| self.id(hop.link))),
        }
    }
}

fn table(word: &str) -> u32 {
    if word == "main" { MAIN_TABLE } else { word.parse().unwrap() }
}

fn index(host: &Host, name: &str) -> u32 {
    host.network.links.iter().find(|link| link.name == name).unwrap().index
}

/// `NUMBER` or `NUMBER/MASK`, in hexadecimal.
fn masked(word: &str) -> [u32; 2] {
    let (number, mask) = word.split_once('/').unwrap_or((word, "0xffffffff"));
    [number, mask].map(|hex| u32::from_str_radix(hex.trim_start_matches("0x"), 16).unwrap())
}

/// `FIRST-LAST`, or a masked number.
fn ports(word: &str) -> Option<Ports> {
    Some(if let Some((first, last)) = word.split_once('-') {
        Ports { range: first.parse().unwrap()..=last.parse().unwrap(), mask: u16::MAX }
    } else {
        let [port, mask] = masked(word).map(|number| number as u16);
        Ports { range: port..=port, mask }
    })
}

fn rule(family: Family, host: &Host, priority: &str, words: &[&str]) -> RuleSpec {
    let mut rule = RuleSpec { ipv6: family == Family::V6, priority: priority.parse().unwrap(), ..RuleSpec::default() };
    let mut words = words.iter();
    while let Some(&word) = words.next() {
        let mut value = || *words.next().unwrap();
        match word {
            "not" => rule.is_inverted = true,
            "from" => rule.selector.source = Some(family.net(value())),
            "to" => rule.selector.destination = Some(family.net(value())),
            "ipproto" => rule.selector.protocol = Some(value().parse().unwrap()),
            "sport" => rule.selector.ports[0] = ports(value()),
            "dport" => rule.selector.ports[1] = ports(value()),
            "iif" => rule.link = Some(value().into()),
            "fwmark" => [rule.mark, rule.mark_mask] = masked(value()),
            "tos" => rule.rest = Rest::Perhaps,
            "uidrange" => rule.rest = Rest::Never,
            "lookup" => rule.action = RuleAction::Lookup(table(value())),
            "l3mdev" => rule.action = RuleAction::LookupVrf,
            "goto" => rule.action = RuleAction::Goto(value().parse().unwrap()),
            "prohibit" => rule.action = RuleAction::Refuse,
            "nop" => rule.action = RuleAction::Nothing,
            "suppress_prefixlength" => {
                let length = family.net(&format!("10.0.0.0/{}", value())).prefix_len();
                rule.suppressed_length = Some(length);
            }
            "suppress_dev" => rule.suppressed_links.push(index(host, value())),
            _ => panic!("a rule has no `{word}`"),
        }
    }
    rule
}

/// `via` and `weight` are about the last `dev`. `tos LINK` is a route by that link for some packets alone.
fn way(family: Family, host: &Host, words: &[&str]) -> WaySpec {
    let (mut way, mut words) = (WaySpec::default(), words.iter());
    let onto = |name| NextHopSpec { link: index(host, name), gateway: None };
    while let Some(&word) = words.next() {
        let mut value = || *words.next().unwrap();
        match word {
            "dev" => {
                way.kind = WayKind::Forward;
                way.next_hops.push((onto(value()), 1));
            }
            "via" => way.next_hops.last_mut().unwrap().0.gateway = Some(family.ip(value().parse().unwrap())),
            "weight" => way.next_hops.last_mut().unwrap().1 = value().parse().unwrap(),
            "mtu" => way.mtu = Some(value().parse().unwrap()),
            "encap" => way.doubt = Some(Vec::new()),
            "tos" => way.doubt = Some(vec![onto(value())]),
            "local" => way.kind = WayKind::Local,
            "unreachable" => way.kind = WayKind::Unreachable,
            "throw" => way.kind = WayKind::Throw,
            "dead" => way.kind = WayKind::Dead,
            _ => panic!("a route has no `{word}`"),
        }
    }
    way
}
