//! Chooses a SNAT port. A port is unique only per backend, and the flow table is the only record of which are in use.
//!
//! The first few tries are a secret function of the client's address and port, so a client keeps one mapping for all its
//! destinations while that is free (RFC 4787 REQ-1). After that a shared cursor walks the range in a secret order, a
//! bounded stretch per flow: it reaches every port in the end, and those it passed longest ago first (RFC 6056).

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;

use crate::address::{Addr, Tuple, mix, spread};
use crate::clock::Tick;
use crate::conntrack::{Flow, Flows, HashKey, Lifetimes};
use crate::route::SnatAddress;
use crate::spec::Protocol;

/// Ports that one flow tries on each address.
const STRETCH: u32 = 64;
/// Addresses that one flow tries.
const MAX_ADDRESSES: usize = 16;
/// What an address that is not the host's own may also use, once the configured range is taken.
const UNPRIVILEGED: RangeInclusive<u16> = 1024..=65535;
/// A privileged port stays one, as under Linux, since servers such as NFS's trust only those.
const PRIVILEGED: [RangeInclusive<u16>; 2] = [1..=511, 600..=1023];
/// A handshake that has hung this long gives up its port when none is free.
const STALLED: u32 = Tick::span(30);

/// The ports that may be used.
#[derive(Clone)]
pub(crate) struct PortPool {
    range: RangeInclusive<u16>,
    /// A bit for each port that a node port or a host socket has.
    taken: Box<[u64; 1024]>,
}

impl PortPool {
    pub fn new(range: RangeInclusive<u16>, taken_ports: impl Iterator<Item = u16>) -> Self {
        let mut taken = Box::new([0; 1024]);
        taken_ports.for_each(|port| taken[usize::from(port / 64)] |= 1 << (port % 64));
        Self { range, taken }
    }

    #[inline]
    fn allows(&self, source: SnatAddress, port: u16) -> bool {
        !source.is_local || self.taken[usize::from(port / 64)] >> (port % 64) & 1 == 0
    }
}

/// A secret permutation of `0..len`: mix within the next power of two, and again until the result is in range.
fn shuffle(position: u32, len: u32, secret: u64) -> u32 {
    let bits = len.next_power_of_two().trailing_zeros();
    let round = |x: u32, key: u64| {
        let x = x.wrapping_mul(key as u32 | 1).wrapping_add((key >> 32) as u32) & ((1 << bits) - 1);
        x ^ x >> (bits / 2 + 1)
    };
    let mut x = position;
    loop {
        x = round(round(round(x, secret), secret.rotate_left(21)), secret.rotate_left(42));
        if x < len {
            return x;
        }
    }
}

/// The ports that a flow tries first. They depend on no state, so their buckets can be fetched ahead.
#[derive(Clone, Copy)]
pub(crate) struct Tries<'a> {
    source: &'a SnatAddress,
    secret: u64,
}

impl<'a> Tries<'a> {
    const COUNT: u64 = 4;

    /// One client keeps to one of the addresses (RFC 4787 REQ-2).
    #[inline(always)]
    pub fn new(key: &HashKey, addresses: &'a [SnatAddress], forward: &Tuple) -> Option<Self> {
        let secret = key.hash_address(forward.src, 0);
        let source = addresses.get(spread(secret, addresses.len()))?;
        Some(Self { source, secret: secret ^ u64::from(forward.src_port) })
    }

    /// Reply tuples like `from_backend`, each to the address and port of one try. The host's own ports are left out.
    #[inline(always)]
    pub fn replies(self, pool: &PortPool, from_backend: Tuple) -> impl Iterator<Item = Tuple> {
        let (first, last) = (*pool.range.start(), *pool.range.end());
        (0..Self::COUNT).filter_map(
            #[inline(always)]
            move |attempt| {
                let offset = spread(mix(self.secret ^ attempt << 16), usize::from(last.wrapping_sub(first)) + 1);
                let (dst, dst_port) = (self.source.address, first.wrapping_add(offset as u16));
                pool.allows(*self.source, dst_port).then_some(Tuple { dst, dst_port, ..from_backend })
            },
        )
    }

    /// The first of the `replies` that nobody has.
    pub fn first_free(self, flows: &Flows<'_>, pool: &PortPool, from_backend: Tuple, now: Tick) -> Option<Tuple> {
        self.replies(pool, from_backend).find(|reply| is_free(flows, reply, now))
    }
}

#[inline]
fn is_free(flows: &Flows<'_>, reply: &Tuple, now: Tick) -> bool {
    !flows.index.has_tag(flows.key.hash(reply)) && !flows.answers_bystander(reply, now)
}

#[inline(always)]
pub(crate) fn is_privileged(tuple: &Tuple) -> bool {
    tuple.protocol.has_ports() && (1..*UNPRIVILEGED.start()).contains(&tuple.src_port)
}

