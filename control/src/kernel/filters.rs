//! Classic tc filters, for a kernel without tcx: reading everyone's, and changing ours.

use std::os::fd::{AsRawFd, BorrowedFd};

use causeway_runtime::tcx::Side;
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption};

use super::error::{Context, KernelError, Result, tolerate};
use super::links::Link;
use super::netlink::{Request, attribute, number, text};
use super::{Kernel, Programs};

const NAME: &str = "causeway";
/// Tells our filter from others at the same priority, which mostly use handle 1.
const HANDLE: u32 = 0xca05;
const EVERY_PROTOCOL: u16 = (libc::ETH_P_ALL as u16).to_be();
const TCA_CHAIN: u16 = 11;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_ID: u16 = 11;

/// The word in our filters' name that says that we made their qdisc, as in `causeway:clsact`.
const CLSACT: &str = "clsact";

fn parent(side: Side) -> TcHandle {
    TcHandle {
        major: u16::MAX,
        minor: if side == Side::Ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS },
    }
}

/// Our filter on one side of a link.
pub(super) struct OwnFilter {
    priority: u16,
    program: u32,
    name: String,
}

/// The filters on one side of a link.
pub(super) struct Filters {
    link: u32,
    side: Side,
    own: Option<OwnFilter>,
    has_foreign: bool,
    /// Another's BPF filter runs before ours, which could get ahead of it.
    is_overtaken: bool,
    /// Priorities that hold another classifier or protocol, which the kernel does not let ours share.
    taken: Vec<u16>,
}

pub(super) enum Entry {
    Own(OwnFilter),
    Foreign {
        takes: Option<u16>,
    },
    /// Another's BPF filter for every protocol, whose priority ours can share.
    Rival,
    /// The heading that the kernel lists before the BPF filters of each priority.
    Heading,
}

impl Filters {
    fn words(&self) -> impl Iterator<Item = &str> {
        self.own.iter().flat_map(|own| own.name.split(':'))
    }

    /// Our program, if it is as far ahead as it can be.
    fn leader(&self) -> Option<u32> {
        self.own.as_ref().filter(|_| !self.is_overtaken).map(|own| own.program)
    }

    /// The XDP programs that the name of a first release's filter says are ours, as in `causeway:xdp=41`.
    pub fn named_xdp(&self) -> impl Iterator<Item = u32> {
        self.words().filter_map(|word| word.strip_prefix("xdp=")?.parse().ok())
    }

    /// Replaces ours in place, or adds it at the first usable priority, where it runs before those already there.
    fn put(&self, program: BorrowedFd<'_>, owns_qdisc: bool) -> Request {
        let own = self.own.as_ref().filter(|_| !self.is_overtaken).map(|own| own.priority);
        let first_usable = || (1..u16::MAX).find(|priority| !self.taken.contains(priority)).unwrap_or(u16::MAX);
        let mut message = self.message(own.unwrap_or_else(first_usable));
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(if owns_qdisc { format!("{NAME}:{CLSACT}") } else { NAME.into() }),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        Request::new(libc::RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, &message)
    }

    fn remove(&self) -> Option<Request> {
        self.own.as_ref().map(|own| Request::new(libc::RTM_DELTFILTER, 0, &self.message(own.priority)))
    }

    fn message(&self, priority: u16) -> TcMessage {
        let mut message = tc_message(self.link, parent(self.side));
        message.header.handle = HANDLE.into();
        message.header.info = u32::from(priority) << 16 | u32::from(EVERY_PROTOCOL);
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }
}

fn owns_qdisc(filters: &[Filters; 2]) -> bool {
    filters.iter().flat_map(Filters::words).any(|word| word == CLSACT)
}

impl Kernel {
    /// Makes the tc programs among `programs` our only filters on the link, which now has `filters`.
    pub(super) fn set_filters(&self, link: &Link, filters: [Filters; 2], programs: Programs<'_>) -> Result<()> {
        if programs.tc().iter().all(Option::is_none) {
            return self.remove_filters(link, &filters);
        }
        match self.put_filters(link, filters, programs) {
            // A network plugin hooks a new link at the same moment as we do, and may add the qdisc first.
            Err(error) if error.is(libc::EEXIST) => self.put_filters(link, self.filters(link.spec.index)?, programs),
            other => other,
        }
    }

