//! Living beside other people's programs, routing rules and IPsec policies.

use causeway_lab::{Client, Dpd, KubeProxy, Netns, Role, Topology, eventually, plan};
use serde_json::json;

use crate::cluster;
use crate::kernel_state::{Snapshot, attach_foreign_tc, foreign_tc_programs};
use crate::reports::await_drop;
use crate::startup::{assert_refused_cleanly, unstarted};

#[track_caller]
fn assert_served(host: &Netns) {
    for frontend in plan::cluster_ip(10).ports(80) {
        assert_eq!(Client::tcp(host).ask(frontend).server, "a");
    }
}

#[test]
fn a_cnis_tc_programs_stay_and_services_work() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    attach_foreign_tc(&net.gateway, "pod0", 1);
    attach_foreign_tc(&net.gateway, "pods", 49152);
    let (mut dpd, before) = (unstarted(&net), Snapshot::of(&net.gateway));
    dpd.start();
    [&net.pod, &net.lan, &net.gateway].into_iter().for_each(assert_served);
    assert_eq!(["pod0", "pods"].map(|interface| foreign_tc_programs(&net.gateway, interface)), [2, 2]);
    dpd.stop();
    dpd.cleanup();
    before.assert_unchanged(&net.gateway);
}

#[test]
fn beside_kube_proxy_every_client_is_served_and_the_internet_is_still_kept_out() {
    let (net, api, node_port) = (Topology::new(), cluster::api(), cluster::port());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let ingress = cluster::address();
    let web = cluster::service().load_balancer([ingress]).node_port(node_port);
    api.apply(&web.objects());
    let kubeconfig = access.kubeconfig(Role::NodeProxier);
    let flags = ["--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"];
    let _proxy = KubeProxy::spawn(&net.gateway, kubeconfig, plan::NODE, &flags);
    let private = [web.cluster_ip().ports(80), plan::GATEWAY_LAN.ports(node_port)].concat();
    private.iter().for_each(|&frontend| Client::tcp(&net.internet).await_server(frontend, "a"));
    let mut older = web.cluster_ip().ports(80).map(|frontend| Client::tcp(&net.gateway).open(frontend));

    let dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), kubeconfig);
    older.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
    web.cluster_ip().ports(80).into_iter().for_each(|frontend| drop(Client::tcp(&net.gateway).ask(frontend)));
    assert_eq!(dpd.ctl("flows"), json!([]), "the host's own flows are kube-proxy's");
    for client in [&net.lan, &net.pod, &net.gateway].map(Client::both).concat() {
        for &frontend in private.iter().chain(&ingress.ports(80)) {
            assert_eq!(client.ask(frontend).server, "a");
        }
    }
    Client::assert_all_silent(&Client::both(&net.internet), private);
}

#[test]
fn flushing_the_firewall_changes_nothing() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut dpd = unstarted(&net);
    dpd.start();
    net.gateway.nft("flush ruleset");
    [&net.pod, &net.lan, &net.gateway].into_iter().for_each(assert_served);
}

/// Commands that add and remove a policy which forwarding would bypass, and a word that names it.
const POLICIES: [(&str, &str, &str); 4] = [
    ("ip rule add priority 123 to 10.42.0.0/16 table 7", "ip rule del priority 123", "123"),
    ("ip -6 rule add priority 124 to fd00:42::/56 table 7", "ip -6 rule del priority 124", "124"),
    ("ip xfrm policy add dst 10.99.0.0/16 dir out tmpl proto esp mode transport", "ip xfrm policy flush", "IPsec"),
    ("ip xfrm policy add dst fd00:99::/64 dir out tmpl proto esp mode transport", "ip xfrm policy flush", "IPsec"),
];

#[test]
fn a_host_with_routing_rules_or_ipsec_is_refused_with_the_reason() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    for (add, remove, word) in POLICIES {
        net.gateway.run(add);
        assert_refused_cleanly(&net.gateway, dpd.command(), &[word]);
        net.gateway.run(remove);
    }
}

#[test]
fn a_routing_rule_can_be_accepted() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    net.gateway.run(POLICIES[0].0);
    let mut dpd = unstarted(&net);
    let mut config = dpd.config();
    config["routing"] = json!({"ignoreRules": [123]});
    dpd.set_config(&config);
    dpd.start();
    assert_served(&net.lan);
}

#[test]
fn forwarding_stops_while_a_later_rule_or_ipsec_policy_lasts() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut dpd = unstarted(&net);
    dpd.start();
    let frontends = plan::cluster_ip(10).ports(80);
    let mut open = frontends.map(|frontend| Client::tcp(&net.lan).open(frontend));
    for (add, remove, word) in POLICIES {
        net.gateway.run(add);
        eventually("the status names the policy", || dpd.ctl("status")["faults"].to_string().contains(word));
        Client::assert_all_silent(&Client::both(&net.lan), frontends);
        net.gateway.run(remove);
        frontends.into_iter().for_each(|frontend| Client::tcp(&net.lan).await_server(frontend, "a"));
    }
    await_drop(&dpd, "host-policy");
    open.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
}
