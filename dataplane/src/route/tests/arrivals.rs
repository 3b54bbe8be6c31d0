//! What is known of a packet from the hook and the link that it came by.

use super::*;
use crate::layout::ARRIVAL_VIA_KERNEL;

#[test]
fn a_shortcut_tells_what_the_kernel_has_routed_or_decrypted_from_what_came_off_the_link() {
    let [r, _] = routers(&[]);
    let off = |link: LinkId| Some(ArrivalId(link.0));
    let via_kernel = |link: LinkId| Some(ArrivalId(link.0 + ARRIVAL_VIA_KERNEL as u16));
    let (wan, tunnel) = (r.id(WAN), r.id(TUN));
    let cases = [
        (Hook::Ingress, wan, off(wan)),
        (Hook::Egress, wan, via_kernel(wan)),
        (Hook::Loopback, LinkId::HOST, via_kernel(LinkId::HOST)),
        (Hook::Decrypted, wan, via_kernel(wan)),
        // An IPsec device brings no cleartext.
        (Hook::Decrypted, tunnel, off(tunnel)),
        (Hook::Ingress, LinkId::UNKNOWN, None),
        (Hook::Egress, LinkId::UNKNOWN, None),
        (Hook::Decrypted, LinkId::UNKNOWN, None),
    ];
    for (hook, link, expected) in cases {
        assert_eq!(r.network.arrival(hook, link, LinkId::UNKNOWN).remembered(), expected, "{hook:?} on {link:?}");
    }
}

#[test]
fn egress_rules_apply_only_on_the_way_out_of_a_known_link() {
    let [r, _] = routers(&[]);
    let cases = [
        (Hook::Egress, r.id(WAN), Some(r.id(WAN))),
        (Hook::Capture, r.id(WAN), Some(r.id(WAN))),
        (Hook::Egress, LinkId::UNKNOWN, None),
        (Hook::Loopback, LinkId::HOST, None),
    ];
    for (hook, out_link, expected) in cases {
        assert_eq!(r.network.arrival(hook, LinkId::HOST, out_link).routed_to(), expected, "{hook:?}");
    }
}

#[test]
fn a_source_may_come_by_any_link_of_its_route_or_by_a_loose_one() {
    let mut host = Host::default();
    assert!(!Router::new(Family::V4, &host, &[]).network.has_loose_link());
    host.interface(TUN).loose_reverse_path = true;
    for r in routers_on(&host, &["route main 198.18.0.0/16 dev wan dev lan"]) {
        assert!(r.network.has_loose_link());
        for (source, expected) in [(CLIENT, "wan tun0"), (REMOTE, "wan lan tun0"), (UNROUTABLE, "")] {
            let back = r.network.route(r.addr(source));
            let links = r.network.links().filter(|&(id, link)| back.leads_back(id, link));
            assert_eq!(r.names(links.map(|(id, _)| id)), expected);
        }
    }
}
