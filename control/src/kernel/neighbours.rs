//! Reads the kernel's neighbours, and has it verify those that the workers send to.

use std::net::IpAddr;

use causeway_dataplane::spec::{Mac, NeighbourSpec};
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourHeader, NeighbourMessage, NeighbourState,
};

use super::Kernel;
use super::error::{Context, Refusal, Result, attempt_all, tolerate};
use super::netlink::{FAMILIES, Request, address, attribute, family, number};

const NDA_FLAGS_EXT: u16 = 15;

pub(super) struct Neighbour {
    link: u32,
    address: IpAddr,
    /// The kernel gives one only in the states in which it would use it.
    mac: Option<Mac>,
    state: NeighbourState,
    /// Someone else maintains it, by flags that a poke would clear.
    managed: bool,
}

impl Kernel {
    pub(super) fn resolved_neighbours(&self) -> Result<Vec<NeighbourSpec>> {
        let describe = |entry: Neighbour| {
            let mac = entry.mac.filter(|mac| mac[0] & 1 == 0 && *mac != Mac::default())?;
            Some(NeighbourSpec { link: entry.link, address: entry.address, mac })
        };
        let mut neighbours: Vec<_> = self.neighbours()?.into_iter().filter_map(describe).collect();
        neighbours.sort_unstable_by_key(|neighbour| (neighbour.link, neighbour.address));
        Ok(neighbours)
    }

    /// Has the kernel verify the stale neighbours that are wanted, each by its link and address.
    ///
    /// The kernel does so itself only when it sends to one, and the workers' packets bypass it.
    pub fn refresh_stale(&self, is_wanted: impl Fn(u32, IpAddr) -> bool) -> Result<()> {
        let is_due =
            |it: &Neighbour| it.state == NeighbourState::Stale && !it.managed && is_wanted(it.link, it.address);
        attempt_all(self.neighbours()?.into_iter().filter(is_due).map(|entry| {
            tolerate(self.poke(entry.link, entry.address, 0), &[libc::ENOENT, libc::ENODEV])
                .context(|| format!("verify neighbour {}", entry.address))
        }))
    }

    /// Has the kernel resolve one neighbour. The answer arrives as a change of neighbours.
    pub fn resolve(&self, link: u32, address: IpAddr) -> Result<()> {
        let resolve = || match self.poke(link, address, NLM_F_CREATE | NLM_F_EXCL) {
            // A poke takes a permanent entry's permanence away, so an existing entry is looked at first.
            Err(refusal) if refusal.is(libc::EEXIST) => {
                let entry = self.route.get(Request::new(libc::RTM_GETNEIGH, 0, &message(link, address)), parse)?;
                let idle = matches!(entry.state, NeighbourState::Stale | NeighbourState::Failed | NeighbourState::None);
                if idle && !entry.managed { self.poke(link, address, 0) } else { Ok(()) }
            }
            other => other,
        };
        tolerate(resolve(), &[libc::ENOENT]).context(|| format!("resolve neighbour {address}"))
    }

    fn neighbours(&self) -> Result<Vec<Neighbour>> {
        let request = Request::new(libc::RTM_GETNEIGH, 0, &NeighbourMessage::default());
        self.route.dump(request, parse).context(|| "list the neighbours")
    }

    /// Acts as a packet sent to the neighbour would.
    fn poke(&self, link: u32, address: IpAddr, flags: u16) -> Result<(), Refusal> {
        let mut message = message(link, address);
        message.header.flags = NeighbourFlags::Use;
        self.route.change(Request::new(libc::RTM_NEWNEIGH, flags, &message))
    }
}

fn message(link: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(address);
    message.header.ifindex = link;
    message.attributes.push(NeighbourAttribute::Destination(address.into()));
    message
}

pub(super) fn parse(payload: &[u8]) -> Option<Neighbour> {
    let header = NeighbourHeader::parse(payload).ok().filter(|header| FAMILIES.contains(&header.family))?;
    let get = |kind| attribute(&payload[header.buffer_len()..], kind);
    Some(Neighbour {
        link: header.ifindex,
        address: get(libc::NDA_DST).and_then(address)?,
        mac: get(libc::NDA_LLADDR).and_then(|mac| mac.try_into().ok()),
        state: header.state,
        managed: header.flags.contains(NeighbourFlags::ExtLearned)
            || get(NDA_FLAGS_EXT).and_then(number).is_some_and(|flags| flags != 0),
    })
}
