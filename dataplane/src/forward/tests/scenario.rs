//! Random days in a gateway's life: few enough clients and ports that flows meet, in a table small enough to fill.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

/// The client that the Service web always denies.
pub const DENIED: At = at([192, 168, 50, 8], 4000);
const CLIENTS: [At; 9] = [CLIENT, port(CLIENT, 4001), OFFICE, DENIED, VPN, POD, port(POD, 4001), A, OWN_LAN];
const DESTINATIONS: [At; 10] = [
    INGRESS_IP,
    INGRESS_IP,
    CLUSTER_IP,
    CLUSTER_IP,
    EXTERNAL_IP,
    port(OWN_LAN, NODE_PORT),
    port(CLUSTER_IP, 22),
    port(OWN_WAN, 22),
    at([10, 43, 0, 11], 80),
    REMOTE,
];

pub fn small_gateway(family: Family) -> Gateway {
    let mut g = Gateway::new(family, 16);
    g.configure(|host| {
        host.masquerade();
        host.policy.snat_ports = 50_000..=50_005;
    });
    g.edit(|web| web.access.deny = nets(&["192.168.50.8/32"]));
    g.serve(service(1, &[A, B]));
    g
}

/// Whom a packet is between.
#[derive(Clone, Copy, Debug)]
pub enum Ends {
    Given(Protocol, At, At),
    /// Those of one of the gateway's flows, in the reply direction or not.
    OfFlow(usize, bool),
}

pub fn any_ends() -> BoxedStrategy<Ends> {
    let protocol =
        select(&[Protocol::Tcp, Protocol::Tcp, Protocol::Udp, Protocol::Udp, Protocol::Sctp, Protocol::Icmp][..]);
    prop_oneof![
        1 => (protocol, select(&CLIENTS[..]), select(&DESTINATIONS[..])).prop_map(|(p, from, to)| Ends::Given(p, from, to)),
        3 => (prop_oneof![0..3usize, 0..17usize], any::<bool>()).prop_map(|(n, reply)| Ends::OfFlow(n, reply)),
    ].boxed()
}

impl Ends {
    /// An ordinary packet between them.
    pub fn message(self, g: &Gateway, flows: &[crate::PortableFlow]) -> Message {
        let narrow = |address: std::net::SocketAddr| {
            let is_ours = address.is_ipv6() == (g.family == Family::V6);
            let ip = match address.ip() {
                std::net::IpAddr::V4(ip) => ip,
                std::net::IpAddr::V6(ip) => (ip.to_bits() as u32).into(),
            };
            if is_ours { At::new(ip, address.port()) } else { CLIENT }
        };
        let talk = |protocol, [client, frontend, source, backend]: [At; 4]| Talk {
            protocol,
            way: Way::Capture,
            client,
            frontend,
            source,
            backend,
        };
        match self {
            Self::Given(protocol, from, to) => talk(protocol, [from, to, from, to]).up(),
            Self::OfFlow(n, reply) => flows.get(n % flows.len().max(1)).map_or(udp(CLIENT, INGRESS_IP), |flow| {
                let talk =
                    talk(flow.protocol, [flow.client, flow.frontend, flow.translated_client, flow.backend].map(narrow));
                if reply { talk.down() } else { talk.up() }
            }),
        }
    }
}

