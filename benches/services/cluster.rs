//! The objects of a large cluster, and the quick way to get them into an API server.

use std::net::{Ipv4Addr, SocketAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use causeway_lab::{ApiServer, Dual, Family, Service, http, plan};
use serde_json::{Value, json};

/// The lab's own range is too small for this many pods.
pub const PODS: &str = "10.128.0.0/12";
pub const ENDPOINTS_EACH: u32 = 15;
const FIRST_POD: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 1);
const ETCD: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 2379);
/// etcd's limit on the operations of a transaction.
const PUTS_AT_ONCE: usize = 128;

pub fn pod(number: u32) -> Dual {
    Dual { v4: Ipv4Addr::from_bits(FIRST_POD.to_bits() + number), ..plan::A }
}

pub fn frontend(number: u16) -> SocketAddr {
    plan::cluster_ip(10 + number).port(Family::V4, 80)
}

/// A Service with one TCP port, and pods of its own.
pub fn service(number: u16) -> Service {
    let first = u32::from(number) * ENDPOINTS_EACH;
    let service = Service::new(&format!("service-{number}"), plan::cluster_ip(10 + number)).only(Family::V4);
    with_pods(service.ports(&[("http", "TCP", 80, plan::BACKEND_PORT)]), first..first + ENDPOINTS_EACH)
}

/// Each endpoint has the fields that the EndpointSlice controller gives it.
pub fn with_pods(service: Service, pods: std::ops::Range<u32>) -> Service {
    service.backends(pods.map(|number| {
        let target =
            json!({"kind": "Pod", "namespace": "default", "name": format!("pod-{number}"), "uid": uid(0, number)});
        causeway_lab::Endpoint::from(pod(number))
            .with("conditions", json!({"ready": true, "serving": true, "terminating": false}))
            .with("nodeName", format!("node-{}", number % 1500))
            .with("targetRef", target)
    }))
}

fn uid(kind: usize, number: u32) -> String {
    format!("00000000-0000-4000-8000-{kind:04x}{number:08x}")
}

/// What the API server would store for a Service: itself, its slice, and the claim on its address.
fn puts(number: u16) -> impl Iterator<Item = Value> {
    let service = service(number);
    let claim = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "IPAddress",
        "metadata": {"name": service.cluster_ip().v4, "labels": {
            "ipaddress.kubernetes.io/ip-family": "IPv4",
            "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        }},
        "spec": {"parentRef": {"group": "", "resource": "services", "namespace": "default", "name": service.name()}},
    });
    let slice = service.slices("main").remove(0);
    let stored =
        [("services/specs/default", service.object()), ("endpointslices/default", slice), ("ipaddresses", claim)];
    stored.into_iter().zip(1..).map(move |((folder, mut object), kind)| {
        object["metadata"]["uid"] = json!(uid(kind, number.into()));
        object["metadata"]["creationTimestamp"] = json!("2024-01-01T00:00:00Z");
        let key = format!("/registry/{folder}/{}", object["metadata"]["name"].as_str().expect("a name"));
        json!({"requestPut": {"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string())}})
    })
}

/// Writes the Services straight to etcd, and starts the API server anew on them. Creating each would take minutes.
pub fn load(api: &mut ApiServer, services: std::ops::Range<u16>) {
    api.stop();
    let mut puts = services.flat_map(puts).peekable();
    while puts.peek().is_some() {
        let body = json!({"success": puts.by_ref().take(PUTS_AT_ONCE).collect::<Value>()}).to_string();
        let answer = http::request(api.host(), ETCD, "POST", "/v3/kv/txn", Some(("application/json", &body)));
        let answer = answer.expect("etcd answers");
        assert_eq!(answer.status, 200, "etcd refused a transaction: {}", answer.body);
    }
    api.restart();
}
