//! For captures only: the memory of inbound conversations, whose replies an egress rule must leave alone.
//!
//! In live traffic the steering program keeps this, so that those replies never depend on `dpd` being up.

use crate::address::{Tuple, spread};
use crate::clock::Tick;
use crate::conntrack::Signal;
use crate::decide::{Context, Query};
use crate::spec::Protocol;

const ENTRIES: usize = 1 << 16;
/// How long an inbound conversation other than TCP may be silent.
const TIMEOUT: u32 = Tick::span(180);

/// The hash of each conversation's outbound tuple, and when it was last seen.
pub(super) struct Inbound(Box<[[u64; 2]]>);

impl Inbound {
    pub fn new() -> Self {
        Self(bytemuck::zeroed_slice_box(ENTRIES))
    }

    /// Notes the packet if it is inbound, and says whether it answers a conversation that was.
    pub fn observe(&mut self, context: &Context<'_>, query: &Query<'_>) -> bool {
        let Some(tuple) = query.flow_tuple().or_else(|| query.portless_tuple()) else { return false };
        let is_inbound =
            |rule: &crate::tables::EgressRule| rule.link == query.arrival.link && rule.from.contains(tuple.dst);
        if context.tables.policy.egress.iter().any(is_inbound) {
            self.note(context, &tuple.reversed());
            return false;
        }
        let hash = context.flows.key.hash(&tuple);
        let known = self.0.get(spread(hash, ENTRIES)).is_some_and(|&[theirs, seen]| {
            theirs == hash && (tuple.protocol == Protocol::Tcp || context.now.since(Tick(seen as u32)) <= TIMEOUT)
        });
        let accepts = matches!(query.signal, Signal::Tcp(tcp) if tcp.is_syn() && tcp.is_ack());
        let answers = accepts || known && !query.signal.opens();
        if answers {
            self.note(context, &tuple);
        }
        answers
    }

    fn note(&mut self, context: &Context<'_>, outbound: &Tuple) {
        let hash = context.flows.key.hash(outbound);
        if let Some(entry) = self.0.get_mut(spread(hash, ENTRIES)) {
            *entry = [hash, context.now.0.into()];
        }
    }
}
