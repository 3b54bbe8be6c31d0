//! Closes the last frontends from the boot until `dpd` has its programs in place.
//!
//! Most links do not exist yet, so this is a table for netfilter, which sees them all:
//!
//! ```text
//! prerouting, output:  daddr in RANGE | daddr @addresses  fib daddr type != local
//! prerouting, input:   iif != lo  daddr . l4proto . dport @ports | fib daddr type local  l4proto . dport @node-ports
//! ```
//!
//! `prerouting` comes before another proxy's DNAT, and `input` sees datagrams whole. `confinement` adds the pods.

use std::net::IpAddr;

use causeway_dataplane::layout::LOOPBACK_INDEX;
use causeway_dataplane::spec::{FrontendKind, PolicySpec, Protocol, ServiceSpec};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::error::{Context, Refusal, Result};
use super::netlink::{Request, octets};
use super::nftables::{End, Field, Rule, Table};
use super::{Confinement, Kernel};

pub(super) const TABLE: Table<'_> = Table::inet("causeway-closed");
const INBOUND: [(&str, i32); 2] = [("prerouting", libc::NF_INET_PRE_ROUTING), ("input", libc::NF_INET_LOCAL_IN)];
const OUTBOUND: (&str, i32) = ("output", libc::NF_INET_LOCAL_OUT);

/// All that the programs take for a frontend. It is stored as it is, since at boot there is no network to plan it from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frontends {
    /// Whole ranges, and whole addresses.
    ranges: Vec<IpNet>,
    /// With the unspecified address, on every address of the host.
    ports: Vec<(IpAddr, Protocol, u16)>,
    #[serde(default)]
    pub confined: Confinement,
}

impl Frontends {
    pub fn new<'a>(policy: &PolicySpec, services: impl Iterator<Item = &'a ServiceSpec>) -> Self {
        let mut all = Self {
            ranges: policy.closed_ranges().collect(),
            ports: Vec::new(),
            confined: Confinement::new(policy, &[]),
        };
        for (port, frontend) in services.flat_map(ServiceSpec::frontends) {
            let (address, on) = (frontend.address.ip(), |address| (address, port.protocol, frontend.address.port()));
            match (frontend.kind == FrontendKind::NodePort, frontend.exclusive) {
                (false, true) => all.ranges.push(address.into()),
                (true, false) => {
                    let own = policy.node_ports.addresses.iter().filter(|own| own.is_ipv6() == port.ipv6);
                    all.ports.extend(own.copied().map(on));
                }
                _ => all.ports.push(on(address)),
            }
        }
        all.ranges.dedup();
        all
    }

    /// One family's sets and rules, and then the sets' keys.
    fn requests(&self, ipv6: bool) -> [Vec<Request>; 2] {
        let field = Field::address(ipv6);
        let names = ["addresses", "ports", "node-ports"].map(|name| format!("{name}{}", if ipv6 { 6 } else { 4 }));
        let [addresses, ports, node_ports] = &names;
        let mut table = vec![
            TABLE.set(addresses, &[field]),
            TABLE.set(ports, &[field, Field::Protocol, Field::Port]),
            TABLE.set(node_ports, &[Field::Protocol, Field::Port]),
        ];
        let ranges = self.ranges.iter().filter(|range| range.addr().is_ipv6() == ipv6);
        let (hosts, ranges): (Vec<IpNet>, Vec<IpNet>) =
            ranges.partition(|range| range.prefix_len() == range.max_prefix_len());

        let of_family = Rule::default().of_family(ipv6);
        let destination = |rule: &Rule| rule.clone().address(End::Destination, ipv6);
        let port = |rule: Rule| rule.meta(libc::NFT_META_L4PROTO).payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2);
        let in_range = |&range: &IpNet| Rule::default().within(End::Destination, range);
        let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
        for (chain, _) in [INBOUND[0], OUTBOUND] {
            let rules = ranges.iter().map(in_range).chain([destination(&of_family).look_up(addresses, 0)]);
            table.extend(
                rules.map(|rule| {
                    TABLE.rule(chain, rule.destination_type().compare(libc::NFT_CMP_NEQ, &local).discard())
                }),
            );
        }
        let from_afar = of_family.meta(libc::NFT_META_IIF).compare(libc::NFT_CMP_NEQ, &LOOPBACK_INDEX.to_ne_bytes());
        let to_host = from_afar.clone().destination_type().is(&local);
        for (chain, _) in INBOUND {
            table.push(TABLE.rule(chain, port(destination(&from_afar)).look_up(ports, 0).discard()));
            table.push(TABLE.rule(chain, port(to_host.clone()).look_up(node_ports, 0).discard()));
        }

        let key = |&(address, protocol, port): &(IpAddr, Protocol, u16)| {
            let address = if address.is_unspecified() { Vec::new() } else { octets(address) };
            [&address[..], &[protocol.number(ipv6), 0, 0, 0], &port.to_be_bytes(), &[0; 2]].concat()
        };
        let port_keys = |anywhere| {
            let chosen =
                |(address, ..): &&(IpAddr, _, _)| (address.is_ipv6(), address.is_unspecified()) == (ipv6, anywhere);
            self.ports.iter().filter(chosen).map(key).collect()
        };
        let keys: [Vec<_>; 3] =
            [hosts.iter().map(|host| octets(host.addr())).collect(), port_keys(false), port_keys(true)];
        [table, names.iter().zip(keys).flat_map(|(set, keys)| TABLE.keys(set, &keys)).collect()]
    }
}

impl Kernel {
    /// Drops what goes to the frontends, until `reopen_frontends`.
    pub fn close_frontends(&self, frontends: &Frontends) -> Result<()> {
        let close = || -> Result<(), Refusal> {
            let (mut nftables, mut table) = (self.nftables.lock(), TABLE.renew());
            table.extend(INBOUND.into_iter().chain([OUTBOUND]).map(|(name, hook)| TABLE.chain(name, hook)));
            nftables.commit(table)?;
            let pods = [frontends.confined.rules(TABLE, &Rule::default()), frontends.confined.keys(TABLE)];
            for [rules, keys] in [frontends.requests(false), frontends.requests(true), pods] {
                if !rules.is_empty() {
                    nftables.commit(rules)?;
                }
                nftables.commit_each(keys)?;
            }
            Ok(())
        };
        close().context(|| format!("write the nftables table `inet {}`", TABLE.name))
    }

    pub fn reopen_frontends(&self) -> Result<()> {
        let mut nftables = self.nftables.lock();
        // A change that fails waits for a grace period, and most starts find no table.
        if !nftables.has_rules(TABLE).unwrap_or(true) {
            return Ok(());
        }
        nftables.remove(TABLE).context(|| format!("remove the nftables table `inet {}`", TABLE.name))
    }
}
