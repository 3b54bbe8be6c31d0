//! A state directory that an earlier `dpd` left is opened whole: its flows, its affinity and its Services.

use std::fs;
use std::path::Path;

use causeway_lab::{Client, Dpd, Dual, Netns, Process, Role, Service, Topology, http, plan};
use nix::time::{ClockId, clock_gettime};
use serde_json::json;

use super::{await_status, wrapped};
use crate::cluster;

/// Each release must open all of these, so none is ever made again.
const FIXTURES: [&str; 3] =
    ["runtime/src/state/fixtures/v1", "runtime/src/state/fixtures/v2", "runtime/src/state/fixtures/v3"];
/// Names a new folder to keep a state directory in, for a new format.
const SAVE_VARIABLE: &str = "CAUSEWAY_SAVE_STATE";
const FILES: [&str; 2] = ["flows", "services"];
/// Beside them: who answered each flow, and whom it saw.
const ANSWERS: &str = "answers.txt";
const BOOT_ID: std::ops::Range<usize> = 24..60;
const PLAIN: Dual = plan::cluster_ip(30);
const STICKY: Dual = plan::cluster_ip(31);

/// Starts `dpd` with a clock that says that the machine has been up this many seconds.
fn start_at(uptime: i64, net: &Topology, kubeconfig: &Path, kernel_path: bool) -> (Dpd, impl FnOnce(&Dpd) -> Process) {
    let mut config = Topology::config();
    (config["kubeconfig"], config["kernelPath"]) = (json!(kubeconfig), json!(kernel_path));
    config["conntrack"] = json!({"maxFlows": 512, "timeouts": {"udp": "1h", "udpExchange": "1h"}});
    let start = move |dpd: &Dpd| {
        let offset = format!("--monotonic={}", uptime - clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().tv_sec());
        let mut process = Process::spawn(wrapped(&net.gateway, &["unshare", "--time", &offset], dpd));
        process.wait_until("is ready", |_| http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
        process
    };
    (Dpd::new(&net.gateway, &config), start)
}

fn hosts(net: &Topology) -> [&Netns; 3] {
    [&net.lan, &net.pod, &net.gateway]
}

/// Uses the same six flows each time.
fn answers(net: &Topology) -> String {
    let ask = |host| PLAIN.ports(80).map(|frontend| Client::udp(host).source_port(4000).ask(frontend));
    hosts(net).into_iter().flat_map(ask).map(|answer| format!("{} {}\n", answer.server, answer.source)).collect()
}

#[track_caller]
fn assert_stuck_to_c(net: &Topology) {
    for host in hosts(net) {
        STICKY.ports(80).into_iter().for_each(|frontend| assert_eq!(Client::tcp(host).ask(frontend).server, "c"));
    }
}

/// Leaves flows and affinity with "c", in Services that have since gained "a" and "b".
fn save_state(to: &Path) {
    let (net, api) = (Topology::new(), cluster::api());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let services =
        [Service::new("stored", PLAIN), Service::new("stored-sticky", STICKY).spec("sessionAffinity", "ClientIP")];
    let objects =
        |backends: &[Dual]| services.clone().map(|service| service.backends(backends.to_vec()).objects()).concat();
    api.apply(&objects(&[plan::C]));
    // Only then are the records in the files.
    let (dpd, start) = start_at(1000, &net, access.kubeconfig(Role::NodeProxier), false);
    let mut process = start(&dpd);
    fs::create_dir_all(to).unwrap();
    fs::write(to.join(ANSWERS), answers(&net)).unwrap();
    assert_stuck_to_c(&net);
    api.apply(&objects(&[plan::A, plan::B, plan::C]));
    causeway_lab::eventually("the last slice has come", || {
        dpd.ctl("services default/stored-sticky").to_string().contains(&plan::A.v6.to_string())
    });
    assert!(process.terminate().success());
    FILES.iter().for_each(|name| _ = fs::copy(dpd.state_dir().join(name), to.join(name)).unwrap());
}

/// Opens saved state as though it were of this boot, with an API server that does not answer.
fn assert_opens(saved: &Path) {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let (dpd, start) = start_at(1600, &net, Path::new("kubeconfig"), Dpd::has_kernel_path());
    let kubeconfig = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
        "clusters": [{"name": "lab", "cluster": {"server": "http://127.0.0.1:6443"}}],
    });
    dpd.write("kubeconfig", &kubeconfig.to_string());
    fs::create_dir(dpd.state_dir()).unwrap();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for name in FILES {
        let mut content = fs::read(saved.join(name)).unwrap();
        content[BOOT_ID].copy_from_slice(boot_id.trim().as_bytes());
        fs::write(dpd.state_dir().join(name), content).unwrap();
    }
    let process = start(&dpd);
    assert!(!process.log().contains("set aside"));
    await_status(&dpd, "all flows are taken over", |status| status["flowsRestored"] == 12);
    assert_eq!(answers(&net), fs::read_to_string(saved.join(ANSWERS)).unwrap());
    // The programs have noted those packets by dpd's clock, which is not the machine's.
    let flows = dpd.ctl("flows --protocol udp");
    assert!(flows.as_array().unwrap().iter().all(|flow| flow["idleSeconds"].as_u64() < Some(120)), "{flows}");
    assert_eq!(
        (flows.as_array().unwrap().len(), dpd.ctl("stats")["kernel"]["packets"] != 0),
        (6, Dpd::has_kernel_path())
    );
    assert_stuck_to_c(&net);
    PLAIN.ports(80).into_iter().for_each(|frontend| assert_eq!(Client::tcp(&net.lan).survey(frontend, 60), "a,b,c"));
}

#[test]
fn the_state_of_every_released_format_opens() {
    FIXTURES.iter().for_each(|path| assert_opens(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path)));
}

#[test]
fn the_state_of_this_build_opens() {
    let scratch = causeway_lab::scratch_dir("state");
    let saved = std::env::var_os(SAVE_VARIABLE).map_or(scratch.path().into(), std::path::PathBuf::from);
    save_state(&saved);
    assert_opens(&saved);
}
