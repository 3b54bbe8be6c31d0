//! ICMP: errors about our flows, errors of our own, and ping.

use std::io::ErrorKind;
use std::net::IpAddr;

use causeway_lab::{Client, DEADLINE, Family, RawSocket, Topology, plan};

use super::wire::{Packet, Wire, icmp_protocol};
use super::{KEPT, NODE_PORT, WEB, WEB_CLUSTER_IP, gateway, receive, udp_socket};

#[test]
fn either_end_hears_that_the_others_port_is_closed() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let (backend, site) = ((&net.pods, plan::A.ports(plan::BACKEND_PORT)), (&net.internet, plan::OFFICE.ports(80)));
    let paths = [
        (&net.internet, WEB.ports(80), backend),
        (&net.lan, KEPT.ports(80), backend),
        (&net.pod, WEB_CLUSTER_IP.ports(80), backend),
        (&net.pod, plan::OFFICE.ports(80), site),
        (&net.gateway, WEB_CLUSTER_IP.ports(80), backend),
        (&net.gateway, WEB.ports(80), backend),
        (&net.gateway, plan::GATEWAY_LAN.ports(NODE_PORT), backend),
    ];
    for (near, frontends, (far, servers)) in paths {
        for (frontend, server) in frontends.into_iter().zip(servers) {
            eprintln!("from {} to {frontend}", near.name());
            Client::udp(near).assert_refused(frontend);

            let serving = udp_socket(far, server);
            let causeway_lab::Conversation::Udp(calling) = Client::udp(near).open(frontend) else { unreachable!() };
            calling.send(b"hello").unwrap();
            serving.connect(receive(&serving).1).unwrap();
            // Unlike closing it, this takes effect even while a forked child holds the socket too.
            calling.connect((frontend.ip(), 9)).unwrap();
            serving.send(b"too late").unwrap();
            assert_eq!(serving.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
    }
}

#[test]
fn traceroute_shows_the_gateway_and_then_the_frontend() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let wire = Wire::new(&net.internet, &net.gateway, "wan");
    for family in Family::BOTH {
        let (own, frontend) = (plan::OFFICE.of(family), WEB.of(family));
        let errors = RawSocket::open(&net.internet, own, icmp_protocol(own).0);
        let [expired, unreachable] = if family == Family::V4 { [[11, 0], [3, 3]] } else { [[3, 0], [1, 4]] };
        let probe = |port, ttl: u8| -> (IpAddr, [u8; 2]) {
            let mut packet = Packet::udp((own, 4000 + u16::from(ttl)).into(), (frontend, port).into(), b"probe");
            packet.ttl = ttl;
            wire.send(&packet);
            // Neighbour discovery comes by the same socket.
            let mut messages = std::iter::from_fn(|| errors.receive(DEADLINE));
            let (from, error) = messages.find(|(_, message)| message[0] < 128).expect("an ICMP error");
            assert!(error.ends_with(&packet.body), "{error:02x?} does not quote {packet:02x?}");
            (from, [error[0], error[1]])
        };
        assert_eq!(probe(80, 1), (plan::GATEWAY_WAN.of(family), expired));
        assert_eq!(probe(80, 2), (frontend, unreachable));
        // A port that no Service lists, as traceroute uses by default.
        for ttl in [1, 2, 30] {
            assert_eq!(probe(33434, ttl), (frontend, unreachable));
        }
    }
}

#[test]
fn frontends_answer_ping_and_masqueraded_pings_come_back() {
    let net = Topology::new();
    let _dpd = gateway(&net);
    let paths = [
        (&net.internet, WEB),
        (&net.lan, WEB_CLUSTER_IP),
        (&net.pod, WEB_CLUSTER_IP),
        (&net.gateway, WEB_CLUSTER_IP),
        (&net.gateway, WEB),
        (&net.pod, plan::OFFICE),
    ];
    for (host, addresses) in paths {
        for (address, size) in addresses.both().into_iter().flat_map(|address| [(address, 56), (address, 4000)]) {
            let output = host.run(&format!("ping -n -c 1 -W {} -s {size} {address}", DEADLINE.as_secs()));
            assert!(output.contains(&format!("{} bytes from {address}", size + 8)), "{output}");
            assert!(!output.contains("wrong data") && !output.contains("BAD CHECKSUM"), "{output}");
        }
    }
}
