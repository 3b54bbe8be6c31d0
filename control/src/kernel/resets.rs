//! Keeps the host from resetting translated connections whose replies come in by a link that has no programs yet.
//!
//! A link that is made while no `dpd` runs has none, and nothing but netfilter sees all links without being attached.
//! The rule, in the output chain of a table of our own:
//!
//! ```text
//! tcp flags & (rst | ack) == rst  tcp sport SNAT-PORTS  oif != @hooked  drop
//! ```

use std::io;
use std::ops::RangeInclusive;
use std::sync::PoisonError;

use libc::NLM_F_CREATE;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::Kernel;
use super::error::{Context, Refusal, Result, tolerate};
use super::netlink::{Netlink, Request};

const TABLE: &[u8] = b"causeway\0";
const CHAIN: &[u8] = b"output\0";
const SET: &[u8] = b"hooked\0";
/// What `nft` calls `iface_index`, and its note that such keys are in the host's byte order.
const KEY_TYPE: u32 = 20;
const HOST_ORDER: [u8; 6] = [0, 4, 1, 0, 0, 0];
/// An attribute holds 64 KiB.
const LINKS_PER_MESSAGE: usize = 2048;
const TCP_FLAGS: i32 = 13;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// The ports and links that the table was last given.
#[derive(Default)]
pub(super) struct Resets {
    /// It stays open, since closing it waits for the kernel to free what the last change replaced.
    socket: Option<Netlink>,
    given: Option<(RangeInclusive<u16>, Vec<u32>)>,
}

/// Attributes whose kinds count from one, as those of `linux/netfilter/nf_tables.h` do. An empty one is left out.
fn attributes(values: &[&[u8]]) -> Vec<u8> {
    (1..).zip(values).filter(|(_, value)| !value.is_empty()).flat_map(|(kind, value)| attribute(kind, value)).collect()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn list(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    items.into_iter().flat_map(|item| attribute(1, &item)).collect()
}

fn request(kind: i32, flags: i32, body: &[u8]) -> Request {
    let header = [libc::NFPROTO_INET as u8, 0, 0, 0];
    Request::raw((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags as u16, [&header, body].concat())
}

fn rule(ports: &RangeInclusive<u16>) -> Vec<u8> {
    let (number, data) = (i32::to_be_bytes, |value: &[u8]| attributes(&[value]));
    let expression = |name: &str, values: &[&[u8]]| attributes(&[format!("{name}\0").as_bytes(), &attributes(values)]);
    let register = &number(libc::NFT_REG_1);
    let meta = |key| expression("meta", &[register, &number(key)]);
    let transport = &number(libc::NFT_PAYLOAD_TRANSPORT_HEADER);
    let tcp = |offset, len| expression("payload", &[register, transport, &number(offset), &number(len)]);
    let compare = |how, value: &[u8]| expression("cmp", &[register, &number(how), &data(value)]);
    let drop = attributes(&[&[], &attributes(&[&number(libc::NF_DROP)])]);
    list([
        meta(libc::NFT_META_L4PROTO),
        compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        tcp(TCP_FLAGS, 1),
        expression("bitwise", &[register, register, &number(1), &data(&[RST | ACK]), &data(&[0])]),
        compare(libc::NFT_CMP_EQ, &[RST]),
        tcp(0, 2),
        compare(libc::NFT_CMP_GTE, &ports.start().to_be_bytes()),
        compare(libc::NFT_CMP_LTE, &ports.end().to_be_bytes()),
        meta(libc::NFT_META_OIF),
        expression("lookup", &[SET, register, &[], &[], &number(libc::NFT_LOOKUP_F_INV)]),
        expression("immediate", &[&number(libc::NFT_REG_VERDICT), &drop]),
    ])
}

/// Replaces the table, whether there is one or not.
fn replacement(ports: &RangeInclusive<u16>, links: &[u32]) -> Vec<Request> {
    let (table, number) = (attributes(&[TABLE]), u32::to_be_bytes);
    let hook = attributes(&[&libc::NF_INET_LOCAL_OUT.to_be_bytes(), &libc::NF_IP_PRI_RAW.to_be_bytes()]);
    let (key_len, id) = (number(size_of::<u32>() as u32), number(1));
    let set =
        attributes(&[TABLE, SET, &[], &number(KEY_TYPE), &key_len, &[], &[], &[], &[], &id, &[], &[], &HOST_ORDER]);
    let mut requests = vec![
        request(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &table),
        request(libc::NFT_MSG_DELTABLE, 0, &table),
        request(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, &table),
        request(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &attributes(&[TABLE, &[], CHAIN, &hook, &[], &[], b"filter\0"])),
        request(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &set),
        request(libc::NFT_MSG_NEWRULE, NLM_F_CREATE, &attributes(&[TABLE, CHAIN, &[], &rule(ports)])),
    ];
    requests.extend(links.chunks(LINKS_PER_MESSAGE).map(|links| {
        let elements = list(links.iter().map(|link| attributes(&[&attributes(&[&link.to_ne_bytes()])])));
        request(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &attributes(&[TABLE, SET, &elements]))
    }));
    requests
}

impl Resets {
    /// `None` on a kernel without nftables.
    fn open(&mut self) -> io::Result<Option<&Netlink>> {
        if self.socket.is_none() {
            self.socket = match Netlink::open(NETLINK_NETFILTER) {
                Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => None,
                other => Some(other?),
            };
        }
        Ok(self.socket.as_ref())
    }

    fn has_rule(&mut self) -> Result<bool, Refusal> {
        let Some(socket) = self.open()? else { return Ok(true) };
        let query = request(libc::NFT_MSG_GETRULE, 0, &attributes(&[TABLE, CHAIN]));
        Ok(!socket.dump(query, |_| Some(()))?.is_empty())
    }

    fn commit(&mut self, requests: Vec<Request>) -> Result<(), Refusal> {
        self.open()?.map_or(Ok(()), |socket| socket.transact(libc::NFNL_SUBSYS_NFTABLES as u16, requests))
    }
}

impl Kernel {
    /// Drops the host's resets of stray segments to `ports`, except where they leave by one of the `hooked` links.
    pub fn hold_back_resets(&self, ports: RangeInclusive<u16>, hooked: &[u32]) -> Result<()> {
        let mut resets = self.resets.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = (ports, hooked.to_vec());
        if resets.given.as_ref() != Some(&wanted) || !resets.has_rule().unwrap_or(false) {
            resets.commit(replacement(&wanted.0, hooked)).context(|| "write the nftables table `inet causeway`")?;
            resets.given = Some(wanted);
        }
        Ok(())
    }

    pub(super) fn allow_resets(&self) -> Result<()> {
        let mut resets = self.resets.lock().unwrap_or_else(PoisonError::into_inner);
        let removed = resets.commit(vec![request(libc::NFT_MSG_DELTABLE, 0, &attributes(&[TABLE]))]);
        tolerate(removed, &[libc::ENOENT, libc::EOPNOTSUPP]).context(|| "remove the nftables table `inet causeway`")
    }
}
