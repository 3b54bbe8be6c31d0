//! Makes and repairs the host port: the veth pair that carries packets between the kernel and the workers.
//!
//! | Hook | Catches | Our reply goes |
//! |---|---|---|
//! | tc ingress of each interface | Tunnels, bridges and `attach: tc`; fragments, ICMP and IP options everywhere | Out of the interface |
//! | tc ingress of a bridge's ports | Only what goes to a frontend, before `br_netfilter` can translate it | Out of the bridge |
//! | tc egress of each interface | The host's traffic, and egress rules, after the firewall has seen them | Into the kernel, on that interface |
//! | tc egress of `lo` | The host's traffic to its own frontends | Out of `lo` |
//! | A route for the service range | The host's traffic to ClusterIPs, even with no default route | Into the kernel |

use std::net::Ipv4Addr;
use std::time::Duration;
use std::{io, thread};

use causeway_dataplane::spec::Mac;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
    LinkMessage,
};

use super::error::{Context, KernelError, Refusal, Result, tolerate};
use super::ethtool::Channels;
use super::links::{Link, link_message};
use super::netlink::Request;
use super::{KERNEL_END, Kernel, WORKER_END, sysctl};

/// Both the source and the destination of a frame that the kernel routes into the host port.
///
/// The MACs are given at creation because udev replaces random ones a moment later.
pub const KERNEL_END_MAC: Mac = [0x02, 0xca, 0x05, 0xe0, 0, 0];
pub const WORKER_END_MAC: Mac = [0x02, 0xca, 0x05, 0xe0, 0, 1];
/// A veth's most queues are fixed when it is made, and a restart may ask for more than the last run did.
pub const MAX_QUEUES: u32 = 64;
/// The pipeline enforces the real links' MTUs, so the host port must never be the narrower one.
const MTU: u32 = 65535;
/// On a link with no address, even a loose `rp_filter` is strict.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 202, 5, 1);
const QUEUE_RELEASE_WAIT: Duration = Duration::from_millis(10);
const QUEUE_RELEASE_ATTEMPTS: u32 = 200;

/// The interface indexes of the pair's ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostPort {
    pub kernel_end: u32,
    pub worker_end: u32,
}

pub(super) fn is_host_port(link: &Link) -> bool {
    [KERNEL_END, WORKER_END].contains(&link.spec.name.as_str()) && link.details.kind.as_deref() == Some("veth")
}

impl Kernel {
    /// Makes the pair, or adopts it and puts right what differs. When nothing does, nothing is announced.
    pub fn ensure_host_port(&self, queues: u32) -> Result<HostPort> {
        if !(1..=MAX_QUEUES).contains(&queues) {
            return Err(KernelError::QueueCount { wanted: queues, most: MAX_QUEUES });
        }
        let ends = match self.host_port_ends()? {
            Some(ends) => ends,
            None => {
                self.route.change(create_pair()).context(|| "create the host port's veth pair")?;
                self.record_programs()?;
                self.host_port_ends()?
                    .ok_or(io::Error::from_raw_os_error(libc::ENODEV))
                    .context(|| "find the host port")?
            }
        };
        self.set_queues(queues).context(|| format!("give the host port {queues} queues"))?;
        // The workers take whole packets with finished checksums.
        let unwanted = |name: &str| ["tx-checksum", "segmentation", "tx-gso"].iter().any(|part| name.contains(part));
        self.turn_off_offloads(KERNEL_END, unwanted).context(|| format!("turn off the offloads of {KERNEL_END}"))?;
        for end in &ends {
            if end.spec.mtu != MTU || !end.flags.contains(LinkFlags::Up | LinkFlags::Noarp) {
                self.bring_up(end, MTU).context(|| format!("bring up {}", end.spec.name))?;
            }
        }
        self.let_route(ends[0].spec.index).context(|| format!("let {KERNEL_END} route"))?;
        Ok(HostPort { kernel_end: ends[0].spec.index, worker_end: ends[1].spec.index })
    }

    /// Lets the kernel route what the workers give it, whose source may be the host's own or lie behind an IPsec tunnel.
    fn let_route(&self, link: u32) -> Result<(), Refusal> {
        // The greater of a link's `rp_filter` and that of `all` counts, and loose is the greatest.
        let is_filtered = sysctl::read("net/ipv4/conf/all/rp_filter").is_ok_and(|value| value != "0");
        let settings = [
            ("ipv4", "rp_filter", if is_filtered { "2" } else { "0" }),
            ("ipv4", "accept_local", "1"),
            ("ipv4", "forwarding", "1"),
            ("ipv4", "disable_policy", "1"),
            ("ipv6", "disable_policy", "1"),
        ];
        for (family, name, value) in settings {
            let path = format!("net/{family}/conf/{KERNEL_END}/{name}");
            if sysctl::read(&path).is_ok_and(|found| found != value) {
                // Most hosts have no flow that needs these, and a container may be unable to write them.
                tolerate(sysctl::write(&path, value).map_err(Refusal::from), &[libc::EROFS, libc::EACCES])?;
            }
        }
        let mut message = AddressMessage::default();
        (message.header.family, message.header.prefix_len, message.header.index) = (AddressFamily::Inet, 32, link);
        (message.header.scope, message.attributes) =
            (AddressScope::Host, vec![AddressAttribute::Local(ADDRESS.into())]);
        tolerate(
            self.route.change(Request::new(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_EXCL, &message)),
            &[libc::EEXIST],
        )
    }

