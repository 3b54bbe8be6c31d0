//! Remembers where the host has listened lately, so that no Service takes a port while its server restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use causeway_dataplane::spec::Protocol;

use crate::kernel::HostSocket;

const KEPT: Duration = Duration::from_secs(300);

/// When each listener was last seen.
#[derive(Default)]
pub(super) struct Listeners(BTreeMap<HostSocket, Instant>);

impl Listeners {
    /// Those of the last run may not have started yet, after a reboot.
    pub fn new(stored: &BTreeSet<HostSocket>, now: Instant) -> Self {
        Self(stored.iter().map(|&socket| (socket, now)).collect())
    }

    /// Takes the last two readings. A UDP socket that only one has is most likely a client's.
    pub fn follow(&mut self, [before, current]: [&BTreeSet<HostSocket>; 2], now: Instant) -> BTreeSet<HostSocket> {
        let lasting = current.iter().filter(|socket| socket.protocol != Protocol::Udp || before.contains(socket));
        self.0.extend(lasting.map(|&socket| (socket, now)));
        self.0.retain(|_, seen| now - *seen < KEPT);
        self.0.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_the_hosts_for_five_minutes_after_its_listener_stops() {
        let (start, none) = (Instant::now(), BTreeSet::new());
        let [ssh, query] = [Protocol::Tcp, Protocol::Udp]
            .map(|protocol| HostSocket { protocol, address: "0.0.0.0:22".parse().unwrap() });
        let mut listeners = Listeners::new(&none, start);
        assert_eq!(listeners.follow([&none, &[ssh, query].into()], start), [ssh].into());
        assert_eq!(listeners.follow([&none, &none], start + Duration::from_secs(299)), [ssh].into());
        assert_eq!(listeners.follow([&none, &none], start + Duration::from_secs(300)), none);
    }
}
