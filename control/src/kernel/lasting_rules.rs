//! The nftables table that stays while no `dpd` runs.
//!
//! A link that is made meanwhile has no programs, and nothing but netfilter sees all links without being attached. So one
//! rule keeps the host from resetting translated connections whose replies come in there. The other keeps conntrack, and
//! with it the host's own NAT, off the packets that we have translated and leave to the kernel to route:
//!
//! ```text
//! output:      tcp flags & (rst | ack) == rst  tcp sport SNAT-PORTS  oif != @hooked  drop
//! prerouting:  iif causeway0  ether saddr ORDER-TO-ROUTE  notrack
//! ```

use std::ops::RangeInclusive;

use causeway_dataplane::layout::{LABEL_MARKER, ORDER_ROUTE};

use super::Kernel;
use super::error::{Context, Result, tolerate};
use super::netlink::Request;
use super::nftables::{Field, Rule, Table};

const TABLE: Table<'_> = Table::inet("causeway");
const CHAIN: &str = "output";
const SET: &str = "hooked";
const TCP_FLAGS: i32 = 13;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const SOURCE_MAC: i32 = 6;

#[derive(Clone, PartialEq, Eq)]
pub struct LastingRules {
    pub snat_ports: RangeInclusive<u16>,
    /// The links that have our programs.
    pub hooked: Vec<u32>,
    /// The kernel's end of the host port, if any flow may be routed from there.
    pub routed_from: Option<u32>,
}

fn table(LastingRules { snat_ports: ports, hooked: links, routed_from }: &LastingRules) -> Vec<Request> {
    let transport = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
    let tcp = Rule::default().meta(libc::NFT_META_L4PROTO).is(&[libc::IPPROTO_TCP as u8]);
    let reset = tcp.payload(transport, TCP_FLAGS, 1).mask(&[RST | ACK]).is(&[RST]).payload(transport, 0, 2);
    let ours = reset
        .compare(libc::NFT_CMP_GTE, &ports.start().to_be_bytes())
        .compare(libc::NFT_CMP_LTE, &ports.end().to_be_bytes());
    let rule = ours.meta(libc::NFT_META_OIF).look_up(SET, libc::NFT_LOOKUP_F_INV);
    let mut requests = TABLE.renew();
    requests.extend([
        TABLE.chain(CHAIN, libc::NF_INET_LOCAL_OUT),
        TABLE.set(SET, &[Field::Link]),
        TABLE.rule(CHAIN, rule.discard()),
    ]);
    requests.extend(TABLE.keys(SET, &Vec::from_iter(links.iter().map(|link| link.to_ne_bytes().to_vec()))));
    if let Some(host_port) = routed_from {
        let order = Rule::default().meta(libc::NFT_META_IIF).is(&host_port.to_ne_bytes());
        let rule = order.payload(libc::NFT_PAYLOAD_LL_HEADER, SOURCE_MAC, 2).is(&[LABEL_MARKER, ORDER_ROUTE]).untrack();
        requests.extend([TABLE.chain("prerouting", libc::NF_INET_PRE_ROUTING), TABLE.rule("prerouting", rule)]);
    }
    requests
}

impl Kernel {
    /// Writes the table, unless it is as wanted.
    pub fn set_lasting_rules(&self, wanted: LastingRules) -> Result<()> {
        let (mut given, mut nftables) = (self.lasting.lock(), self.nftables.lock());
        if given.as_ref() != Some(&wanted) || !nftables.has_rules(TABLE).unwrap_or(false) {
            tolerate(nftables.commit(table(&wanted)), &[libc::EPROTONOSUPPORT])
                .context(|| "write the nftables table `inet causeway`")?;
            *given = Some(wanted);
        }
        Ok(())
    }

    pub(super) fn remove_lasting_rules(&self) -> Result<()> {
        self.nftables.lock().remove(TABLE).context(|| "remove the nftables table `inet causeway`")
    }
}
