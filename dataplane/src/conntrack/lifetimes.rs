//! How long a flow may be idle, by its protocol and phase.

use super::meta::{Flags, Meta};
use super::phase::Phase;
use crate::clock::Tick;
use crate::layout::{LIFETIME_LIMIT, LIFETIME_SLACK, placed};
use crate::spec::{Protocol, Timeouts};

/// How long each class of flow lives, in ticks.
#[derive(Clone, Debug)]
pub struct Lifetimes([Lifetime; Meta::CLASSES]);

#[derive(Clone, Copy, Debug)]
struct Lifetime {
    /// The tick of the last packet is rewritten only once it is this stale, so that most packets write nothing.
    slack: i32,
    /// The timeout plus the slack: a flow may end a little late, and never early.
    limit: i32,
}

impl Lifetimes {
    pub fn new(timeouts: &Timeouts) -> Self {
        Self(std::array::from_fn(|class| {
            let timeout = Tick::span(seconds(Meta::of_class(class), timeouts));
            let slack = (timeout / 64).min(Tick::span(16));
            Lifetime { slack: slack.cast_signed(), limit: (timeout + slack).cast_signed() }
        }))
    }

    /// By class, as a bank has them.
    pub(crate) fn words(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|it| placed(it.slack as u64, LIFETIME_SLACK) | placed(it.limit as u64, LIFETIME_LIMIT))
    }

    #[inline(always)]
    pub(crate) fn is_fresh(&self, meta: Meta, now: Tick) -> bool {
        meta.idle(now) <= self.0[meta.class()].slack
    }

    #[inline(always)]
    pub(crate) fn is_expired(&self, meta: Meta, now: Tick) -> bool {
        meta.idle(now) > self.0[meta.class()].limit
    }

    /// Whether the flow is over or has expired, so that its record and its tuples may be taken.
    #[inline(always)]
    pub(crate) fn is_spent(&self, meta: Meta, now: Tick) -> bool {
        meta.phase().is_over() || self.is_expired(meta, now)
    }

    pub(super) fn limit(&self, meta: Meta) -> u32 {
        self.0[meta.class()].limit.cast_unsigned()
    }
}

fn seconds(meta: Meta, timeouts: &Timeouts) -> u32 {
    match (meta.phase(), meta.protocol()) {
        (_, Protocol::Icmp) => timeouts.icmp,
        (_, Protocol::Other) => timeouts.udp,
        (Phase::Opening | Phase::Accepted | Phase::MidStream, _) => timeouts.tcp_opening,
        (Phase::Established | Phase::Deleted, Protocol::Sctp) => timeouts.sctp,
        (Phase::Established | Phase::Deleted, _) => timeouts.tcp_established,
        (Phase::ClientClosed | Phase::BackendClosed, _) => timeouts.tcp_half_closed,
        (Phase::Closed, _) => timeouts.tcp_closed,
        (Phase::ClientReset | Phase::BackendReset, _) => timeouts.tcp_reset,
        (Phase::OneWay | Phase::Exchange, _) if meta.has(Flags::DNS) => timeouts.udp_dns,
        (Phase::Exchange, _) => timeouts.udp_exchange,
        (Phase::OneWay | Phase::Stream, _) => timeouts.udp,
    }
}
