//! The nftables table that takes a question through the host's firewall, and the sockets on which it is reported.
//!
//! A question gets a conntrack zone of its own, and is translated ahead of any service proxy. After every other chain it is
//! logged to its asker's group and dropped, before conntrack has confirmed it. The table is this process's alone: it
//! survives `flush ruleset`, and goes with the process.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use causeway_dataplane::layout::*;
use causeway_runtime::{Reports, link_address};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, sockopt};

use super::LABEL;
use crate::kernel::Kernel;
use crate::kernel::error::{Context, Refusal, Result};
use crate::kernel::netlink::{Netlink, Request, put};
use crate::kernel::nftables::{Rule, Table};

pub(super) const TABLE: Table<'_> = Table::inet("causeway-questions");
const REPORT: &str = "report";
const UNFORWARDED: &str = "unforwarded";
const FORCED: &str = "forced";
/// The workers' questions are in this zone, and those of `dpctl explain` in the next.
const ZONE: u16 = 0xca04;
const FIRST_GROUP: u16 = 0xca00;
const NFT_CT_ZONE: i32 = 17;
/// Before defragmentation, and so before every chain of iptables'.
const FIRST: i32 = -450;
/// Just before conntrack confirms a connection.
const LAST: i32 = i32::MAX - 1;
/// Each report takes a buffer of some KiB.
const QUEUE_BYTES: usize = 16 << 20;
const EXPLAINER_PATIENCE_MILLIS: u8 = 50;

/// All that the table depends on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Questions {
    pub workers: u8,
    /// The kernel forwards no IPv4 from these links. Only prerouting can judge such packets.
    pub unforwarded_links: Vec<u32>,
    /// Unless it forwards IPv6 from every link: those from which it does.
    pub ipv6_only_from: Option<Vec<u32>>,
    /// kube-proxy's own accept would let a masqueraded question skip the drops behind it, so its mark is taken off.
    pub accepts_masqueraded: bool,
}

fn field(rule: Rule, at: usize, bytes: i32) -> Rule {
    rule.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, at as i32, bytes)
}

impl Questions {
    fn content(&self) -> Vec<Request> {
        let question = || Rule::default().meta(libc::NFT_META_PRIORITY).is(&QUESTION_PRIORITY.to_ne_bytes());
        let in_zone = |rule: Rule| rule.conntrack(NFT_CT_ZONE).mask(&(!1u16).to_ne_bytes()).is(&ZONE.to_ne_bytes());
        let by_explainer = |how| field(question(), QUESTION_ASKER, 1).compare(how, &[EXPLAINER]);
        let set_zone = |rule: Rule, zone: u16| rule.value(&zone.to_ne_bytes()).set_conntrack(NFT_CT_ZONE);
        let set_mark = |rule: Rule, mark: u32| {
            let others = (!MASQUERADE_MARK).to_ne_bytes();
            rule.meta(libc::NFT_META_MARK).flip(&others, &mark.to_ne_bytes()).set_meta(libc::NFT_META_MARK)
        };
        let translate = |family, bytes| {
            field(field(question().of_family(family == libc::NFPROTO_IPV6), QUESTION_ADDRESS, bytes), QUESTION_PORT, 2)
                .translate_destination(family)
        };

        let zoning =
            vec![set_zone(by_explainer(libc::NFT_CMP_NEQ), ZONE), set_zone(by_explainer(libc::NFT_CMP_EQ), ZONE + 1)];
        let untracked = vec![in_zone(question()).accept(), question().discard()];
        let translating = vec![
            set_mark(field(question(), QUESTION_IS_MASQUERADED, 1).is(&[1]), MASQUERADE_MARK),
            translate(libc::NFPROTO_IPV4, 4),
            translate(libc::NFPROTO_IPV6, 16),
        ];
        let mut routing = vec![
            question().meta(libc::NFT_META_MARK).conntrack(libc::NFT_CT_MARK).set_payload(QUESTION_MARKS as i32),
            question().of_family(false).meta(libc::NFT_META_IIF).look_up(UNFORWARDED, 0).go_to(REPORT),
        ];
        let unforced = question().of_family(true).meta(libc::NFT_META_IIF).look_up(FORCED, libc::NFT_LOOKUP_F_INV);
        routing.extend(self.ipv6_only_from.is_some().then(|| unforced.go_to(REPORT)));
        let labelled =
            in_zone(Rule::default()).value(&(1u128 << LABEL).to_ne_bytes()).set_conntrack(libc::NFT_CT_LABELS);
        let forwarding = vec![if self.accepts_masqueraded { set_mark(labelled, 0) } else { labelled }];
        let leaving = vec![in_zone(Rule::default()).conntrack(libc::NFT_CT_DIRECTION).is(&[0]).go_to(REPORT)];
        // A firewall's rejection goes to the client, unless that is only imagined.
        let rejections = vec![Rule::default().conntrack(NFT_CT_ZONE).is(&(ZONE + 1).to_ne_bytes()).discard()];
        let chains = [
            ("zone", "filter", libc::NF_INET_PRE_ROUTING, FIRST, zoning),
            ("tracked", "filter", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_CONNTRACK + 1, untracked),
            ("translate", "nat", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST - 10, translating),
            ("prerouting", "filter", libc::NF_INET_PRE_ROUTING, LAST, routing),
            ("input", "filter", libc::NF_INET_LOCAL_IN, FIRST, vec![question().go_to(REPORT)]),
            ("forward", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER - 1, forwarding),
            ("output", "filter", libc::NF_INET_LOCAL_OUT, FIRST, rejections),
            ("postrouting", "filter", libc::NF_INET_POST_ROUTING, LAST, leaving),
        ];

        let mut requests = vec![TABLE.plain_chain(REPORT)];
        requests.extend(TABLE.link_set(UNFORWARDED, &self.unforwarded_links));
        requests.extend(TABLE.link_set(FORCED, self.ipv6_only_from.as_deref().unwrap_or_default()));
        let report = |asker| field(Rule::default(), QUESTION_ASKER, 1).is(&[asker]).log(group_of(asker)).discard();
        let reports = (0..self.workers).chain([EXPLAINER]).map(report).chain([Rule::default().discard()]);
        requests.extend(reports.map(|rule| TABLE.rule(REPORT, rule)));
        for (name, kind, hook, priority, rules) in chains {
            requests.push(TABLE.hooked_chain(name, kind, hook, priority));
            requests.extend(rules.into_iter().map(|rule| TABLE.rule(name, rule)));
        }
        requests
    }
}

