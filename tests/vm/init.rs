//! `dpctl init` gives a config that works as it is, and `dpctl doctor` finds nothing wrong with the gateway that has it.

use std::net::SocketAddr;

use causeway_lab::{Client, Linux, Role, Server, Service, node, output_of, plan};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::site::{WEB, exercise_service};

fn the_suggested_config_serves(linux: Linux) {
    let Cluster { gateway, internet, lan, pods, api, .. } = &Cluster::new(linux);
    let _backend = Server::start(pods, "a", &plan::A.ports(plan::BACKEND_PORT));
    let mut own = node(plan::NODE, plan::GATEWAY_LAN);
    own["spec"] = json!({"podCIDRs": plan::GATEWAY_PODS.subnets()});
    api.apply(&[vec![own], Service::new("web", WEB).backends([plan::A]).objects()].concat());
    let kubeconfig =
        api.kubeconfig(SocketAddr::new(plan::LAN.v4.into(), causeway_lab::ApiServer::PORT), Role::NodeProxier);
    let whole =
        output_of(lan.command("kubectl").arg("--kubeconfig").arg(kubeconfig).args(["config", "view", "--flatten"]));
    gateway.install(&[]);
    gateway.write("/etc/causeway/kubeconfig", &whole);
    gateway.sh("chmod 600 /etc/causeway/kubeconfig; dpctl init >/etc/causeway/causeway.yaml; systemctl start causeway");

    lan.default_route(plan::GATEWAY_LAN);
    exercise_service(lan, "a", WEB.ports(80));
    Client::tcp(internet).assert_silent(WEB.ports(80));
    gateway.assert_no_complaints();
    let checks = gateway.ctl("doctor");
    let is_complaint = |check: &&Value| check["status"] == "warning" || check["status"] == "failure";
    let checks = checks["checks"].as_array().unwrap();
    assert!(checks.len() > 5 && checks.iter().any(|check| check["status"] == "ok"), "{checks:?}");
    assert_eq!(Vec::from_iter(checks.iter().filter(is_complaint)), [] as [&Value; 0]);
}

#[test]
fn on_linux_6_1() {
    the_suggested_config_serves(Linux::V6_1);
}

#[test]
fn on_linux_6_12() {
    the_suggested_config_serves(Linux::V6_12);
}

#[test]
fn on_the_newest_linux() {
    the_suggested_config_serves(Linux::Newest);
}
