//! The state directory: who may use it, what it carries over, and what happens when it is damaged or full.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use causeway_lab::{Client, Dpd, Process, Service, Topology, http, plan};
use serde_json::json;

use super::{WEB, assert_answered, await_web, connections, started, unstarted, web, wrapped};
use crate::startup::assert_refused_cleanly;

#[test]
fn a_second_dpd_is_refused_and_disturbs_nothing() {
    let net = Topology::new();
    let (_servers, first) = (net.serve_backends(), started(&net));
    let mut open = connections(&net);
    assert_refused_cleanly(&net.gateway, first.command(), &["another dpd", "state directory"]);
    let mut cleanup = first.command();
    cleanup.arg("--cleanup");
    assert_refused_cleanly(&net.gateway, cleanup, &["another dpd"]);

    let mut config = first.config();
    config["stateDir"] = json!("/run/second");
    assert_refused_cleanly(&net.gateway, Dpd::new(&net.gateway, &config).command(), &["another dpd", "interfaces"]);
    assert_answered(&mut open);
    assert_eq!(first.ctl("status")["ready"], true);
}

#[test]
fn state_and_the_control_socket_are_for_their_owner_alone() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    let mut process = Process::spawn(wrapped(&net.gateway, &["sh", "-c", r#"umask 0; exec "$@""#, "sh"], &dpd));
    process.wait_until("is ready", |_| http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
    dpd.ctl("drain");
    let mode = |path: &std::path::Path| fs::metadata(path).map(|metadata| metadata.permissions().mode() & 0o777);
    assert_eq!(mode(&dpd.state_dir()).unwrap(), 0o700);
    let mut names = Vec::new();
    for entry in dpd.state_dir().read_dir().unwrap().map(Result::unwrap) {
        // A draft may be renamed under our feet.
        assert_eq!(mode(&entry.path()).unwrap_or(0o600), 0o600, "{:?}", entry.path());
        names.push(entry.file_name().into_string().unwrap());
    }
    for name in ["control.sock", "drain", "flows", "reserved-ports", "services"] {
        assert!(names.iter().any(|found| found == name), "{name} is not among {names:?}");
    }
}

#[test]
fn affinity_and_a_drain_outlast_kills_and_a_change_of_size() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let sticky = Service::new("web", WEB).spec("sessionAffinity", "ClientIP");
    let mut dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &sticky.clone().backends([plan::C]).objects());
    let assert_stuck = || {
        for host in [&net.lan, &net.pod, &net.gateway] {
            for client in Client::both(host) {
                WEB.ports(80).into_iter().for_each(|frontend| assert_eq!(client.ask(frontend).server, "c"));
            }
        }
    };
    assert_stuck();
    dpd.kill();
    dpd.set_manifests(&sticky.backends([plan::A, plan::B, plan::C]).objects());
    for max_flows in [16384, 50000] {
        let mut config = dpd.config();
        config["conntrack"]["maxFlows"] = json!(max_flows);
        dpd.set_config(&config);
        dpd.start();
        assert_eq!(dpd.ctl("status")["backends"], 12);
        assert_stuck();
        dpd.kill();
    }
    dpd.start();
    dpd.ctl("drain");
    dpd.kill();
    dpd.spawn();
    dpd.process().wait_for_log("in step with");
    assert_eq!(dpd.ctl("status")["draining"], true);
    assert_stuck();
}

#[test]
fn state_that_cannot_be_trusted_is_set_aside_with_its_reason() {
    // Offsets are those of runtime/src/state/header.rs.
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 4] = [
        ("truncated", |file| file.truncate(file.len() / 2 - 1)),
        ("corrupt", |file| file[70] ^= 1),
        ("another boot", |file| file[24] ^= 1),
        ("newer version", |file| file[8] += 1),
    ];
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    for (reason, damage) in damages {
        await_web(&net.lan, "a");
        dpd.kill();
        let paths = ["flows", "services"].map(|name| dpd.state_dir().join(name));
        let damaged = paths.each_ref().map(|path| {
            let mut content = fs::read(path).unwrap();
            damage(&mut content);
            fs::write(path, &content).unwrap();
            content
        });
        dpd.start();
        let (log, status) = (dpd.log(), dpd.ctl("status"));
        assert_eq!(status["flowsRestored"], 0);
        for (name, (path, content)) in ["flows:", "services:"].into_iter().zip(paths.iter().zip(damaged)) {
            let says_why = |text: &str| [name, reason, "set aside"].iter().all(|word| text.contains(word));
            assert!(log.lines().any(says_why), "nothing says that {name} {reason}");
            assert!(status["warnings"].as_array().unwrap().iter().any(|warning| says_why(&warning.to_string())));
            assert!(fs::read(path.with_extension("rejected")).unwrap() == content);
        }
    }
    await_web(&net.lan, "a");
}

/// `dpd` with a state directory of this size, in a mount namespace of its own.
fn on_tmpfs(net: &Topology, dpd: &Dpd, size: &str) -> std::process::Command {
    let script = format!(r#"mkdir -p /run/causeway; mount -t tmpfs -o size={size} state /run/causeway; exec "$@""#);
    wrapped(&net.gateway, &["sh", "-ec", &script, "sh"], dpd)
}

#[test]
fn a_state_filesystem_that_is_too_small_is_an_error_at_the_start() {
    let net = Topology::new();
    let mut dpd = unstarted(&net);
    // The last has room for IPv4 flows only.
    for (size, kernel_path) in [("64k", true), ("256k", false), ("1600k", false)] {
        let mut config = dpd.config();
        config["kernelPath"] = kernel_path.into();
        dpd.set_config(&config);
        assert_refused_cleanly(&net.gateway, on_tmpfs(&net, &dpd, size), &["no space", "conntrack.maxFlows"]);
    }
}

#[test]
fn a_state_filesystem_that_fills_up_later_stops_no_traffic() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), unstarted(&net));
    let mut process = Process::spawn(on_tmpfs(&net, &dpd, "3m"));
    process.wait_until("is ready", |_| http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
    let filler = format!("/proc/{}/root/run/causeway/filler", process.id());
    assert!(fs::write(&filler, vec![1; 3 << 20]).is_err());
    // A draft may have held a page meanwhile.
    std::thread::sleep(causeway_lab::SILENCE);
    assert!(fs::write(format!("{filler}-more"), vec![1; 1 << 20]).is_err());

    dpd.set_manifests(&web(&[plan::B]));
    await_web(&net.lan, "b");
    process.wait_for_log("No space left");
    // Enough flows to reach pages of the table that nothing has touched.
    WEB.ports(80).into_iter().for_each(|frontend| assert_eq!(Client::udp(&net.lan).survey(frontend, 150), "b"));
    assert!(http::is_ok(&net.gateway, Dpd::HEALTH, "/healthz"));
    assert!(process.terminate().success());
}

#[test]
fn starts_that_fail_leave_no_more_pins_than_the_first() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    let fail = || {
        assert!(!on_tmpfs(&net, &dpd, "64k").output().unwrap().status.success());
        net.gateway.pins().len()
    };
    assert_eq!([fail(), fail()], [fail(); 2]);
}
