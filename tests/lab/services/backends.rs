//! Which backends take new flows.

use std::time::Duration;

use causeway_lab::{Client, Dual, Endpoint, Family, Server, eventually, plan};
use plan::{A, B, C};
use serde_json::json;

use super::gateway::{Case, assert_served, local_load_balancer};
use crate::cluster::{ZONE, address, port, service};

against_both!(
    slices_merge_and_each_gives_its_own_port,
    ports_match_by_name_and_only_the_first_address_counts,
    of_duplicates_the_local_one_wins,
    terminating_backends_serve_only_when_none_is_ready,
    zone_hints_count_when_every_ready_backend_has_one,
    node_hints_come_before_zone_hints,
    internal_policy_local_governs_only_the_cluster_ip,
    external_policy_local_spares_pods_and_the_host,
    affinity_spans_frontends_and_ends_with_eligibility,
    affinity_ends_after_its_timeout,
);

fn slices_merge_and_each_gives_its_own_port(case: &Case) {
    let other_port = port();
    let _server = Server::start(&case.net.pods, "other", &B.ports(other_port));
    let web = service();
    let second = web.clone().port(80, other_port).backends([B]).slices("second");
    case.apply_objects(&[web.objects(), second.clone()].concat());
    assert_served(&case.net.lan, web.cluster_ip(), "a,other");
    case.delete(&second);
    assert_served(&case.net.lan, web.cluster_ip(), "a");
}

fn ports_match_by_name_and_only_the_first_address_counts(case: &Case) {
    let web = service().port(80, 9);
    let mut slices = web.clone().port(80, plan::BACKEND_PORT).slices("main");
    for (slice, family) in slices.iter_mut().zip(Family::BOTH) {
        slice["endpoints"][0]["addresses"] = json!([A.of(family), B.of(family)]);
    }
    let misnamed = [("admin", "TCP", 80, plan::BACKEND_PORT), ("tcp", "UDP", 80, plan::BACKEND_PORT)];
    slices.extend(web.clone().ports(&misnamed).backends([C]).slices("misnamed"));
    case.apply_objects(&[slices, vec![web.object()]].concat());
    assert_served(&case.net.lan, web.cluster_ip(), "a");
}

fn of_duplicates_the_local_one_wins(case: &Case) {
    let web = service().spec("internalTrafficPolicy", "Local").backends([Endpoint::local(A)]);
    let elsewhere = web.clone().backends([Endpoint::remote(A), Endpoint::remote(B)]);
    case.apply_objects(&[elsewhere.slices("first"), web.objects(), elsewhere.slices("third")].concat());
    assert_served(&case.net.lan, web.cluster_ip(), "a");
}

/// Gives one Service each list of endpoints in turn, and checks who answers its ClusterIP.
#[track_caller]
fn assert_choices(case: &Case, web: causeway_lab::Service, rounds: &[(&[Endpoint], &str)]) {
    for &(endpoints, servers) in rounds {
        case.apply(&[&web.clone().backends(endpoints.to_vec())]);
        assert_served(&case.net.lan, web.cluster_ip(), servers);
    }
}

fn terminating_backends_serve_only_when_none_is_ready(case: &Case) {
    let [a, b, c] = [A, B, C].map(Endpoint::from);
    let gone = a.clone().with("conditions", json!({"ready": false, "serving": false, "terminating": true}));
    let rounds: &[(&[Endpoint], &str)] = &[
        (&[a.clone(), b.clone(), c.clone()], "a,b,c"),
        (&[a.clone(), b.clone().terminating(), c.clone().unready()], "a"),
        (&[gone, b.terminating(), c.unready()], "b"),
    ];
    assert_choices(case, service(), rounds);
}

fn hinted(address: Dual, zone: &str) -> Endpoint {
    Endpoint::from(address).with("hints", json!({"forZones": [{"name": zone}]}))
}

fn zone_hints_count_when_every_ready_backend_has_one(case: &Case) {
    let rounds: &[(&[Endpoint], &str)] = &[
        (&[hinted(A, ZONE), hinted(B, "west"), Endpoint::from(C).unready()], "a"),
        (&[hinted(A, ZONE), hinted(B, "west"), C.into()], "a,b,c"),
        (&[hinted(A, "north"), hinted(B, "west")], "a,b"),
        (&[hinted(A, ZONE).terminating(), hinted(B, "west").terminating()], "a,b"),
    ];
    assert_choices(case, service(), rounds);
}

