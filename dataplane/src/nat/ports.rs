//! Chooses a SNAT port. A port is unique only per backend, and the flow table is the only record of which are in use.
//!
//! The first few tries are a secret function of the client's address and port, so a client keeps one mapping for all its
//! destinations while that is free (RFC 4787 REQ-1). After that a shared hand walks the range in a secret order: it reaches
//! every port in the end, and those it passed longest ago first (RFC 6056). When that finds none, `fairness` decides.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;

use crate::address::{Addr, Tuple, mix, spread};
use crate::clock::Tick;
use crate::conntrack::{Flags, Flow, Flows, Found, Hand, HashKey, Lifetimes, Offer, Party, Places, PortCursor};
use crate::route::SnatAddress;
use crate::spec::Protocol;

/// After this many ports with no free one among them, a closed flow gives up its own.
const STRETCH: u32 = 64;
/// With one port in a hundred free, a walk this long fails once in a billion. A failure spares the rest of its tick the walk.
const LONGEST_WALK: u32 = 2048;
/// Addresses that one flow tries.
const MAX_ADDRESSES: usize = 16;
/// What an address that is not the host's own may also use, once the configured range is taken.
const UNPRIVILEGED: RangeInclusive<u16> = 1024..=65535;
/// A privileged port stays one, as under Linux, since servers such as NFS's trust only those.
const PRIVILEGED: [RangeInclusive<u16>; 2] = [1..=511, 600..=1023];

/// The ports that may be used.
#[derive(Clone)]
pub(crate) struct PortPool {
    /// The configured range, but for its reserves.
    range: RangeInclusive<u16>,
    /// Its last 32nd, in two parts. The second is under a hundredth.
    reserves: [Option<RangeInclusive<u16>>; 2],
    /// A bit for each port that a node port or a host socket has.
    taken: Box<[u64; 1024]>,
    serves: Serves,
}

/// How many gateways can share SNAT addresses. Each has ports of its own on them.
pub const SHARES: u8 = 8;
const SHARE_PORTS: u16 = (u16::MAX - *UNPRIVILEGED.start()) / SHARES as u16 + 1;

/// The share that a port of a shared address is in.
pub(crate) fn share_of(port: u16) -> u8 {
    port.checked_sub(*UNPRIVILEGED.start()).map_or(port % u16::from(SHARES), |above| above / SHARE_PORTS) as u8
}

/// The addresses that a pool is for.
#[derive(Clone)]
enum Serves {
    All,
    /// The host's own. The others are shared by a fleet, and have this pool.
    Own(Box<PortPool>),
    /// With this gateway's share, once it has one.
    Shared(Option<u8>),
}

impl PortPool {
    pub fn new(range: RangeInclusive<u16>, taken_ports: impl Iterator<Item = u16>) -> Self {
        let mut taken = Box::new([0; 1024]);
        taken_ports.for_each(|port| taken[usize::from(port / 64)] |= 1 << (port % 64));
        let (first, last, len) = (*range.start(), *range.end(), range.len());
        let [ordinary_end, first_end] = [len / 32, len / 128].map(|kept| last - kept as u16);
        let reserves =
            [(ordinary_end, first_end), (first_end, last)].map(|(after, to)| (after < to).then(|| after + 1..=to));
        Self { range: first..=ordinary_end, reserves, taken, serves: Serves::All }
    }

    /// Keeps to one share of the ports of every address that is not the host's.
    pub fn sharing(self, share: Option<u8>) -> Self {
        let first = UNPRIVILEGED.start() + u16::from(share.unwrap_or(0) % SHARES) * SHARE_PORTS;
        let shared =
            Self { serves: Serves::Shared(share), ..Self::new(first..=first + (SHARE_PORTS - 1), [].into_iter()) };
        Self { serves: Serves::Own(shared.into()), ..self }
    }

    #[inline(always)]
    pub fn of(&self, source: &SnatAddress) -> &Self {
        match &self.serves {
            Serves::Own(shared) if !source.is_local => shared,
            _ => self,
        }
    }

    /// How many ports `source` has for each backend, if `port` is one of them.
    pub fn capacity(&self, source: SnatAddress, port: u16) -> Option<usize> {
        let pool = self.of(&source);
        let last = pool.reserves.iter().flatten().last().unwrap_or(&pool.range).end();
        let is_wide = !source.is_local && matches!(pool.serves, Serves::All);
        let ports = if is_wide { UNPRIVILEGED } else { *pool.range.start()..=*last };
        ports.contains(&port).then(|| ports.len())
    }

