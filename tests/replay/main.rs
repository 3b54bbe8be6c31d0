//! `dpctl replay` and `dpctl explain --config` as a user runs them, on the gateway of `pcap-fixtures/causeway.yaml`.

mod both_ways;
mod explain;
mod files;
mod packets;
mod run;

use std::net::SocketAddr;

use serde_json::json;

use packets::{ETHERNET, Seen, echo, fragments, gre, tcp, udp};
use run::{CONFIG, Folder, SECOND};

const CLIENT: &str = "198.51.100.1:40000";
const WEB: &str = "203.0.113.80:80";
const VPN_CLIENT: &str = "10.8.0.2:40000";
const DNS: &str = "10.43.0.10:53";

#[test]
fn summary_has_the_documented_keys_and_counts() {
    let mut summary = Folder::new().replay_file("clients.pcap", &format!("{CONFIG} --both-ways")).summary;
    assert!(summary["firstPassNsPerPacket"].take().as_f64().unwrap() > 0.0);
    let expected = json!({"packets": 315, "forwarded": 307, "passed": 2, "answered": 2, "dropped": 4,
        "drops": {"source-range": 3, "internal-only": 1}, "flowsCreated": 51, "firstPassNsPerPacket": null, "nsPerPacket": null});
    assert_eq!(summary, expected);
}

