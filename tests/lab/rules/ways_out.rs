//! What lies inside never leaves by the uplink as it is.

use std::io::ErrorKind;

use causeway_lab::{Client, DEADLINE, Dpd, Family, Outcome, SILENCE, Tap, Topology, eventually, plan};
use serde_json::json;

use crate::reports::await_drop;
use crate::traffic::wire::udp_header;
use crate::traffic::{self, WEB, receive, udp_socket};

#[test]
fn a_datagram_that_the_firewall_drops_opens_no_way_round_an_egress_rule() {
    let net = Topology::new();
    let _dpd = traffic::gateway(&net);
    net.gateway.nft("table inet wall { chain on { type filter hook forward priority 0; udp dport 5000 drop; }\n}");
    for family in Family::BOTH {
        let site = udp_socket(&net.internet, plan::OFFICE.port(family, 53));
        let [barred, open] = [5000, 5001].map(|port| udp_socket(&net.pod, plan::POD.port(family, port)));
        [&barred, &open].into_iter().for_each(|pod| drop(site.send_to(b"in", pod.local_addr().unwrap())));
        receive(&open);
        for (pod, seen_as) in [(&barred, plan::GATEWAY_WAN), (&open, plan::POD)] {
            pod.send_to(b"out", site.local_addr().unwrap()).unwrap();
            assert_eq!(receive(&site).1.ip(), seen_as.of(family));
        }
    }
}

#[test]
fn while_the_pods_link_is_away_their_packets_are_refused_and_take_no_default_route() {
    // With no `clusterCIDRs`, only its route ever said that the backend lies inside.
    for (cluster_cidrs, change) in [(json!(plan::CLUSTER_CIDRS), "set pods down"), (json!([]), "del pods")] {
        let (net, mut config) = (Topology::new(), Topology::config());
        config["clusterCIDRs"] = cluster_cidrs;
        let (_servers, dpd) =
            (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &traffic::services(plan::A)));
        let open = WEB.ports(80).map(|to| Client::udp(&net.lan).open(to));
        let mut open = open.map(|mut flow| (flow.ask(), flow).1);
        net.gateway.ip(&format!("link {change}"));
        for to in WEB.ports(80) {
            let question = format!("explain --from {} --to {to}", plan::LAN.of(Family::of(to.ip())));
            eventually("the link is missed", || dpd.ctl(&question)["reason"] == "no-route");
            assert_eq!(Client::tcp(&net.lan).probe(to, DEADLINE), Outcome::Failed(ErrorKind::HostUnreachable));
        }
        let uplink = Tap::open(&net.internet, "eth0");
        for flow in &mut open {
            flow.set_patience(SILENCE);
            assert!(flow.try_ask().is_err());
        }
        assert_eq!(uplink.find(SILENCE, |frame| udp_header(frame, plan::BACKEND_PORT)), None);
        await_drop(&dpd, "no-route");
    }
}

#[test]
fn an_answer_passes_unchanged_to_one_whom_the_host_masqueraded_on_the_way_in() {
    let net = Topology::new();
    let _dpd = traffic::gateway(&net);
    net.gateway
        .nft("table inet cni { chain on { type nat hook postrouting priority 100; udp dport 5000 masquerade; }\n}");
    for family in Family::BOTH {
        let site = udp_socket(&net.internet, plan::OFFICE.port(family, 53));
        let pod = udp_socket(&net.pod, plan::POD.port(family, 5000));
        site.send_to(b"in", pod.local_addr().unwrap()).unwrap();
        let masqueraded = receive(&pod).1;
        assert_ne!(masqueraded.ip(), plan::OFFICE.of(family));
        pod.send_to(b"out", masqueraded).unwrap();
        assert_eq!(receive(&site).1, pod.local_addr().unwrap());
    }
}

#[test]
fn a_device_that_shapes_a_pods_traffic_takes_none_of_it_past_the_firewall() {
    let net = Topology::new();
    net.gateway.ip("link add shaper type ifb\nlink set shaper up");
    net.gateway.sh("tc qdisc add dev pods clsact; \
         tc filter add dev pods ingress u32 match u32 0 0 action mirred egress redirect dev shaper");
    let _dpd = traffic::gateway(&net);
    assert_eq!(crate::kernel_state::tcx_lines(&net.gateway, "shaper").map(|line| line.programs.len()), [0, 0]);
}