    #[inline(always)]
    fn allows(&self, source: SnatAddress, port: u16) -> bool {
        match self.serves {
            Serves::Shared(share) => !source.is_local && share == Some(share_of(port)),
            _ if source.is_local => self.taken[usize::from(port / 64)] >> (port % 64) & 1 == 0,
            Serves::All => true,
            Serves::Own(_) => false,
        }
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
        let pool = pool.of(self.source);
        let (first, last) = (*pool.range.start(), *pool.range.end());
        let mut attempts = 0..Self::COUNT;
        // The compiler would not inline `filter_map`'s own loop.
        std::iter::from_fn(
            #[inline(always)]
            move || loop {
                let offset =
                    spread(mix(self.secret ^ attempts.next()? << 16), usize::from(last.wrapping_sub(first)) + 1);
                let (dst, dst_port) = (self.source.address, first.wrapping_add(offset as u16));
                if pool.allows(*self.source, dst_port) {
                    return Some(Tuple { dst, dst_port, ..from_backend });
                }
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
    flows.is_free(flows.key.hash(reply), flows.key.hash(&reply.reversed()), now)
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
    pub flags: Flags,
    pub backend: (Addr, u16),
    /// Leave the cursors where they are.
    pub dry_run: bool,
}

/// A reply tuple, and the flow that must be removed first if one holds it.
type Port = (Tuple, Option<Flow>);

impl PortSearch<'_> {
    #[inline]
    fn reply(&self, source: SnatAddress, port: u16) -> Tuple {
        Tuple { dst: source.address, dst_port: port, ..self.forward.answered_by(self.backend) }
    }

    pub fn run(&self) -> Option<Port> {
        let tries = Tries::new(self.flows.key, self.addresses, self.forward)?;
        PortSearch { pool: self.pool.of(tries.source), ..*self }.search(tries)
    }

    #[inline(always)]
    fn search(&self, tries: Tries<'_>) -> Option<Port> {
        let port = self.forward.src_port;
        if self.forward.protocol == Protocol::Other {
            return self.rings(port..=port).find_map(|ring| ring.walk());
        }
        if is_privileged(self.forward) {
            let range = PRIVILEGED[usize::from(!PRIVILEGED[0].contains(&port))].clone();
            if let found @ Some(_) = self.rings(port..=port).chain(self.rings(range)).find_map(|ring| ring.walk()) {
                return found;
            }
        }
        let free = tries.first_free(self.flows, self.pool, self.forward.answered_by(self.backend), self.now);
        let wider =
            || self.rings(UNPRIVILEGED).filter(|ring| !ring.source.is_local && matches!(self.pool.serves, Serves::All));
        let ordinary = || self.rings(self.pool.range.clone()).chain(wider());
        free.map(|reply| (reply, None))
            .or_else(|| ordinary().find_map(|ring| ring.walk()))
            .or_else(|| self.contend(ordinary()))
    }

    /// Takes a port from an unproven flow, or else from a reserve.
    #[inline(never)]
    fn contend<'s>(&'s self, ordinary: impl Iterator<Item = Ring<'s>>) -> Option<Port> {
        let (newcomer, mut last_resort) = (Party::new(self.flows.key, self.forward, self.flags), None);
        let reserves = self.pool.reserves.iter().enumerate().flat_map(|(n, range)| {
            let rings =
                range.iter().flat_map(|range| self.rings(range.clone())).zip(self.rings(self.pool.range.clone()));
            let is_last = n + 1 == self.pool.reserves.len();
            rings.filter_map(move |(ring, ordinary)| {
                newcomer.may_have(&ring, is_last, &ordinary).then_some((ring, true))
            })
        });
        for (ring, is_reserve) in ordinary.map(|ring| (ring, false)).chain(reserves) {
            let unused = is_reserve.then(|| ring.walk()).flatten().map(Found::Due);
            match unused.or_else(|| ring.with_hand(|hand| hand.search(&ring, newcomer, self.now))) {
                Some(Found::Due(port)) => return Some(port),
                Some(Found::LastResort(port)) => last_resort = last_resort.or(Some(port)),
                None => {}
            }
        }
        last_resort
    }

    /// The range on each address.
    fn rings(&self, range: RangeInclusive<u16>) -> impl Iterator<Item = Ring<'_>> {
        self.sources().filter_map(move |source| {
            let (first, len) = (*range.start(), range.len() as u32);
            let secret = mix(self.flows.key.hash(&self.reply(source, first)));
            Some(Ring { search: self, source, first, len, secret, cursor: self.flows.cursors.of_ports(secret)? })
        })
    }