impl Kernel {
    /// Writes the table, or removes it. `is_there` says that this process has written it before.
    pub fn set_questions(&self, questions: Option<&Questions>, is_there: bool) -> Result<()> {
        let mut nftables = self.nftables.lock();
        let written = match questions {
            Some(questions) => {
                let start = if is_there { TABLE.remove_rules() } else { TABLE.renew_as_owner() };
                nftables.commit(start.into_iter().chain(questions.content()).collect())
            }
            None => nftables.remove(TABLE),
        };
        written.context(|| "write the nftables table `inet causeway-questions`")
    }
}

fn group_of(asker: u8) -> u16 {
    FIRST_GROUP + u16::from(asker)
}

/// The socket on which a worker's questions are reported. The attributes are `linux/netfilter/nfnetlink_log.h`'s.
pub fn open_reports(asker: u8) -> Result<Reports> {
    let open = || -> Result<Reports, Refusal> {
        let netlink = Netlink::open(NETLINK_NETFILTER)?;
        let mode = [&128u32.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
        let settings = [
            put(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]),
            put(libc::NFULA_CFG_MODE as u16, &mode),
            put(libc::NFULA_CFG_QTHRESH as u16, &1u32.to_be_bytes()),
        ];
        let (subsystem, group) = (libc::NFNL_SUBSYS_ULOG, group_of(asker));
        netlink.change(Request::netfilter(
            subsystem,
            libc::NFULNL_MSG_CONFIG,
            0,
            libc::AF_UNSPEC,
            group,
            &settings.concat(),
        ))?;
        socket::setsockopt(&netlink, sockopt::RcvBufForce, &QUEUE_BYTES).map_err(io::Error::from)?;
        Ok(Reports::new(netlink.as_fd().try_clone_to_owned()?))
    };
    open().context(|| format!("listen on netfilter's log group {}", group_of(asker)))
}

/// Asks the firewall on behalf of `dpctl explain`.
pub struct Explainer {
    sender: OwnedFd,
    reports: Reports,
}

impl Explainer {
    pub fn open() -> Result<Self> {
        let sender = socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
        Ok(Self {
            sender: sender.map_err(io::Error::from).context(|| "open a packet socket")?,
            reports: open_reports(EXPLAINER)?,
        })
    }

    /// Sends a question by the workers' end of the host port, and waits a moment for its report.
    pub fn consult(&mut self, worker_end: u32, frame: &[u8]) -> Option<Vec<u8>> {
        while self.reports.take().is_some() {}
        socket::sendto(self.sender.as_raw_fd(), frame, &link_address(worker_end, 0).ok()?, MsgFlags::empty()).ok()?;
        poll(&mut [PollFd::new(self.reports.as_fd(), PollFlags::POLLIN)], EXPLAINER_PATIENCE_MILLIS).ok()?;
        self.reports.take().map(<[u8]>::to_vec)
    }
}
