//! The part of the tables that the programs read: stamps, hops, links and timeouts.
//!
//! Counters and hops are numbered afresh by each run, and hops by each change of the network. So each numbering has a bank
//! of its own, which its stamps name. The old bank stays open, so that the programs go on carrying its flows, until the
//! caller has renewed as many shortcuts as it means to and calls `close_others`. Any other flow gets a new shortcut from
//! a worker or from a later renewal. The banks outlive the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::conntrack::{Memory, Shortcut};
use crate::layout::*;
use crate::route::{HopKey, Network};
use crate::spec::{LinkKind, Mac};
use crate::tables::{Tables, TablesBuilder};

pub struct Banks {
    memory: Box<dyn Memory>,
    /// The tables that were last written.
    written: Option<Tables>,
    /// The interface indexes of the links that can send XDP frames.
    xdp_senders: Vec<u32>,
}

fn flag(is_set: bool, mask: u64) -> u64 {
    placed(is_set.into(), mask)
}

fn mac_word([a, b, c, d, e, f]: Mac) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

/// Leaves alone the words that are right, whose lines the programs have cached.
fn write(to: &[AtomicU64], words: impl IntoIterator<Item = u64>) {
    for (word, value) in to.iter().zip(words).filter(|(word, value)| word.load(Ordering::SeqCst) != *value) {
        word.store(value, Ordering::SeqCst);
    }
}

impl Banks {
    pub const LINES: usize = BANKS * BANK_WORDS / LINE_WORDS;

    /// The banks in `memory`, as an earlier run has left them or all zeros.
    pub fn new(memory: Box<dyn Memory>) -> Self {
        Self { memory, written: None, xdp_senders: Vec::new() }
    }

    fn bank(&self, epoch: usize) -> &[AtomicU64] {
        &self.memory.words()[(epoch - 1) * BANK_WORDS..][..BANK_WORDS]
    }

    fn word(&self, epoch: usize, at: usize) -> u64 {
        self.bank(epoch)[at].load(Ordering::SeqCst)
    }

    fn is_open(&self, epoch: usize) -> bool {
        epoch != 0 && self.word(epoch, BANK_HEAD) & HEAD_OPEN != 0
    }

    /// The bank that has been closed longest. Should all be open, it closes the oldest.
    fn vacate(&self) -> usize {
        let age = |&epoch: &usize| (self.is_open(epoch), self.word(epoch, BANK_SERIAL));
        let epoch = (1..=BANKS).min_by_key(age).unwrap_or(1);
        write(&self.bank(epoch)[BANK_HEAD..], [0]);
        epoch
    }

    /// At a start: by epoch, whether its shortcuts still hold. One bank is left for this run.
    pub fn inherit(&self) -> [bool; BANKS + 1] {
        self.vacate();
        std::array::from_fn(|epoch| self.is_open(epoch))
    }

    /// Whether no program can be carrying a flow by them.
    pub fn are_closed(&self) -> bool {
        !(1..=BANKS).any(|epoch| self.is_open(epoch))
    }

    /// Ends the shortcuts of all tables but those last written.
    pub fn close_others(&self) {
        let own = self.written.as_ref().map(|tables| tables.epoch);
        (1..=BANKS).filter(|&epoch| Some(epoch) != own).for_each(|epoch| write(&self.bank(epoch)[BANK_HEAD..], [0]));
    }

