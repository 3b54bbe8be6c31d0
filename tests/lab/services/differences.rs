//! The table of differences in docs/services.md, row by row. Each case asserts what each proxy does.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use causeway_lab::{
    ApiServer, Client, DEADLINE, Dual, Endpoint, Family, Outcome, SILENCE, Server, Service, Tap, eventually, plan,
};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use plan::{A, B, C};
use serde_json::json;

use super::flows::open_udp_streams;
use super::gateway::{Case, Proxy, assert_served};
use crate::cluster::{address, api, port, service};
use crate::reports::await_warning;

against_both!(
    two_gateways_choose_the_same_backend,
    two_gateways_stick_a_client_to_the_same_backend,
    cluster_ip_from_the_internet,
    node_port_from_the_internet,
    source_ranges_on_external_ips_and_node_ports,
    source_ranges_in_one_family_only,
    source_ranges_in_the_annotation,
    narrowed_access_and_open_flows,
    internal_load_balancers,
    how_tcp_is_rejected,
    ingress_ip_on_an_unlisted_port,
    ping_to_a_frontend,
    udp_flow_whose_service_is_deleted,
    two_services_on_one_frontend,
    a_service_that_claims_what_is_not_its_own,
    a_service_that_claims_the_api_servers_address,
);

/// kube-proxy lets these clients in, and `dpd` drops them.
#[track_caller]
fn assert_only_kube_proxy_admits(case: &Case, clients: &[Client], frontends: &[SocketAddr]) {
    match case.proxy {
        Proxy::Dpd => Client::assert_all_silent(clients, frontends.to_vec()),
        Proxy::KubeProxy => assert_admitted(clients, frontends),
    }
}

#[track_caller]
fn assert_admitted(clients: &[Client], frontends: &[SocketAddr]) {
    for client in clients {
        for &frontend in frontends {
            assert_eq!(client.ask(frontend).server, "a");
        }
    }
}

fn from_internet(case: &Case, source: Dual) -> [Client; 2] {
    Client::both(&case.net.internet).map(|client| client.source(source))
}

/// The warning must be in the log, in `dpctl services` and in an Event.
#[track_caller]
fn await_service_warning(case: &Case, service: &Service, word: &str) {
    let Some(dpd) = case.dpd() else { return };
    await_warning(dpd, &[service.name(), word]);
    let listed = dpd.ctl("services");
    let listed = listed.as_array().unwrap().iter().find(|listed| listed["name"] == service.name()).unwrap();
    assert!(listed["warnings"].to_string().contains(word), "{listed}");
    let path =
        format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={},type=Warning", service.name());
    eventually("there is an Event", || api().get(&path)["items"].to_string().contains(word));
}

fn two_gateways_choose_the_same_backend(case: &Case) {
    let (second, web) = (case.tuned(), service().backends([A, B, C]));
    case.apply(&[&web]);
    second.catch_up();
    for frontend in web.cluster_ip().ports(80) {
        let choices = |case: &Case| -> Vec<_> {
            (20_000..20_032).map(|port| Client::udp(&case.net.lan).source_port(port).ask(frontend).server).collect()
        };
        assert_eq!(choices(case) == choices(&second), case.proxy == Proxy::Dpd);
    }
}

fn two_gateways_stick_a_client_to_the_same_backend(case: &Case) {
    let (second, ingress) = (case.tuned(), address());
    case.apply(&[&service().load_balancer([ingress]).backends([A, B, C]).spec("sessionAffinity", "ClientIP")]);
    second.catch_up();
    let sources: Vec<_> = (0..20).map(|n| Dual::new([198, 18, 2, n], [0x2001, 0xdb8, 0x18, 2], n.into())).collect();
    let choices = |case: &Case| -> Vec<_> {
        let choose = |&source| {
            case.net.internet.add_address("lo", source);
            ingress.ports(80).map(|frontend| Client::tcp(&case.net.internet).source(source).ask(frontend).server)
        };
        sources.iter().map(choose).collect()
    };
    assert_eq!(choices(case) == choices(&second), case.proxy == Proxy::Dpd);
}

