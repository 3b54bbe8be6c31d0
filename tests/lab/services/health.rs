//! What load balancers and the kubelet are told.

use std::io::Write;
use std::net::TcpStream;

use causeway_lab::{Dpd, Endpoint, eventually, http, plan, wait_for};
use serde_json::json;

use super::gateway::{Case, TUNED_NODE, local_load_balancer};
use crate::cluster::{address, api, port};

against_both!(
    the_health_check_node_port_counts_ready_local_backends,
    healthz_fails_while_the_node_is_to_be_deleted_and_livez_does_not,
    a_silent_client_holds_up_no_health_check,
);

fn the_health_check_node_port_counts_ready_local_backends(case: &Case) {
    let health_port = port();
    let web = local_load_balancer(address(), health_port);
    let [a, b] = [plan::A, plan::B].map(Endpoint::local);
    let rounds = [
        (vec![a.clone(), b.clone(), Endpoint::remote(plan::C)], 200, 2),
        (vec![a.terminating(), b.unready(), Endpoint::remote(plan::C)], 503, 0),
    ];
    for (endpoints, status, count) in rounds {
        case.apply(&[&web.clone().backends(endpoints)]);
        for server in plan::GATEWAY_LAN.ports(health_port) {
            let response = wait_for(&format!("{server} answers {status}"), || {
                http::get(&case.net.lan, server, "/any/path").ok().filter(|response| response.status == status)
            });
            let service = json!({"namespace": "default", "name": web.name()});
            assert_eq!(
                response.json(),
                json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": true})
            );
            assert_eq!(response.header("X-Load-Balancing-Endpoint-Weight"), Some(count.to_string().as_str()));
        }
    }
    case.delete(&web.objects());
    for server in plan::GATEWAY_LAN.ports(health_port) {
        eventually("the port has closed", || http::get(&case.net.lan, server, "/").is_err());
    }
}

fn healthz_fails_while_the_node_is_to_be_deleted_and_livez_does_not(case: &Case) {
    // Both proxies' gateways are this Node.
    static NODE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let case = case.tuned();
    let _turn = NODE.lock();
    let status = |path| http::get(&case.net.gateway, Dpd::HEALTH, path).unwrap().status;
    let taint = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    for (taints, expected) in [(taint, 503), (json!([]), 200)] {
        api().patch(&format!("/api/v1/nodes/{TUNED_NODE}"), &json!({"spec": {"taints": taints}}));
        eventually(&format!("/healthz is {expected}"), || status("/healthz") == expected);
        assert_eq!(status("/livez"), 200);
    }
}

fn a_silent_client_holds_up_no_health_check(case: &Case) {
    let connect = || case.net.gateway.enter(|| TcpStream::connect(Dpd::HEALTH)).unwrap();
    let mut idlers: Vec<_> = (0..20).map(|_| connect()).collect();
    idlers[0].write_all(b"GET /healthz HT").unwrap();
    assert!(http::is_ok(&case.net.gateway, Dpd::HEALTH, "/healthz"));
    case.catch_up();
}
