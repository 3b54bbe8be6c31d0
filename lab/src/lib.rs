//! Small networks on one machine, for Causeway's tests and benchmarks. Nothing here is a stable interface.
//!
//! | Need | Look at |
//! |---|---|
//! | A host, and commands or closures inside it | [`Netns`], [`Process`] |
//! | Links between hosts | [`Veth`], [`bridge`], [`vxlan`], [`OpenVpn`], [`WireGuard`], [`MemifCable`] |
//! | The standard network and its addresses | [`Topology`], [`plan`] |
//! | A network for two gateways | [`FleetTopology`], [`routers`] |
//! | A machine with a stock kernel and emulated NICs | [`Guest`] |
//! | The gateway under test, and its yardstick | [`Dpd`], [`KubeProxy`] |
//! | Kubernetes | [`ApiServer`], [`Service`], [`Endpoint`] |
//! | Traffic | [`Server`], [`Client`], [`Crowd`], [`Tap`], [`RawSocket`], [`Memif`] |
//! | Somebody else's BPF program, or fewer privileges | [`StubProgram`], [`capabilities`] |
//! | Random input for a parser | [`damage`] |
//! | Waiting | [`eventually`], [`wait_for`] |
//!
//! The lab needs root. It panics when something fails, as an assertion would, and prints the logs of its processes
//! as the panic unwinds. Everything ends with the value that owns it, or else with the test's process.
//!
//! ```no_run
//! use causeway_lab::{Client, Dpd, Family, Service, Topology, plan};
//!
//! let net = Topology::new();
//! let _servers = net.serve_backends();
//! let web = Service::new("web", plan::cluster_ip(10)).backends([plan::A]);
//! let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &web.objects());
//! for family in Family::BOTH {
//!     assert_eq!(Client::tcp(&net.lan).ask(plan::cluster_ip(10).port(family, 80)).server, "a");
//! }
//! ```

mod address;
mod bpffs;
pub mod capabilities;
pub mod damage;
mod dpd;
mod fleet;
mod guest;
pub mod http;
mod keys;
mod kube;
mod memif;
mod netns;
mod peer;
pub mod plan;
mod process;
pub mod routers;
mod scratch;
mod stub_program;
mod topology;
mod vpn;
mod wait;
mod wiring;

pub use address::{Dual, Family};
pub use dpd::Dpd;
pub use fleet::FleetTopology;
pub use guest::{Guest, Linux, Model, Nic};
pub use kube::{Access, ApiServer, Endpoint, KubeProxy, Role, Service, node};
pub use memif::{Memif, MemifCable};
pub use netns::Netns;
pub use peer::{Answer, Client, Conversation, Crowd, Outcome, Protocol, RawSocket, Server, Tap, sctp};
pub use process::{Process, built_program, output_of};
pub use scratch::scratch_dir;
pub use stub_program::StubProgram;
pub use topology::Topology;
pub use vpn::{OpenVpn, WireGuard};
pub use wait::{DEADLINE, SILENCE, eventually, wait_for, wait_up_to};
pub use wiring::{Veth, bridge, vxlan};