fn cluster_ip_from_the_internet(case: &Case) {
    let web = service();
    case.apply(&[&web]);
    assert_only_kube_proxy_admits(case, &Client::both(&case.net.internet), &web.cluster_ip().ports(80));
}

fn node_port_from_the_internet(case: &Case) {
    let node_port = port();
    case.apply(&[&service().node_port(node_port)]);
    let frontends = [plan::GATEWAY_WAN.ports(node_port), plan::GATEWAY_LAN.ports(node_port)].concat();
    assert_only_kube_proxy_admits(case, &Client::both(&case.net.internet), &frontends);
}

fn source_ranges_on_external_ips_and_node_ports(case: &Case) {
    let (case, external, node_port) = (case.tuned(), address(), port());
    let web = service().load_balancer([]).external_ips([external]).node_port(node_port);
    case.apply(&[&web.source_ranges(plan::OFFICE.subnets())]);
    let frontends = [external.ports(80), plan::GATEWAY_WAN.ports(node_port)].concat();
    assert_admitted(&from_internet(&case, plan::OFFICE), &frontends);
    assert_only_kube_proxy_admits(&case, &from_internet(&case, plan::STRANGER), &frontends);
    // A cloud load balancer comes from inside, under its own address.
    assert_admitted(&Client::both(&case.net.lan), &plan::GATEWAY_WAN.ports(node_port));
}

fn source_ranges_in_one_family_only(case: &Case) {
    let ingress = address();
    let web = service().load_balancer([ingress]).source_ranges(&plan::OFFICE.subnets()[..1]);
    case.apply(&[&web]);
    assert_admitted(&from_internet(case, plan::OFFICE), &[ingress.port(Family::V4, 80)]);
    assert_only_kube_proxy_admits(case, &from_internet(case, plan::STRANGER), &[ingress.port(Family::V6, 80)]);
    await_service_warning(case, &web, "IPv6");
}

fn source_ranges_in_the_annotation(case: &Case) {
    let ingress = address();
    let ranges = plan::OFFICE.subnets().join(" , ");
    let web =
        service().load_balancer([ingress]).annotate("service.beta.kubernetes.io/load-balancer-source-ranges", &ranges);
    case.apply(&[&web]);
    assert_admitted(&from_internet(case, plan::OFFICE), &ingress.ports(80));
    assert_only_kube_proxy_admits(case, &from_internet(case, plan::STRANGER), &ingress.ports(80));

    case.apply(&[&web.source_ranges(plan::STRANGER.subnets())]);
    assert_admitted(&from_internet(case, plan::STRANGER), &ingress.ports(80));
    Client::assert_all_silent(&from_internet(case, plan::OFFICE), ingress.ports(80));
}

fn narrowed_access_and_open_flows(case: &Case) {
    let narrowings: [fn(Service) -> Service; 3] = [
        |web| web.source_ranges(plan::LAN.subnets()),
        |web| web.annotate("causeway/scheme", "internal"),
        |web| web.annotate("causeway/deny-source-ranges", &plan::INTERNET.hosts().join(",")),
    ];
    for narrow in narrowings {
        let ingress = address();
        let web = service().load_balancer([ingress]);
        case.apply(&[&web]);
        let open = |host| ingress.ports(80).map(|frontend| Client::tcp(host).open(frontend));
        let (mut admitted, mut barred) = (open(&case.net.lan), open(&case.net.internet));
        barred.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
        case.apply(&[&narrow(web)]);
        admitted.iter_mut().for_each(|flow| assert_eq!(flow.ask().server, "a"));
        for flow in &mut barred {
            if case.proxy == Proxy::Dpd {
                flow.set_patience(SILENCE);
                assert_eq!(Outcome::from(flow.try_ask()), Outcome::Silent);
            } else {
                assert_eq!(flow.ask().server, "a");
            }
        }
    }
}

