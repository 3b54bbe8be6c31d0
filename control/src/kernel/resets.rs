//! Keeps the host from resetting translated connections whose replies come in by a link that has no programs yet.
//!
//! A link that is made while no `dpd` runs has none, and nothing but netfilter sees all links without being attached.
//! The rule, in the output chain of a table of our own:
//!
//! ```text
//! tcp flags & (rst | ack) == rst  tcp sport SNAT-PORTS  oif != @hooked  drop
//! ```

use std::ops::RangeInclusive;

use super::Kernel;
use super::error::{Context, Result, tolerate};
use super::netlink::Request;
use super::nftables::{Field, Rule, Table};

const TABLE: Table = Table("causeway");
const CHAIN: &str = "output";
const SET: &str = "hooked";
const TCP_FLAGS: i32 = 13;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// The ports and links that the table was last given.
pub(super) type Resets = Option<(RangeInclusive<u16>, Vec<u32>)>;

fn table(ports: &RangeInclusive<u16>, links: &[u32]) -> Vec<Request> {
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
        TABLE.drop_rule(CHAIN, rule),
    ]);
    requests.extend(TABLE.keys(SET, &Vec::from_iter(links.iter().map(|link| link.to_ne_bytes().to_vec()))));
    requests
}

impl Kernel {
    /// Drops the host's resets of stray segments to `ports`, except where they leave by one of the `hooked` links.
    pub fn hold_back_resets(&self, ports: RangeInclusive<u16>, hooked: &[u32]) -> Result<()> {
        let (mut given, mut nftables) = (self.resets.lock(), self.nftables.lock());
        let wanted = (ports, hooked.to_vec());
        if given.as_ref() != Some(&wanted) || !nftables.has_rules(TABLE).unwrap_or(false) {
            tolerate(nftables.commit(table(&wanted.0, hooked)), &[libc::EPROTONOSUPPORT])
                .context(|| "write the nftables table `inet causeway`")?;
            *given = Some(wanted);
        }
        Ok(())
    }

    pub(super) fn allow_resets(&self) -> Result<()> {
        self.nftables.lock().remove(TABLE).context(|| "remove the nftables table `inet causeway`")
    }
}
