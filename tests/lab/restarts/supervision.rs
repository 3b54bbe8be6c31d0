//! What a supervisor is told: readiness, the watchdog, and health while a worker is stuck.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::net::UnixDatagram;

use causeway_lab::{Client, DEADLINE, Dpd, Process, SILENCE, Topology, eventually, http};
use nix::errno::Errno;

use super::{WEB, await_status, unstarted};

/// The supervisor's end of `sd_notify`.
struct Supervisor(UnixDatagram);

impl Supervisor {
    fn start(net: &Topology, dpd: &Dpd) -> (Self, Process) {
        let socket = UnixDatagram::bind(net.gateway.run_dir().join("notify")).unwrap();
        let mut command = dpd.command();
        command.env("NOTIFY_SOCKET", "/run/notify");
        (Self(socket), Process::spawn(command))
    }

    fn next(&self, patience: std::time::Duration) -> Option<String> {
        let mut buffer = [0; 256];
        self.0.set_read_timeout(Some(patience)).unwrap();
        self.0.recv(&mut buffer).ok().map(|length| String::from_utf8_lossy(&buffer[..length]).into_owned())
    }

    #[track_caller]
    fn expect(&self, line: &str) {
        eventually(line, || self.next(DEADLINE).expect("a notification").lines().any(|told| told == line));
    }
}

/// One thread of our own `dpd`, held as a debugger would hold it. The others run on.
struct Held(libc::pid_t);

impl Held {
    fn thread(process: &Process, name: &str) -> Self {
        let mut threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().map(Result::unwrap);
        let found =
            threads.find(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim() == name));
        let held = Self(found.expect("the thread exists").file_name().to_str().unwrap().parse().unwrap());
        // SAFETY: none of the calls is given a pointer but null.
        unsafe {
            Errno::result(libc::ptrace(libc::PTRACE_SEIZE, held.0, 0usize, 0usize)).unwrap();
            Errno::result(libc::ptrace(libc::PTRACE_INTERRUPT, held.0, 0usize, 0usize)).unwrap();
            Errno::result(libc::waitpid(held.0, std::ptr::null_mut(), libc::__WALL)).unwrap();
        }
        held
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the call is given no pointer but null.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn ready_is_said_only_once_traffic_flows_and_stopping_at_the_end() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), unstarted(&net));
    let (supervisor, mut process) = Supervisor::start(&net, &dpd);
    supervisor.expect("READY=1");
    assert_eq!(Client::udp(&net.lan).ask(WEB.ports(80)[0]).server, "a");
    supervisor.expect("WATCHDOG=1");
    process.signal(libc::SIGTERM);
    supervisor.expect("STOPPING=1");
    assert!(process.wait().success());
}

#[test]
fn a_stuck_worker_fails_health_and_starves_the_watchdog() {
    let net = Topology::new();
    let dpd = unstarted(&net);
    let (supervisor, process) = Supervisor::start(&net, &dpd);
    supervisor.expect("READY=1");
    let passes = |path: &&str| http::get(&net.gateway, Dpd::HEALTH, path).unwrap().status == 200;
    let passing = || ["/livez", "/healthz", "/readyz"].into_iter().filter(passes).count();

    let held = Held::thread(&process, "worker-0");
    eventually("the watchdog is no longer fed", || supervisor.next(4 * SILENCE).is_none());
    await_status(&dpd, "the fault is named", |status| status["faults"].to_string().contains("worker 0 is stuck"));
    assert_eq!(passing(), 0);
    while supervisor.next(SILENCE / 10).is_some() {}
    assert_eq!(supervisor.next(2 * SILENCE), None);

    drop(held);
    supervisor.expect("WATCHDOG=1");
    eventually("health returns", || passing() == 3);
}

#[test]
fn a_first_start_with_the_api_server_away_does_not_keep_the_supervisor_waiting() {
    let (net, mut config) = (Topology::new(), Topology::config());
    let access = crate::cluster::api().access(&net.gateway);
    access.cut();
    config["kubeconfig"] = serde_json::json!(access.kubeconfig(causeway_lab::Role::NodeProxier));
    let dpd = Dpd::new(&net.gateway, &config);
    let (supervisor, _process) = Supervisor::start(&net, &dpd);
    supervisor.expect("READY=1");
    assert!(!http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
    access.restore();
    eventually("dpd is ready", || http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
}