fn node_hints_come_before_zone_hints(case: &Case) {
    let hinted = |address: Dual, zone: &str, node: &str| {
        Endpoint::from(address).with("hints", json!({"forZones": [{"name": zone}], "forNodes": [{"name": node}]}))
    };
    let rounds: &[(&[Endpoint], &str)] = &[
        (&[hinted(A, ZONE, "elsewhere"), hinted(B, ZONE, plan::NODE), hinted(C, "west", "elsewhere")], "b"),
        (&[hinted(A, ZONE, "elsewhere"), hinted(C, "west", "elsewhere")], "a"),
    ];
    assert_choices(case, service(), rounds);
}

fn internal_policy_local_governs_only_the_cluster_ip(case: &Case) {
    let ingress = address();
    let web = service().load_balancer([ingress]).spec("internalTrafficPolicy", "Local");
    let rounds: &[(&[Endpoint], &str)] = &[
        (&[Endpoint::local(A).terminating(), Endpoint::remote(B)], "a"),
        (&[Endpoint::local(A).terminating(), Endpoint::remote(B), Endpoint::local(C)], "c"),
    ];
    assert_choices(case, web, rounds);
    assert_served(&case.net.lan, ingress, "b,c");
}

fn external_policy_local_spares_pods_and_the_host(case: &Case) {
    let ingress = address();
    let web = local_load_balancer(ingress, port()).backends([Endpoint::local(A), Endpoint::remote(B)]);
    case.apply(&[&web]);
    assert_served(&case.net.internet, ingress, "a");
    assert_served(&case.net.lan, ingress, "a");
    assert_served(&case.net.pod, ingress, "a,b");
    assert_served(&case.net.gateway, ingress, "a,b");
    assert_served(&case.net.lan, web.cluster_ip(), "a,b");
}

fn affinity_spans_frontends_and_ends_with_eligibility(case: &Case) {
    let client = Client::tcp(&case.net.lan);
    for family in Family::BOTH {
        let ingress = address();
        let web = service().load_balancer([ingress]).spec("sessionAffinity", "ClientIP");
        let frontends = [web.cluster_ip(), ingress].map(|address| address.port(family, 80));
        let servers = || frontends.map(|frontend| client.survey(frontend, 20));
        // Starting with each backend alone shows memory, where a hash of the client would also look sticky.
        for (name, backend) in [("a", A), ("b", B)] {
            case.apply(&[&web.clone().backends([backend])]);
            assert_eq!(client.ask(frontends[0]).server, name);
            case.apply(&[&web.clone().backends([A, B, C])]);
            assert_eq!(servers(), [name; 2]);
        }
        let mut open = client.open(frontends[0]);
        case.apply(&[&web.backends([Endpoint::from(B).terminating(), C.into()])]);
        assert_eq!(servers(), ["c"; 2]);
        assert_eq!(open.ask().server, "b");
    }
}

fn affinity_ends_after_its_timeout(case: &Case) {
    // A client may be given the same backend again, so there are many, and they start on both.
    let timeout = json!({"clientIP": {"timeoutSeconds": 1}});
    let ingress = [address(), address()];
    let sticky = |ingress, first| {
        let service = service().load_balancer([ingress]).backends([first]);
        service.spec("sessionAffinity", "ClientIP").spec("sessionAffinityConfig", timeout.clone())
    };
    let services = [sticky(ingress[0], A), sticky(ingress[1], B)];
    case.apply(&[&services[0], &services[1]]);
    let sources = (0..24).map(|n| Dual::new([198, 18, 1, n], [0x2001, 0xdb8, 0x18, 1], n.into()));
    let clients = sources.map(|source| {
        case.net.internet.add_address("lo", source);
        Client::tcp(&case.net.internet).source(source)
    });
    let clients: Vec<_> = clients.collect();
    let servers = |family| -> Vec<_> {
        clients.iter().flat_map(|client| ingress.map(|address| client.ask(address.port(family, 80)).server)).collect()
    };
    let before = Family::BOTH.map(servers);
    case.apply(&[&services[0].clone().backends([A, B]), &services[1].clone().backends([A, B])]);
    eventually("some client has moved in each family", || {
        // Each new connection renews the affinity, so the clients must keep quiet for longer than it lasts.
        std::thread::sleep(Duration::from_millis(2100));
        Family::BOTH.into_iter().zip(&before).all(|(family, before)| servers(family) != *before)
    });
}