fn internal_load_balancers(case: &Case) {
    let annotations = [
        ("causeway/scheme", "internal"),
        ("service.beta.kubernetes.io/aws-load-balancer-scheme", "internal"),
        ("service.beta.kubernetes.io/aws-load-balancer-internal", "true"),
        ("networking.gke.io/load-balancer-type", "Internal"),
        ("service.beta.kubernetes.io/azure-load-balancer-internal", "true"),
        ("service.beta.kubernetes.io/openstack-internal-load-balancer", "true"),
    ];
    let (mut objects, mut frontends) = (Vec::new(), Vec::new());
    for (key, value) in annotations {
        let ingress = address();
        objects.extend(service().load_balancer([ingress]).annotate(key, value).objects());
        frontends.extend(ingress.ports(80));
    }
    case.apply_objects(&objects);
    assert_admitted(&Client::both(&case.net.lan), &frontends);
    assert_only_kube_proxy_admits(case, &Client::both(&case.net.internet), &frontends);
}

/// "reset" or "icmp", if the frame rejects something sent to `frontend`.
fn rejection(frame: &[u8], frontend: IpAddr) -> Option<&'static str> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let source: IpAddr = match packet.net? {
        NetSlice::Ipv4(ip) => ip.header().source_addr().into(),
        NetSlice::Ipv6(ip) => ip.header().source_addr().into(),
        _ => return None,
    };
    let quotes = |quote: &[u8], address: &[u8]| quote.windows(address.len()).any(|window| window == address);
    match (packet.transport?, frontend) {
        (TransportSlice::Tcp(tcp), _) if tcp.rst() && source == frontend => Some("reset"),
        (TransportSlice::Icmpv4(icmp), IpAddr::V4(ip)) if quotes(icmp.payload(), &ip.octets()) => Some("icmp"),
        (TransportSlice::Icmpv6(icmp), IpAddr::V6(ip)) if quotes(icmp.payload(), &ip.octets()) => Some("icmp"),
        _ => None,
    }
}

fn how_tcp_is_rejected(case: &Case) {
    // A source of its own has its whole burst of rejections left.
    let (ingress, source) = (address(), Dual::parse("198.18.3.1", "2001:db8:18:3::1"));
    case.net.internet.add_address("lo", source);
    case.apply(&[&service().load_balancer([ingress]).backends([Endpoint::from(A).unready()])]);
    let (client, tap) = (Client::tcp(&case.net.internet).source(source), Tap::open(&case.net.internet, "eth0"));
    for frontend in ingress.ports(80) {
        client.assert_refused(frontend);
        let kind = tap.expect("the rejection", |frame| rejection(frame, frontend.ip()));
        assert_eq!(kind, if case.proxy == Proxy::Dpd { "reset" } else { "icmp" });
        if case.proxy == Proxy::Dpd {
            (1..100).for_each(|_| Client::udp(&case.net.internet).source(source).assert_refused(frontend));
        }
    }
}

fn ingress_ip_on_an_unlisted_port(case: &Case) {
    let (ingress, external) = (address(), address());
    let _servers = [ingress, external].map(|address| case.serve_beyond(address, 22));
    case.apply(&[&service().load_balancer([ingress]).external_ips([external])]);
    for client in Client::both(&case.net.lan) {
        for family in Family::BOTH {
            match case.proxy {
                Proxy::Dpd => client.assert_refused(ingress.port(family, 22)),
                Proxy::KubeProxy => assert_eq!(client.ask(ingress.port(family, 22)).server, "beyond"),
            }
            assert_eq!(client.ask(external.port(family, 22)).server, "beyond");
        }
    }
    // An ingress IP that is also the host's or a backend's keeps its other ports.
    let own_port = port();
    let _own = Server::start(&case.net.gateway, "host", &plan::GATEWAY_WAN.ports(own_port));
    let machine = address();
    let _machine = case.serve_beyond(machine, own_port);
    case.apply(&[&service().port(port(), own_port).load_balancer([plan::GATEWAY_WAN, machine]).backends([machine])]);
    for family in Family::BOTH {
        assert_eq!(Client::tcp(&case.net.lan).ask(plan::GATEWAY_WAN.port(family, own_port)).server, "host");
        assert_eq!(Client::tcp(&case.net.lan).ask(machine.port(family, own_port)).server, "beyond");
    }
}

