//! The packets that are not ordinary: too big, in pieces, about other packets, or too many.

mod datagrams;
mod differential;
mod frames;
mod headers;
mod icmp;
mod overload;
mod path_mtu;
pub mod wire;

use std::net::{SocketAddr, UdpSocket};

use causeway_lab::{DEADLINE, Dpd, Dual, Netns, Service, Topology, plan};
use serde_json::{Value, json};

/// The ingress IP of a Service whose backend sees the gateway's address.
pub const WEB: Dual = plan::ingress_ip(1);
pub const WEB_CLUSTER_IP: Dual = plan::cluster_ip(10);
pub const NODE_PORT: u16 = 30080;
/// The ingress IP of a Service whose backend sees the client's address.
pub const KEPT: Dual = plan::ingress_ip(2);
pub const KEPT_CLUSTER_IP: Dual = plan::cluster_ip(11);

/// The Services at [`WEB`] and [`KEPT`].
pub fn services(backend: Dual) -> Vec<Value> {
    let web = Service::new("web", WEB_CLUSTER_IP).load_balancer([WEB]).node_port(NODE_PORT);
    let kept = Service::new("kept", KEPT_CLUSTER_IP).load_balancer([KEPT]).annotate("causeway/forwarding", "nat");
    [web, kept].into_iter().flat_map(|service| service.backends([backend]).objects()).collect()
}

/// The standard config, with pods masqueraded on their way to the internet.
pub fn config() -> Value {
    let mut config = Topology::config();
    config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]);
    config
}

/// A gateway whose two Services lead to backend "a".
pub fn gateway(net: &Topology) -> Dpd {
    Dpd::with_manifests(&net.gateway, config(), &services(plan::A))
}

/// A socket whose reads wait for the deadline.
pub fn udp_socket(host: &Netns, address: SocketAddr) -> UdpSocket {
    let socket = causeway_lab::wait_for("the address can be bound", || host.enter(|| UdpSocket::bind(address)).ok());
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; 1 << 16];
    match socket.recv_from(&mut buffer) {
        Ok((length, from)) => (buffer[..length].to_vec(), from),
        Err(error) => panic!("nothing reached {:?}: {error}", socket.local_addr()),
    }
}

/// One of the totals of `dpctl stats`, by its JSON pointer.
pub fn count(dpd: &Dpd, pointer: &str) -> u64 {
    dpd.ctl("stats").pointer(pointer).and_then(Value::as_u64).unwrap_or(0)
}

/// Stops every thread of `dpd` while `work` runs.
pub fn while_frozen(dpd: &mut Dpd, work: impl FnOnce()) {
    dpd.process().signal(libc::SIGSTOP);
    let threads = format!("/proc/{}/task", dpd.process().id());
    causeway_lab::eventually("dpd has stopped", || {
        let state = |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("status"));
        std::fs::read_dir(&threads).unwrap().flatten().flat_map(state).all(|status| status.contains("(stopped)"))
    });
    work();
    dpd.process().signal(libc::SIGCONT);
}
