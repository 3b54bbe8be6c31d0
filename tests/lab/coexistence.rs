//! Living beside other people's programs.

use causeway_lab::{Client, Dpd, KubeProxy, Netns, Role, Topology, plan};

use crate::cluster;
use crate::kernel_state::{Snapshot, attach_foreign_tc, foreign_tc_programs};
use crate::startup::unstarted;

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
    let taken_over = dpd.ctl("flows").as_array().unwrap().len();
    web.cluster_ip().ports(80).into_iter().for_each(|frontend| drop(Client::tcp(&net.gateway).ask(frontend)));
    assert!(dpd.ctl("flows").as_array().unwrap().len() <= taken_over, "the host's own flows are kube-proxy's");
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
