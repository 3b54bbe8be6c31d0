//! Which frontends a Service gets.

use causeway_dataplane::spec::Protocol;

use super::*;
use crate::kernel::HostSocket;

const OLD: &str = "creationTimestamp: '2020-01-01T00:00:00Z'";
const NEW: &str = "creationTimestamp: '2024-01-01T00:00:00Z'";

#[test]
fn each_kind_is_served_in_the_families_that_have_a_cluster_ip() {
    let fields = "ports: [{port: 80, nodePort: 30080}], externalIPs: [192.0.2.1, 192.0.2.9], loadBalancerIP: 192.0.2.7";
    let ingress =
        "{ip: 192.0.2.1}, {ip: 192.0.2.2, ipMode: Proxy}, {hostname: lb.example}, {ip: '2001:db8::1', ipMode: VIP}";
    let ipv4 = "10.43.0.1:80! 0.0.0.0:30080! 192.0.2.1:80! 192.0.2.9:80";

    let single = planned("", &[service_with("s", 1, "", fields, ingress)]);
    assert_eq!(frontends(&single, "s"), ipv4);
    assert_warning(&info(&single, "s").warnings, "2001:db8::1 is not served: the Service has no IPv6 ClusterIP");

    let dual =
        planned("", &[service_with("s", 1, "", &format!("{fields}, clusterIPs: [10.43.0.1, 'fd00:43::1']"), ingress)]);
    assert_eq!(frontends(&dual, "s"), format!("{ipv4} [fd00:43::1]:80! [::]:30080! [2001:db8::1]:80!"));
    assert_warning(&info(&dual, "s").warnings, "");
}

#[test]
fn some_services_are_not_served() {
    for (service, warning) in [
        (service("s", 1, "clusterIP: None"), ""),
        (service("s", 1, "type: ExternalName, clusterIP: ''"), ""),
        (service_with("s", 1, "labels: {service.kubernetes.io/service-proxy-name: ''}", "", ""), ""),
        (service("s", 1, "clusterIP: ''"), "it has no ClusterIP"),
    ] {
        let info = info(&planned("", &[service]), "s");
        assert_eq!(info.spec, None);
        assert_warning(&info.warnings, warning);
    }
}

#[test]
fn a_contested_frontend_goes_by_kind_then_age_then_name_and_is_inherited() {
    let (external, ingress) = ("externalIPs: [192.0.2.1]", "{ip: 192.0.2.1}");
    let node_port = "ports: [{port: 80, nodePort: 30080}]";
    let on_host = "ports: [{port: 30080}], externalIPs: [192.168.50.1]";
    for (winner, loser, inherited) in [
        (service_with("z", 1, NEW, "", ingress), service_with("b", 2, OLD, external, ""), "192.0.2.1:80"),
        (service_with("z", 1, OLD, "", ingress), service_with("b", 2, NEW, "", ingress), "192.0.2.1:80!"),
        (service("a", 1, external), service("b", 2, external), "192.0.2.1:80"),
        (service("a", 1, node_port), service("b", 2, node_port), "0.0.0.0:30080!"),
        (service_with("z", 1, NEW, node_port, ""), service_with("b", 2, OLD, on_host, ""), "192.168.50.1:30080"),
        (service("a", 2, ""), service("b", 2, ""), "10.43.0.2:80!"),
    ] {
        let name = winner.name().name.clone();
        let mut planner = planned("", std::slice::from_ref(&loser));
        let alone = frontends(&planner, "b");
        assert!(alone.ends_with(inherited), "{alone}");

        planner.apply(file(&[loser.clone(), winner]));
        planner.take_changes();
        assert_eq!(frontends(&planner, "b"), alone.replace(inherited, "").trim());
        assert_warning(&info(&planner, "b").warnings, &format!("is not served: Service \"default/{name}\" has it"));
        assert_warning(&info(&planner, &name).warnings, "");

        planner.apply(file(&[loser]));
        planner.take_changes();
        assert_eq!(frontends(&planner, "b"), alone);
        assert_warning(&info(&planner, "b").warnings, "");
    }
}

#[test]
fn services_share_an_address_on_different_ports() {
    let shared = |name, n, ports| service_with(name, n, "", ports, "{ip: 192.0.2.1}");
    let planner = planned("", &[shared("a", 1, ""), shared("b", 2, "ports: [{port: 80, protocol: UDP}, {port: 81}]")]);
    assert_eq!(frontends(&planner, "a"), "10.43.0.1:80! 192.0.2.1:80!");
    assert_eq!(frontends(&planner, "b"), "10.43.0.2:80! 192.0.2.1:80! 10.43.0.2:81! 192.0.2.1:81!");
}

