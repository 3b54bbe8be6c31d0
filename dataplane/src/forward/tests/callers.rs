//! What `dpctl access` is told of a client that has sent nothing.

use super::grants::{grant_vpn, to_addresses, to_services};
use super::*;
use crate::Caller;

fn caller(g: &Gateway, client: At, link: u32) -> Caller<'_> {
    let [client, towards] = [client, CLUSTER_IP].map(|end| g.family.ip(*end.ip()));
    Caller::new(g.tables(), client, g.tables().link_id(link), towards).unwrap()
}

#[test]
fn a_restricted_caller_is_told_the_grant_by_which_it_reaches_each_place() {
    in_both_families(|g| {
        let (web, pods) = (to_services(&["default/web"]), to_addresses(&["10.42.0.11/32"]));
        let ports = GrantSpec { ports: Some(vec![53..=53]), ..GrantSpec::default() };
        g.serve(service(1, &[B]));
        grant_vpn(
            g,
            &[ports, web.clone(), pods.clone(), GrantSpec { addresses: pods.addresses.clone(), ..web.clone() }],
        );
        let (vpn, at) = (caller(g, VPN, TUN), |to| g.family.socket(to));
        assert_eq!((vpn.is_restricted(), vpn.is_blocked(), Vec::from_iter(vpn.zones())), (true, false, vec!["vpn"]));
        assert_eq!(
            [0, 1, 2].map(|n| vpn.reach(Protocol::Tcp, at(nth(CLUSTER_IP, n)))),
            [Ok(Some(("vpn", &web))), Err(DropReason::Access), Err(DropReason::NoService)]
        );
        assert_eq!(
            [A, B, OFFICE].map(|to| vpn.refusal_at_pod(Protocol::Tcp, at(to))),
            [None, Some(DropReason::Access), None]
        );
        assert_eq!(Vec::from_iter(vpn.pod_grants()), [("vpn", &pods)]);
    });
}

#[test]
fn any_other_caller_needs_no_grant_until_it_is_blocked() {
    in_both_families(|g| {
        let web = g.family.socket(CLUSTER_IP);
        grant_vpn(g, &[]);
        let office = caller(g, OFFICE, LAN);
        assert_eq!((office.is_restricted(), office.reach(Protocol::Tcp, web)), (false, Ok(None)));
        g.builder.set_blocks(&nets(&["192.168.50.0/24"]));
        let office = caller(g, OFFICE, LAN);
        assert_eq!((office.is_blocked(), office.reach(Protocol::Tcp, web)), (true, Err(DropReason::Blocked)));
    });
}

#[test]
fn a_grant_is_listed_for_the_service_that_it_matches_or_else_as_idle() {
    let g = &mut Gateway::new(Family::V4, 16);
    let [web, mistyped] = ["default/web", "default/wbe"].map(|name| to_services(&[name]));
    grant_vpn(g, &[web.clone(), mistyped.clone(), to_addresses(&["10.42.0.0/24"])]);
    assert_eq!(Vec::from_iter(g.builder.grants_of(&service(0, &[A]))), [("vpn", &web)]);
    assert_eq!(Vec::from_iter(g.builder.idle_grants()), [("vpn", &mistyped)]);
}