    /// The addresses to try, the client's own first.
    fn sources(&self) -> impl Iterator<Item = SnatAddress> {
        let home = spread(self.flows.key.hash_address(self.forward.src, 0), self.addresses.len());
        self.addresses.iter().copied().cycle().skip(home).take(self.addresses.len().min(MAX_ADDRESSES))
    }
}

/// One range of ports on one address, in its secret order.
struct Ring<'a> {
    search: &'a PortSearch<'a>,
    source: SnatAddress,
    first: u16,
    len: u32,
    secret: u64,
    cursor: &'a PortCursor,
}

impl Ring<'_> {
    fn with_hand<T>(&self, act: impl FnOnce(&Hand) -> T) -> T {
        if self.search.dry_run { act(&self.cursor.hand.copy()) } else { act(&self.cursor.hand) }
    }

    /// `None` for a port that is the host's, another's, or kept back from this ring.
    fn port(&self, position: u32) -> Option<Port> {
        let PortSearch { flows, pool, forward, now, .. } = self.search;
        let port = self.first + shuffle(position, self.len, self.secret) as u16;
        let reply = self.search.reply(self.source, port);
        let is_kept_back =
            pool.reserves.iter().flatten().any(|range| range.contains(&port) && *range.start() != self.first);
        if forward.protocol != Protocol::Other && (is_kept_back || !pool.allows(self.source, port)) {
            return None;
        }
        let holder = flows.find(&reply).map(|(holder, _)| holder);
        (holder.is_some() || !flows.answers_bystander(&reply, *now)).then_some((reply, holder))
    }

    fn is_expired(&self, flow: &Flow) -> bool {
        self.search.lifetimes.is_expired(flow.meta, self.search.now)
    }

    /// Looks for a free port, or else that of a closed flow, the longest idle first.
    fn walk(&self) -> Option<Port> {
        let (now, exhausted_at) = (self.search.now, &self.cursor.exhausted_at);
        if self.len > STRETCH && exhausted_at.load(Ordering::Relaxed) == now.0.wrapping_add(1) {
            return None;
        }
        let (start, mut closed) = (self.cursor.hand.position() % self.len, None::<(Tuple, Flow)>);
        let steps = LONGEST_WALK.min(self.len);
        for step in 1..=steps {
            let mut found = None;
            match self.port((start + step - 1) % self.len) {
                Some((reply, Some(holder))) if !self.is_expired(&holder) => {
                    let is_older = closed.is_none_or(|(_, other)| holder.meta.idle(now) > other.meta.idle(now));
                    closed = if holder.meta.phase().is_over() && is_older { Some((reply, holder)) } else { closed };
                }
                unused => found = unused,
            }
            let closed = closed.filter(|_| step >= STRETCH.min(steps)).map(|(reply, holder)| (reply, Some(holder)));
            if let found @ Some(_) = found.or(closed) {
                self.with_hand(|hand| hand.move_to((start + step) % self.len));
                return found;
            }
        }
        if !self.search.dry_run {
            exhausted_at.store(now.0.wrapping_add(1), Ordering::Relaxed);
        }
        None
    }
}

impl Places for Ring<'_> {
    type Place = Port;
    const CHOICE: u32 = 6;

    fn len(&self) -> u32 {
        self.len
    }

    fn offer(&self, position: u32) -> Offer<Port> {
        match self.port(position) {
            Some(port @ (_, Some(holder))) if !self.search.lifetimes.is_spent(holder.meta, self.search.now) => {
                let party = || Party::new(self.search.flows.key, holder.forward(), holder.meta.flags());
                if holder.meta.phase().is_unproven() {
                    Offer::Unproven(port, party(), holder.meta)
                } else {
                    Offer::Nothing
                }
            }
            port => port.map_or(Offer::Nothing, Offer::Spent),
        }
    }

    fn holder(&self, position: u32) -> Option<Party> {
        let holder = self.port(position)?.1.filter(|holder| !holder.meta.phase().is_over())?;
        Some(Party::new(self.search.flows.key, holder.forward(), holder.meta.flags()))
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
