//! The capabilities that docs/operations.md lists are enough for an ordinary user, and each is needed.

use std::process::Command;

use causeway_lab::{Client, Dpd, Process, Topology, http, output_of, plan};

use super::{assert_answered, connections, unstarted, wrapped};
use crate::kernel_state::Snapshot;
use crate::startup::assert_refused_cleanly;

const CAPABILITIES: [&str; 5] = ["net_admin", "net_raw", "ipc_lock", "bpf", "perfmon"];
const NOBODY: u32 = 65534;

fn as_nobody(net: &Topology, dpd: &Dpd, without: &str) -> Command {
    std::fs::create_dir_all(dpd.state_dir()).unwrap();
    for dir in [&dpd.state_dir(), net.gateway.data_dir()] {
        std::os::unix::fs::chown(dir, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let kept: String = CAPABILITIES.iter().filter(|&&name| name != without).map(|name| format!(",+{name}")).collect();
    let line = format!(
        "prlimit --memlock=65536 setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups --no-new-privs \
         --bounding-set=-all{kept} --inh-caps=-all{kept} --ambient-caps=-all{kept}"
    );
    wrapped(&net.gateway, &line.split_whitespace().collect::<Vec<_>>(), dpd)
}

#[test]
fn an_ordinary_user_with_five_capabilities_can_run_restart_and_clean_up() {
    let net = Topology::new();
    let (_servers, dpd, before) = (net.serve_backends(), unstarted(&net), Snapshot::of(&net.gateway));
    let start = || {
        let mut process = Process::spawn(as_nobody(&net, &dpd, ""));
        process.wait_until("is ready", |_| http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
        process
    };
    let mut process = start();
    let mut open = connections(&net);
    process.kill();
    process = start();
    assert_answered(&mut open);
    assert_eq!(dpd.ctl("status")["warnings"], serde_json::json!([]));
    assert!(process.terminate().success());
    output_of(as_nobody(&net, &dpd, "").arg("--cleanup"));
    before.assert_unchanged(&net.gateway);
}

#[test]
fn each_missing_capability_is_named() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    for name in CAPABILITIES {
        assert_refused_cleanly(&net.gateway, as_nobody(&net, &dpd, name), &[&format!("CAP_{}", name.to_uppercase())]);
    }
}

#[test]
fn with_the_ports_reserved_beforehand_it_needs_no_writable_sysctl() {
    let net = Topology::new();
    net.gateway.sysctl("net/ipv4/ip_local_reserved_ports", "49152-65535");
    let (_servers, mut dpd) = (net.serve_backends(), crate::startup::unstarted(&net));
    dpd.spawn_through(r#"mount -o bind,ro /proc/sys /proc/sys; exec "$@""#);
    dpd.wait_ready();
    plan::cluster_ip(10).ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "a"));
}
