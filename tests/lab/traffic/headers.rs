//! Unusual headers and frames: options, tags, padding, checksums and jumbo sizes.

use causeway_lab::{Client, Dpd, Family, SILENCE, Tap, Topology, Veth, eventually, plan};

use super::wire::{Header, Packet, Wire, udp_header};
use super::{KEPT, NODE_PORT, WEB, WEB_CLUSTER_IP, count, gateway, receive, udp_socket};

#[test]
fn options_extension_headers_and_traffic_class_survive_both_ways() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let (lan, pods) = (Wire::new(&net.lan, &net.gateway, "lan"), Wire::new(&net.pods, &net.gateway, "pods"));
    for (family, length) in [(Family::V4, 24), (Family::V6, 56)] {
        let backend = plan::A.port(family, plan::BACKEND_PORT);
        let serving = udp_socket(&net.pods, backend);
        for frontend in [WEB, KEPT].map(|address| address.port(family, 80)) {
            let calling = udp_socket(&net.lan, plan::LAN.port(family, 0));
            let client = calling.local_addr().unwrap();
            let unusual = |from, to| {
                let mut packet = Packet::udp(from, to, b"hello").with_options();
                packet.tos = 0xb9;
                packet
            };
            let expected = Header { ttl: 63, tos: 0xb9, length, packet_length: length + 13 };

            lan.send(&unusual(client, frontend));
            assert_eq!(pods.tap.expect("the request", |frame| udp_header(frame, backend.port())), expected);
            let (request, source) = receive(&serving);
            pods.send(&unusual(backend, source));
            assert_eq!(lan.tap.expect("the reply", |frame| udp_header(frame, client.port())), expected);
            assert_eq!(receive(&calling), (request, frontend));
        }
    }
}

#[test]
fn padding_and_a_zero_checksum_are_carried_and_a_corrupt_datagram_stays_corrupt() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let lan = Wire::new(&net.lan, &net.gateway, "lan");
    for family in Family::BOTH {
        let serving = udp_socket(&net.pods, plan::A.port(family, plan::BACKEND_PORT));
        let datagram = |text: &[u8]| Packet::udp(plan::LAN.port(family, 4000), WEB.port(family, 80), text);
        // The first makes the flow and the second follows it, and the backend's kernel must discard both.
        let mut corrupt = datagram(b"corrupt");
        corrupt.body[8] ^= 1;
        (0..2).for_each(|_| lan.send(&corrupt));
        lan.send_bytes(&[datagram(b"padded").bytes(), vec![0xee; 20]].concat());
        assert_eq!(receive(&serving).0, b"padded");
        if family == Family::V4 {
            let mut unchecked = datagram(b"unchecked");
            unchecked.body[6..8].fill(0);
            lan.send(&unchecked);
            assert_eq!(receive(&serving).0, b"unchecked");
        }
    }
}

#[test]
fn a_frame_of_another_vlan_is_left_to_the_kernel_and_a_priority_tag_is_no_vlan() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let lan = Wire::new(&net.lan, &net.gateway, "lan");
    for family in Family::BOTH {
        let serving = udp_socket(&net.pods, plan::A.port(family, plan::BACKEND_PORT));
        for frontend in [WEB.port(family, 80), plan::GATEWAY_LAN.port(family, NODE_PORT)] {
            let datagram = |text: &[u8]| Packet::udp(plan::LAN.port(family, 4000), frontend, text);
            lan.send(&datagram(b"untagged"));
            assert_eq!(receive(&serving).0, b"untagged");
            lan.send_on_vlan(100, &datagram(b"another network"));
            lan.send_on_vlan(0, &datagram(b"priority"));
            assert_eq!(receive(&serving).0, b"priority");
        }
        serving.set_read_timeout(Some(SILENCE)).unwrap();
        assert!(serving.recv(&mut [0]).is_err(), "a tagged frame was forwarded");
    }
}

fn jumbo_frames_cross(net: &Topology, dpd: &Dpd) {
    let tap = Tap::open(&net.pods, "eth0");
    for (family, headers) in [(Family::V4, 28), (Family::V6, 48)] {
        for (host, frontend) in [(&net.lan, WEB), (&net.lan, KEPT), (&net.pod, WEB_CLUSTER_IP), (&net.gateway, WEB)] {
            Client::udp(host).open(frontend.port(family, 80)).echo(9000 - headers);
            let header = tap.expect("the datagram", |frame| udp_header(frame, plan::BACKEND_PORT));
            assert_eq!(header.packet_length, 9000, "from {}", host.name());
        }
    }
    drop(tap);
    for frontend in WEB.ports(80) {
        Client::udp(&net.lan).open(frontend).echo(60_000);
        Client::tcp(&net.lan).open(frontend).echo(3_000_000);
    }
    assert_eq!(count(dpd, "/answered"), 0);
    super::frames::await_all_free(dpd);
}

#[test]
fn jumbo_frames_cross_whole() {
    let net = Topology::with_links(Veth { mtu: 9000, ..Veth::default() });
    let _servers = net.serve_backends();
    jumbo_frames_cross(&net, &gateway(&net));
}

#[test]
fn jumbo_frames_cross_once_the_mtu_is_raised_under_a_running_gateway() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), gateway(&net));
    let mut open = WEB.ports(80).map(|frontend| Client::udp(&net.lan).open(frontend));
    open.iter_mut().for_each(|flow| flow.echo(100));
    for (host, interface) in [(&net.internet, "wan"), (&net.lan, "lan"), (&net.pod, "pod0"), (&net.pods, "pods")] {
        net.gateway.ip(&format!("link set {interface} mtu 9000"));
        host.ip("link set eth0 mtu 9000");
    }
    eventually("the new MTU is known", || {
        dpd.ctl("status")["interfaces"].as_array().unwrap().iter().any(|it| it["name"] == "pods" && it["mtu"] == 9000)
    });
    jumbo_frames_cross(&net, &dpd);
    open.iter_mut().for_each(|flow| flow.echo(8900));
}
