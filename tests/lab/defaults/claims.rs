//! A Service takes no address and no port that is somebody else's.

use std::fs;

use causeway_lab::{ApiServer, Client, Dpd, Endpoint, Role, Server, Service, Topology, eventually, plan};

use super::config_without;
use crate::cluster;
use crate::reports::await_warning;

const SSH: u16 = 22;

#[test]
fn an_external_ip_that_is_not_the_gateways_is_refused_with_the_line_that_allows_it() {
    let (net, port) = (Topology::new(), cluster::port() - 20_000);
    let (_servers, _outside) =
        (net.serve_backends(), Server::start(&net.internet, "outside", &plan::OFFICE.ports(port)));
    net.internet.route(plan::GATEWAY_LAN.subnets(), plan::GATEWAY_WAN);
    // On the shared server, other tests' gateways would announce the office's address.
    let api = ApiServer::start();
    let access = api.access(&net.gateway);
    let thief = cluster::service().port(port, plan::BACKEND_PORT).external_ips([plan::OFFICE, plan::GATEWAY_LAN]);
    api.apply(&thief.clone().backends([plan::A]).objects());
    let dpd =
        Dpd::with_kubeconfig(&net.gateway, config_without(&["externalIPs"]), access.kubeconfig(Role::NodeProxier));
    for (address, server) in [(plan::OFFICE, "outside"), (plan::GATEWAY_LAN, "a")] {
        address.ports(port).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, server));
    }
    let words = [thief.name(), "externalIPs: {allow: [198.51.100.7/32]}"];
    await_warning(&dpd, &words);
    let events = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={}", thief.name());
    eventually("an Event says so", || api.get(&events).to_string().contains(words[1]));
}

fn on_ssh_port() -> Service {
    Service::new("web", plan::cluster_ip(10)).port(SSH, plan::BACKEND_PORT).backends([plan::A])
}

#[test]
fn the_host_keeps_its_port_while_its_server_restarts_and_through_a_reboot() {
    for thief in [on_ssh_port().load_balancer([plan::GATEWAY_WAN]), on_ssh_port().external_ips([plan::GATEWAY_WAN])] {
        let net = Topology::new();
        let sshd = || Server::start(&net.gateway, "sshd", &plan::GATEWAY_WAN.ports(SSH));
        let (_servers, first) = (net.serve_backends(), sshd());
        let mut dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &thief.objects());
        await_warning(&dpd, &["web", "listens on its port 22"]);
        drop(first);
        for is_reboot in [false, true] {
            if is_reboot {
                dpd.stop();
                fs::remove_dir_all(dpd.state_dir()).unwrap();
                dpd.start();
            }
            // The sockets are read every second.
            std::thread::sleep(std::time::Duration::from_millis(2100));
            plan::GATEWAY_WAN.ports(SSH).into_iter().for_each(|to| Client::tcp(&net.internet).assert_refused(to));
        }
        let _again = sshd();
        plan::GATEWAY_WAN
            .ports(SSH)
            .into_iter()
            .for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "sshd"));
    }
}

#[test]
fn a_frontend_that_is_served_never_yields_to_a_later_listener() {
    let net = Topology::new();
    let web = on_ssh_port().external_ips([plan::GATEWAY_WAN]);
    let (_servers, mut dpd) =
        (net.serve_backends(), Dpd::with_manifests(&net.gateway, Topology::config(), &web.objects()));
    let _late = Server::start(&net.gateway, "late", &plan::GATEWAY_WAN.ports(SSH));
    std::thread::sleep(std::time::Duration::from_millis(2100));
    for _ in 0..2 {
        plan::GATEWAY_WAN.ports(SSH).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "a"));
        dpd.restart();
    }
}

#[test]
fn a_service_guards_the_port_of_its_own_endpoint_on_the_host_ready_or_not() {
    let net = Topology::new();
    let _ingress = Server::start(&net.gateway, "ingress", &plan::GATEWAY_WAN.ports(443));
    let named = |name, n| Service::new(name, plan::cluster_ip(n)).port(443, 443).external_ips([plan::GATEWAY_WAN]);
    let own = named("own", 10).source_ranges(plan::OFFICE.subnets()).load_balancer([]);
    let objects =
        |endpoint| [named("earlier", 11).backends([plan::A]), own.clone().backends([endpoint])].map(|it| it.objects());
    let dpd = Dpd::with_manifests(
        &net.gateway,
        Topology::config(),
        &objects(Endpoint::local(plan::GATEWAY_WAN).unready()).concat(),
    );
    let [stranger, office] = [plan::STRANGER, plan::OFFICE].map(|source| Client::tcp(&net.internet).source(source));
    stranger.assert_silent(plan::GATEWAY_WAN.ports(443));
    dpd.set_manifests(&objects(Endpoint::local(plan::GATEWAY_WAN)).concat());
    plan::GATEWAY_WAN.ports(443).into_iter().for_each(|to| office.await_server(to, "ingress"));
    eventually("the other is told why", || dpd.log().contains("default/earlier"));
}
