//! A gateway with a client on one side and every pod on the other.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use causeway_lab::{Access, ApiServer, Dpd, KubeProxy, Role, Topology, plan};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use serde_json::json;

use crate::cluster::PODS;

/// The size of the frames that `dpctl stats` counts.
const FRAME_KIB: f64 = 2.0;
/// Probing costs CPU time, so it slows as the wait grows: it adds at most one part in this many.
const PRECISION: u32 = 50;

pub struct Gateway {
    pub net: Topology,
    listener: TcpListener,
    access: Access,
}

impl Gateway {
    pub fn new(api: &ApiServer) -> Self {
        let net = Topology::new();
        net.gateway.route([PODS], plan::A);
        net.pods.ip(&format!("route add local {PODS} dev lo"));
        let listener = net.pods.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, plan::BACKEND_PORT)));
        Self { listener: listener.expect("the port is free"), access: api.access(&net.gateway), net }
    }

    pub fn spawn_dpd(&self) -> Dpd {
        let mut config = Topology::config();
        config["clusterCIDRs"] = json!([PODS, plan::CLUSTER_CIDRS[0]]);
        config["serviceCIDRs"] = json!([plan::SERVICE_CIDRS[0]]);
        config["conntrack"] = json!({});
        config["kubeconfig"] = json!(self.access.kubeconfig(Role::NodeProxier));
        let mut dpd = Dpd::new(&self.net.gateway, &config);
        dpd.spawn();
        dpd
    }

    pub fn spawn_kube_proxy(&self) -> KubeProxy {
        let kubeconfig = self.access.kubeconfig(Role::NodeProxier);
        KubeProxy::spawn(&self.net.gateway, kubeconfig, plan::NODE, &[&format!("--cluster-cidr={PODS}")])
    }

    /// The client's and the pod's end of a new connection.
    pub fn connect(&self, to: SocketAddr, patience: Duration) -> Option<(TcpStream, TcpStream)> {
        let client = self.net.lan.enter(|| TcpStream::connect_timeout(&to, patience)).ok()?;
        // A reset leaves no socket waiting, so the client's ports last.
        setsockopt(&client, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).expect("a socket");
        Some((client, self.listener.accept().expect("the connection arrives").0))
    }

    /// The pod that a new connection reaches.
    pub fn pod_behind(&self, to: SocketAddr, patience: Duration) -> Option<IpAddr> {
        Some(self.connect(to, patience)?.1.local_addr().ok()?.ip())
    }

    /// How long after `since` a new connection first reaches a `wanted` pod; `None` if that takes beyond `limit`.
    pub fn time_until(
        &self,
        to: SocketAddr,
        wanted: impl Fn(IpAddr) -> bool,
        since: Instant,
        limit: Duration,
    ) -> Option<Duration> {
        while since.elapsed() < limit {
            let pause = (since.elapsed() / PRECISION).max(Duration::from_micros(200));
            let next = Instant::now() + pause;
            if self.pod_behind(to, pause.max(Duration::from_millis(10))).is_some_and(&wanted) {
                return Some(since.elapsed());
            }
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        None
    }
}

/// kube-proxy's `nft` would otherwise go on for minutes without it, and spoil whatever is measured next.
pub fn kill_children(process: u32) {
    let parent = format!("\nPPid:\t{process}\n");
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && std::fs::read_to_string(entry.path().join("status")).is_ok_and(|status| status.contains(&parent))
        {
            kill(Pid::from_raw(id), Signal::SIGKILL).ok();
        }
    }
}

fn kibibytes(line: &str, field: &str) -> Option<f64> {
    line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()
}

/// A process's resident MiB: now, and at their highest.
pub fn resident(process: u32) -> [f64; 2] {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).expect("the process runs");
    ["VmRSS:", "VmHWM:"].map(|field| status.lines().find_map(|line| kibibytes(line, field)).expect("a size") / 1024.0)
}

/// The resident MiB of dpd's flow table, which is its state file and a BPF map, and of its frames.
pub fn fixed_memory(dpd: &mut Dpd) -> f64 {
    let maps = std::fs::read_to_string(format!("/proc/{}/smaps", dpd.process().id())).expect("dpd runs");
    let (mut is_table, mut table) = (false, 0.0);
    for line in maps.lines() {
        if line.split(' ').next().is_some_and(|first| !first.ends_with(':')) {
            is_table = line.contains("/causeway/flows") || line.ends_with("bpf-map");
        }
        table += kibibytes(line, "Rss:").filter(|_| is_table).unwrap_or(0.0);
    }
    let frames = dpd.ctl("stats")["totalFrames"].as_f64().expect("a count of frames");
    (table + frames * FRAME_KIB) / 1024.0
}
