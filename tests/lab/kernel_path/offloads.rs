//! Checksums and segments come out right, whoever finishes them.

use std::net::UdpSocket;

use causeway_lab::{DEADLINE, Family};
use nix::sys::socket::{setsockopt, sockopt};

use super::*;

fn checksum_errors(host: &Netns) -> Vec<String> {
    let counts = host.run("nstat --ignore --noupdate");
    counts.lines().filter(|line| line.contains("CsumErrors")).map(str::to_owned).collect()
}

#[test]
fn bulk_data_arrives_whole_under_each_offload() {
    for attach in ["tc", "xdp"] {
        let mut site = Site::new(config(attach));
        let net = &site.net;
        let hosts = [&net.lan, &net.pods, &net.pod, &net.internet];
        hosts.iter().for_each(|host| drop(host.run("ethtool -K eth0 rx off")));
        // What the senders leave to their device, and what the gateway's links do.
        let offloads =
            [("tx on", "tx on"), ("tx on", "tx off"), ("tx off", "tx off gro on"), ("tx off", "tx on tso off")];
        let mut rounds = offloads.map(|_| site.open_all());
        site.await_carrier("kernel");
        // No worker can mend anything now.
        site.dpd.kill();
        for ((senders, gateway), flows) in offloads.into_iter().zip(&mut rounds) {
            hosts.iter().for_each(|host| drop(host.run(&format!("ethtool -K eth0 {senders}"))));
            net.gateway.sh(&format!("for link in lan pods pod0 wan; do ethtool -K $link {gateway}; done"));
            echo_all(flows);
        }
        hosts.into_iter().chain([&net.gateway]).for_each(|host| assert_eq!(checksum_errors(host), [""; 0]));
    }
}

#[test]
fn a_burst_of_udp_segments_is_carried_and_counted_as_its_datagrams() {
    let site = Site::new(config("tc"));
    site.net.gateway.run("ethtool -K pods tx off");
    for family in Family::BOTH {
        let Conversation::Udp(socket) = Client::udp(&site.net.lan).open(WEB.port(family, 80)) else { unreachable!() };
        let exchange = |socket: &UdpSocket, datagrams: usize| {
            socket.send(&vec![7; 1000 * datagrams]).unwrap();
            (0..datagrams).for_each(|_| assert_eq!(socket.recv(&mut [0; 2000]).unwrap(), 1000));
        };
        let carried = || site.dpd.ctl("stats")["kernel"]["packets"].as_u64().unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        setsockopt(&socket, sockopt::UdpGsoSegment, &1000).unwrap();
        exchange(&socket, 1);
        let before = carried();
        exchange(&socket, 20);
        assert_eq!(carried() - before, 40);
    }
}

/// Such a packet has its outer checksum finished, and leaves only the inner one to the device.
#[test]
fn a_tunnel_through_a_service_keeps_its_outer_checksum() {
    let net = Topology::new();
    let tunnel =
        Service::new("tunnel", WEB).only(Family::V4).ports(&[("vxlan", "UDP", 4789, 4790)]).backends([plan::A]);
    let dpd = Dpd::with_manifests(&net.gateway, config("tc"), &tunnel.objects());
    let [near, far] = [1, 2].map(|last| Dual::new([172, 30, 0, last], [0xfd00, 0x30, 0, 0], last.into()));
    for (host, address, remote, port) in [(&net.lan, near, WEB.v4, 4789), (&net.pods, far, plan::LAN.v4, 4790)] {
        host.ip(&format!(
            "link add inner type vxlan id 1 remote {remote} dstport {port} srcport 5000 5001 udpcsum nolearning"
        ));
        host.add_address("inner", address);
        host.ip("link set inner up");
    }
    let mac = net.pods.mac("inner").map(|byte| format!("{byte:02x}")).join(":");
    net.lan.ip(&format!("neigh add {} lladdr {mac} dev inner", far.v4));
    net.gateway.run("ethtool -K pods tx off");
    let receiver = net.pods.enter(|| UdpSocket::bind((far.v4, 9))).unwrap();
    let sender = net.lan.enter(|| UdpSocket::bind((near.v4, 0))).unwrap();
    receiver.set_read_timeout(Some(DEADLINE)).unwrap();
    eventually("a datagram has come by the kernel path", || {
        sender.send_to(b"1", (far.v4, 9)).unwrap();
        receiver.recv(&mut [0]).unwrap();
        dpd.ctl("stats")["kernel"]["packets"].as_u64() > Some(3)
    });
    assert_eq!(checksum_errors(&net.pods), [""; 0]);
}
