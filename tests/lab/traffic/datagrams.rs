//! Datagrams that travel in fragments, ours and others'.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};

use causeway_lab::{Client, Family, Server, Topology, plan};

use super::wire::{Packet, Wire, data};
use super::{KEPT, NODE_PORT, WEB, WEB_CLUSTER_IP, count, gateway, receive, udp_socket};

#[test]
fn large_datagrams_cross_both_ways_from_everywhere() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), gateway(&net));
    let _site = Server::start(&net.internet, "site", &plan::OFFICE.ports(80));
    let paths = [
        (&net.lan, WEB_CLUSTER_IP, 80, plan::GATEWAY_PODS),
        (&net.lan, plan::GATEWAY_LAN, NODE_PORT, plan::GATEWAY_PODS),
        (&net.internet, WEB, 80, plan::GATEWAY_PODS),
        (&net.lan, KEPT, 80, plan::LAN),
        (&net.pod, WEB_CLUSTER_IP, 80, plan::POD),
        (&net.pods, WEB, 80, plan::GATEWAY_PODS),
        (&net.pod, plan::OFFICE, 80, plan::GATEWAY_WAN),
        (&net.pods, plan::OFFICE, 80, plan::GATEWAY_WAN),
        (&net.gateway, WEB_CLUSTER_IP, 80, plan::GATEWAY_PODS),
        (&net.gateway, WEB, 80, plan::GATEWAY_PODS),
        (&net.gateway, plan::GATEWAY_LAN, NODE_PORT, plan::GATEWAY_PODS),
    ];
    for (host, address, port, seen_as) in paths {
        for family in Family::BOTH {
            for size in [4000, 60_000] {
                // The large one comes first, so that it is what makes the flow.
                let mut flow = Client::udp(host).open(address.port(family, port));
                flow.echo(size);
                assert_eq!(flow.ask().source.ip(), seen_as.of(family), "{flow:?}");
                flow.echo(size);
            }
            Client::tcp(host).open(address.port(family, port)).echo(300_000);
        }
    }
    assert_eq!(count(&dpd, "/drops/fragment-incomplete"), 0);
}

/// Sends a datagram of three fragments in each order, and returns the source with which they all reached `receiver`.
#[track_caller]
fn in_every_order(wire: &Wire, from: SocketAddr, to: SocketAddr, receiver: &UdpSocket) -> SocketAddr {
    static NEXT_ID: AtomicU16 = AtomicU16::new(1);
    let packet = Packet::udp(from, to, &data(3000));
    let ranges = [0..1200, 1200..2400, 2400..3008];
    let sources = [[2, 1, 0], [2, 0, 1], [1, 2, 0], [1, 0, 2], [0, 2, 1], [0, 1, 2]].map(|order| {
        eprintln!("{from} sends to {to} in the order {order:?}");
        let id = NEXT_ID.fetch_add(1, Ordering::SeqCst);
        order.into_iter().for_each(|at: usize| wire.send_bytes(&packet.fragment(id, ranges[at].clone())));
        let (received, source) = receive(receiver);
        assert!(received == data(3000), "other bytes arrived");
        source
    });
    assert_eq!(sources, [sources[0]; 6]);
    sources[0]
}

#[test]
fn fragments_in_any_order_get_one_translation_both_ways() {
    let net = Topology::new();
    let dpd = gateway(&net);
    let wire = |host, interface| Wire::new(host, &net.gateway, interface);
    let (lan, pod) = ((&net.lan, wire(&net.lan, "lan"), plan::LAN), (&net.pod, wire(&net.pod, "pod0"), plan::POD));
    let backend = (&net.pods, wire(&net.pods, "pods"), plan::A, plan::BACKEND_PORT);
    let site = (&net.internet, wire(&net.internet, "wan"), plan::OFFICE, 80);
    let paths = [
        (&lan, WEB, &backend, plan::GATEWAY_PODS),
        (&lan, KEPT, &backend, plan::LAN),
        (&pod, WEB_CLUSTER_IP, &backend, plan::POD),
        (&pod, plan::OFFICE, &site, plan::GATEWAY_WAN),
    ];
    for ((near, near_wire, client), frontend, (far, far_wire, server, port), seen_as) in paths {
        for family in Family::BOTH {
            let (frontend, server) = (frontend.port(family, 80), server.port(family, *port));
            let (calling, serving) = (udp_socket(near, client.port(family, 0)), udp_socket(far, server));
            let source = in_every_order(near_wire, calling.local_addr().unwrap(), frontend, &serving);
            assert_eq!(source.ip(), seen_as.of(family));
            assert_eq!(in_every_order(far_wire, server, source, &calling), frontend);
        }
    }
    assert_eq!(count(&dpd, "/dropped"), 0);
}

#[test]
fn others_fragments_arrive_in_any_order_whether_dpd_is_up_frozen_or_down() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), gateway(&net));
    // From now on, a fragment from "a" to the LAN could be a reply of ours.
    KEPT.ports(80).into_iter().for_each(|frontend| drop(Client::udp(&net.lan).ask(frontend)));
    let (lan, pods) = (Wire::new(&net.lan, &net.gateway, "lan"), Wire::new(&net.pods, &net.gateway, "pods"));
    let paths = [
        (&lan, plan::LAN, &net.gateway, plan::GATEWAY_LAN),
        (&lan, plan::LAN, &net.pods, plan::A),
        (&pods, plan::A, &net.lan, plan::LAN),
        (&pods, plan::A, &net.gateway, plan::GATEWAY_PODS),
    ];
    let check = || {
        for (wire, from, host, to) in paths {
            for family in Family::BOTH {
                let (from, receiver) = (from.port(family, 5000), udp_socket(host, to.port(family, 0)));
                assert_eq!(in_every_order(wire, from, receiver.local_addr().unwrap(), &receiver), from);
            }
        }
    };
    check();
    assert_eq!(count(&dpd, "/dropped"), 0);
    super::while_frozen(&mut dpd, || {
        std::thread::sleep(std::time::Duration::from_nanos(causeway_dataplane::layout::STALLED_NANOS * 5 / 4));
        check();
    });
    dpd.kill();
    check();
}
