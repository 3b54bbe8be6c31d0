//! Links between hosts. Offloads stay at the kernel's defaults.

use std::fs;
use std::net::IpAddr;

use crate::{Dual, Netns, eventually};

/// How to make a veth pair.
#[derive(Clone, Copy, Debug)]
pub struct Veth {
    pub queues: u32,
    pub mtu: u32,
}

impl Default for Veth {
    fn default() -> Self {
        Self { queues: 1, mtu: 1500 }
    }
}

impl Veth {
    /// Joins two hosts, naming each end, and returns once both ends carry traffic.
    #[track_caller]
    pub fn join(self, (near, near_name): (&Netns, &str), (far, far_name): (&Netns, &str)) {
        let options = format!("mtu {} numtxqueues {1} numrxqueues {1}", self.mtu, self.queues);
        near.ip(&format!(
            "link add {near_name} {options} type veth peer name {far_name} {options} netns {}\nlink set {near_name} up",
            far.path()
        ));
        far.ip(&format!("link set {far_name} up"));
        await_link(near, near_name);
        await_link(far, far_name);
    }

    /// [`join`](Self::join), with an address for each end.
    #[track_caller]
    pub fn connect(self, near: (&Netns, &str, Dual), far: (&Netns, &str, Dual)) {
        self.join((near.0, near.1), (far.0, far.1));
        near.0.add_address(near.1, near.2);
        far.0.add_address(far.1, far.2);
    }
}

/// Makes a bridge of existing interfaces.
#[track_caller]
pub fn bridge(host: &Netns, name: &str, ports: &[&str]) {
    let enslave: String = ports.iter().map(|port| format!("link set {port} master {name}\n")).collect();
    host.ip(&format!("link add {name} type bridge forward_delay 0 mcast_snooping 0\n{enslave}link set {name} up"));
    if !ports.is_empty() {
        await_link(host, name);
    }
}

/// Makes a vxlan interface called `name` in two hosts that already reach each other at the given addresses.
#[track_caller]
pub fn vxlan(name: &str, near: (&Netns, IpAddr), far: (&Netns, IpAddr)) {
    for ((host, local), (_, remote)) in [(near, far), (far, near)] {
        let headers = if local.is_ipv4() { 50 } else { 70 };
        host.ip(&format!(
            "link add {name} mtu {} type vxlan id 42 local {local} remote {remote} dstport 4789\nlink set {name} up",
            1500 - headers
        ));
        await_link(host, name);
    }
}

/// Waits for the link-local address, which is the last thing that a link gets as it comes up.
#[track_caller]
fn await_link(host: &Netns, name: &str) {
    // Asking makes the kernel notice the carrier now, instead of within a second.
    host.ip(&format!("link show dev {name}"));
    eventually(&format!("{name} in {} is up", host.name()), || {
        let table = host.enter(|| fs::read_to_string("/proc/thread-self/net/if_inet6")).expect("the kernel has IPv6");
        table.lines().any(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [address, _, _, _, flags, interface] => {
                let settled = u32::from_str_radix(flags, 16).is_ok_and(|flags| flags & libc::IFA_F_TENTATIVE == 0);
                interface == name && address.starts_with("fe80") && settled
            }
            _ => false,
        })
    });
}
