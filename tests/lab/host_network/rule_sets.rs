//! The `ip rule`s that VPNs, CNIs and clouds install, each with the default config.

use causeway_lab::{Client, Dpd, Dual, Service, Tap, Topology, plan};
use serde_json::json;

use super::{Side, assert_reaches, assert_unseen, explained, in_both_families};

const WEB: Dual = plan::cluster_ip(10);
/// Its backend is `REMOTE_POD`.
const FAR: Dual = plan::cluster_ip(11);
const PEER: Dual = Dual::new([100, 101, 0, 7], [0xfd7a, 0x115c, 0xa1e0, 0], 7);
const REMOTE_POD: Dual = Dual::new([10, 42, 30, 7], [0xfd00, 0x42, 0, 0x30], 7);

/// In `commands`, {0} is the far end of `tunnel`, {1} the peer behind it, {2} a pod behind it, {3} and {4} local ones, and {5}
/// is a stranger.
///
/// The main table sends both to the uplink, where nothing of theirs may show. Says what `explain` does of the pod's route.
fn serves_beside(commands: &str) -> String {
    let net = Topology::new();
    let tunnel = Side::new(&net, "tunnel", 0);
    let _servers = (net.serve_backends(), tunnel.serve("peer", PEER), tunnel.serve("remote", REMOTE_POD));
    in_both_families(&net.gateway, commands, &[tunnel.far, PEER, REMOTE_POD, plan::POD, plan::A, plan::STRANGER]);
    let interfaces = [("wan", "internet-facing"), ("lan", "internal"), ("tunnel", "internal")];
    let mut config = Topology::config();
    config["interfaces"] = interfaces.map(|(name, scheme)| json!({"name": name, "scheme": scheme})).into();
    let services = [Service::new("web", WEB).backends([plan::A]), Service::new("far", FAR).backends([REMOTE_POD])];
    let uplink = Tap::open(&net.internet, "eth0");
    let dpd = Dpd::with_manifests(&net.gateway, config, &services.map(|it| it.objects()).concat());

    assert_reaches(Client::both(&tunnel.host).map(|client| client.source(PEER)), WEB, "a");
    for host in [&net.lan, &net.pod, &net.gateway] {
        assert_reaches(Client::both(host), WEB, "a");
        assert_reaches(Client::both(host), FAR, "remote");
    }
    [PEER, REMOTE_POD].into_iter().for_each(|address| assert_unseen(&uplink, address));
    let status = dpd.ctl("status");
    assert_eq!((&status["faults"], &status["warnings"]), (&json!([]), &json!([])));
    explained(&dpd, &format!("--from {} --to {}:80", plan::POD.v4, FAR.v4), "route")
}

/// For rule sets that leave the main table in charge.
const IN_MAIN: &str = "route add {1} via {0}\nroute add {2} via {0}";

#[test]
fn tailscale() {
    let route = serves_beside(
        "rule add pref 5210 fwmark 0x80000/0xff0000 lookup main
         rule add pref 5230 fwmark 0x80000/0xff0000 lookup default
         rule add pref 5250 fwmark 0x80000/0xff0000 unreachable
         rule add pref 5270 lookup 52
         route add {1} via {0} table 52
         route add {2} via {0} table 52",
    );
    ["5270", "52", "10.42.30.7/32"].iter().for_each(|part| assert!(route.contains(part), "{part} is not in {route}"));
}

#[test]
fn wg_quick_with_a_full_tunnel() {
    serves_beside(
        "rule add not fwmark 51820 table 51820
         rule add table main suppress_prefixlength 0
         route add ALL via {0} table 51820",
    );
}

#[test]
fn strongswan_with_policies_for_other_networks() {
    serves_beside(
        "rule add pref 220 lookup 220
         route add {1} via {0} table 220
         route add {2} via {0} table 220
         xfrm policy add dst {5} dir out tmpl proto esp mode transport
         xfrm policy add src {5} dir fwd tmpl proto esp mode transport",
    );
}

#[test]
fn calico_with_wireguard() {
    serves_beside(
        "rule add pref 99 not fwmark 0x100000/0x100000 lookup 1
         route add {1} via {0} table 1
         route add {2} via {0} table 1
         route add throw {3} table 1",
    );
}

#[test]
fn cilium() {
    serves_beside(&format!(
        "{IN_MAIN}
         rule add pref 9 fwmark 0x200/0xf00 lookup 2004
         rule add pref 10 fwmark 0xa00/0xf00 lookup 2005
         rule add pref 100 lookup local
         rule del pref 0
         route add local ALL dev lo table 2004
         route add ALL dev wan table 2005"
    ));
}

#[test]
fn the_aws_vpc_cni_on_amazon_linux() {
    let route = serves_beside(&format!(
        "{IN_MAIN}
         rule add pref 512 to {{3}} lookup main
         rule add pref 512 to {{4}} lookup main
         rule add pref 1024 fwmark 0x80/0x80 lookup main
         rule add pref 1536 from {{3}} lookup 2
         rule add pref 10001 from {{0}} lookup 10001
         route add ALL via {{0}} table 2
         route add ALL via {{0}} table 10001"
    ));
    assert!(route.contains("1536"), "{route}");
}

#[test]
fn gke() {
    serves_beside(&format!(
        "{IN_MAIN}
         rule add pref 70 ipproto udp sport 53 lookup main
         rule add pref 71 ipproto udp dport 53 lookup main
         rule add pref 74 fwmark 0x4000/0x4000 lookup main
         rule add pref 75 iif lo lookup main
         rule add pref 76 not iif tunnel lookup 1
         route add {{2}} via {{0}} table 1"
    ));
}
