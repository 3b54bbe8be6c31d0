//! tc filters on a link's clsact qdisc: reading everyone's, and the requests that change ours.

use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption};

use super::Kernel;
use super::error::{Context, Result};
use super::netlink::{Request, attribute, number, text};

const NAME: &str = "causeway";
/// Tells our filter from others at the same priority, which mostly use handle 1.
const HANDLE: u32 = 0xca05;
const EVERY_PROTOCOL: u16 = (libc::ETH_P_ALL as u16).to_be();
const TCA_CHAIN: u16 = 11;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_ID: u16 = 11;

/// One of a clsact qdisc's two hooks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Ingress,
    Egress,
}

impl Side {
    fn parent(self) -> TcHandle {
        let minor = if self == Self::Ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        TcHandle { major: u16::MAX, minor }
    }
}

/// What else on a link is ours. It is kept as our filters' name, such as `causeway:clsact:xdp=41:xdp=57`.
///
/// Asking the kernel about a program by its id takes `CAP_SYS_ADMIN`, and a file could disagree with the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Claim {
    pub qdisc: bool,
    pub xdp: Vec<u32>,
}

impl Claim {
    fn parse(name: &str) -> Option<Self> {
        let mut words = name.split(':');
        (words.next()? == NAME).then(|| Self {
            qdisc: words.clone().any(|word| word == "clsact"),
            xdp: words.filter_map(|word| word.strip_prefix("xdp=")?.parse().ok()).collect(),
        })
    }

    pub fn merge(mut self, other: &Self) -> Self {
        self.qdisc |= other.qdisc;
        self.xdp.extend(&other.xdp);
        self
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NAME}{}", if self.qdisc { ":clsact" } else { "" })?;
        self.xdp.iter().try_for_each(|id| write!(f, ":xdp={id}"))
    }
}

/// Our filter on one side of a link.
pub(super) struct OwnFilter {
    pub priority: u16,
    pub program: u32,
    pub claim: Claim,
}

/// The filters on one side of a link.
pub(super) struct Filters {
    link: u32,
    side: Side,
    pub own: Option<OwnFilter>,
    pub has_foreign: bool,
    /// Priorities that hold another classifier or protocol, which the kernel does not let ours share.
    taken: Vec<u16>,
}

enum Entry {
    Own(OwnFilter),
    Foreign {
        takes: Option<u16>,
    },
    /// The heading that the kernel lists before the BPF filters of each priority.
    Heading,
}

impl Filters {
    /// Replaces ours in place, or adds it at the first usable priority, where it runs before those already there.
    pub fn put(&self, program: BorrowedFd<'_>, claim: &Claim) -> Request {
        let mut message = self.message();
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(claim.to_string()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        Request::new(libc::RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, &message)
    }

    /// Removes ours, be it the one that was read or the one that `put` has added since.
    pub fn remove(&self) -> Request {
        Request::new(libc::RTM_DELTFILTER, 0, &self.message())
    }

    fn message(&self) -> TcMessage {
        let first_usable = || (1..u16::MAX).find(|priority| !self.taken.contains(priority)).unwrap_or(u16::MAX);
        let priority = self.own.as_ref().map_or_else(first_usable, |own| own.priority);
        let mut message = tc_message(self.link, self.side.parent());
        message.header.handle = HANDLE.into();
        message.header.info = u32::from(priority) << 16 | u32::from(EVERY_PROTOCOL);
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }
}

impl Kernel {
    /// The ingress and the egress filters. A link without the qdisc, or one that is gone, has none.
    pub(super) fn filters(&self, link: u32) -> Result<[Filters; 2]> {
        Ok([self.filters_on(link, Side::Ingress)?, self.filters_on(link, Side::Egress)?])
    }

    fn filters_on(&self, link: u32, side: Side) -> Result<Filters> {
        let request = Request::new(libc::RTM_GETTFILTER, 0, &tc_message(link, side.parent()));
        let entries =
            self.route.dump(request, parse_filter).context(|| format!("list the tc filters of interface {link}"))?;
        let mut filters = Filters { link, side, own: None, has_foreign: false, taken: Vec::new() };
        for entry in entries {
            match entry {
                Entry::Own(own) => filters.own = Some(own),
                Entry::Foreign { takes } => {
                    filters.has_foreign = true;
                    filters.taken.extend(takes);
                }
                Entry::Heading => {}
            }
        }
        Ok(filters)
    }

    /// Each link that has a qdisc in clsact's place, with that qdisc's kind.
    pub(super) fn hook_qdiscs(&self) -> Result<Vec<(u32, String)>> {
        let parse = |payload: &[u8]| {
            let header = TcHeader::parse(payload).ok().filter(|header| header.parent == TcHandle::CLSACT)?;
            Some((header.index as u32, text(attribute(&payload[header.buffer_len()..], libc::TCA_KIND)?)))
        };
        self.route.dump(Request::new(libc::RTM_GETQDISC, 0, &TcMessage::default()), parse).context(|| "list the qdiscs")
    }
}

pub(super) fn add_qdisc(link: u32) -> Request {
    Request::new(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &qdisc_message(link))
}

pub(super) fn remove_qdisc(link: u32) -> Request {
    Request::new(libc::RTM_DELQDISC, 0, &qdisc_message(link))
}

fn qdisc_message(link: u32) -> TcMessage {
    let mut message = tc_message(link, TcHandle::CLSACT);
    message.header.handle = TcHandle { major: u16::MAX, minor: 0 };
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    message
}

fn tc_message(link: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::default();
    message.header.index = link as i32;
    message.header.parent = parent;
    message
}

fn parse_filter(payload: &[u8]) -> Option<Entry> {
    let header = TcHeader::parse(payload).ok()?;
    let get = |kind| attribute(&payload[header.buffer_len()..], kind);
    let (priority, protocol) = ((header.info >> 16) as u16, header.info as u16);
    if get(TCA_CHAIN).and_then(number).is_some_and(|chain| chain != 0) {
        return Some(Entry::Foreign { takes: None });
    }
    if get(libc::TCA_KIND).map(text).as_deref() != Some("bpf") || protocol != EVERY_PROTOCOL {
        return Some(Entry::Foreign { takes: Some(priority) });
    }
    let option = |kind| attribute(get(libc::TCA_OPTIONS)?, kind);
    let own = || {
        let claim = Claim::parse(&text(option(TCA_BPF_NAME)?))?;
        Some(OwnFilter { priority, program: number(option(TCA_BPF_ID)?)?, claim })
    };
    Some(match u32::from(header.handle) {
        0 => Entry::Heading,
        HANDLE => own().map_or(Entry::Foreign { takes: Some(priority) }, Entry::Own),
        _ => Entry::Foreign { takes: None },
    })
}
