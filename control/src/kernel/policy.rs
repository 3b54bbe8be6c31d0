//! Finds routing rules and IPsec policies, which the kernel would honour and the workers would not.

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::RouteProtocol;
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleHeader, RuleMessage};

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{FAMILIES, Request, address, attribute, attributes};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMA_TMPL: u16 = 5;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_OUT: u8 = 1;
const XFRM_POLICY_FWD: u8 = 2;
const XFRM_POLICY_BLOCK: u8 = 1;

/// The size of `struct xfrm_userpolicy_info`, and the offsets of its fields.
mod policy_info {
    pub const LEN: usize = 168;
    pub const DESTINATION: usize = 0;
    pub const SOURCE: usize = 16;
    pub const FAMILY: usize = 40;
    pub const DESTINATION_PREFIX: usize = 42;
    pub const SOURCE_PREFIX: usize = 43;
    pub const DIRECTION: usize = 160;
    pub const ACTION: usize = 161;
}

impl Kernel {
    /// One line, with its remedy, for each rule or policy that our traffic would bypass.
    ///
    /// `ignore_rules` holds the priorities of rules that the operator has accepted.
    pub fn policy_conflicts(&self, ignore_rules: &[u32]) -> Result<Vec<String>> {
        let request = Request::new(libc::RTM_GETRULE, 0, &RuleMessage::default());
        let mut conflicts =
            self.route.dump(request, |payload| rule_conflict(payload, ignore_rules)).context(|| "list the ip rules")?;
        if let Some(xfrm) = &self.xfrm {
            let request = Request::raw(XFRM_MSG_GETPOLICY, 0, Vec::new());
            conflicts.extend(xfrm.dump(request, ipsec_conflict).context(|| "list the IPsec policies")?);
        }
        Ok(conflicts)
    }
}

fn rule_conflict(payload: &[u8], ignored: &[u32]) -> Option<String> {
    let header = RuleHeader::parse(payload).ok().filter(|header| FAMILIES.contains(&header.family))?;
    let (mut priority, mut table, mut from_kernel) = (0, u32::from(header.table), false);
    let mut selective = header.dst_len != 0 || header.src_len != 0 || header.tos != 0 || !header.flags.is_empty();
    for attribute in attributes(&payload[header.buffer_len()..]) {
        match RuleAttribute::parse(&attribute) {
            Ok(RuleAttribute::Priority(value)) => priority = value,
            Ok(RuleAttribute::Table(value)) => table = value,
            Ok(RuleAttribute::Protocol(protocol)) => from_kernel = protocol == RouteProtocol::Kernel,
            Ok(RuleAttribute::SuppressPrefixLen(u32::MAX)) => {}
            _ => selective = true,
        }
    }
    let harmless = header.action == RuleAction::ToTable
        && match (u8::try_from(table), priority) {
            // The three that every namespace starts with, whatever attributes a newer kernel lists for them.
            (Ok(libc::RT_TABLE_LOCAL), 0) | (Ok(libc::RT_TABLE_MAIN), 32766) | (Ok(libc::RT_TABLE_DEFAULT), 32767) => {
                from_kernel || !selective
            }
            // The same, moved to make room for others.
            (Ok(libc::RT_TABLE_LOCAL | libc::RT_TABLE_MAIN), _) => !selective,
            _ => false,
        };
    let command = if header.family == AddressFamily::Inet { "ip rule" } else { "ip -6 rule" };
    (!harmless && !ignored.contains(&priority)).then(|| {
        format!(
            "`{command}` has a rule at priority {priority}, but Service traffic follows the main table alone; \
             remove the rule, or add {priority} to `routing.ignoreRules` if that traffic does not need it"
        )
    })
}

fn ipsec_conflict(payload: &[u8]) -> Option<String> {
    let (info, attributes) = payload.split_at_checked(policy_info::LEN)?;
    let direction = match info[policy_info::DIRECTION] {
        XFRM_POLICY_OUT => "out",
        XFRM_POLICY_FWD => "fwd",
        _ => return None,
    };
    // A policy with no template lets packets by. One tied to an xfrm interface is applied by that interface.
    let acts = info[policy_info::ACTION] == XFRM_POLICY_BLOCK || attribute(attributes, XFRMA_TMPL).is_some();
    if !acts || attribute(attributes, XFRMA_IF_ID).is_some() {
        return None;
    }
    let family = u16::from_ne_bytes(*info[policy_info::FAMILY..].first_chunk()?);
    let length = if i32::from(family) == libc::AF_INET { 4 } else { 16 };
    let net = |at: usize, prefix: usize| {
        let net = address(&info[at..][..length]).and_then(|address| IpNet::new(address, info[prefix]).ok());
        net.map_or_else(|| "any".into(), |net| net.to_string())
    };
    Some(format!(
        "an IPsec policy (src {} dst {} dir {direction}) would be bypassed, so Service traffic could leave in the clear; \
         remove it, or tie it to an xfrm interface and route through that",
        net(policy_info::SOURCE, policy_info::SOURCE_PREFIX),
        net(policy_info::DESTINATION, policy_info::DESTINATION_PREFIX),
    ))
}
