//! A start that fails says why in one line, and neither it nor `--cleanup` leaves anything behind.

use std::process::Command;

use causeway_lab::{Client, Dpd, Netns, Process, Service, Topology, built_program, output_of, plan};
use serde_json::json;

use crate::kernel_state::{Snapshot, attach_foreign_xdp, xdp_program};
use crate::reports::{attachment, await_warning};

/// Asserts that the command fails with one line that holds all the words, and changes nothing in the host.
#[track_caller]
pub fn assert_refused_cleanly(host: &Netns, command: Command, words: &[&str]) {
    let before = Snapshot::of(host);
    let mut process = Process::spawn(command);
    assert_eq!(process.wait().code(), Some(1));
    let log = process.log();
    assert_eq!(log.lines().count(), 1);
    words.iter().for_each(|word| assert!(log.contains(word), "the message lacks {word:?}"));
    before.assert_unchanged(host);
}

/// A gateway with a Service, not yet started.
pub fn unstarted(net: &Topology) -> Dpd {
    let mut config = Topology::config();
    config["manifests"] = json!(["services/"]);
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]);
    let dpd = Dpd::new(&net.gateway, &config);
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::ingress_ip(1)]).node_port(30080);
    dpd.set_manifests(&web.backends([plan::A]).objects());
    dpd
}

#[test]
fn a_wrong_config_is_named_with_its_line() {
    let net = Topology::new();
    let dpd = Dpd::from_yaml(&net.gateway, "manifests: [services/]\ninterfaces:\n  - {name: wan, schema: internal}\n");
    assert_refused_cleanly(&net.gateway, dpd.command(), &["causeway.yaml:3", "schema", "scheme"]);
}

#[cfg(not(feature = "dpdk"))]
#[test]
fn a_build_without_dpdk_says_what_to_install() {
    let host = Netns::new("gateway");
    let config =
        "manifests: [services/]\ninterfaces: [{name: wan, scheme: internal, attach: dpdk, device: net_memif0}]\n";
    let dpd = Dpd::from_yaml(&host, config);
    assert_refused_cleanly(&host, dpd.command(), &["wan", "libdpdk-dev", "--features dpdk"]);
    let mut check = dpd.command();
    check.arg("--check");
    assert_refused_cleanly(&host, check, &["libdpdk-dev"]);
}

#[test]
fn a_config_none_of_whose_interfaces_exists_is_refused() {
    let net = Topology::new();
    let dpd = Dpd::from_yaml(&net.gateway, "manifests: [services/]\ninterfaces: [{name: eth7, scheme: internal}]\n");
    assert_refused_cleanly(&net.gateway, dpd.command(), &["eth7", "interfaces"]);
}

#[test]
fn a_driver_that_refuses_xdp_is_quoted_and_its_link_served_by_tc() {
    // veth refuses a program when its peer has more queues.
    let net = Topology::new();
    net.gateway.ip("link add zz0 numrxqueues 1 numtxqueues 1 type veth peer name zz1 numrxqueues 4 numtxqueues 4");
    net.gateway.ip("link set zz0 addrgenmode none\nlink set zz1 addrgenmode none\nlink set zz0 up\nlink set zz1 up\nlink show zz0\nlink show zz1");
    let mut dpd = unstarted(&net);
    let mut config = dpd.config();
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "zz0", "scheme": "internal", "attach": "xdp"}));
    dpd.set_config(&config);
    dpd.start();
    await_warning(&dpd, &["zz0", "rx queues", "attach: tc"]);
    assert_eq!(attachment(&dpd, "zz0").unwrap(), "tc");
}

#[test]
fn another_xdp_program_is_never_replaced() {
    let net = Topology::new();
    let (_servers, theirs) = (net.serve_backends(), attach_foreign_xdp(&net.gateway, "pods"));
    let mut dpd = unstarted(&net);
    dpd.start();
    await_warning(&dpd, &["pods", "XDP", "attach: tc"]);
    plan::cluster_ip(10).ports(80).into_iter().for_each(|frontend| drop(Client::tcp(&net.lan).ask(frontend)));
    assert_eq!(xdp_program(&net.gateway, "pods"), Some(theirs));
}

#[test]
fn missing_privileges_are_named() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    let mut command = net.gateway.command("setpriv");
    command
        .args(["--bounding-set=-all", "--inh-caps=-all"])
        .arg(built_program("dpd"))
        .arg("--config")
        .arg(dpd.config_path());
    assert_refused_cleanly(&net.gateway, command, &["CAP_NET_ADMIN"]);
}

#[test]
fn check_touches_nothing() {
    let net = Topology::new();
    let (dpd, before) = (unstarted(&net), Snapshot::of(&net.gateway));
    output_of(dpd.command().arg("--check"));
    before.assert_unchanged(&net.gateway);
    assert!(!dpd.state_dir().exists());

    dpd.write("services/broken.yaml", "kind: Service\nspec: [\n");
    let mut check = dpd.command();
    check.arg("--check");
    assert_refused_cleanly(&net.gateway, check, &["broken.yaml:"]);
}

#[test]
fn cleanup_leaves_the_host_as_it_was_found() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    // Things of the kinds that dpd also makes, which belong to others.
    net.gateway.sysctl("net/ipv4/ip_local_reserved_ports", "8000,50000-50010");
    net.gateway.run("tc qdisc add dev lan clsact");
    let mac = net.lan.mac("eth0").map(|byte| format!("{byte:02x}")).join(":");
    net.gateway.ip(&format!("neighbour replace {} dev lan lladdr {mac} nud permanent", plan::LAN.v4));
    let (mut dpd, before) = (unstarted(&net), Snapshot::of(&net.gateway));

    let endings: [fn(&mut Dpd); 2] = [Dpd::stop, Dpd::kill];
    for end in endings {
        dpd.start();
        dpd.restart();
        for host in [&net.lan, &net.pod, &net.gateway] {
            plan::cluster_ip(10).ports(80).into_iter().for_each(|frontend| drop(Client::tcp(host).ask(frontend)));
        }
        end(&mut dpd);
        let note = dpd.state_dir().join("not-ours");
        std::fs::write(&note, "").unwrap();
        dpd.cleanup();
        before.assert_unchanged(&net.gateway);
        let left: Vec<_> = dpd.state_dir().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(left, [note]);
    }
    dpd.cleanup();
}
