//! Which of a link's addresses a source is translated to.

use std::net::IpAddr;

use super::*;

/// The default host, with just these addresses on `wan`.
fn host_with(addresses: &[&str]) -> Host {
    let mut host = Host::default();
    host.link(WAN).addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
    host
}

fn addr(text: &str) -> Addr {
    text.parse::<IpAddr>().unwrap().into()
}

fn chosen(host: &Host, gateway: Option<&str>, destination: &str) -> Vec<String> {
    let r = Router::new(Family::V4, host, &[]);
    let sources = r.network.snat_addresses(r.id(WAN), gateway.map(addr), addr(destination));
    sources.iter().map(|source| source.address.ip().to_string()).collect()
}

#[test]
fn ipv4_takes_the_first_address_on_the_next_hops_subnet_and_else_the_first_of_all() {
    let host = host_with(&["203.0.113.1/24", "198.51.100.1/25", "198.51.100.2/25", "192.0.2.1/24"]);
    let cases = [
        (None, "198.51.100.2", "198.51.100.1"),
        (None, "198.51.100.127", "198.51.100.1"),
        (None, "198.51.100.128", "203.0.113.1"),
        (Some("192.0.2.254"), "198.51.100.7", "192.0.2.1"),
        (Some("169.254.1.1"), "198.51.100.7", "203.0.113.1"),
    ];
    for (gateway, destination, expected) in cases {
        assert_eq!(chosen(&host, gateway, destination), [expected], "to {destination} by {gateway:?}");
    }
}

/// Rules 6 and 8 of RFC 6724 section 5.
#[test]
fn ipv6_takes_an_address_with_the_destinations_label_and_then_the_longest_match() {
    let cases = [
        (["2001:db8:1::1/64", "2001:db8:2::1/64"], "2001:db8:3::9", 1),
        (["2001:db8:1::1/64", "fd00::1/64"], "fc00::9", 1),
        // Each of these has a longer match, with another label: 6to4, Teredo, and site-local.
        (["2002:c633:6401::1/64", "2a00::1/64"], "2003::9", 1),
        (["2001:0:1::1/64", "2a00::1/64"], "2001:1::9", 1),
        (["fec0::1/64", "2a00::1/64"], "fe00::9", 1),
        // Bits beyond the subnet's do not count.
        (["2001:db8::1/64", "2001:db8::8/64"], "2001:db8::9", 0),
    ];
    for (own, destination, place) in cases {
        let (expected, _) = own[place].split_once('/').unwrap();
        assert_eq!(chosen(&host_with(&own), Some("fe80::1"), destination), [expected], "to {destination}");
    }
}

#[test]
fn a_deprecated_address_serves_only_while_the_link_has_no_other() {
    let mut host = host_with(&["2001:db8:1::1/64", "2001:db8:2::1/64"]);
    host.network.shunned_addresses.push(addr("2001:db8:1::1").ip());
    assert_eq!(chosen(&host, None, "2001:db8:1::9"), ["2001:db8:2::1"]);
    host.network.shunned_addresses.push(addr("2001:db8:2::1").ip());
    assert_eq!(chosen(&host, None, "2001:db8:1::9"), ["2001:db8:1::1"]);
}

#[test]
fn a_link_lists_every_address_that_some_destination_may_choose() {
    let r = Router::new(Family::V4, &host_with(&["203.0.113.1/24", "192.0.2.1/24", "2001:db8::1/64"]), &[]);
    let listed = Vec::from_iter(r.network.link(r.id(WAN)).unwrap().snat_addresses().map(|source| source.address));
    assert_eq!(listed, ["203.0.113.1", "192.0.2.1", "2001:db8::1"].map(addr));
}
