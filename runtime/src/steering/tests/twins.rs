//! Two gateways with the same tables. In one the programs see each frame first; in the other the pipeline has them all.

use causeway_dataplane::layout::*;
use causeway_dataplane::{Banks, LinkId, PortableFlow, Tally, Traffic, is_carried, renew_shortcuts};
use causeway_lab::Netns;
use nix::time::{ClockId, clock_gettime};

use super::*;
use crate::FlowMaps;

pub const LAN: u32 = 11;
pub const PODS: u32 = 12;
pub const WAN: u32 = 13;
pub const PORT: u32 = 14;
pub const WAN_MTU: u32 = 1400;
const XDP_REDIRECT: u32 = 4;
/// `BPF_F_TEST_SKB_CHECKSUM_COMPLETE`, since Linux 6.11: the run fails unless the buffer's own sum is still right.
const CHECK_SUM: u32 = 4;

/// Where a frame meets the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Tc(u32),
    Xdp(u32),
    /// From a link, or with zero from the host, and routed to another.
    Routed(u32, u32),
}

pub fn mac(link: u32) -> Mac {
    [2, 0, 0, 0, 0, link as u8]
}

/// What a frame left as, and by which link.
#[derive(Debug, PartialEq)]
pub struct Sent {
    pub frame: Vec<u8>,
    pub link: LinkId,
}

pub struct Side {
    pub builder: TablesBuilder,
    pub table: Arc<FlowTable>,
    pub pipeline: Pipeline,
    records: Mapping,
}

impl Side {
    fn new(maps: &FlowMaps, index: &IndexMap) -> Self {
        let (records, wide) = (maps.records.memory().unwrap(), maps.addresses.as_ref().unwrap().memory().unwrap());
        let affinity = Mapping::anonymous(index.size.affinity * TableSize::LINE_BYTES).unwrap();
        let [records, wide, affinity, lines] = [records, wide, affinity, index.memory().unwrap()].map(Box::new);
        let storage = Storage { records, wide, affinity, index: lines };
        let table = Arc::new(FlowTable::new(index.size, HashKey::fixed(), storage));
        let pipeline = Pipeline::new(table.clone());
        let builder = TablesBuilder::new(vec![pipeline.counters().clone()]);
        Self { builder, table, pipeline, records: maps.records.memory().unwrap() }
    }

    pub fn run(&mut self, way: Way, frame: &[u8], now: Tick) -> Option<Sent> {
        let (mut bytes, tables) = (frame.to_vec(), self.builder.tables());
        let arrival = match way {
            Way::Tc(link) | Way::Xdp(link) => tables.wire_arrival(link),
            Way::Routed(from, to) => {
                let label = [[LABEL_MARKER, HOOK_EGRESS], [LABEL_MARKER, 0]].into_iter().zip([to, from]);
                bytes.splice(..12, label.flat_map(|(kind, link)| kind.into_iter().chain(link.to_le_bytes())));
                tables.host_port_arrival(&bytes)
            }
        };
        let mut frames = [Frame::new(&mut bytes, arrival)];
        self.pipeline.run(tables, now, &mut frames);
        self.pipeline.counters().record(&frames);
        let (port, len) = frames[0].outgoing().filter(|_| frames[0].outcome.verdict() == Verdict::Forwarded)?;
        Some(Sent { frame: bytes[..len].to_vec(), link: port.link() })
    }

    pub fn flows(&self, now: Tick) -> Vec<PortableFlow> {
        let mut flows = Vec::new();
        self.table.visit(0..usize::MAX, now, self.builder.tables().lifetimes(), |flow| {
            flows.push(*flow);
            false
        });
        flows.sort_by_key(|flow| (flow.client, flow.frontend, flow.translated_client, flow.protocol, flow.phase as u8));
        flows
    }

    pub fn is_carried(&self, flow: &PortableFlow) -> bool {
        is_carried(self.builder.tables(), &self.table, flow)
    }

    /// Moves every flow's last packet into the past, since the programs' clock cannot be moved on.
    pub fn age(&self, ticks: u64) {
        for record in self.records.words().chunks(LINE_WORDS) {
            record[RECORD_META].fetch_sub(placed(ticks, META_LAST_SEEN), Ordering::SeqCst);
        }
    }

    fn traffic(&self) -> Vec<Traffic> {
        self.builder.services().map(|service| self.builder.service_totals(&service.name).unwrap().traffic).collect()
    }
}

