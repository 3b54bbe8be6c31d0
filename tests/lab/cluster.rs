//! One API server for all tests that can share one, and names and addresses that keep them apart.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};

use causeway_lab::{ApiServer, Dual, Service, node, plan};
use serde_json::{Value, json};

/// The zone of the gateway's Node.
pub const ZONE: &str = "east";

/// Every gateway that watches it sees every test's Services. A test that stops the server starts its own.
pub fn api() -> &'static ApiServer {
    static API: LazyLock<ApiServer> = LazyLock::new(|| {
        let api = ApiServer::start();
        api.apply(&[zoned_node(plan::NODE)]);
        api
    });
    &API
}

pub fn zoned_node(name: &str) -> Value {
    let mut node = node(name, plan::GATEWAY_LAN);
    node["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": ZONE});
    node
}

/// A Service with backend "a", whose name and ClusterIPs no other test has.
pub fn service() -> Service {
    static NEXT: AtomicU16 = AtomicU16::new(100);
    let n = NEXT.fetch_add(1, Ordering::SeqCst);
    Service::new(&format!("service-{n}"), plan::cluster_ip(n)).backends([plan::A])
}

/// An ingress or external IP that no other test has.
pub fn address() -> Dual {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let n = NEXT.fetch_add(1, Ordering::SeqCst);
    assert_ne!(n, u8::MAX, "the tests have used up the ingress range");
    plan::ingress_ip(n)
}

/// A port in the node-port range that no other test has.
pub fn port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(31000);
    NEXT.fetch_add(1, Ordering::SeqCst)
}
