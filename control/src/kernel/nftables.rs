//! Writes nftables tables of our own, all of the `inet` family. Kinds and their order are `linux/netfilter/nf_tables.h`'s.

use std::io;

use libc::NLM_F_CREATE;
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::error::{Refusal, tolerate};
use super::netlink::{Netlink, Request};

/// An attribute holds 64 KiB.
const KEYS_PER_MESSAGE: usize = 1024;
/// Tells `nft` that a set's keys are in the host's byte order.
const HOST_ORDER: [u8; 6] = [0, 4, 1, 0, 0, 0];
const NFT_FIB_RESULT_ADDRTYPE: i32 = 3;
const NFTA_FIB_F_DADDR: i32 = 2;

/// Attributes whose kinds count from one. An empty one is left out.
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

fn string(text: &str) -> Vec<u8> {
    format!("{text}\0").into()
}

fn number(value: i32) -> [u8; 4] {
    value.to_be_bytes()
}

fn request(kind: i32, flags: i32, body: &[&[u8]]) -> Request {
    let header = [libc::NFPROTO_INET as u8, 0, 0, 0];
    Request::raw((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags as u16, [&header, &*attributes(body)].concat())
}

/// A rule that drops, as a list of steps. What they load lines up in the registers until a test takes it.
#[derive(Clone, Default)]
pub(super) struct Rule {
    steps: Vec<Vec<u8>>,
    words_loaded: i32,
}

impl Rule {
    const FIRST_REGISTER: [u8; 4] = libc::NFT_REG32_00.to_be_bytes();

    fn step(mut self, name: &str, values: &[&[u8]], words_loaded: i32) -> Self {
        self.steps.push(attributes(&[&string(name), &attributes(values)]));
        Self { words_loaded, ..self }
    }

    fn load(self, name: &str, values: &[&[u8]], bytes: i32) -> Self {
        let (register, words) = (number(libc::NFT_REG32_00 + self.words_loaded), self.words_loaded + (bytes + 3) / 4);
        self.step(name, &[&[&register[..]], values].concat(), words)
    }

    pub fn meta(self, key: i32) -> Self {
        self.load("meta", &[&number(key)], 4)
    }

    pub fn payload(self, base: i32, offset: i32, bytes: i32) -> Self {
        self.load("payload", &[&number(base), &number(offset), &number(bytes)], bytes)
    }

    /// Loads the type of the destination's route, such as `RTN_LOCAL`.
    pub fn destination_type(self) -> Self {
        self.load("fib", &[&number(NFT_FIB_RESULT_ADDRTYPE), &number(NFTA_FIB_F_DADDR)], 4)
    }

    pub fn mask(self, mask: &[u8]) -> Self {
        let (len, zeros, words) = (number(mask.len() as i32), vec![0; mask.len()], self.words_loaded);
        let register = &Self::FIRST_REGISTER;
        self.step("bitwise", &[register, register, &len, &attributes(&[mask]), &attributes(&[&zeros])], words)
    }

    pub fn compare(self, how: i32, value: &[u8]) -> Self {
        self.step("cmp", &[&Self::FIRST_REGISTER, &number(how), &attributes(&[value])], 0)
    }

    pub fn is(self, value: &[u8]) -> Self {
        self.compare(libc::NFT_CMP_EQ, value)
    }

    pub fn look_up(self, set: &str, flags: i32) -> Self {
        self.step("lookup", &[&string(set), &Self::FIRST_REGISTER, &[], &[], &number(flags)], 0)
    }
}

/// What a set's keys are made of. The numbers are `nft`'s, which the kernel only stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Ipv4 = 7,
    Ipv6 = 8,
    Protocol = 12,
    Port = 13,
    Link = 20,
}

/// A table, by its name.
#[derive(Clone, Copy)]
pub(super) struct Table(pub &'static str);

impl Table {
    /// Leaves it empty, whether it was there or not.
    pub fn renew(self) -> Vec<Request> {
        let steps = [
            (libc::NFT_MSG_NEWTABLE, NLM_F_CREATE),
            (libc::NFT_MSG_DELTABLE, 0),
            (libc::NFT_MSG_NEWTABLE, NLM_F_CREATE),
        ];
        steps.map(|(kind, flags)| request(kind, flags, &[&string(self.0)])).into()
    }

    /// A chain that comes before conntrack.
    pub fn chain(self, name: &str, hook: i32) -> Request {
        let hook = attributes(&[&number(hook), &number(libc::NF_IP_PRI_RAW)]);
        request(
            libc::NFT_MSG_NEWCHAIN,
            NLM_F_CREATE,
            &[&string(self.0), &[], &string(name), &hook, &[], &[], &string("filter")],
        )
    }

    pub fn drop_rule(self, chain: &str, rule: Rule) -> Request {
        let verdict = attributes(&[&[], &attributes(&[&number(libc::NF_DROP)])]);
        let steps = list(rule.step("immediate", &[&number(libc::NFT_REG_VERDICT), &verdict], 0).steps);
        request(
            libc::NFT_MSG_NEWRULE,
            NLM_F_CREATE | libc::NLM_F_APPEND,
            &[&string(self.0), &string(chain), &[], &steps],
        )
    }

    /// In a key, each field is padded to whole words.
    pub fn set(self, name: &str, fields: &[Field]) -> Request {
        let kind = number(fields.iter().fold(0, |kind, &field| kind << 6 | field as i32));
        let len = number(fields.iter().map(|&field| if field == Field::Ipv6 { 16 } else { 4 }).sum());
        let notes: &[u8] = if fields == [Field::Link] { &HOST_ORDER } else { &[] };
        let body: [&[u8]; 13] =
            [&string(self.0), &string(name), &[], &kind, &len, &[], &[], &[], &[], &number(1), &[], &[], notes];
        request(libc::NFT_MSG_NEWSET, NLM_F_CREATE, &body)
    }

    pub fn keys(self, set: &str, keys: &[Vec<u8>]) -> Vec<Request> {
        let add = |keys: &[Vec<u8>]| {
            let elements = list(keys.iter().map(|key| attributes(&[&attributes(&[key])])));
            request(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, &[&string(self.0), &string(set), &elements])
        };
        keys.chunks(KEYS_PER_MESSAGE).map(add).collect()
    }
}

/// The way to nftables. It stays open, since closing it waits for the kernel to free what the last change replaced.
#[derive(Default)]
pub(super) struct Nftables(Option<Netlink>);

impl Nftables {
    fn socket(&mut self) -> io::Result<&Netlink> {
        let socket = self.0.take().map_or_else(|| Netlink::open(NETLINK_NETFILTER), Ok)?;
        Ok(self.0.insert(socket))
    }

    /// Fails with `EPROTONOSUPPORT` on a kernel without netfilter.
    pub fn commit(&mut self, requests: Vec<Request>) -> Result<(), Refusal> {
        self.socket()?.transact(libc::NFNL_SUBSYS_NFTABLES as u16, requests)
    }

    pub fn has_rules(&mut self, table: Table) -> Result<bool, Refusal> {
        let query = request(libc::NFT_MSG_GETRULE, 0, &[&string(table.0)]);
        Ok(!self.socket()?.dump(query, |_| Some(()))?.is_empty())
    }

    /// The table need not exist, nor nftables.
    pub fn remove(&mut self, table: Table) -> Result<(), Refusal> {
        let removed = self.commit(vec![request(libc::NFT_MSG_DELTABLE, 0, &[&string(table.0)])]);
        tolerate(removed, &[libc::ENOENT, libc::EOPNOTSUPP, libc::EPROTONOSUPPORT])
    }
}
