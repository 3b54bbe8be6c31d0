//! Everything that the control plane asks of the kernel, or puts into it.
//!
//! | Reads | Writes |
//! |---|---|
//! | `links`, `routes`, `neighbours`: the network | `hooks`, `filters`, `own_programs`: our XDP and tc programs |
//! | `monitor`: when any of it changes | `host_port`, `own_routes`: the veth pair and what is routed into it |
//! | `sockets`: the host's own ports | `reserved_ports`, `resets`: the SNAT ports, kept from the kernel |
//! | `policy`, `requirements`: what would stop us | `export`: the routes that BIRD announces |
//! | `xdp_choice`: which links are to have XDP | `closed`: the last frontends, from the boot until a start |
//!
//! `netlink`, `nftables` and `ethtool` carry the requests. Calls are synchronous, and none needs `CAP_SYS_ADMIN`. Nothing
//! reads `/sys`, which shows the network namespace of whoever mounted it. Links are named by their interface index.

mod closed;
mod error;
mod ethtool;
mod export;
mod filters;
mod hooks;
mod host_port;
mod links;
mod monitor;
mod neighbours;
mod netlink;
mod nftables;
mod own_programs;
mod own_routes;
mod policy;
mod requirements;
mod reserved_ports;
mod resets;
mod routes;
mod sockets;
pub mod sysctl;
mod xdp_choice;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use causeway_runtime::pins::{Pinned, Pins};

use causeway_dataplane::spec::{LinkSpec, NetworkSpec};
use causeway_runtime::features;
use netlink_sys::protocols::{NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_XFRM};
use parking_lot::Mutex;

pub use closed::Frontends;
pub use error::{KernelError, Refusal};
pub use hooks::{Program, Programs};
pub use host_port::{HostPort, KERNEL_END, KERNEL_END_MAC, MAX_QUEUES, WORKER_END, WORKER_END_MAC, is_own_link};
pub use links::{AttachedXdp, LinkDetails};
pub use monitor::{Changes, Monitor};
pub use requirements::{check_capabilities, check_kernel, check_requirements};
pub use sockets::HostSocket;
pub use xdp_choice::NoXdp;

pub(crate) use monitor::register;

use error::{Context, Result};
use netlink::Netlink;
use own_programs::OwnPrograms;

/// The network namespace of the thread that opened it, which is also where it must be used.
pub struct Kernel {
    route: Netlink,
    diag: Netlink,
    /// Absent on a kernel built without IPsec.
    xfrm: Option<Netlink>,
    has_tcx: bool,
    own: Mutex<OwnPrograms>,
    /// The ports that this process last reserved.
    reserved: Mutex<reserved_ports::Ports>,
    nftables: Mutex<nftables::Nftables>,
    resets: Mutex<resets::Resets>,
    /// Made when the first route is exported.
    export: Mutex<Option<export::Export>>,
}

/// The host's network, with what the dataplane has no need to know about each link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostNetwork {
    /// Its links are sorted by index.
    pub spec: NetworkSpec,
    /// By interface index, for each of `spec.links`.
    pub details: BTreeMap<u32, LinkDetails>,
    pub has_tcx: bool,
    pub has_multi_buffer_sockets: bool,
}

impl HostNetwork {
    pub fn link(&self, index: u32) -> Option<&LinkSpec> {
        self.spec.links.get(self.spec.links.binary_search_by_key(&index, |link| link.index).ok()?)
    }

    pub fn link_named(&self, name: &str) -> Option<&LinkSpec> {
        self.spec.links.iter().find(|link| link.name == name)
    }
}

impl Kernel {
    /// Needs no privilege, and changes nothing.
    pub fn open() -> Result<Self> {
        let open = || -> io::Result<Self> {
            let xfrm = match Netlink::open(NETLINK_XFRM) {
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
                other => Some(other?),
            };
            let (route, diag) = (Netlink::open(NETLINK_ROUTE)?, Netlink::open(NETLINK_SOCK_DIAG)?);
            let has_tcx = features::has_tcx();
            let (own, reserved, nftables, resets, export) = Default::default();
            Ok(Self { route, diag, xfrm, has_tcx, own, reserved, nftables, resets, export })
        };
        let kernel = open().context(|| "open a netlink socket")?;
        kernel.recall_programs()?;
        Ok(kernel)
    }

    /// Attaches classic filters, as on a kernel without tcx.
    pub fn without_tcx(self) -> Self {
        Self { has_tcx: false, ..self }
    }

    /// Reads links, addresses, routes and neighbours. Open a [`Monitor`] first, so that no change is missed.
    pub fn network(&self) -> Result<HostNetwork> {
        let has_multi_buffer_sockets = features::has_multi_buffer_sockets();
        let mut network = HostNetwork { has_tcx: self.has_tcx, has_multi_buffer_sockets, ..HostNetwork::default() };
        self.refresh_links(&mut network)?;
        self.refresh_neighbours(&mut network)?;
        Ok(network)
    }

    /// Reads links, addresses and routes again, and says whether they differ. A failure leaves `network` as it was.
    pub fn refresh_links(&self, network: &mut HostNetwork) -> Result<bool> {
        let (links, details) = self.links_with_addresses()?;
        let (routes, local_ranges, spec) = (self.best_routes()?, self.local_ranges()?, &mut network.spec);
        let changed = (&links, &routes, &local_ranges) != (&spec.links, &spec.routes, &spec.local_ranges)
            || details != network.details;
        (spec.links, spec.routes, spec.local_ranges, network.details) = (links, routes, local_ranges, details);
        Ok(changed)
    }

    /// Reads neighbours again, and says whether any address or MAC differs.
    pub fn refresh_neighbours(&self, network: &mut HostNetwork) -> Result<bool> {
        let neighbours = self.resolved_neighbours()?;
        let changed = neighbours != network.spec.neighbours;
        network.spec.neighbours = neighbours;
        Ok(changed)
    }

    /// Removes all that a start adds, and nothing else. A failure does not stop the later steps; the first is returned.
    ///
    /// Every route of ours, in whichever table, leads into a link of ours and goes with it.
    pub fn cleanup(&self, state_dir: &Path) -> Result<()> {
        self.pin_programs_for(state_dir);
        let mut steps = match self.hooked_links() {
            Ok(links) => links.into_iter().map(|link| self.detach(link)).collect(),
            Err(error) => vec![Err(error)],
        };
        steps.push(self.keep_programs(BTreeSet::new()));
        Pins::of(state_dir).retain(Pinned::Map, |_| false);
        self.stop_exporting();
        steps.push(self.allow_resets());
        steps.push(self.remove_host_port());
        steps.push(self.release_ports(state_dir));
        steps.into_iter().collect()
    }
}
