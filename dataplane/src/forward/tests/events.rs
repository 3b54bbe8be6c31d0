//! What the flow table tells of each flow's life.

use super::*;
use crate::{Change, Ending};

/// Whatever the link.
const OPENED: Change = Change::Opened(0);

fn plain(change: Change) -> Change {
    if matches!(change, Change::Opened(_)) { OPENED } else { change }
}

/// The events since the last call. The first call starts them.
fn told(g: &Gateway) -> Vec<(Change, Phase)> {
    let events = g.worker.table.events(64);
    std::iter::from_fn(|| events.take(g.now())).map(|event| (plain(event.change), event.flow.phase)).collect()
}

#[test]
fn a_connection_tells_of_each_phase_and_of_no_plain_packet() {
    in_both_families(|g| {
        told(g);
        let talk = g.connect(CLIENT, INGRESS_IP);
        let handshake =
            [(OPENED, Phase::Opening), (Change::Changed, Phase::Accepted), (Change::Changed, Phase::Established)];
        assert_eq!(told(g), handshake);
        g.wait(60);
        g.carries(&talk);
        assert_eq!(told(g), []);
        g.delete_flows();
        g.wait(2 * 86_400);
        g.sweep();
        assert_eq!(
            told(g),
            [(Change::Over(Ending::Deleted(None)), Phase::Deleted), (Change::Ended(Ending::Expired), Phase::Deleted)]
        );
    });
}

#[test]
fn an_event_carries_the_whole_flow_whichever_way_it_was_opened() {
    in_both_families(|g| {
        let table = g.worker.table.clone();
        let events = table.events(8);
        // The first is decided in stages, and the second singly.
        g.send_all([udp(CLIENT, INGRESS_IP), udp(OWN_LAN, CLUSTER_IP)]);
        let flows = g.flows();
        g.delete_flows();
        let seen = Vec::from_iter(
            std::iter::from_fn(|| events.take(g.now())).map(|it| (plain(it.change), it.record, it.flow)),
        );
        let of_both = |change| [(change, 0, flows[0]), (change, 1, flows[1])];
        assert_eq!(seen, [of_both(OPENED), of_both(Change::Ended(Ending::Deleted(None)))].concat());

        table.adopt(&flows[0], g.now()).unwrap();
        assert_eq!(events.take(g.now()).map(|event| (event.change, event.flow)), Some((Change::Adopted, flows[0])));
    });
}

#[test]
fn a_flow_that_a_packet_ends_says_why() {
    with_room_for(1, |g| {
        g.open(&udp(CLIENT, INGRESS_IP));
        told(g);
        let replaced = |ending| [(Change::Ended(ending), Phase::OneWay), (OPENED, Phase::OneWay)];
        g.backends(&[B]);
        g.open(&udp(CLIENT, INGRESS_IP));
        assert_eq!(told(g), replaced(Ending::BackendGone));
        g.open(&udp(REMOTE, INGRESS_IP));
        assert_eq!(told(g), replaced(Ending::Evicted));
        g.wait(3600);
        g.open(&udp(REMOTE, INGRESS_IP));
        assert_eq!(told(g), replaced(Ending::Expired));
    });
}

#[test]
fn a_reader_that_lags_loses_events_and_no_packet() {
    in_both_families(|g| {
        told(g);
        (0..100).for_each(|n| _ = g.open(&udp(nth(REMOTE, n), INGRESS_IP)));
        assert_eq!((told(g).len(), g.worker.table.events(0).lost()), (64, 36));
    });
}

#[test]
fn the_firewalls_refusals_of_attempts_are_told_whether_they_time_out_or_are_pushed_out() {
    for is_pushed_out in [false, true] {
        in_both_families(|g| {
            let table = g.worker.table.clone();
            let Ok(tallies) = zeros(64 * table.size().records);
            table.set_tallies(Box::new(tallies));
            table.keep_tallies(true);
            let events = table.events(64);
            g.builder.set_firewall(crate::Firewall::Asked);
            g.send_all([syn(VPN, INGRESS_IP), tcp(port(VPN, 5000), INGRESS_IP, ACK)]);
            if is_pushed_out {
                let strays = |part: u32| (0..4096).map(move |n| tcp(stranger(4096 * part + n), INGRESS_IP, ACK));
                (0..2).for_each(|part| drop(g.send_all(strays(part))));
            } else {
                g.wait(2);
                g.send(&syn(OFFICE, REMOTE));
            }
            let refused = Vec::from_iter(std::iter::from_fn(|| events.take_refusal()).map(|it| (it.client, it.reason)));
            assert_eq!(refused, [(g.family.socket(VPN), DropReason::Firewall)]);
        });
    }
}
