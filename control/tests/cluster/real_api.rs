//! The sources against a real API server, with no more than kube-proxy's role.

use std::net::IpAddr;

use causeway_dataplane::spec::ServiceName;
use causeway_lab::{ApiServer, Dual, Netns, Role, Service, node, plan, wait_for};
use serde_json::{Value, json};

use crate::gateway::{Gateway, Runtime};

fn has_backend(gateway: &Gateway, backend: Dual) -> bool {
    let web = gateway.planner.service(&ServiceName { namespace: "default".into(), name: "web".into() });
    let Some(spec) = web.and_then(|web| web.spec) else { return false };
    let addresses: Vec<IpAddr> = spec.ports.iter().flat_map(|port| &port.backends).map(|b| b.address.ip()).collect();
    addresses == [backend.v4.into(), backend.v4.into(), IpAddr::from(backend.v6), backend.v6.into()]
}

fn events(api: &ApiServer, reason: &str) -> Vec<Value> {
    let list = api.get(&format!("/api/v1/namespaces/default/events?fieldSelector=reason={reason}"));
    list["items"].as_array().unwrap().clone()
}

#[test]
fn the_cluster_is_followed_through_an_outage_and_a_restart() {
    let mut api = ApiServer::start();
    let host = Netns::new("gateway");
    let access = api.access(&host);
    let web = Service::new("web", plan::cluster_ip(10));
    let own_node = node(plan::NODE, plan::GATEWAY_LAN);
    api.apply(&web.clone().backends([plan::A]).objects());
    api.apply(std::slice::from_ref(&own_node));
    // With the gateway's own, one more than a page.
    for n in 0..500 {
        let address = json!([{"type": "InternalIP", "address": format!("172.16.{}.{}", n / 250, n % 250 + 1)}]);
        api.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{n}")}, "status": {"addresses": address}}));
    }

    let keys = format!("nodeName: {}\nkubeconfig: {:?}", plan::NODE, access.kubeconfig(Role::NodeProxier));
    let mut gateway = Gateway::start(Runtime::start_in(&host), &keys);
    gateway.until_serving("kubernetes web");
    assert!(has_backend(&gateway, plan::A));
    assert_eq!(gateway.planner.node_addresses().count(), 502);
    gateway.until("the service ranges are known", |g| {
        g.planner.service_cidrs() == plan::SERVICE_CIDRS.map(|c| c.parse().unwrap())
    });

    api.apply(&web.clone().backends([plan::B]).slices("main"));
    gateway.until("the endpoint change is followed", |g| has_backend(g, plan::B));
    let taint = json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}});
    api.patch(&ApiServer::path(&own_node), &taint);
    gateway.until("the taint is seen", |g| g.planner.node_is_leaving());

    let thief = Service::new("thief", plan::cluster_ip(11)).port(ApiServer::PORT, 1);
    let thief = thief.spec("externalIPs", json!([ApiServer::ADVERTISED]));
    api.apply(&[thief.object()]);
    gateway.until("the claim is refused", |g| g.planner.services().iter().any(|s| !s.warnings.is_empty()));
    let warning = gateway.planner.take_warnings().remove(0);
    let later = causeway_control::cluster::Warning { reason: "Later", message: "later".into(), ..warning.clone() };
    [&warning, &warning, &later].into_iter().for_each(|warning| gateway.sources.events().publish(warning));
    wait_for("the last Event is written", || events(&api, "Later").pop());
    let [event] = &events(&api, "FrontendRefused")[..] else { panic!("expected one Event") };
    assert!(event["message"].as_str().unwrap().contains("is the API server's"));
    assert_eq!(event["involvedObject"]["uid"], api.get(&ApiServer::path(&thief.object()))["metadata"]["uid"]);

    access.cut();
    gateway.until_error("cannot be reached");
    api.restart();
    api.delete(&[thief.object()]);
    api.apply(&web.backends([plan::C]).slices("main"));
    gateway.catch_up();
    assert!(has_backend(&gateway, plan::B));
    access.restore();
    gateway.until_serving("kubernetes web");
    gateway.until("it has caught up", |g| has_backend(g, plan::C) && g.api_status().connected);
}
