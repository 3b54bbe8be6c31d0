//! Ordinary upkeep costs no traffic: files are read when they are whole, and nothing outside stalls the gateway.

mod config;
mod manifests;
mod outsiders;
mod shortages;

use causeway_lab::{Client, Dpd, Service, Topology, eventually, http, plan};
use serde_json::{Value, json};

/// The Service `s<n>`, which leads to "a".
fn service(n: u8) -> Service {
    Service::new(&format!("s{n}"), plan::cluster_ip(10 + u16::from(n))).backends([plan::A])
}

fn text_of(service: &Service) -> String {
    json!(service.objects()).to_string()
}

/// A gateway that reads the folder `services/`, not yet started.
fn unstarted(net: &Topology) -> Dpd {
    let mut config = Topology::config();
    config["manifests"] = json!(["services/"]);
    Dpd::new(&net.gateway, &config)
}

/// A gateway that serves `s0` from `services/objects.json`.
fn started(net: &Topology) -> Dpd {
    Dpd::with_manifests(&net.gateway, Topology::config(), &service(0).objects())
}

#[track_caller]
fn await_status(dpd: &Dpd, what: &str, holds: impl Fn(&Value) -> bool) {
    eventually(what, || holds(&dpd.ctl("status")));
}

fn serves(dpd: &Dpd, n: u8) -> bool {
    dpd.ctl("services").to_string().contains(&format!("\"s{n}\""))
}

/// Adds `s<n>` in a file of its own and waits for it, which shows that every earlier change has been looked at.
#[track_caller]
fn catch_up(dpd: &Dpd, n: u8) {
    dpd.write(&format!("services/marker-{n}.json"), &text_of(&service(n)));
    eventually("the marker is served", || serves(dpd, n));
}

#[track_caller]
fn assert_served(net: &Topology, n: u8) {
    for frontend in service(n).cluster_ip().ports(80) {
        assert_eq!(Client::tcp(&net.lan).ask(frontend).server, "a");
    }
}

fn health(net: &Topology, path: &str) -> u16 {
    http::get(&net.gateway, Dpd::HEALTH, path).unwrap().status
}
