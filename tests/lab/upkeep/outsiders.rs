//! The health ports tell an outsider only what a load balancer needs.

use causeway_lab::{Dpd, Endpoint, Service, Topology, eventually, http, plan};
use serde_json::json;

use super::service;

const WEIGHT: &str = "X-Load-Balancing-Endpoint-Weight";

pub fn checked(n: u8) -> Service {
    let service = service(n).load_balancer([plan::ingress_ip(n + 1)]).backends([Endpoint::local(plan::A)]);
    service.spec("externalTrafficPolicy", "Local").spec("healthCheckNodePort", port(n))
}

pub fn port(n: u8) -> u16 {
    31000 + u16::from(n)
}

#[test]
fn an_outsider_gets_the_status_code_and_the_weight_of_a_public_service() {
    let net = Topology::new();
    let mut config = Topology::config();
    config["healthzBindAddress"] = json!("[::]:10256");
    config["interfaces"][0]["internalSources"] = json!(plan::OFFICE.hosts());
    let internal = |n| checked(n).annotate("causeway/scheme", "internal").objects();
    let dpd = Dpd::with_manifests(&net.gateway, config, &[checked(0).objects(), internal(1)].concat());
    let ask = |host, port, path| plan::GATEWAY_LAN.ports(port).map(|server| http::get(host, server, path).unwrap());

    for (n, weight) in [(0, Some("1")), (1, None)] {
        for response in ask(&net.internet, port(n), "/") {
            assert_eq!((response.status, response.body.as_str(), response.header(WEIGHT)), (200, "", weight));
        }
        for response in [&net.lan, &net.pod, &net.gateway].into_iter().flat_map(|host| ask(host, port(n), "/")) {
            assert_eq!((&response.json()["localEndpoints"], response.header(WEIGHT)), (&json!(1), Some("1")));
        }
    }
    dpd.set_manifests(&internal(0));
    eventually("the weight is private", || {
        ask(&net.internet, port(0), "/").iter().all(|it| it.header(WEIGHT).is_none())
    });

    dpd.ctl("drain");
    for (path, status) in [("/livez", 200), ("/healthz", 503), ("/other", 404)] {
        ask(&net.internet, 10256, path).iter().for_each(|it| assert_eq!((it.status, it.body.as_str()), (status, "")));
    }
    ask(&net.lan, 10256, "/healthz").iter().for_each(|it| assert_eq!(it.json()["reason"], "draining"));

    net.internet.ip(&format!(
        "route add {} via {} src {}",
        plan::GATEWAY_LAN.v4,
        plan::GATEWAY_WAN.v4,
        plan::OFFICE.v4
    ));
    assert_eq!(ask(&net.internet, 10256, "/healthz")[0].json()["reason"], "draining", "an internal source is inside");
}
