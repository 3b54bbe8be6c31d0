//! The host's routing rules, its routes' ways, and its IPsec policies.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::NextHopSpec;

pub const LOCAL_TABLE: u32 = 255;
pub const MAIN_TABLE: u32 = 254;

/// The packets that a rule or a policy is about. By default, all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    pub source: Option<IpNet>,
    pub destination: Option<IpNet>,
    pub protocol: Option<u8>,
    /// The source's and the destination's.
    pub ports: [Option<Ports>; 2],
}

/// The ports that lie in the range once they are masked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ports {
    pub range: RangeInclusive<u16>,
    pub mask: u16,
}

/// One `ip rule`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleSpec {
    pub ipv6: bool,
    pub priority: u32,
    pub selector: Selector,
    /// The name of the link that packets must come in on.
    pub link: Option<String>,
    /// The mark's bits under `mark_mask`.
    pub mark: u32,
    pub mark_mask: u32,
    pub rest: Rest,
    pub is_inverted: bool,
    pub action: RuleAction,
    /// A route counts as not found if its prefix is no longer than this, or if it leads onto one of these links.
    pub suppressed_length: Option<u8>,
    pub suppressed_links: Vec<u32>,
}

/// Whether a forwarded packet meets a rule's other selectors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    #[default]
    Always,
    /// They differ among the packets of one flow, as the type of service does, or are not known to us.
    Perhaps,
    /// They are about a socket.
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RuleAction {
    Lookup(u32),
    /// In the table of the VRF that the packet came in by.
    LookupVrf,
    /// To the rule of this priority.
    Goto(u32),
    #[default]
    Nothing,
    Refuse,
}

/// What the routes of one prefix do, taken together. Many prefixes share one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WaySpec {
    pub kind: WayKind,
    /// Each with its weight.
    pub next_hops: Vec<(NextHopSpec, u16)>,
    pub mtu: Option<u32>,
    /// Set if only the kernel can follow them, as when they encapsulate, or are for some packets alone: where they may lead.
    pub doubt: Option<Vec<NextHopSpec>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WayKind {
    Forward,
    /// To the host itself.
    Local,
    Unreachable,
    /// On to the next rule.
    Throw,
    /// None is usable now, so a shorter prefix counts.
    #[default]
    Dead,
}

/// The host's IPsec policies, but for those that an xfrm interface or a mark selects. Each list is in the kernel's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpsecSpec {
    pub outbound: Vec<IpsecPolicy>,
    pub forwarded: Vec<IpsecPolicy>,
    pub inbound: Vec<IpsecPolicy>,
    /// Some policy that a mark selects may vouch for a decrypted packet.
    pub has_marked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IpsecPolicy {
    pub ipv6: bool,
    pub selector: Selector,
    pub link: Option<u32>,
    pub action: IpsecAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpsecAction {
    Bypass,
    Block,
    /// With the tunnel that packets must have come by, unless any will do.
    Protect(Option<TunnelId>),
}

/// Tells one peer's tunnel from another's. `tunnel_of` in the programs' `ipsec.h` makes the same of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TunnelId(pub u32);

impl TunnelId {
    /// A key manager gives each tunnel a `reqid`. With keys set by hand there may be only the peer's address.
    pub fn new(reqid: u32, peer: IpAddr) -> Self {
        let fold = |octets: &[u8]| octets.as_chunks().0.iter().fold(0, |id, &word| id ^ u32::from_le_bytes(word));
        Self(match peer {
            _ if reqid != 0 => reqid,
            IpAddr::V4(peer) => fold(&peer.octets()),
            IpAddr::V6(peer) => fold(&peer.octets()),
        })
    }
}

impl IpsecSpec {
    /// Each policy, with the prefix of the machines at its far end.
    pub fn by_peer(&self) -> impl Iterator<Item = (IpNet, &IpsecPolicy)> {
        let outbound = self.outbound.iter().map(|policy| (policy.peers(true), policy));
        outbound.chain(self.forwarded.iter().chain(&self.inbound).map(|policy| (policy.peers(false), policy)))
    }
}

impl IpsecPolicy {
    /// The prefix of the machines at its far end.
    pub fn peers(&self, is_outbound: bool) -> IpNet {
        let all = if self.ipv6 { IpNet::V6(Default::default()) } else { IpNet::default() };
        (if is_outbound { self.selector.destination } else { self.selector.source }).unwrap_or(all)
    }
}
