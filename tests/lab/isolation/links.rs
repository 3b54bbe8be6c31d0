//! One link, and whatever others do to it.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};

use causeway_lab::{Client, Conversation, Dpd, Family, SILENCE, Topology, Veth, eventually, plan};
use serde_json::json;

use super::assert_unharmed;
use crate::reports::await_interface;
use crate::traffic::{self, WEB};

#[test]
fn a_pods_veth_may_get_an_ingress_qdisc_before_us_or_after() {
    let net = Topology::new();
    net.gateway.run("tc qdisc add dev pod0 ingress");
    let (_servers, mut dpd) = (net.serve_backends(), traffic::gateway(&net));
    net.gateway.run("tc qdisc add dev pods ingress");
    assert_unharmed(&net.gateway, &net.pod);
    dpd.restart();
    assert_unharmed(&net.gateway, &net.pod);
    assert_eq!(dpd.ctl("status")["warnings"], json!([]));
}

#[test]
fn connections_pause_when_the_pods_link_is_made_again_while_dpd_is_down() {
    let net = Topology::new();
    let mut dpd = traffic::gateway(&net);
    let open = |family| {
        let listener = net.pods.enter(|| TcpListener::bind(plan::A.port(family, plan::BACKEND_PORT))).unwrap();
        (Client::tcp(&net.lan).open(WEB.port(family, 80)), listener.accept().unwrap().0)
    };
    let mut ends: [(Conversation, _); 2] = Family::BOTH.map(open);
    dpd.kill();
    net.gateway.ip("link del pods");
    Veth::default().connect((&net.gateway, "pods", plan::GATEWAY_PODS), (&net.pods, "eth0", plan::A));
    let anywhere = SocketAddr::from(([0; 4], 0));
    ends.iter_mut().for_each(|(_, backend)| writeln!(backend, "a {anywhere}").unwrap());
    std::thread::sleep(SILENCE);
    // The host's own refusals are not held back.
    plan::GATEWAY_PODS.ports(50_000).into_iter().for_each(|to| Client::tcp(&net.pods).assert_refused(to));
    dpd.start();
    await_interface(&dpd, "pods");
    for (client, backend) in &mut ends {
        assert_eq!(backend.take_error().unwrap().map(|error| error.kind()), None);
        assert_eq!(client.ask().server, "a");
    }
}

#[test]
fn a_firewall_that_cannot_be_asked_admits_nobody_and_fails_readiness_but_asks_for_no_restart() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), traffic::gateway(&net));
    let fault = crate::kernel_state::make_unfit(&net.gateway);
    eventually("it is unfit", || !causeway_lab::http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
    assert!(causeway_lab::http::is_ok(&net.gateway, Dpd::HEALTH, "/livez"));
    let (client, frontends) = (causeway_lab::Client::tcp(&net.lan), traffic::WEB.ports(80));
    client.assert_silent(frontends);
    drop(fault);
    frontends.into_iter().for_each(|to| client.await_server(to, "a"));
}