pub struct Twins {
    /// The gateway whose programs carry what they can.
    pub fast: Side,
    pub plain: Side,
    pub path: KernelPath,
    pub steering: Steering,
    plain_banks: Banks,
    pub network: NetworkSpec,
    pub policy: PolicySpec,
    checks_sums: bool,
    host: Netns,
}

/// The time, if the programs' coarse clock and the workers' agree on it.
pub fn now() -> Option<Tick> {
    let [coarse, fine] = [ClockId::CLOCK_MONOTONIC_COARSE, ClockId::CLOCK_MONOTONIC];
    let [coarse, fine] = [coarse, fine].map(|clock| Tick::at(clock_gettime(clock).unwrap().into()));
    (coarse == fine).then_some(fine)
}

fn network() -> NetworkSpec {
    let link = |(index, name, address): (u32, &str, &[&str])| LinkSpec {
        index,
        name: name.into(),
        kind: LinkKind::Ethernet,
        mac: mac(index),
        mtu: if index == WAN { WAN_MTU } else { 1500 },
        up: true,
        addresses: nets(address),
        is_virtual: true,
    };
    let links: [(_, _, &[&str]); 4] = [
        (LAN, "lan", &["192.168.50.1/24"]),
        (PODS, "pods", &["10.42.0.1/24"]),
        (WAN, "wan", &["203.0.113.1/24"]),
        (PORT, "causeway0", &[]),
    ];
    let (mut routes, mut neighbours) = (Vec::new(), Vec::new());
    for family in Family::BOTH {
        let ways =
            [("192.168.50.0/24", LAN, None), ("10.42.0.0/24", PODS, None), ("0.0.0.0/0", WAN, Some("203.0.113.9"))];
        routes.extend(ways.map(|(to, link, via)| RouteSpec {
            destination: family.net(to).trunc(),
            next_hops: vec![NextHopSpec { link, gateway: via.map(|via| family.at(via).ip()) }],
            mtu: None,
        }));
        let known = [(LAN, "192.168.50.7"), (PODS, "10.42.0.11"), (PODS, "10.42.0.12"), (WAN, "203.0.113.9")];
        neighbours.extend(known.into_iter().zip(1..).map(|((link, at), n)| NeighbourSpec {
            link,
            address: family.at(at).ip(),
            mac: [2, 0, 0, 0, n, 0],
        }));
    }
    NetworkSpec { links: links.map(link).into(), routes, neighbours, ..NetworkSpec::default() }
}

impl Twins {
    pub fn new() -> Self {
        let host = Netns::new("twins");
        host.ip(&format!("link add lan index {LAN} type veth peer name pods index {PODS}"));
        host.ip(&format!("link add wan index {WAN} type veth peer name causeway0 index {PORT}"));
        for LinkSpec { name, index, .. } in network().links {
            host.ip(&format!("link set {name} address 02:00:00:00:00:{index:02x}"));
        }
        let size = TableSize::new(256);
        let [(maps, index), (plain_maps, plain_index)] = [(); 2].map(|()| {
            let mut maps = FlowMaps::new(size).unwrap();
            maps.make_addresses().unwrap();
            (maps, IndexMap::new(size).unwrap())
        });
        let (steering, path) =
            Steering::load(&index, HashKey::fixed(), Sockets::load().unwrap(), Some(&maps), &super::bystanders())
                .unwrap();
        let (mut fast, plain, mut path) =
            (Side::new(&maps, &index), Side::new(&plain_maps, &plain_index), path.unwrap());
        path.follow_maps(&maps).unwrap();
        path.banks.set_xdp_senders(vec![LAN, PODS, WAN]);
        fast.builder.count_carried(path.counts.clone());

        let mut policy = policy(&[(&["10.42.0.0/16"], &[])]);
        policy.egress[0].link = WAN;
        let listed = |(link, scheme)| InterfaceSpec { link, scheme, ..policy.interfaces[0].clone() };
        policy.interfaces =
            [(LAN, Scheme::Internal), (PODS, Scheme::Internal), (WAN, Scheme::InternetFacing)].map(listed).into();
        let plain_banks = plain_maps.open_banks().unwrap();
        let mut twins =
            Self { fast, plain, path, steering, plain_banks, network: network(), policy, checks_sums: true, host };
        let probe = frame(&Kind::Udp, Family::V4.at(CLIENT), Family::V4.at(SITE), Family::V4);
        if twins.try_programs(Way::Tc(LAN), &probe, 0) == Err(Errno::EINVAL) {
            eprintln!("this kernel cannot check a buffer's own sum after a run, so that goes unchecked");
            twins.checks_sums = false;
        }
        twins.change(|builder| builder.set_readiness(Readiness::Synced));
        twins
    }