    /// Whether a `dpd` has run since the boot, and has not been cleaned up after.
    pub fn has_host_port(&self) -> Result<bool> {
        Ok(self.link_named(KERNEL_END)?.is_some())
    }

    pub(super) fn remove_host_port(&self) -> Result<()> {
        let [end, _] = match self.host_port_ends() {
            Ok(None) | Err(KernelError::NameTaken { .. }) => return Ok(()),
            Ok(Some(ends)) => ends,
            Err(error) => return Err(error),
        };
        self.remove_link(&end.spec)
    }

    /// Brings up a link of ours with no address and no neighbour discovery, but able to carry IPv6 routes.
    pub(super) fn bring_up(&self, link: &Link, mtu: u32) -> Result<(), Refusal> {
        let set = |message: &LinkMessage| self.route.change(Request::new(libc::RTM_SETLINK, 0, message));
        // The kernel applies a message's flags before its IPv6 settings, so these need a message of their own.
        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        let quiet = link_message(link.spec.index, vec![LinkAttribute::AfSpecUnspec(vec![no_address])]);
        tolerate(set(&quiet), &[libc::EAFNOSUPPORT])?;
        // Where this is needed and fails, adding an IPv6 route says so.
        let disabled = format!("net/ipv6/conf/{}/disable_ipv6", link.spec.name);
        if sysctl::read(&disabled).is_ok_and(|value| value != "0") {
            let _ = sysctl::write(&disabled, "0");
        }
        let mut up = link_message(link.spec.index, vec![LinkAttribute::Mtu(mtu)]);
        up.header.flags = LinkFlags::Up | LinkFlags::Noarp;
        up.header.change_mask = up.header.flags;
        set(&up)
    }

    fn host_port_ends(&self) -> Result<Option<[Link; 2]>> {
        match (self.link_named(KERNEL_END)?, self.link_named(WORKER_END)?) {
            (None, None) => Ok(None),
            (Some(kernel), Some(worker)) if is_host_port(&kernel) && kernel.lower == Some(worker.spec.index) => {
                Ok(Some([kernel, worker]))
            }
            (Some(link), _) | (_, Some(link)) => Err(KernelError::NameTaken { link: link.spec.name }),
        }
    }

    /// With XDP attached, an end may at no moment send on more queues than its peer receives on.
    fn set_queues(&self, queues: u32) -> io::Result<()> {
        let steps: [fn(&mut Channels, u32); 3] = [
            |channels, queues| channels.tx = channels.tx.min(queues),
            |channels, queues| channels.rx = queues,
            |channels, queues| channels.tx = queues,
        ];
        for step in steps {
            for end in [KERNEL_END, WORKER_END] {
                let current = self.channels(end)?;
                let mut wanted = current;
                step(&mut wanted, queues);
                if wanted != current {
                    self.set_channels_once_free(end, wanted)?;
                }
            }
        }
        Ok(())
    }

    /// A killed process's AF_XDP sockets hold their queues a little longer, and a held queue cannot be taken away.
    fn set_channels_once_free(&self, end: &str, channels: Channels) -> io::Result<()> {
        for _ in 0..QUEUE_RELEASE_ATTEMPTS {
            match self.set_channels(end, channels) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EBUSY)) => {
                    thread::sleep(QUEUE_RELEASE_WAIT);
                }
                other => return other,
            }
        }
        self.set_channels(end, channels)
    }
}

fn create_pair() -> Request {
    let end = |name: &str, mac: Mac| {
        let attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Address(mac.into()),
            LinkAttribute::Mtu(MTU),
            LinkAttribute::NumRxQueues(MAX_QUEUES),
            LinkAttribute::NumTxQueues(MAX_QUEUES),
        ];
        link_message(0, attributes)
    };
    let peer = InfoData::Veth(InfoVeth::Peer(end(WORKER_END, WORKER_END_MAC)));
    let mut message = end(KERNEL_END, KERNEL_END_MAC);
    message.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)]));
    Request::new(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &message)
}