    fn put_filters(&self, link: &Link, filters: [Filters; 2], programs: Programs<'_>) -> Result<()> {
        let (index, name) = (link.spec.index, &link.spec.name);
        let qdisc = self.hook_qdiscs()?.into_iter().find(|(other, _)| *other == index).map(|(_, kind)| kind);
        let (is_new, one_sided) = (qdisc.is_none(), qdisc.filter(|kind| kind != CLSACT));
        let change = |(side, program): (&Filters, Option<super::Program<'_>>)| match program {
            // On an `ingress` qdisc this function fails below, and is called again at every tc event. Replacing a filter that
            // is already right would cause such an event, and so a loop.
            Some((_, id)) if one_sided.is_some() && side.leader() == Some(id) => [None, None],
            // The filter that was added last runs first.
            Some((program, _)) => {
                [side.remove().filter(|_| side.is_overtaken), Some(side.put(program, is_new || owns_qdisc(&filters)))]
            }
            None => [side.remove(), None],
        };
        // The older `ingress` qdisc would accept our egress filter, and run it on ingress.
        let sides = filters.iter().zip(programs.tc()).take(if one_sided.is_some() { 1 } else { 2 });
        let requests: Vec<_> = is_new
            .then(|| qdisc_request(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, index))
            .into_iter()
            .chain(sides.flat_map(change).flatten())
            .collect();
        if !requests.is_empty() {
            self.route.change_together(&requests).context(|| format!("attach tc programs to {name:?}"))?;
        }
        // Nothing that is on its way into a pod's veth needs the egress hook.
        let is_missed = programs.egress.is_some() && link.details.kind.as_deref() != Some("veth");
        one_sided
            .filter(|_| is_missed)
            .map_or(Ok(()), |kind| Err(KernelError::ForeignQdisc { link: name.clone(), kind }))
    }

    pub(super) fn has_filters(&self, link: u32, programs: Programs<'_>) -> Result<bool> {
        let running = self.filters(link)?.map(|side| side.leader());
        let wanted = programs.tc().map(|program| program.map(|(_, id)| id));
        // An `ingress` qdisc shows its filters for either side.
        Ok(running == wanted || wanted[0].is_some() && running == [wanted[0]; 2])
    }

    pub(super) fn is_first_priority_taken(&self, link: u32) -> bool {
        self.filters_on(link, Side::Ingress).is_ok_and(|filters| filters.taken.contains(&1))
    }

    /// Removes our filters, and their qdisc if we made it and nobody else uses it.
    pub(super) fn remove_filters(&self, link: &Link, filters: &[Filters; 2]) -> Result<()> {
        let requests = if owns_qdisc(filters) && !filters.iter().any(|side| side.has_foreign) {
            vec![qdisc_request(libc::RTM_DELQDISC, 0, link.spec.index)]
        } else {
            filters.iter().filter_map(Filters::remove).collect()
        };
        requests.into_iter().try_for_each(|request| {
            tolerate(self.route.change(request), &[libc::ENOENT])
                .context(|| format!("remove the tc programs from {:?}", link.spec.name))
        })
    }

    /// Notes the XDP programs that our filters name, and returns the links that have such filters.
    pub(super) fn learn_from_filters(&self) -> Result<Vec<u32>> {
        let mut links = Vec::new();
        for (link, _) in self.hook_qdiscs()? {
            let filters = self.filters(link)?;
            self.own.lock().ids.extend(filters.iter().flat_map(Filters::named_xdp));
            links.extend(filters.iter().any(|side| side.own.is_some()).then_some(link));
        }
        Ok(links)
    }

    /// The ingress and the egress filters. A link without the qdisc, or one that is gone, has none.
    pub(super) fn filters(&self, link: u32) -> Result<[Filters; 2]> {
        Ok([self.filters_on(link, Side::Ingress)?, self.filters_on(link, Side::Egress)?])
    }

    fn filters_on(&self, link: u32, side: Side) -> Result<Filters> {
        let request = Request::new(libc::RTM_GETTFILTER, 0, &tc_message(link, parent(side)));
        let entries =
            self.route.dump(request, parse_filter).context(|| format!("list the tc filters of interface {link}"))?;
        let mut filters = Filters { link, side, own: None, has_foreign: false, is_overtaken: false, taken: Vec::new() };
        let mut has_rival = false;
        for entry in entries {
            match entry {
                Entry::Own(own) => (filters.own, filters.is_overtaken) = (Some(own), has_rival),
                Entry::Rival => (filters.has_foreign, has_rival) = (true, true),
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
    fn hook_qdiscs(&self) -> Result<Vec<(u32, String)>> {
        let parse = |payload: &[u8]| {
            let header = TcHeader::parse(payload).ok().filter(|header| header.parent == TcHandle::CLSACT)?;
            Some((header.index as u32, text(attribute(&payload[header.buffer_len()..], libc::TCA_KIND)?)))
        };
        self.route.dump(Request::new(libc::RTM_GETQDISC, 0, &TcMessage::default()), parse).context(|| "list the qdiscs")
    }
}

fn qdisc_request(kind: u16, flags: u16, link: u32) -> Request {
    let mut message = tc_message(link, TcHandle::CLSACT);
    message.header.handle = TcHandle { major: u16::MAX, minor: 0 };
    message.attributes.push(TcAttribute::Kind(CLSACT.into()));
    Request::new(kind, flags, &message)
}

fn tc_message(link: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::default();
    message.header.index = link as i32;
    message.header.parent = parent;
    message
}

pub(super) fn parse_filter(payload: &[u8]) -> Option<Entry> {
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
        let name = option(TCA_BPF_NAME).map(text).filter(|name| name.split(':').next() == Some(NAME))?;
        Some(OwnFilter { priority, program: number(option(TCA_BPF_ID)?)?, name })
    };
    Some(match u32::from(header.handle) {
        0 => Entry::Heading,
        HANDLE => own().map_or(Entry::Foreign { takes: Some(priority) }, Entry::Own),
        _ => Entry::Rival,
    })
}
