//! What is ours is dropped, where the kernel would send it out by the uplink.

use causeway_lab::{Client, Dpd, Dual, Family, Netns, SILENCE, Service, Tap, Topology, Veth, bridge, eventually, plan};
use serde_json::json;

use super::config_without;
use crate::reports::await_drop;
use crate::traffic::wire::{Packet, Wire, data, udp_header};
use crate::traffic::{self, KEPT, WEB, WEB_CLUSTER_IP, receive, udp_socket};

#[test]
fn replies_to_a_client_whose_link_is_down_or_gone_take_no_default_route() {
    for (family, name, change) in [(Family::V4, "lan", "set lan down"), (Family::V6, "la*", "del lan")] {
        let (net, mut config) = (Topology::new(), Topology::config());
        config["interfaces"][1]["name"] = json!(name);
        let dpd = Dpd::with_manifests(&net.gateway, config, &traffic::services(plan::A));
        let backend = udp_socket(&net.pods, plan::A.port(family, plan::BACKEND_PORT));
        let client = udp_socket(&net.lan, plan::LAN.port(family, 4000));
        client.send_to(b"hello", WEB.port(family, 80)).unwrap();
        let translated = receive(&backend).1;
        net.gateway.ip(&format!("link {change}"));
        eventually("the reply is dropped", || {
            backend.send_to(b"secret", translated).unwrap();
            traffic::count(&dpd, "/drops/no-route") > 0
        });
        let uplink = Tap::open(&net.internet, "eth0");
        backend.send_to(b"secret", translated).unwrap();
        assert_eq!(uplink.find(SILENCE, |frame| udp_header(frame, 4000)), None);
    }
}

#[test]
fn with_no_service_range_a_deleted_services_cluster_ip_stays_ours() {
    let net = Topology::new();
    let [gone, stays] = [10, 11].map(|n| Service::new(&format!("s{n}"), plan::cluster_ip(n)).backends([plan::A]));
    let config = config_without(&["serviceCIDRs"]);
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &[gone.objects(), stays.objects()].concat());
    dpd.set_manifests(&stays.objects());
    eventually("the Service has gone", || !dpd.ctl("services").to_string().contains("s10"));
    let uplink = Tap::open(&net.internet, "eth0");
    for _ in 0..2 {
        Client::udp(&net.lan).assert_silent(gone.cluster_ip().ports(80));
        assert_eq!(uplink.find(SILENCE, |frame| udp_header(frame, 80)), None);
        await_drop(&dpd, "no-service");
        dpd.restart();
    }
}

#[test]
fn while_dpd_is_down_a_fragment_of_a_reply_does_not_leave_under_the_backends_address() {
    let net = Topology::new();
    let mut dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &traffic::services(plan::A));
    let wire = Wire::new(&net.pods, &net.gateway, "pods");
    let replies = Family::BOTH.map(|family| {
        let (client, backend) = (plan::OFFICE.port(family, 4000), plan::A.port(family, plan::BACKEND_PORT));
        let server = udp_socket(&net.pods, backend);
        udp_socket(&net.internet, client).send_to(b"hello", KEPT.port(family, 80)).unwrap();
        receive(&server);
        Packet::udp(backend, client, &data(592))
    });
    dpd.kill();
    let uplink = Tap::open(&net.internet, "eth0");
    for reply in replies {
        [400..600, 0..400].into_iter().for_each(|range| wire.send_bytes(&reply.fragment(7, range)));
    }
    let backend = plan::A.both().map(crate::traffic::wire::octets);
    let shows_it = |frame: &[u8]| backend.iter().any(|it| frame.windows(it.len()).any(|part| part == it)).then_some(());
    assert_eq!(uplink.find(SILENCE, shows_it), None);
}

#[test]
fn a_vlan_whose_tag_is_stripped_does_not_pass_for_the_links_own_traffic() {
    const TRUNK: Dual = Dual::new([172, 28, 0, 1], [0xfd00, 0x28, 0, 0], 1);
    const SENDER: Dual = Dual::new([172, 28, 0, 2], [0xfd00, 0x28, 0, 0], 2);
    let (net, switch, sender) = (Topology::new(), Netns::new("switch"), Netns::new("sender"));
    // A bridge passes a tag on beside the frame, as a NIC does that strips it.
    Veth::default().join((&net.gateway, "trunk"), (&switch, "near"));
    Veth::default().join((&sender, "eth0"), (&switch, "far"));
    bridge(&switch, "br0", &["near", "far"]);
    net.gateway.add_address("trunk", TRUNK);
    let mut config = Topology::config();
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "trunk", "scheme": "internal"}));
    let _dpd = Dpd::with_manifests(&net.gateway, config, &traffic::services(plan::A));
    let wire = Wire::new(&sender, &net.gateway, "trunk");
    for family in Family::BOTH {
        let backend = udp_socket(&net.pods, plan::A.port(family, plan::BACKEND_PORT));
        let datagram = |text: &[u8]| Packet::udp(SENDER.port(family, 4000), WEB_CLUSTER_IP.port(family, 80), text);
        for _ in 0..2 {
            wire.send_on_vlan(100, &datagram(b"another network"));
            wire.send(&datagram(b"untagged"));
            assert_eq!(receive(&backend).0, b"untagged");
        }
    }
}