    /// Takes the network, the policy and `change` into both sides' tables, and leaves the shortcuts stale.
    pub fn change_without_renewal(&mut self, change: impl Fn(&mut TablesBuilder)) {
        let links = vec![LAN, PODS, WAN];
        let hooked =
            links.iter().map(|&link| Hooked { link, owner: Some(link), has_sockets: true, is_preceded: false });
        self.steering.set_host(&self.network, &self.policy, &hooked.collect::<Vec<_>>(), PORT);
        let wiring = Wiring { direct: links.clone(), uncarried: Vec::new(), hooked: links, host_port: Some(PORT) };
        for side in [&mut self.fast, &mut self.plain] {
            side.builder.set_host(&self.network, &self.policy, &wiring);
            side.builder.set_routing(causeway_dataplane::Routing::plain(&self.network), &[]);
            side.builder.restamp_all();
            change(&mut side.builder);
        }
        self.path.mirror(&mut self.fast.builder).unwrap();
        self.path.banks.close_others();
        self.plain_banks.mirror(&mut self.plain.builder, 0);
    }

    pub fn change(&mut self, change: impl Fn(&mut TablesBuilder)) {
        self.change_without_renewal(change);
        let now = crate::worker::now();
        self.path.renew(self.fast.builder.tables(), &self.fast.table, 0..usize::MAX, now);
        renew_shortcuts(self.plain.builder.tables(), &self.plain.table, &self.plain_banks, 0..usize::MAX, now);
    }

    fn try_programs(&self, way: Way, frame: &[u8], gso_size: u32) -> Result<(u32, Vec<u8>), Errno> {
        // The fields of `__sk_buff` and of `xdp_md` that a run may set, by their words.
        let (programs, mut context) = (&self.steering.programs, [0u32; 48]);
        let (program, words) = match way {
            Way::Xdp(link) => {
                (context[1], context[3]) = (frame.len() as u32, link);
                (&programs.xdp, 6)
            }
            Way::Tc(link) => {
                (context[9], context[10], context[44]) = (link, link, gso_size);
                (&programs.ingress, context.len())
            }
            Way::Routed(from, to) => {
                (context[9], context[10], context[44]) = (from, to, gso_size);
                (&programs.egress, context.len())
            }
        };
        let flags = if self.checks_sums && !matches!(way, Way::Xdp(_)) { CHECK_SUM } else { 0 };
        self.host.enter(|| try_run(program, frame, &context[..words], flags))
    }

    fn tallies(&self) -> Vec<(LinkId, Tally)> {
        self.fast.builder.tables().links().map(|(link, ..)| (link, self.path.counts.link(link))).collect()
    }

    /// If the programs carry the frame: at which hook, and what leaves. What XDP passes meets tc.
    pub fn carry(&self, way: Way, frame: &[u8], gso_size: u32) -> Option<(Way, Sent)> {
        let before = self.tallies();
        let (action, out) =
            self.try_programs(way, frame, gso_size).unwrap_or_else(|error| panic!("{error}: {frame:02x?}"));
        let sender = self.tallies().into_iter().zip(before).find(|(new, old)| new.1.sent_packets != old.1.sent_packets);
        let Some(((link, _), _)) = sender else {
            assert_eq!(out[12..], frame[12..], "only a carried packet is changed");
            return if let Way::Xdp(link) = way { self.carry(Way::Tc(link), frame, gso_size) } else { None };
        };
        let stays = match way {
            Way::Xdp(_) => false,
            Way::Tc(at) | Way::Routed(_, at) => self.fast.builder.tables().link_index(link) == Some(at),
        };
        let expected = if matches!(way, Way::Xdp(_)) { XDP_REDIRECT } else { TC_ACT_REDIRECT };
        assert!(action == expected || stays && action == TC_ACT_UNSPEC, "{way:?} returned {action}");
        Some((way, Sent { frame: out, link }))
    }

    /// What each side has counted, by link and by Service.
    pub fn counts(&self) -> [Vec<u64>; 2] {
        [(&self.fast, true), (&self.plain, false)].map(|(side, has_programs)| {
            let of_link = |(link, carried)| {
                let mut tally = side.pipeline.counters().link(link);
                tally += if has_programs { carried } else { Tally::default() };
                [tally.forwarded, tally.bytes, tally.sent_packets, tally.sent_bytes]
            };
            let of_services = side.traffic().into_iter().flat_map(|traffic| [traffic.packets, traffic.bytes]).flatten();
            self.tallies().into_iter().flat_map(of_link).chain(of_services).collect()
        })
    }
}