#[derive(Clone, Debug)]
enum Form {
    Whole,
    Unfinished,
    /// An error about the packet that it would answer.
    Error(usize),
    /// These of its three fragments.
    Pieces(Vec<usize>),
    Damaged(Damage),
    /// A damaged fragment or error.
    DamagedPiece(usize, Damage),
    DamagedError(Damage),
    Noise(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Shot {
    ends: Ends,
    flags: u8,
    seq: u32,
    len: usize,
    ttl: u8,
    extras: Extras,
    may_fragment: bool,
    form: Form,
    /// Instead of the honest one.
    way: Option<Way>,
}

fn any_shot() -> BoxedStrategy<Shot> {
    let flags = prop_oneof![3 => Just(ACK), 4 => select(&[SYN, SYN | ACK, FIN | ACK, RST][..]), 1 => any::<u8>()];
    let seq = prop_oneof![6 => Just(0), 3 => 0..200_000u32, 1 => any::<u32>()];
    let len = prop_oneof![9 => 0..40usize, 1 => 1330..1480usize];
    let ttl = prop_oneof![15 => Just(64), 1 => 0..3u8];
    let form = prop_oneof![
        12 => Just(Form::Whole),
        2 => Just(Form::Unfinished),
        1 => (0..60usize).prop_map(Form::Error),
        2 => vec(0..3usize, 1..5).prop_map(Form::Pieces),
        4 => any_damage().prop_map(Form::Damaged),
        1 => (0..3usize, any_damage()).prop_map(|(n, damage)| Form::DamagedPiece(n, damage)),
        1 => any_damage().prop_map(Form::DamagedError),
        1 => any_frame().prop_map(Form::Noise),
    ];
    let ways = [WAN, LAN, PODS, TUN, 99].map(Way::In).into_iter();
    let ways = ways.chain([Way::Routed(PODS, WAN), Way::Routed(LAN, HOST_PORT), Way::Host(WAN), Way::Loopback]);
    let way = prop::option::weighted(0.1, select(ways.collect::<Vec<_>>()));
    (any_ends(), flags, seq, len, ttl, any_extras(), any::<bool>(), form, way)
        .prop_map(|(ends, flags, seq, len, ttl, extras, may_fragment, form, way)| Shot {
            ends,
            flags,
            seq,
            len,
            ttl,
            extras,
            may_fragment,
            form,
            way,
        })
        .boxed()
}

impl Shot {
    fn frames(&self, g: &Gateway, flows: &[crate::PortableFlow]) -> Vec<(Way, Vec<u8>)> {
        let (family, mut message) = (g.family, self.ends.message(g, flows));
        match &mut message.kind {
            Kind::Tcp { .. } => message = message.flags(self.flags).seq_plus(self.seq),
            Kind::Sctp { chunk, .. } if self.flags == SYN => *chunk = Chunk::Init,
            Kind::Sctp { chunk, .. } if self.flags == RST => *chunk = Chunk::Abort,
            _ => {}
        }
        let message =
            Message { may_fragment: self.may_fragment, ..message.data(self.len).ttl(self.ttl).extras(self.extras) };
        let pieces = || split(&message.clone().data(200).frame(family), 1 + self.len as u32 % 2, 80);
        let error = |quoted| {
            let kind = if message.kind == Kind::Pong { Kind::Ping } else { message.kind.clone() };
            let answered = Message { kind, ..message.clone().between(message.to, message.from) };
            answered.error(family, message.from, Problem::TooBig(1280), quoted).frame(family)
        };
        let frames = match &self.form {
            Form::Whole => vec![message.frame(family)],
            Form::Unfinished => vec![message.unfinished(family)],
            Form::Error(quoted) => vec![error(*quoted)],
            Form::Pieces(order) => order.iter().map(|&n| pieces().remove(n)).collect(),
            Form::Damaged(damage) => vec![damage.apply(message.frame(family))],
            Form::DamagedPiece(at, damage) => {
                let damaged = |(n, piece)| if n == *at { damage.apply(piece) } else { piece };
                pieces().into_iter().enumerate().map(damaged).collect()
            }
            Form::DamagedError(damage) => vec![damage.apply(error(60))],
            Form::Noise(bytes) => vec![bytes.clone()],
        };
        let honest = match g.way_of(&message) {
            Way::In(link) if message.to.ip() == REMOTE.ip() => Way::Routed(link, WAN),
            way => way,
        };
        frames.into_iter().map(|frame| (self.way.unwrap_or(honest), frame)).collect()
    }
}

const CHANGES: [fn(&mut Gateway); 19] = [
    |g| g.backends(&[]),
    |g| g.backends(&[A]),
    |g| g.backends(&[A, B, FAR]),
    |g| g.backends(&[FAR, VPN]),
    |g| g.backends(&[B, port(OWN_LAN, 6443)]),
    |g| g.edit(|web| set_backends(web, &[B], &[A])),
    |g| g.edit(|web| web.external_local ^= true),
    |g| g.edit(|web| web.affinity = web.affinity.xor(Some(60))),
    |g| g.edit(|web| web.forwarding = web.forwarding.xor(Some(Forwarding::Nat))),
    |g| g.edit(|web| web.forwarding = web.forwarding.xor(Some(Forwarding::Dsr))),
    |g| g.edit(|web| web.access.allow = web.access.allow.take().xor(Some(nets(&["10.0.0.0/8"])))),
    |g| g.edit(|web| web.access.zones = web.access.zones.take().xor(Some(vec!["vpn".into()]))),
    |g| g.builder.set_services([(service_name(1), None)]),
    |g| g.serve(service(1, &[A, B])),
    |g| g.configure(|host| host.link(PODS).mtu ^= 1500 ^ 1380),
    |g| g.configure(|host| host.interface(WAN).loose_reverse_path ^= true),
    |g| g.configure(|host| host.network.neighbours.truncate(8)),
    |g| g.builder.set_readiness(Readiness::Restored),
    |g| g.builder.set_readiness(Readiness::Synced),
];

#[derive(Clone, Debug)]
pub enum Event {
    Batch(Vec<Shot>),
    Wait(u32),
    Sweep,
    /// A position in `CHANGES`.
    Change(usize),
}

pub fn any_event() -> BoxedStrategy<Event> {
    prop_oneof![
        12 => vec(any_shot(), 1..12).prop_map(Event::Batch),
        2 => select(&[1, 1, 4, 5, 11, 31, 125, 250, 302, 8000][..]).prop_map(Event::Wait),
        1 => Just(Event::Sweep),
        2 => (0..CHANGES.len()).prop_map(Event::Change),
    ]
    .boxed()
}

impl Event {
    /// Returns each frame that was sent, with what became of it.
    pub fn happen(&self, g: &mut Gateway) -> Vec<((Way, Vec<u8>), Effect)> {
        match self {
            Self::Batch(shots) => {
                let flows = g.flows();
                let batch: Vec<_> = shots.iter().flat_map(|shot| shot.frames(g, &flows)).collect();
                let outcomes = g.batch(&batch);
                return batch.into_iter().zip(outcomes).collect();
            }
            Self::Wait(seconds) => g.wait(*seconds),
            Self::Sweep => g.sweep(),
            Self::Change(n) => CHANGES[*n](g),
        }
        Vec::new()
    }
}
