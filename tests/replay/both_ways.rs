//! Captures from the client's side, with a config and with none.

use serde_json::json;

use crate::packets::{ETHERNET, Seen, fragments, tcp, udp, unreachable};
use crate::run::{CONFIG, Folder, SECOND};
use crate::{CLIENT, DNS, VPN_CLIENT, WEB};

const BOTH_WAYS: &str = "--config causeway.yaml --both-ways";

fn one_hop_later(frame: &[u8]) -> Seen {
    Seen { ttl: 63, ..frame.into() }
}

#[test]
fn reply_reaches_the_client_as_it_was_captured() {
    let folder = Folder::new();
    let frames = [tcp(CLIENT, WEB, "S", b""), tcp(WEB, CLIENT, "SA", b""), tcp(WEB, CLIENT, "A", b"hello")];
    for options in [BOTH_WAYS, ""] {
        let replayed = folder.replay(&frames, options);
        assert_eq!(replayed.counts(), [3, 0, 0, 0, 1]);
        assert_ne!(replayed.seen()[0].to, WEB);
        assert_eq!(replayed.seen()[1..], [one_hop_later(&frames[1]), one_hop_later(&frames[2])]);
    }
    assert_eq!(folder.replay(&frames, CONFIG).counts(), [1, 2, 0, 0, 1]);
}

#[test]
fn reply_to_a_refused_client_is_dropped() {
    let admin = "203.0.113.43:443";
    let frames = [tcp(CLIENT, admin, "S", b""), tcp(admin, CLIENT, "SA", b""), tcp(admin, CLIENT, "A", &[0; 4000])];
    let replayed = Folder::new().replay(&frames, &format!("{BOTH_WAYS} --loop 2"));
    assert_eq!(replayed.summary["drops"], json!({"source-range": 2, "no-flow": 4}));
    assert!(replayed.left.is_empty());
}

#[test]
fn reply_follows_a_flow_that_was_replaced_within_the_batch() {
    let folder = Folder::new();
    let exchange = |time| [(time, udp(VPN_CLIENT, DNS, b"query")), (time, udp(DNS, VPN_CLIENT, b"answer"))];
    assert_eq!(
        folder.replay_timed(&[exchange(0), exchange(600 * SECOND)].concat(), BOTH_WAYS).counts(),
        [4, 0, 0, 0, 2]
    );

    let connection = [("S", true), ("SA", false), ("A", true), ("AF", true), ("AF", false)];
    let connection =
        connection.map(|(flags, out)| if out { tcp(CLIENT, WEB, flags, b"") } else { tcp(WEB, CLIENT, flags, b"") });
    assert_eq!(folder.replay(&[connection.clone(), connection.clone()].concat(), BOTH_WAYS).counts(), [10, 0, 0, 0, 2]);
    assert_eq!(folder.replay(&connection, &format!("{BOTH_WAYS} --loop 3")).counts(), [15, 0, 0, 0, 3]);
}

#[test]
fn loop_is_the_capture_repeated_even_when_snat_ports_change_hands() {
    let folder = Folder::new();
    let config = std::fs::read_to_string(folder.path("causeway.yaml")).unwrap();
    std::fs::write(folder.path("causeway.yaml"), config + "snat: {ports: 50000-50006}\n").unwrap();
    let frames: Vec<_> = folder.read("clients.pcap").into_iter().map(|(_, frame)| frame).collect();
    let looped = folder.replay(&frames, &format!("{BOTH_WAYS} --loop 3"));
    let repeated = folder.replay(&[&frames[..]; 3].concat(), BOTH_WAYS);
    assert_eq!(looped.counts(), repeated.counts());
    assert!(looped.left == repeated.left);
    let pass = looped.left.len() / 3;
    assert!(looped.left[..pass] != looped.left[pass..2 * pass], "no flow got another port");
}

#[test]
fn fragments_are_turned_in_any_order() {
    let folder = Folder::new();
    let [query, answer] =
        [udp(VPN_CLIENT, DNS, &[1; 3000]), udp(DNS, VPN_CLIENT, &[2; 3000])].map(|frame| fragments(&frame));
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let frames = [&query, &answer].map(|pieces| order.map(|at| pieces[at].clone())).concat();
        for options in [BOTH_WAYS, ""] {
            let replayed = folder.replay(&frames, options);
            assert_eq!(replayed.counts(), [6, 0, 0, 0, 1], "{order:?} {options}");
            assert_eq!(replayed.seen()[3..], answer.iter().map(|frame| one_hop_later(frame)).collect::<Vec<_>>());
        }
    }
    assert_eq!(folder.replay(&query[1..], BOTH_WAYS).summary["drops"], json!({"fragment-incomplete": 2}));
}

#[test]
fn frontends_icmp_error_is_a_reply() {
    const ICMP_HEADER: usize = 8;
    let query = udp(VPN_CLIENT, DNS, b"query");
    let replayed = Folder::new().replay(&[query.clone(), unreachable(&query)], BOTH_WAYS);
    assert_eq!(replayed.counts(), [2, 0, 0, 0, 1]);
    assert_eq!(replayed.seen()[1].data[ICMP_HEADER..], query[ETHERNET..]);
}

#[test]
fn with_no_config_any_conversation_gets_a_service_and_the_rest_is_passed() {
    let folder = Folder::new();
    for (client, server) in [(CLIENT, WEB), ("127.0.0.1:5000", "127.0.0.1:80"), ("[::1]:5000", "[::1]:80")] {
        let mid_stream = [tcp(client, server, "A", b"request"), tcp(server, client, "A", b"response")];
        let after_the_syn = [tcp(server, client, "SA", b""), tcp(client, server, "A", b"request")];
        for (frames, reply) in [(mid_stream, 1), (after_the_syn, 0)] {
            let replayed = folder.replay(&frames, "--loop 2");
            assert_eq!((replayed.counts(), replayed.left.len()), ([4, 0, 0, 0, 1], 4), "{client}");
            assert_eq!(replayed.seen()[reply], one_hop_later(&frames[reply]));
            assert_ne!(replayed.seen()[1 - reply].to, server);
        }
    }
    let others =
        [udp("0.0.0.0:68", "255.255.255.255:67", b""), udp(CLIENT, "224.0.0.251:5353", b""), vec![0xff; 60], vec![]];
    assert_eq!(folder.replay(&others, "").counts(), [0, 4, 0, 0, 0]);
}

#[test]
fn peers_that_both_start_conversations_are_told_apart() {
    let (a, b, c) = ("192.0.2.1:123", "192.0.2.2:123", "192.0.2.3:123");
    let frames = [udp(a, b, b""), udp(b, c, b""), udp(c, a, b""), udp(b, a, b""), udp(c, b, b""), udp(a, c, b"")];
    let replayed = Folder::new().replay(&frames, "");
    assert_eq!(replayed.counts(), [6, 0, 0, 0, 3]);
    assert_eq!(replayed.seen()[3..], frames[3..].iter().map(|frame| one_hop_later(frame)).collect::<Vec<_>>());
}

#[test]
fn scan_of_more_destinations_than_are_remembered_is_all_forwarded() {
    let frames: Vec<_> =
        (1..=17_000).chain([1]).map(|port| tcp(CLIENT, &format!("192.0.2.1:{port}"), "S", b"")).collect();
    assert_eq!(Folder::new().replay(&frames, "").counts()[..4], [17_001, 0, 0, 0]);
}
