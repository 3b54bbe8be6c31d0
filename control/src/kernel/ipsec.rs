//! Reads the IPsec policies. The layouts are `linux/xfrm.h`'s.

use std::net::IpAddr;

use causeway_dataplane::spec::{IpsecAction, IpsecPolicy, IpsecSpec, Ports, Selector, TunnelId};
use ipnet::IpNet;

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{Request, address, attribute, number};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_IN: u8 = 0;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_FWD: u8 = 2;
/// `XFRM_POLICY_BLOCK` in a policy, and `XFRM_USERPOLICY_BLOCK` in the defaults.
const BLOCK: u8 = 1;

/// The size of `struct xfrm_userpolicy_info`, and the offsets of its fields. The destination's come before the source's.
mod info {
    pub const LEN: usize = 168;
    pub const ADDRESSES: [usize; 2] = [0, 16];
    /// Each is followed by its mask.
    pub const PORTS: [usize; 2] = [32, 36];
    pub const FAMILY: usize = 40;
    pub const PREFIX_LENGTHS: [usize; 2] = [42, 43];
    pub const PROTOCOL: usize = 44;
    pub const LINK: usize = 48;
    pub const PRIORITY: usize = 152;
    pub const DIRECTION: usize = 160;
    pub const ACTION: usize = 161;
}

/// The same for `struct xfrm_user_tmpl`.
mod template {
    pub const LEN: usize = 64;
    pub const FAMILY: usize = 24;
    pub const SOURCE: usize = 28;
    pub const REQID: usize = 44;
    pub const IS_OPTIONAL: usize = 50;
}

impl Kernel {
    pub fn ipsec(&self) -> Result<IpsecSpec> {
        let mut spec = IpsecSpec::default();
        let Some(xfrm) = &self.xfrm else { return Ok(spec) };
        let listing =
            xfrm.dump(Request::raw(XFRM_MSG_GETPOLICY, 0, Vec::new()), |it| Some((has(it, XFRMA_MARK), parse(it))));
        let listing = listing.context(|| "list the IPsec policies")?;
        spec.has_marked = listing.iter().any(|&(is_marked, _)| is_marked);
        let mut policies = Vec::from_iter(listing.into_iter().filter_map(|(_, policy)| policy));
        // The kernel lists the newest first, and of equals takes the oldest.
        policies.reverse();
        policies.sort_by_key(|&(_, priority, _)| priority);
        for (direction, _, policy) in policies {
            match direction {
                XFRM_POLICY_IN => spec.inbound.push(policy),
                XFRM_POLICY_OUT => spec.outbound.push(policy),
                XFRM_POLICY_FWD => spec.forwarded.push(policy),
                _of_a_socket => {}
            }
        }
        let defaults = xfrm.get(Request::raw(XFRM_MSG_GETDEFAULT, 0, vec![0; 3]), |it| it.first_chunk().copied());
        let [_, forwarded, outbound] = defaults.context(|| "read the default IPsec policy")?;
        let block = |ipv6| IpsecPolicy { ipv6, selector: Selector::default(), link: None, action: IpsecAction::Block };
        for (default, policies) in [(forwarded, &mut spec.forwarded), (outbound, &mut spec.outbound)] {
            policies.extend([false, true].map(block).into_iter().filter(|_| default == BLOCK));
        }
        Ok(spec)
    }
}

fn address_at(bytes: &[u8], at: usize, family_at: usize) -> Option<IpAddr> {
    let family = u16::from_ne_bytes(*bytes.get(family_at..)?.first_chunk()?);
    address(bytes.get(at..)?.get(..if i32::from(family) == libc::AF_INET { 4 } else { 16 })?)
}

fn has(policy: &[u8], kind: u16) -> bool {
    policy.get(info::LEN..).and_then(|attributes| number(attribute(attributes, kind)?)).is_some_and(|value| value != 0)
}

/// A policy, with its direction and its priority.
pub(super) fn parse(payload: &[u8]) -> Option<(u8, u32, IpsecPolicy)> {
    let (info, attributes) = payload.split_at_checked(info::LEN)?;
    // An xfrm interface applies its own policies, and a vti device those with its mark.
    if has(payload, XFRMA_IF_ID) || has(payload, XFRMA_MARK) {
        return None;
    }
    let prefix = |side: usize| {
        IpNet::new(address_at(info, info::ADDRESSES[side], info::FAMILY)?, info[info::PREFIX_LENGTHS[side]]).ok()
    };
    let (destination, protocol) = (prefix(0)?, Some(info[info::PROTOCOL]).filter(|&protocol| protocol != 0));
    // For ICMP they are a type and a code. Such a policy is taken to cover all of it.
    let is_icmp = protocol.is_some_and(|it| [libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6].contains(&it.into()));
    let ports = |side: usize| {
        let [port, mask] = [0, 2].map(|at| u16::from_be_bytes([0, 1].map(|byte| info[info::PORTS[side] + at + byte])));
        (mask != 0 && !is_icmp).then_some(Ports { range: port & mask..=port & mask, mask })
    };
    let direction = info[info::DIRECTION];
    let templates = attribute(attributes, XFRMA_TMPL).unwrap_or_default().as_chunks::<{ template::LEN }>().0;
    let mut binding = templates.iter().filter(|it| direction == XFRM_POLICY_OUT || it[template::IS_OPTIONAL] == 0);
    let tunnel = |it: &[u8; template::LEN]| {
        let (reqid, peer) = (number(&it[template::REQID..])?, address_at(it, template::SOURCE, template::FAMILY)?);
        (reqid != 0 || !peer.is_unspecified()).then(|| TunnelId::new(reqid, peer))
    };
    let policy = IpsecPolicy {
        ipv6: destination.addr().is_ipv6(),
        selector: Selector { source: prefix(1), destination: Some(destination), protocol, ports: [ports(1), ports(0)] },
        link: number(&info[info::LINK..]).filter(|&link| link != 0),
        // The last template is the outermost, which is the first to be taken off.
        action: match binding.next_back() {
            _ if info[info::ACTION] == BLOCK => IpsecAction::Block,
            outermost => outermost.map_or(IpsecAction::Bypass, |it| IpsecAction::Protect(tunnel(it))),
        },
    };
    Some((direction, number(&info[info::PRIORITY..])?, policy))
}
