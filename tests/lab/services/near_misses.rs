//! Access rules that are nearly right, as the API server stores them.

use causeway_lab::{Client, Family, Outcome, SILENCE, plan};
use serde_json::json;

use super::gateway::{Case, Proxy};
use crate::cluster::{address, service};

#[test]
fn a_near_miss_of_an_access_rule_closes_its_service() {
    let case = Case::new(Proxy::Dpd);
    let services = [
        ("annotations", "causeway/zone", "vpn"),
        ("annotations", "causeway.io/zones", "vpn"),
        ("annotations", "causeway/allow", "10.8.0.0/24"),
        ("annotations", "causeway/refused", "words of my own"),
        ("annotations", "service.kubernetes.io/aws-load-balancer-internal", "true"),
        ("annotations", "service.beta.kubernetes.io/load-balancer-source-range", "10.8.0.0/24"),
        ("labels", "causeway/zones", "vpn"),
        ("labels", "networking.gke.io/load-balancer-type", "Internal"),
    ]
    .map(|(place, key, value)| (key, service().edit(|object| object["metadata"][place] = json!({key: value}))));
    case.apply(&services.each_ref().map(|(_, service)| service));

    let shown = case.dpd().unwrap().ctl("services").to_string();
    let open = services.iter().filter(|(key, service)| {
        let outcome = Client::tcp(&case.net.lan).probe(service.cluster_ip().port(Family::V4, 80), SILENCE);
        !matches!(outcome, Outcome::Silent) || !shown.contains(key)
    });
    assert_eq!(open.map(|(key, _)| *key).collect::<Vec<_>>(), [""; 0]);
    assert!(!shown.contains("words of my own"));
}

#[test]
fn a_deny_list_may_be_separated_by_spaces_and_newlines() {
    let (case, ingress) = (Case::new(Proxy::Dpd), address());
    let list = format!("192.0.2.0/24 {}\n{}\n", plan::STRANGER.v4, plan::STRANGER.v6);
    case.apply(&[&service().load_balancer([ingress]).annotate("causeway/deny-source-ranges", &list)]);
    for frontend in ingress.ports(80) {
        assert_eq!(Client::tcp(&case.net.internet).source(plan::OFFICE).ask(frontend).server, "a");
    }
    Client::tcp(&case.net.internet).source(plan::STRANGER).assert_silent(ingress.ports(80));
}