    /// Shows the programs of `run` the builder's tables. Call it before those are published.
    pub fn mirror(&mut self, builder: &mut TablesBuilder, run: u32) {
        if builder.tables().epoch == 0 {
            let serial = (1..=BANKS).map(|epoch| self.word(epoch, BANK_SERIAL)).max().unwrap_or(0) + 1;
            builder.set_epoch(self.vacate());
            write(&self.bank(builder.tables().epoch)[BANK_SERIAL..], [serial]);
            self.written = None;
        }
        let (tables, old) = (builder.tables(), self.written.take());
        let bank = self.bank(tables.epoch);
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(&old.network, &tables.network)) {
            self.write_links(tables);
            write_hops(bank, &tables.network);
        }
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(&old.stamps, &tables.stamps)) {
            let packed = |four: &[u16]| four.iter().rev().fold(0, |word, &stamp| word << 16 | u64::from(stamp));
            write(&bank[BANK_STAMPS..], tables.stamps.chunks(4).map(packed));
        }
        write(&bank[BANK_LIFETIMES..], tables.lifetimes().words());
        let head = HEAD_OPEN | flag(tables.policy.mss_clamp, HEAD_CLAMPS_MSS) | placed(run.into(), HEAD_RUN);
        write(&bank[BANK_HEAD..], [head]);
        self.written = Some(tables.clone());
    }

    /// Says which links can send XDP frames. What leaves by any other is carried at tc.
    pub fn set_xdp_senders(&mut self, links: Vec<u32>) {
        if self.xdp_senders != links {
            self.xdp_senders = links;
            self.written.iter().for_each(|tables| self.write_links(tables));
        }
    }

    fn write_links(&self, tables: &Tables) {
        for (id, link) in tables.network.links() {
            let fields = placed(link.index.into(), LINK_INDEX)
                | placed(link.mtu.into(), LINK_MTU)
                | flag(link.is_uncarried, LINK_UNCARRIED)
                | flag(link.is_virtual, LINK_VIRTUAL)
                | flag(link.kind == Some(LinkKind::Tunnel), LINK_TUNNEL)
                | flag(self.xdp_senders.contains(&link.index), LINK_SENDS_XDP);
            write(&self.bank(tables.epoch)[BANK_LINKS + 2 * usize::from(id.0)..], [fields, mac_word(link.mac)]);
        }
    }

    /// The interface index that a shortcut of any run expects its packets by, and whether through the kernel.
    pub(crate) fn arrival(&self, shortcut: Shortcut) -> Option<(u32, bool)> {
        let (epoch, arrival) = (Some(shortcut.epoch()).filter(|&epoch| epoch != 0)?, u64::from(shortcut.arrival().0));
        let link = self.word(epoch, BANK_LINKS + 2 * field(arrival, ARRIVAL_LINK) as usize);
        Some((field(link, LINK_INDEX) as u32, arrival & ARRIVAL_VIA_KERNEL != 0))
    }
}

/// Within an epoch only a hop's MAC changes, which is one word, so the programs never read half a change.
fn write_hops(bank: &[AtomicU64], network: &Network) {
    for (&key, id) in &network.hop_ids {
        let words = match key {
            HopKey::Out(link, neighbour, mtu) => {
                let fields = placed(link.0.into(), HOP_LINK) | placed(mtu.into(), HOP_MTU);
                let hop = network.hops[usize::from(id.0)];
                let mac =
                    hop.macs.first_chunk().filter(|_| !hop.out_port.is_host_port()).map_or(0, |mac| mac_word(*mac));
                let address = neighbour.map_or(0, |address| address.0.swap_bytes());
                [fields | flag(neighbour.is_some(), HOP_HAS_ADDRESS), mac, address as u64, (address >> 64) as u64]
            }
            HopKey::Route(link) => {
                let fields = placed(link.0.into(), HOP_LINK) | placed(u16::MAX.into(), HOP_MTU);
                [fields | HOP_INJECTS | HOP_FORWARDED | HOP_ROUTED, 0, 0, 0]
            }
            HopKey::Inject { link, is_forwarded } => {
                let mtu = network.link(link).map_or(0, |link| link.mtu);
                let fields = placed(link.0.into(), HOP_LINK) | placed(mtu.into(), HOP_MTU);
                [fields | HOP_INJECTS | flag(is_forwarded, HOP_FORWARDED), 0, 0, 0]
            }
        };
        write(&bank[BANK_HOPS + 4 * usize::from(id.0)..], words);
    }
}
