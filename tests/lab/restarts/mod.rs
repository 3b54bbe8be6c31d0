//! Killing, restarting, reloading and upgrading `dpd` break no connection.

mod config;
mod downtime;
mod fixture;
mod privileges;
mod repairs;
mod state;
mod supervision;
mod survival;
mod upgrade;

use std::process::Command;

use causeway_lab::{
    Client, Conversation, Dpd, Dual, Netns, SILENCE, Service, Topology, built_program, eventually, plan,
};
use serde_json::{Value, json};

const WEB: Dual = plan::cluster_ip(10);

fn web(backends: &[Dual]) -> Vec<Value> {
    Service::new("web", WEB).backends(backends.iter().copied()).objects()
}

/// A gateway whose one Service leads to "a", not yet started.
fn unstarted(net: &Topology) -> Dpd {
    let mut config = Topology::config();
    config["manifests"] = json!(["services/"]);
    let dpd = Dpd::new(&net.gateway, &config);
    dpd.set_manifests(&web(&[plan::A]));
    dpd
}

fn started(net: &Topology) -> Dpd {
    let mut dpd = unstarted(net);
    dpd.start();
    dpd
}

/// `dpd`'s command line after that of a program that prepares its surroundings.
fn wrapped(host: &Netns, wrapper: &[&str], dpd: &Dpd) -> Command {
    let mut command = host.command(wrapper[0]);
    command.args(&wrapper[1..]).arg(built_program("dpd")).arg("--config").arg(dpd.config_path());
    command.env("NODE_NAME", plan::NODE);
    command
}

/// Open connections to `WEB` that come by XDP, by tc and from the host.
fn connections(net: &Topology) -> Vec<Conversation> {
    let open = |host| WEB.ports(80).map(|frontend| Client::tcp(host).open(frontend));
    let mut all: Vec<_> = [&net.lan, &net.pod, &net.gateway].into_iter().flat_map(open).collect();
    assert_answered(&mut all);
    all
}

#[track_caller]
fn assert_answered(connections: &mut [Conversation]) {
    connections.iter_mut().for_each(|connection| assert_eq!(connection.ask().server, "a"));
}

#[track_caller]
fn await_status(dpd: &Dpd, what: &str, holds: impl Fn(&Value) -> bool) {
    eventually(what, || holds(&dpd.ctl("status")));
}

/// Waits until new flows to `WEB` reach the server.
#[track_caller]
fn await_web(host: &Netns, server: &str) {
    for frontend in WEB.ports(80) {
        eventually(&format!("{frontend} leads to {server}"), || {
            Client::udp(host).probe(frontend, SILENCE).server() == Some(server)
        });
    }
}
