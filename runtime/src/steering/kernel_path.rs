//! Keeps true what the programs need to carry open flows themselves.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::bytes_of;
use causeway_dataplane::layout::{CHUNK_COUNTERS, LATE_ADDRESSES, LATE_CHUNKS, LATE_TALLIES, LINE_WORDS, STRIPE_WORDS};
use causeway_dataplane::{Banks, CarriedCounts, FlowTable, Tables, TablesBuilder, Tick, renew_shortcuts};
use libbpf_rs::{MapCore, MapFlags, MapHandle, OpenMapMut, Xdp, XdpFlags};
use nix::unistd::{SysconfVar, sysconf};

use super::object::Loaded;
use super::samples::{self, Samples};
use crate::lines::Lines;
use crate::{FlowMaps, Tallies};

/// More CPUs than this share one stripe of counts.
const MOST_STRIPES: u32 = 64;
/// The kernel's `NETDEV_XDP_ACT_NDO_XMIT`.
const SENDS_XDP: u64 = 4;

pub struct KernelPath {
    pub(super) banks: Banks,
    /// The id of this run's map of counts, which no other run's has.
    pub(super) run: u32,
    pub counts: Arc<CarriedCounts>,
    pub samples: Rc<Samples>,
    late_arrays: MapHandle,
    has_addresses: bool,
}

/// How many CPUs count in a stripe of their own.
pub(super) fn stripes() -> u32 {
    sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(1, |cpus| MOST_STRIPES.min(cpus as u32))
}

/// The nanoseconds by which this process's time namespace puts its monotonic clock ahead, if the kernel has those.
pub(super) fn clock_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut numbers = offsets.strip_prefix("monotonic")?.split_whitespace().map(str::parse::<i64>);
    Some(numbers.next()?.ok()? * 1_000_000_000 + numbers.next()?.ok()?)
}

impl KernelPath {
    /// Readies one map of programs that are about to be loaded.
    pub(super) fn prepare(map: &mut OpenMapMut<'_>, maps: &FlowMaps, stripes: u32) -> libbpf_rs::Result<()> {
        match map.name().to_str() {
            Some("records") => map.reuse_fd(maps.records.as_fd()),
            Some("banks") => map.reuse_fd(maps.banks.as_fd()),
            Some("counts") => map.set_max_entries((stripes + 1) * (STRIPE_WORDS / LINE_WORDS) as u32),
            Some("samples") => map.set_max_entries(samples::RING_BYTES),
            _ => Ok(()),
        }
    }

    pub(super) fn new(loaded: &Loaded, maps: &FlowMaps) -> libbpf_rs::Result<Self> {
        let counts = Lines::of(loaded.map("counts")?)?;
        Ok(Self {
            banks: maps.open_banks()?,
            run: counts.id,
            counts: Arc::new(CarriedCounts::new(Box::new(counts.memory()?))),
            samples: Samples::new(loaded)?.into(),
            late_arrays: loaded.map("late_arrays")?,
            has_addresses: false,
        })
    }

    pub fn banks(&self) -> &Banks {
        &self.banks
    }

    /// The kernel waits for a grace period.
    fn add_late(&self, place: u32, array: &Lines) -> io::Result<()> {
        let fd = array.as_fd().as_raw_fd();
        self.late_arrays.update(bytes_of(&place), bytes_of(&fd), MapFlags::ANY).map_err(io::Error::other)
    }

    /// Lets the programs carry IPv6 flows too, if the maps have room for those by now.
    pub fn follow_maps(&mut self, maps: &FlowMaps) -> io::Result<()> {
        if let Some(addresses) = maps.addresses.as_ref().filter(|_| !self.has_addresses) {
            self.add_late(LATE_ADDRESSES, addresses)?;
            self.has_addresses = true;
        }
        Ok(())
    }

    pub fn set_tallies(&self, tallies: &Tallies) -> io::Result<()> {
        self.add_late(LATE_TALLIES, &tallies.lines)
    }

    /// Asks which of these links can send XDP frames. A veth can only while its peer has XDP or GRO, and a kernel before
    /// 6.3 does not tell.
    pub fn follow_links(&mut self, links: &[u32]) {
        let asker = Xdp::new(self.late_arrays.as_fd());
        let sends =
            |&link: &u32| asker.query(link as i32, XdpFlags::NONE).is_ok_and(|it| it.feature_flags & SENDS_XDP != 0);
        self.banks.set_xdp_senders(links.iter().copied().filter(sends).collect());
    }

    /// Shows the programs the builder's tables, before they are published. It fails only to make room for their counts.
    pub fn mirror(&mut self, builder: &mut TablesBuilder) -> io::Result<()> {
        self.banks.mirror(builder, self.run);
        while let Some(chunk) = self.counts.missing_chunk(builder.tables().stamps().len()) {
            let array = Lines::late("late_counts", 4 * CHUNK_COUNTERS / LINE_WORDS)?;
            let memory = array.memory()?;
            self.add_late(LATE_CHUNKS + chunk as u32, &array)?;
            self.counts.set_chunk(chunk, Box::new(memory));
        }
        Ok(())
    }

    /// Moves the flows among `records` over to the mirrored tables, and then ends all shortcuts of earlier ones.
    pub fn renew(&self, tables: &Tables, table: &FlowTable, records: Range<usize>, now: Tick) {
        renew_shortcuts(tables, table, &self.banks, records, now);
        self.banks.close_others();
    }
}