#[test]
fn no_service_claims_what_is_not_its_own() {
    let allow = "externalIPs: {allow: [192.0.2.0/25]}";
    for (changes, is_external, address, port, warning) in [
        ("", true, "10.43.9.9", 80, "it lies in the service range 10.43.0.0/16"),
        ("", false, "10.43.9.9", 80, "it lies in the service range"),
        ("", true, "10.42.0.5", 80, "it lies in the cluster range"),
        ("", false, "10.42.0.5", 80, "it lies in the cluster range"),
        ("serviceCIDRs: [10.99.0.0/16]", true, "10.43.0.53", 9, "it is a Service's ClusterIP"),
        ("", true, "127.0.0.53", 80, "loopback or link-local"),
        ("", true, "192.168.60.1", 6443, "is the API server's"),
        ("", true, "192.168.60.2", 6443, "is the API server's"),
        ("", true, "192.168.60.1", 80, ""),
        ("", false, "192.168.60.2", 6443, ""),
        ("", true, "203.0.113.1", 22, "the gateway itself listens"),
        ("", true, "192.168.50.1", 25, "the gateway itself listens"),
        ("", true, "203.0.113.1", 25, ""),
        ("", true, "203.0.113.1", 8443, ""),
        ("", true, "203.0.113.1", 1194, ""),
        ("", true, "192.0.2.1", 22, ""),
        (allow, true, "192.0.2.200", 80, "outside the gateway's `externalIPs.allow`"),
        (allow, true, "192.0.2.1", 80, ""),
        (allow, false, "192.0.2.200", 80, ""),
    ] {
        let (external, ingress) =
            if is_external { (address, String::new()) } else { ("", format!("{{ip: {address}}}")) };
        let tenant =
            service_with("t", 9, "", &format!("ports: [{{port: {port}}}], externalIPs: [{external}]"), &ingress);
        let api = slice_with("kubernetes", "kubernetes", "{port: 6443}", &["192.168.60.1"]);

        let config = config(changes);
        let mut planner = Planner::new(&config);
        let mut host = HostFacts::new(&config, &offline_network(&config).unwrap());
        let sockets = [
            (Protocol::Tcp, "[::]:22"),
            (Protocol::Tcp, "0.0.0.0:22"),
            (Protocol::Tcp, "[::]:8443"),
            (Protocol::Tcp, "192.168.50.1:25"),
            (Protocol::Udp, "0.0.0.0:1194"),
        ];
        host.listening =
            sockets.map(|(protocol, address)| HostSocket { protocol, address: address.parse().unwrap() }).into();
        host.api_servers = vec!["192.168.60.2:6443".parse().unwrap()];
        planner.set_host(host);
        planner.apply(file(&[tenant, api, service("dns", 53, ""), service_cidr("10.43.0.0/16")]));
        planner.take_changes();

        assert_eq!(frontends(&planner, "t").contains(address), warning.is_empty(), "{address}:{port}");
        assert_warning(&info(&planner, "t").warnings, warning);
        assert_eq!(frontends(&planner, "dns"), "10.43.0.53:80!");
    }
}

#[test]
fn an_ingress_ip_is_exclusive_until_something_else_lives_on_it() {
    let balancer = service_with("s", 1, "", "", "{ip: 192.0.2.1}, {ip: 203.0.113.1}");
    for neighbour in [node("n", "a", "192.0.2.1"), slice("other", &["192.0.2.1 unready"])] {
        let mut planner = planned("", std::slice::from_ref(&balancer));
        for (objects, mark) in [(vec![balancer.clone(), neighbour], ""), (vec![balancer.clone()], "!")] {
            planner.apply(file(&objects));
            assert_eq!(changed(&mut planner), "s");
            assert_eq!(frontends(&planner, "s"), format!("10.43.0.1:80! 192.0.2.1:80{mark} 203.0.113.1:80"));
        }
    }
}

#[test]
fn other_ports_of_an_address_that_somebody_else_may_use_are_left_alone() {
    let pool = "kubeconfig: k\nfleet: {pools: [{name: p, scheme: internal, addresses: [192.168.50.240/28]}]}";
    let announced = "kubeconfig: k\nfleet: {announce: {interfaces: [lan]}}";
    for (changes, address, mark) in [
        ("", "192.0.2.1", "!"),
        ("", "192.168.50.77", ""),
        ("", "192.168.50.78", "!"),
        (pool, "192.168.50.77", ""),
        (pool, "192.168.50.241", "!"),
        (announced, "192.168.50.77", "!"),
        (announced, "203.0.113.77", ""),
    ] {
        let mut planner = planned(changes, &[service_with("s", 1, "", "", &format!("{{ip: {address}}}"))]);
        let host = HostFacts::new(&config(changes), &offline_network(&config(changes)).unwrap());
        planner.set_host(HostFacts { vacant: ["192.168.50.78".parse().unwrap()].into(), ..host });
        planner.take_changes();
        assert_eq!(frontends(&planner, "s"), format!("10.43.0.1:80! {address}:80{mark}"), "with {changes:?}");
    }

    let mut planner = planned("", &[service_with("s", 1, "", "", "{ip: 192.0.2.1}")]);
    planner.set_host(HostFacts { api_servers: vec!["192.0.2.1:6443".parse().unwrap()], ..HostFacts::default() });
    planner.take_changes();
    assert_eq!(frontends(&planner, "s"), "10.43.0.1:80! 192.0.2.1:80");
}

#[test]
fn a_node_ports_number_is_left_to_a_server_on_an_address_that_is_kept_from_node_ports() {
    let listening = [HostSocket {
        protocol: causeway_dataplane::spec::Protocol::Tcp,
        address: "203.0.113.1:30080".parse().unwrap(),
    }]
    .into();
    let host = HostFacts { listening, ..HostFacts::default() };
    for (changes, mark) in [("", "!"), ("nodePorts: {addresses: [192.168.50.0/24]}", "")] {
        let mut planner = planned(changes, &[service("s", 1, "ports: [{port: 80, nodePort: 30080}]")]);
        planner.set_host(host.clone());
        planner.take_changes();
        assert_eq!(frontends(&planner, "s"), format!("10.43.0.1:80! 0.0.0.0:30080{mark}"));
    }
}
