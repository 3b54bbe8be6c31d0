//! A fault is no wider than its cause: no one Service, link or file stops the rest.

mod files;
mod links;
mod services;

use std::net::Ipv4Addr;

use causeway_lab::{Client, Dpd, Family, Netns, Service, http, plan};
use serde_json::{Value, json};

use crate::traffic::WEB;

/// An IPv4 Service, the `n`th of its kind, whose TCP ports count from one and lead to the same numbers.
pub fn spread(n: u8, external_ips: u32, ports: u16) -> Service {
    let addresses =
        (0..external_ips).map(|at| json!(Ipv4Addr::from_bits(u32::from_be_bytes([100, 64 + n, 0, 1]) + at)));
    let ports =
        (1..=ports).map(|it| json!({"name": format!("p{it}"), "protocol": "TCP", "port": it, "targetPort": it}));
    let service = Service::new(&format!("large-{n}"), plan::cluster_ip(50 + u16::from(n))).only(Family::V4);
    service.spec("externalIPs", addresses.collect::<Value>()).spec("ports", ports.collect::<Value>())
}

#[track_caller]
fn assert_unharmed(gateway: &Netns, client: &Netns) {
    assert!(["/livez", "/healthz"].iter().all(|path| http::is_ok(gateway, Dpd::HEALTH, path)));
    WEB.ports(80).into_iter().for_each(|frontend| assert_eq!(Client::tcp(client).ask(frontend).server, "a"));
}
