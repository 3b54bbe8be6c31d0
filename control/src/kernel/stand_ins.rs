//! Makes and removes the tap devices that stand for DPDK devices.

use causeway_dataplane::spec::Mac;
use causeway_runtime::dpdk;
use netlink_packet_route::link::{LinkAttribute, LinkFlags};

use super::Kernel;
use super::error::{Context, Result};
use super::links::link_message;
use super::netlink::Request;

/// Tells a tap that `dpd` made from one that the operator did.
pub(super) const ALIAS: &str = "causeway: stands for a DPDK device";

impl Kernel {
    /// Makes the tap and sets it up, unless a link has this name.
    pub fn ensure_stand_in(&self, name: &str) -> Result<()> {
        if self.link_named(name)?.is_some() {
            return Ok(());
        }
        let action = || format!("make the tap device {name:?} through /dev/net/tun");
        dpdk::create_stand_in(name).context(action)?;
        let attributes = vec![LinkAttribute::IfName(name.into()), LinkAttribute::IfAlias(ALIAS.into())];
        let mut message = link_message(0, attributes);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.route.change(Request::new(libc::RTM_SETLINK, 0, &message)).context(action)
    }

    pub fn set_mac(&self, link: u32, mac: Mac) -> Result<()> {
        let message = link_message(link, vec![LinkAttribute::Address(mac.into())]);
        self.route
            .change(Request::new(libc::RTM_SETLINK, 0, &message))
            .context(|| format!("set the MAC of interface {link}"))
    }

    pub(super) fn remove_stand_ins(&self) -> Result<()> {
        let made = self.links()?.into_iter().filter(|link| link.details.is_own_stand_in);
        made.into_iter().try_for_each(|link| self.remove_link(&link.spec))
    }
}
