//! Finds the private network of an address that has no subnet, such as the /32 that a cloud gives a machine.

use std::net::IpAddr;

use ipnet::IpNet;

use super::NetworkSpec;

/// The private addresses that a link has around one of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrivateNetwork {
    /// A route through the link names the network.
    Routed(IpNet),
    /// Only a route that also leads to public addresses holds it, so it is known only to lie within this block.
    Within(IpNet),
}

/// The block of RFC 1918 or RFC 6598 that holds `address`, or all unique local addresses (RFC 4193).
fn private_block(address: IpAddr) -> Option<IpNet> {
    let length = match address {
        IpAddr::V4(address) => match address.octets() {
            [10, ..] => 8,
            [100, 64..=127, ..] => 10,
            [172, 16..=31, ..] => 12,
            [192, 168, ..] => 16,
            _ => return None,
        },
        IpAddr::V6(address) => address.is_unique_local().then_some(7)?,
    };
    Some(IpNet::new_assert(address, length).trunc())
}

/// One site's unique local addresses share their first 48 bits (RFC 4193 section 3.1).
const SITE_PREFIX_LEN: u8 = 48;

impl NetworkSpec {
    /// Goes by the narrowest route through `link` that holds `own` and more. A public address has no private network.
    pub fn private_network(&self, link: u32, own: IpAddr) -> Option<PrivateNetwork> {
        let block = private_block(own)?;
        let through_link = self.routes.iter().filter(|route| route.next_hops.iter().any(|next| next.link == link));
        let route = through_link
            .map(|route| route.destination)
            .filter(|prefix| prefix.contains(&own) && prefix.prefix_len() < prefix.max_prefix_len())
            .max_by_key(IpNet::prefix_len)?;
        Some(match own {
            _ if block.contains(&route) => PrivateNetwork::Routed(route.trunc()),
            IpAddr::V4(_) => PrivateNetwork::Within(block),
            IpAddr::V6(_) => PrivateNetwork::Within(IpNet::new_assert(own, SITE_PREFIX_LEN).trunc()),
        })
    }
}