fn ping_to_a_frontend(case: &Case) {
    let ingress = address();
    let web = service().load_balancer([ingress]).source_ranges(plan::LAN.subnets());
    case.apply(&[&web]);
    let addresses = [web.cluster_ip().both(), ingress.both()].concat();
    let answers = case.proxy == Proxy::Dpd;
    for &address in &addresses {
        assert_eq!(
            Client::ping(&case.net.lan, address, if answers { DEADLINE } else { SILENCE }),
            answers,
            "{address}"
        );
    }
    if answers {
        assert!(!ingress.both().into_iter().any(|address| Client::ping(&case.net.internet, address, SILENCE)));
        case.apply(&[&web.backends([Endpoint::from(A).unready()])]);
        assert!(!addresses.into_iter().any(|address| Client::ping(&case.net.lan, address, SILENCE)));
    }
}

fn udp_flow_whose_service_is_deleted(case: &Case) {
    let dns = service();
    let flows = open_udp_streams(case, &dns);
    case.delete(&[dns.object()]);
    for mut flow in flows {
        if case.proxy == Proxy::Dpd {
            flow.set_patience(SILENCE);
            assert_eq!(Outcome::from(flow.try_ask()), Outcome::Silent);
        } else {
            assert_eq!(flow.ask().server, "a");
        }
    }
}

fn two_services_on_one_frontend(case: &Case) {
    let api = ApiServer::start();
    let gateway = case.apart(&api);
    let shared = address();
    let (by_external_ip, by_ingress_ip) =
        (service().external_ips([shared]), service().load_balancer([shared]).backends([B]));
    gateway.apply(&[&by_external_ip]);
    assert_served(&gateway.net.lan, shared, "a");
    api.apply(&by_ingress_ip.objects());
    match gateway.dpd() {
        Some(dpd) => {
            gateway.catch_up();
            assert_served(&gateway.net.lan, shared, "b");
            await_warning(dpd, &[by_external_ip.name(), by_ingress_ip.name()]);
            gateway.delete(&by_ingress_ip.objects());
            assert_served(&gateway.net.lan, shared, "a");
        }
        // It promises no winner, only that the frontend is still one of theirs.
        None => {
            for frontend in shared.ports(80) {
                assert!(["a", "b"].contains(&Client::tcp(&gateway.net.lan).survey(frontend, 16).as_str()));
            }
        }
    }
}

fn a_service_that_claims_what_is_not_its_own(case: &Case) {
    let own_port = port();
    let owners = [(&case.net.pod, plan::POD), (&case.net.gateway, plan::GATEWAY_LAN)];
    for (host, claimed) in owners {
        let _owner = Server::start(host, "owner", &claimed.ports(own_port));
        let thief = service().port(own_port, plan::BACKEND_PORT).external_ips([claimed]);
        case.apply(&[&thief]);
        for client in Client::both(&case.net.lan) {
            for family in Family::BOTH {
                let expected = if case.proxy == Proxy::Dpd { "owner" } else { "a" };
                assert_eq!(client.ask(claimed.port(family, own_port)).server, expected);
                assert_eq!(client.ask(thief.cluster_ip().port(family, own_port)).server, "a");
            }
        }
        await_service_warning(case, &thief, &claimed.v4.to_string());
    }
}

fn a_service_that_claims_the_api_servers_address(case: &Case) {
    let api_server = SocketAddr::new(ApiServer::ADVERTISED, ApiServer::PORT);
    case.net.internet.ip(&format!("addr add {} dev lo", api_server.ip()));
    let _owner = Server::start(&case.net.internet, "owner", &[api_server]);
    let thief = service().port(ApiServer::PORT, plan::BACKEND_PORT).spec("externalIPs", json!([api_server.ip()]));
    // Each proxy's run makes such a claim, and two at once would be another case.
    static CLAIM: Mutex<()> = Mutex::new(());
    let _turn = CLAIM.lock();
    case.apply(&[&thief]);
    for host in [&case.net.lan, &case.net.gateway] {
        assert_eq!(Client::tcp(host).ask(api_server).server, if case.proxy == Proxy::Dpd { "owner" } else { "a" });
    }
    await_service_warning(case, &thief, "API server");
    case.delete(&thief.objects());
}
