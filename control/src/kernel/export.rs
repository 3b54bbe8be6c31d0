//! Keeps frontends as routes in a table of their own, for BIRD to announce.
//!
//! The routes lead into a tun device that carries nothing, and lasts only while its descriptor is open. However the
//! process ends, the kernel deletes the device and its routes, and the gateway stops attracting traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use causeway_dataplane::spec::Scheme;
use netlink_packet_route::link::LinkFlags;

use super::Kernel;
use super::error::{Context, KernelError, Result};
use super::ethtool::interface_request;
use super::links::Link;
use super::netlink::text;
use super::own_routes::OwnRoute;

/// The kernel appends a free number, since a killed predecessor's device may not have gone yet.
pub(super) const LINK_PREFIX: &str = "causeway-bgp";
const TUN_DEVICE: &str = "/dev/net/tun";
/// What `deploy/bird.conf` reads as `krt_metric`.
const PUBLIC_METRIC: u32 = 100;
const INTERNAL_METRIC: u32 = 200;

pub(super) struct Export {
    _tun: File,
    link: u32,
    table: u32,
}

impl Kernel {
    /// Makes `frontends` our only routes in `table`, and says whether that took any change. An empty list withdraws all.
    ///
    /// An address that is listed with both schemes is public: some Service on it must be reachable from outside.
    pub fn set_export_routes(&self, table: u32, frontends: &[(IpAddr, Scheme)]) -> Result<bool> {
        if matches!(u8::try_from(table), Ok(libc::RT_TABLE_UNSPEC | libc::RT_TABLE_DEFAULT..)) {
            return Err(KernelError::ReservedTable { table });
        }
        let mut export = self.export.lock();
        let mut changed = export.take_if(|export| export.table != table).is_some();
        let link = match export.as_ref().map(|export| self.link(export.link)) {
            Some(Ok(link)) => link,
            Some(Err(error)) if !error.is_link_gone() => return Err(error),
            _ if frontends.is_empty() => return Ok(changed),
            _ => {
                let (tun, link) = self.create_tun()?;
                *export = Some(Export { _tun: tun, link: link.spec.index, table });
                link
            }
        };
        if !link.flags.contains(LinkFlags::Up) {
            self.bring_up(&link, link.spec.mtu).context(|| format!("bring up {}", link.spec.name))?;
        }

        let mut metrics = BTreeMap::new();
        for &(address, scheme) in frontends {
            let metric = metrics.entry(address).or_insert(INTERNAL_METRIC);
            if scheme == Scheme::InternetFacing {
                *metric = PUBLIC_METRIC;
            }
        }
        let link = link.spec.index;
        let route =
            |(address, metric): (IpAddr, u32)| OwnRoute { table, destination: address.into(), link, metric, mtu: None };
        let wanted: BTreeSet<_> = metrics.into_iter().map(route).collect();
        let present: BTreeSet<_> =
            self.routes(table)?.iter().filter_map(|route| OwnRoute::recognise(route, table, link)).collect();
        // Adding first means that an address which changes its scheme is never missing in between.
        for route in wanted.difference(&present) {
            changed |= self.add_route(route)?;
        }
        for route in present.difference(&wanted) {
            self.remove_route(route)?;
            changed = true;
        }
        Ok(changed)
    }

    /// Withdraws every exported route, in whichever table, by deleting their device.
    pub fn stop_exporting(&self) {
        self.export.lock().take();
    }

    #[allow(unsafe_code)]
    fn create_tun(&self) -> Result<(File, Link)> {
        let tun = File::options().read(true).write(true).open(TUN_DEVICE).map_err(|cause| KernelError::File {
            action: "open",
            path: TUN_DEVICE.into(),
            cause,
            remedy: "exporting routes needs it: load the tun module, and let the process use the device".into(),
        })?;
        let mut request = interface_request(&format!("{LINK_PREFIX}%d"));
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        let action = || "create the device for exported routes";
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, and `request` is one that outlives the call.
        if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
            return Err(io::Error::last_os_error()).context(action);
        }
        let link = self.link_named(&text(&request.ifr_name.map(|letter| letter as u8)))?;
        Ok((tun, link.ok_or(io::Error::from_raw_os_error(libc::ENODEV)).context(action)?))
    }
}