#[test]
fn text_summary_gives_rates_percentiles_and_verdicts() {
    let output = Folder::new().dpctl(&format!("replay clients.pcap {CONFIG} --loop 2")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for wanted in ["630 packets", "in 2 passes", "Mpps", "Gbit/s", "p99", "forwarded", "source-range"] {
        assert!(text.contains(wanted), "{text}");
    }
    assert_eq!(String::from_utf8_lossy(&output.stderr), "", "there is no progress bar off a terminal");
}

#[test]
fn what_leaves_keeps_its_order_and_times_and_is_addressed_to_the_next_hop() {
    let packets = [
        (SECOND + 1, tcp(VPN_CLIENT, "10.43.0.99:80", "S", b"")),
        (SECOND + 2, tcp(CLIENT, WEB, "S", b"")),
        (SECOND + 3, tcp(CLIENT, "203.0.113.43:443", "S", b"")),
        (SECOND + 4, tcp(CLIENT, "203.0.113.1:22", "S", b"")),
        (SECOND + 5, tcp("[2001:db8:c::1:2]:40000", "[2001:db8:1::80]:81", "S", b"")),
    ];
    let replayed = Folder::new().replay_timed(&packets, CONFIG);
    assert_eq!(replayed.counts(), [1, 1, 2, 1, 1]);
    let forwarded = &replayed.seen()[1];
    assert!(
        forwarded.from.starts_with("10.42.0.1:") && forwarded.to.ends_with(":8080") && forwarded.ttl == 63,
        "{forwarded:?}"
    );
    let SocketAddr::V4(backend) = forwarded.to.parse().unwrap() else { panic!("{forwarded:?}") };
    let left: Vec<_> = replayed.left.iter().map(|(time, frame)| (time - SECOND, &frame[..6])).collect();
    let expected: [(u64, &[u8]); 3] =
        [(1, &[2, 0, 10, 8, 0, 2]), (2, &[2, 0, 10, 42, 1, backend.ip().octets()[3]]), (5, &[2, 0, 0, 1, 0, 2])];
    assert_eq!(left, expected);
}

#[test]
fn checksums_are_good_after_offloads_snapping_and_fragments() {
    let folder = Folder::new();
    for (fixture, counts) in [
        ("clients.pcap", [307, 2, 2, 4, 51]),
        ("offloads.pcap", [14, 0, 0, 0, 2]),
        ("snapped.pcap", [10, 0, 0, 0, 2]),
        ("fragments.pcap", [6, 0, 0, 2, 2]),
    ] {
        assert_eq!(folder.replay_file(fixture, &format!("{CONFIG} --both-ways")).counts(), counts, "{fixture}");
        folder.assert_checksums_are_good();
    }
}

#[test]
fn gso_packet_leaves_in_segments_and_counts_once() {
    const IPV4_LENGTH: usize = ETHERNET + 2;
    const IPV6_LENGTH: usize = ETHERNET + 4;
    let folder = Folder::new();
    let data: Vec<u8> = (0..80_000_u32).map(|at| (at % 251) as u8).collect();
    // BIG TCP leaves the length field zero.
    let big = |from, to, length_at: usize| {
        let mut frame = [tcp(from, to, "AF", b""), data.clone()].concat();
        frame[length_at..length_at + 2].fill(0);
        frame
    };
    let cases = [
        (tcp(CLIENT, WEB, "AF", &data[..5000]), 5000, 1500),
        (tcp(VPN_CLIENT, WEB, "AF", &data[..1400]), 1400, 1400),
        (big(CLIENT, WEB, IPV4_LENGTH), 80_000, 1500),
        (big("[2001:db8:c::1]:40000", "[2001:db8:1::80]:80", IPV6_LENGTH), 80_000, 1500),
    ];
    for (frame, length, mtu) in cases {
        for options in [CONFIG, &format!("{CONFIG} --both-ways")] {
            let replayed = folder.replay(std::slice::from_ref(&frame), options);
            assert_eq!(replayed.counts(), [1, 0, 0, 0, 1]);
            assert_eq!(replayed.left[0].1.len(), ETHERNET + mtu);
            let mut received = Vec::new();
            for segment in replayed.seen() {
                assert_eq!(segment.sequence as usize, 1 + received.len());
                received.extend(segment.data);
                assert_eq!(segment.fin, received.len() == length);
            }
            assert!(received == data[..length]);
        }
        folder.assert_checksums_are_good();
    }
    let refused = folder.replay(&[tcp(CLIENT, "203.0.113.43:443", "A", &data[..5000])], CONFIG);
    assert_eq!(refused.summary["drops"], json!({"source-range": 1}));
}

#[test]
fn timestamps_are_the_clock_except_in_a_loop() {
    let folder = Folder::new();
    let at = |seconds: [u64; 3]| seconds.map(|seconds| (seconds * SECOND, udp(VPN_CLIENT, DNS, b"query")));
    let twenty_years = 20 * 365 * 86_400;
    assert_eq!(folder.replay_timed(&at([100, 101, 102]), CONFIG).counts(), [3, 0, 0, 0, 1]);
    assert_eq!(folder.replay_timed(&at([0, 100, twenty_years]), CONFIG).counts(), [3, 0, 0, 0, 3]);
    assert_eq!(folder.replay_timed(&at([1000, 0, 1001]), CONFIG).counts(), [3, 0, 0, 0, 1]);

    let looped = folder.replay_timed(&at([0, 100, 200]), &format!("{CONFIG} --loop 4"));
    assert_eq!(looped.counts(), [12, 0, 0, 0, 1]);
    assert!(looped.summary["nsPerPacket"].as_f64().unwrap() > 0.0);
    assert_eq!(looped.left[..3], looped.left[9..]);
}

#[test]
fn packets_fate_depends_only_on_those_before_it() {
    let folder = Folder::new();
    let packets: Vec<_> =
        folder.read("clients.pcap").into_iter().zip(0..).map(|((_, frame), at)| (at, frame)).collect();
    for options in ["", CONFIG, &format!("{CONFIG} --both-ways")] {
        let whole = folder.replay_timed(&packets, options).left;
        let expected: Vec<_> = whole.into_iter().filter(|(time, _)| *time < 100).collect();
        assert!(expected.len() > 50 && folder.replay_timed(&packets[..100], options).left == expected, "{options}");
    }
}

#[test]
fn egress_is_masqueraded_but_replies_to_inbound_connections_pass() {
    let (pod, server) = ("10.42.1.11:40000", "192.0.2.9:443");
    let frames = [
        tcp(pod, server, "S", b""),
        tcp(CLIENT, "10.42.1.11:22", "S", b""),
        tcp("10.42.1.11:22", CLIENT, "SA", b""),
        tcp("10.42.1.11:22", CLIENT, "A", b"banner"),
    ];
    let replayed = Folder::new().replay(&frames, CONFIG);
    assert_eq!(replayed.counts(), [1, 3, 0, 0, 1]);
    assert!(replayed.seen()[0].from.starts_with("203.0.113.1:"));
}

#[test]
fn replies_to_inbound_conversations_of_any_protocol_pass_an_egress_rule() {
    let (folder, mut frames) = (Folder::new(), Vec::new());
    let config = std::fs::read_to_string(folder.path("causeway.yaml")).unwrap();
    std::fs::write(folder.path("causeway.yaml"), config.replace("from: [", r#"from: ["fd00:42::/56", "#)).unwrap();
    for (client, pod) in [(CLIENT, "10.42.1.11:53"), ("[2001:db8:9::1]:40000", "[fd00:42::11]:53")] {
        frames.extend([tcp(client, pod, "S", b""), tcp(pod, client, "SA", b""), tcp(pod, client, "A", b"")]);
        frames.extend([udp(client, pod, b""), udp(pod, client, b""), udp(pod, client, b"")]);
        frames.extend([echo(client, pod, true), echo(pod, client, false), echo(pod, client, false)]);
        frames.extend([gre(client, pod), gre(pod, client), gre(pod, client)]);
    }
    let long = fragments(&udp("10.42.1.11:53", CLIENT, &[7; 2000]));
    let mut esp = gre("10.42.1.11:53", CLIENT);
    esp[ETHERNET + 9] = 50;
    // Nothing of its protocol came in, so it is masqueraded.
    frames.push(esp);
    for pieces in [[0, 1], [1, 0]].map(|order| order.map(|at| long[at].clone())) {
        assert_eq!(folder.replay(&[&frames[..], &pieces].concat(), CONFIG).counts(), [1, 26, 0, 0, 1]);
    }
}

#[test]
fn packet_from_an_offline_address_is_the_hosts() {
    let replayed = Folder::new().replay(&[tcp("203.0.113.1:40000", "10.43.0.80:80", "A", &[7; 3000])], CONFIG);
    assert_eq!(replayed.counts(), [1, 0, 0, 0, 1]);
    assert_eq!(replayed.seen().iter().map(|Seen { data, .. }| data.len()).collect::<Vec<_>>(), [1460, 1460, 80]);
}

#[test]
fn every_mangled_packet_gets_one_verdict() {
    let folder = Folder::new();
    let mut state = 1_u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    let originals = ["clients.pcap", "offloads.pcap", "fragments.pcap", "fragments.pcap"].map(|name| folder.read(name));
    let mangle = |_| {
        let capture = &originals[random(originals.len())];
        let mut frame = capture[random(capture.len())].1.clone();
        for _ in 0..random(3) {
            let at = random(frame.len().min(74));
            frame[at] = [0, 0xff, random(256) as u8][random(3)];
        }
        frame.truncate(if random(8) == 0 { random(frame.len()) } else { usize::MAX });
        frame
    };
    let frames: Vec<_> = (0..5000).map(mangle).collect();
    for options in ["--loop 2", &format!("{CONFIG} --loop 2"), &format!("{CONFIG} --both-ways --loop 2")] {
        assert_eq!(folder.replay(&frames, options).summary["packets"], 10_000);
    }
}
