//! Makes a flow of a connection that the kernel's own NAT has carried so far.

use std::net::SocketAddr;
use std::time::Duration;

use super::observer::Nobody;
use super::{Context, Decider};
use crate::address::{Addr, Tuple};
use crate::clock::Tick;
use crate::conntrack::{Direction, Flags, FlowTable, Phase, PortableFlow};
use crate::route::{Ends, Key, LinkId};
use crate::spec::{Protocol, Scheme};
use crate::tables::Tables;

/// An entry of the kernel's conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    /// The source that the backend sees.
    pub translated_client: SocketAddr,
    pub backend: SocketAddr,
    pub is_replied: bool,
    pub mark: u32,
    /// For SCTP, the tags that the client's and the backend's packets bear.
    pub tags: [u32; 2],
}

/// What the kernel still sees of a connection that has become ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    Nothing,
    /// Its replies, if they are bridged straight to the client.
    BridgedReplies,
    /// All of it, from the client to this address, and it must translate none.
    Untranslated(SocketAddr),
}

impl Connection {
    pub fn of(flow: &PortableFlow) -> Self {
        let PortableFlow { protocol, client, frontend, translated_client, backend, sequences: tags, .. } = *flow;
        Self {
            protocol,
            client,
            frontend,
            translated_client,
            backend,
            is_replied: flow.flags.has(Flags::REPLIED),
            mark: 0,
            tags,
        }
    }

    pub fn is_translated(&self) -> bool {
        (self.client, self.frontend) != (self.translated_client, self.backend)
    }
}

/// Adopts the connection if it goes to a frontend, or is masqueraded where an egress rule would be.
pub fn take_over(tables: &Tables, table: &FlowTable, connection: &Connection, now: Tick) -> Option<Remains> {
    let Connection { protocol, client, frontend, translated_client, backend, is_replied, mark, tags } = *connection;
    let (network, context) = (&tables.network, Context { tables, flows: table.flows(), now });
    let (forward, server) = (Tuple::new(protocol, client, frontend), Addr::from(backend.ip()));
    let mut ends = Ends::new(&forward, (server, backend.port()));
    let guess = network.presumed_link(&network.route(forward.src), forward.src, LinkId::UNKNOWN);
    let from = network.presumed_link(&network.route_back(&ends, Direction::Forward, guess), forward.src, guess);
    let expected = network.ipsec.expects(&Key::new(&forward, from), tables.link_index(from)?).ok()?;
    let decider = Decider::new(&context, Nobody);
    let sender =
        tables.sender(forward.src, from, expected.is_some() && from != LinkId::HOST, Direction::Forward).ok()?;
    let service = tables.frontend(&forward).filter(|_| connection.is_translated());
    if let Some(service) = service.filter(|_| network.heeds_marks()) {
        ends.choices =
            decider.choices(&ends, service, &sender, Some([mark | decider.own_mark(&ends, service, &sender), mark]))?;
    }
    let out = network.link_of(&ends, Direction::Forward, from);
    let is_masqueraded = frontend == backend && client.ip() != translated_client.ip() && !sender.is_host();
    let is_egress =
        service.is_none() && is_masqueraded && tables.policy.egress_rule(forward.src, server, out).is_some();
    let via_kernel = (service.is_some() || is_egress).then_some(is_egress || sender.is_host())?;

    let flags = Flags::FROM_HOST.when(sender.is_host())
        | Flags::VIA_KERNEL.when(via_kernel)
        | Flags::EGRESS.when(is_egress)
        | Flags::CLIENT_INTERNAL.when(sender.scheme == Scheme::Internal)
        | Flags::DECRYPTED.when(sender.is_decrypted && !via_kernel)
        | Flags::REPLIED.when(is_replied)
        | Flags::REPLY_INTERNAL.when(tables.scheme_on(out, server) == Scheme::Internal)
        | Flags::of_choices(ends.choices);
    let phase = match (protocol.has_connections(), is_replied) {
        (true, true) => Phase::Established,
        (true, false) => Phase::Opening,
        (false, true) => Phase::Stream,
        (false, false) => Phase::OneWay,
    };
    let (age, idle, neighbour, sequences) = (Duration::ZERO, Duration::ZERO, None, tags);
    let flow = PortableFlow {
        protocol,
        client,
        frontend,
        translated_client,
        backend,
        neighbour,
        phase,
        flags,
        sequences,
        age,
        idle,
    };
    table.adopt(&flow, now).ok()?;
    Some(match () {
        () if via_kernel => Remains::Untranslated(frontend),
        () if network.is_delivered_here(server) => Remains::Untranslated(backend),
        () if client == translated_client && out == from => Remains::BridgedReplies,
        () => Remains::Nothing,
    })
}