/// One flow's search for a port.
pub(crate) struct PortSearch<'a> {
    pub flows: &'a Flows<'a>,
    pub pool: &'a PortPool,
    pub lifetimes: &'a Lifetimes,
    pub now: Tick,
    pub addresses: &'a [SnatAddress],
    pub forward: &'a Tuple,
    pub backend: (Addr, u16),
    /// Leave the cursors where they are.
    pub dry_run: bool,
}

impl PortSearch<'_> {
    #[inline]
    fn reply(&self, source: SnatAddress, port: u16) -> Tuple {
        Tuple { dst: source.address, dst_port: port, ..self.forward.answered_by(self.backend) }
    }

    /// A reply tuple, and the flow that must be removed first if one holds it.
    pub fn run(&self) -> Option<(Tuple, Option<Flow>)> {
        let (tries, port) = (Tries::new(self.flows.key, self.addresses, self.forward)?, self.forward.src_port);
        if self.forward.protocol == Protocol::Other {
            return self.walk(self.sources().map(|source| (source, port..=port)));
        }
        if is_privileged(self.forward) {
            let range = &PRIVILEGED[usize::from(!PRIVILEGED[0].contains(&port))];
            let ranges = [port..=port, range.clone()].into_iter();
            if let found @ Some(_) =
                self.walk(ranges.flat_map(|range| self.sources().map(move |it| (it, range.clone()))))
            {
                return found;
            }
        }
        let free = tries.first_free(self.flows, self.pool, self.forward.answered_by(self.backend), self.now);
        let configured = self.sources().map(|source| (source, self.pool.range.clone()));
        let wider = self.sources().filter(|source| !source.is_local).map(|source| (source, UNPRIVILEGED));
        free.map(|reply| (reply, None)).or_else(|| self.walk(configured.chain(wider)))
    }

    /// The addresses to try, the client's own first.
    fn sources(&self) -> impl Iterator<Item = SnatAddress> {
        let home = spread(self.flows.key.hash_address(self.forward.src, 0), self.addresses.len());
        self.addresses.iter().copied().cycle().skip(home).take(self.addresses.len().min(MAX_ADDRESSES))
    }

    fn walk(&self, ranges: impl Iterator<Item = (SnatAddress, RangeInclusive<u16>)>) -> Option<(Tuple, Option<Flow>)> {
        let mut oldest: Option<(Tuple, Flow)> = None;
        for (source, range) in ranges {
            let (first, len) = (*range.start(), range.len() as u32);
            let secret = mix(self.flows.key.hash(&self.reply(source, first)));
            let cursor = self.flows.cursors.of(secret)?;
            // A hint: workers that race for it try the same ports, and the table lets one of them win.
            let start = cursor.load(Ordering::Relaxed);
            let advance = |steps: u32| {
                if !self.dry_run {
                    cursor.store((start + steps) % len.max(1), Ordering::Relaxed);
                }
            };
            for step in 0..STRETCH.min(len) {
                let port = first + shuffle((start + step) % len, len, secret) as u16;
                let reply = self.reply(source, port);
                let is_allowed = self.forward.protocol == Protocol::Other || self.pool.allows(source, port);
                if !is_allowed || self.flows.answers_bystander(&reply, self.now) {
                    continue;
                }
                let holder = self.flows.find(&reply).map(|(holder, _)| holder);
                let Some(holder) = holder.filter(|holder| !self.lifetimes.is_expired(holder.meta, self.now)) else {
                    advance(step + 1);
                    return Some((reply, holder));
                };
                if self.claim_on(&holder) > oldest.and_then(|(_, oldest)| self.claim_on(&oldest)) {
                    oldest = Some((reply, holder));
                }
            }
            advance(STRETCH);
        }
        oldest.map(|(reply, holder)| (reply, Some(holder)))
    }

    /// How readily a flow gives up its port, if at all: closed ones first, the longest idle first.
    fn claim_on(&self, holder: &Flow) -> Option<(bool, u32)> {
        let (phase, idle) = (holder.meta.phase(), holder.meta.idle(self.now).max(0).cast_unsigned());
        let stalled = phase.is_unproven() && holder.meta.protocol() == Protocol::Tcp && idle > STALLED;
        (phase.is_over() || stalled).then_some((phase.is_over(), idle))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_walk_visits_every_port_once() {
        for len in [1, 2, 3, 100, 16384, 64512] {
            let mut visited: Vec<_> =
                (0..len).map(|position| super::shuffle(position, len, 0x1234_5678_9abc_def0)).collect();
            assert!(len < 100 || !visited.is_sorted());
            visited.sort_unstable();
            assert!(visited.into_iter().eq(0..len), "{len} ports");
        }
    }
}
