//! Answers ARP and NDP for addresses that the host does not have, while this gateway is the elected one.

mod frames;
mod sockets;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use causeway_dataplane::spec::Mac;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use frames::Solicitation;
use sockets::{Groups, Wire};

/// A new address is announced at once and then repeated, in case a frame is lost (RFC 4861 section 7.2.6).
const REPEATS: u8 = 2;
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Thousands of addresses are announced in bursts, so that no queue on the way overflows.
const BURST: usize = 64;
const BURST_INTERVAL: Duration = Duration::from_millis(2);

/// What to answer for on one Ethernet link. A link that is down should be left out, so that its return is announced.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Announcement {
    pub link: u32,
    pub mac: Mac,
    /// Answered for, and announced when they are gained.
    pub addresses: BTreeSet<IpAddr>,
    /// Only answered for. List the addresses in use above as well, or neighbours follow a takeover slowly.
    pub prefixes: Vec<IpNet>,
    /// Another gateway may have taken over unnoticed, so announcing waits: it would pull that one's connections away.
    pub only_answers: bool,
}

impl Announcement {
    fn covers(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address) || self.prefixes.iter().any(|prefix| prefix.contains(&address))
    }
}

/// The packet sockets could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot open a packet socket to answer ARP and NDP: {0}; run as root, or with CAP_NET_RAW")]
pub struct AnnounceError(#[from] io::Error);

/// The task that answers and announces.
pub struct Announcer {
    wire: Wire,
    links: BTreeMap<u32, (Announcement, Groups)>,
    /// In the order in which they fall due.
    unsent: VecDeque<Unsent>,
}

struct Unsent {
    due: Instant,
    link: u32,
    address: IpAddr,
    repeats: u8,
}

impl Announcer {
    /// Must be called inside a tokio runtime.
    pub fn open() -> Result<Self, AnnounceError> {
        Ok(Self { wire: Wire::open()?, links: BTreeMap::new(), unsent: VecDeque::new() })
    }

    /// Follows `wanted`, which has at most one entry for each link and none while not elected, until its sender is gone.
    pub async fn run(mut self, mut wanted: watch::Receiver<Vec<Announcement>>) {
        wanted.mark_changed();
        let mut next_burst = Instant::now();
        loop {
            let due = self.unsent.front().map(|unsent| unsent.due.max(next_burst));
            tokio::select! {
                // An address that has been given up must not be answered for once more.
                biased;
                changed = wanted.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    let announcements = wanted.borrow_and_update().clone();
                    self.adopt(announcements);
                }
                () = sleep_until(due.unwrap_or(next_burst)), if due.is_some() => {
                    self.announce_burst();
                    next_burst = Instant::now() + BURST_INTERVAL;
                }
                (link, frame) = self.wire.receive() => self.answer(link, &frame),
            }
        }
    }

    fn adopt(&mut self, announcements: Vec<Announcement>) {
        let mut before = std::mem::take(&mut self.links);
        let now = Instant::now();
        for new in announcements {
            let (old, mut groups) = before.remove(&new.link).unwrap_or_default();
            let is_gained =
                |address: &&IpAddr| old.only_answers || old.mac != new.mac || !old.addresses.contains(address);
            for &address in new.addresses.iter().filter(|_| !new.only_answers).filter(is_gained) {
                self.unsent.push_front(Unsent { due: now, link: new.link, address, repeats: REPEATS });
            }
            if let Err(error) = groups.follow(&new) {
                tracing::warn!(
                    "cannot join the multicast groups of interface {}, so NDP may go unheard: {error}",
                    new.link
                );
            }
            self.links.insert(new.link, (new, groups));
        }
    }

    fn announce_burst(&mut self) {
        let now = Instant::now();
        for _ in 0..BURST {
            let Some(unsent) = self.unsent.pop_front_if(|unsent| unsent.due <= now) else { return };
            let held = self.links.get(&unsent.link).filter(|(link, _)| link.addresses.contains(&unsent.address));
            let Some((link, _)) = held else { continue };
            self.wire.send(link.link, &frames::announcement(link.mac, unsent.address));
            if let Some(repeats) = unsent.repeats.checked_sub(1) {
                self.unsent.push_back(Unsent { due: now + REPEAT_INTERVAL, repeats, ..unsent });
            }
        }
    }

    fn answer(&self, link: u32, frame: &[u8]) {
        if let Some((announcement, _)) = self.links.get(&link)
            && let Some(solicitation) = Solicitation::parse(frame)
            && announcement.covers(solicitation.target())
        {
            self.wire.send(link, &solicitation.answer(announcement.mac));
        }
    }
}
