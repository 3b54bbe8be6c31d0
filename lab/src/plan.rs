//! The addresses of the standard [`Topology`](crate::Topology). Every link is a /24 and a /64.

use crate::Dual;

const WAN_NET: [u16; 4] = [0x2001, 0xdb8, 0x113, 0];
const LAN_NET: [u16; 4] = [0xfd00, 0x50, 0, 0];
const PODS_NET: [u16; 4] = [0xfd00, 0x42, 0, 0];
const POD_NET: [u16; 4] = [0xfd00, 0x42, 0, 1];

/// The gateway on `wan`.
pub const GATEWAY_WAN: Dual = Dual::new([203, 0, 113, 1], WAN_NET, 1);
/// The gateway's default router, and the source that `internet` picks by itself.
pub const INTERNET: Dual = Dual::new([203, 0, 113, 9], WAN_NET, 9);
/// A further address of `internet`, for source ranges to admit.
pub const OFFICE: Dual = Dual::new([198, 51, 100, 7], [0x2001, 0xdb8, 0x100, 0], 7);
/// A further address of `internet`, for source ranges to refuse.
pub const STRANGER: Dual = Dual::new([198, 18, 0, 7], [0x2001, 0xdb8, 0x18, 0], 7);

/// The gateway on `lan`, and its Node's InternalIP.
pub const GATEWAY_LAN: Dual = Dual::new([192, 168, 50, 1], LAN_NET, 1);
/// The machine on the LAN.
pub const LAN: Dual = Dual::new([192, 168, 50, 10], LAN_NET, 0x10);

/// The gateway on `pods`.
pub const GATEWAY_PODS: Dual = Dual::new([10, 42, 0, 1], PODS_NET, 1);
/// Backend "a", in `pods`.
pub const A: Dual = Dual::new([10, 42, 0, 11], PODS_NET, 0x11);
/// Backend "b", in `pods`.
pub const B: Dual = Dual::new([10, 42, 0, 12], PODS_NET, 0x12);
/// Backend "c", in `pods`.
pub const C: Dual = Dual::new([10, 42, 0, 13], PODS_NET, 0x13);
/// Where backends listen, for TCP and UDP.
pub const BACKEND_PORT: u16 = 8080;

/// The gateway on `pod0`.
pub const GATEWAY_POD: Dual = Dual::new([10, 42, 1, 1], POD_NET, 1);
/// A pod on the gateway, with a veth of its own.
pub const POD: Dual = Dual::new([10, 42, 1, 2], POD_NET, 2);

pub const CLUSTER_CIDRS: [&str; 2] = ["10.42.0.0/16", "fd00:42::/56"];
pub const SERVICE_CIDRS: [&str; 2] = ["10.43.0.0/16", "fd00:43::/112"];
/// Holds every [`ingress_ip`].
pub const INGRESS_CIDRS: [&str; 2] = ["192.0.2.0/24", "2001:db8:2::/64"];

/// The name of the gateway's Node.
pub const NODE: &str = "gateway";

/// The `n`th address of the service range. The first is the `kubernetes` Service's.
pub const fn cluster_ip(n: u16) -> Dual {
    let [high, low] = n.to_be_bytes();
    Dual::new([10, 43, high, low], [0xfd00, 0x43, 0, 0], n)
}

/// An address on no link, for ingress and external IPs.
pub const fn ingress_ip(n: u8) -> Dual {
    Dual::new([192, 0, 2, n], [0x2001, 0xdb8, 2, 0], n as u16)
}
