//! What IPsec policies make of packets on their way out and in.

use super::*;

const TUNNEL: Option<TunnelId> = Some(TunnelId(7));

/// A policy in each family, for the machines in `peers`.
fn policies(peers: &str, is_outbound: bool, link: Option<u32>, action: IpsecAction) -> [IpsecPolicy; 2] {
    Family::BOTH.map(|family| {
        let peers = Some(family.net(peers));
        let (source, destination) = if is_outbound { (None, peers) } else { (peers, None) };
        let selector = Selector { source, destination, ..Selector::default() };
        IpsecPolicy { ipv6: family == Family::V6, selector, link, action }
    })
}

#[test]
fn the_first_outbound_policy_that_covers_a_packet_and_its_link_decides() {
    let mut host = Host::default();
    let mut for_udp = policies("198.18.0.0/24", true, None, IpsecAction::Bypass);
    for_udp.iter_mut().for_each(|policy| policy.selector.protocol = Some(17));
    host.ipsec.outbound = [
        for_udp,
        policies("198.18.0.0/16", true, Some(LAN), IpsecAction::Block),
        policies("198.18.0.0/15", true, None, IpsecAction::Protect(TUNNEL)),
        policies("198.18.0.0/28", true, None, IpsecAction::Block),
    ]
    .concat();
    for r in routers_on(&host, &[]) {
        let [wan, lan] = [WAN, LAN].map(|link| r.network.out_of(r.id(link)).unwrap());
        let inwards = r.network.inject(r.id(LAN)).unwrap();
        let cases = [
            (OUTBOUND, wan, Ok(r.network.by_kernel().unwrap())),
            (OUTBOUND, lan, Err(DropReason::HostPolicy)),
            (Probe { protocol: Protocol::Udp, ..OUTBOUND }, lan, Ok(lan)),
            (Probe { to: CLIENT, ..OUTBOUND }, wan, Ok(wan)),
            // The kernel applies its policies itself to what it receives.
            (OUTBOUND, inwards, Ok(inwards)),
        ];
        for (probe, exit, expected) in cases {
            assert_eq!(r.network.protect(exit, &r.tuple(probe)), expected, "{probe:?} by {exit:?}");
        }
    }
}

#[test]
fn a_reply_to_a_tunnels_client_never_leaves_in_the_clear() {
    let mut host = Host::default();
    host.ipsec.outbound = policies("198.18.0.0/16", true, None, IpsecAction::Protect(TUNNEL)).into();
    for r in routers_on(&host, &[]) {
        let cases = [(REMOTE, WAN, Ok(())), (CLIENT, TUN, Ok(())), (CLIENT, WAN, Err(DropReason::HostPolicy))];
        for (to, link, expected) in cases {
            assert_eq!(r.network.check_encrypted(&r.tuple(Probe { to, ..OUTBOUND }), r.id(link)), expected);
        }
    }
}

#[test]
fn the_policy_for_forwarding_says_which_tunnel_a_source_lies_behind_and_else_that_for_delivery() {
    use IpsecAction::{Block, Bypass, Protect};
    let cases = [
        (None, None, Ok(None)),
        (Some(Protect(TUNNEL)), Some(Protect(None)), Ok(Some(TUNNEL))),
        (Some(Block), None, Err(DropReason::HostPolicy)),
        (Some(Bypass), Some(Protect(TUNNEL)), Ok(None)),
        (None, Some(Protect(TUNNEL)), Ok(Some(TUNNEL))),
        (None, Some(Block), Ok(None)),
    ];
    for (forwarded, inbound, expected) in cases {
        let mut host = Host::default();
        [host.ipsec.forwarded, host.ipsec.inbound] = [forwarded, inbound]
            .map(|action| action.into_iter().flat_map(|it| policies("198.18.0.0/16", false, None, it)).collect());
        for r in routers_on(&host, &[]) {
            let key = r.key(Probe { from: REMOTE, to: INGRESS_IP, link: Some(WAN), ..OUTBOUND });
            assert_eq!(r.network.ipsec.expects(&key, WAN), expected, "{forwarded:?} and {inbound:?}");
        }
    }
}
