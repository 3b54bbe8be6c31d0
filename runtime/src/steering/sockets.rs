//! The map of AF_XDP sockets, and the programs that feed the host port's. They are all that open flows need of a new
//! start, so they are loaded ahead of the rest.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use ahash::HashMap;
use bytemuck::bytes_of;
use causeway_dataplane::Holds;
use causeway_dataplane::layout::*;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::SteeringError;
use super::allowance::{Allowance, Entry};
use super::object::{self, Program};
use crate::Mapping;
use crate::lines::Lines;

const MAPS: [&str; 4] = ["sockets", "losses", "allowances", "holds"];
const PROGRAMS: [&str; 2] = ["causeway_port", "causeway_rest"];

/// Where a socket stands in the map.
pub(crate) struct SocketPlace(u32);

pub struct Sockets {
    /// XDP on the workers' end of the host port.
    pub xdp: Program,
    /// tc ingress there, for what XDP has not taken.
    pub rest: Program,
    pub(super) map: MapHandle,
    pub(super) losses: MapHandle,
    pub(super) allowances: MapHandle,
    allowance_entries: Arc<Mapping>,
    pub(super) holds_map: MapHandle,
    /// For the workers.
    pub holds: Arc<Holds>,
    /// Where each link's queues start in the map. The host port's start at zero.
    firsts: HashMap<u32, u32>,
}

pub(super) fn is_own(program: &OsStr) -> bool {
    PROGRAMS.iter().any(|name| program == *name)
}

impl Sockets {
    pub fn load() -> Result<Self, SteeringError> {
        object::load(
            |object| {
                object.progs_mut().for_each(|mut program| program.set_autoload(is_own(program.name())));
                let mut others = object.maps_mut().filter(|map| MAPS.iter().all(|name| map.name() != *name));
                others.try_for_each(|mut map| map.set_autocreate(false))
            },
            |loaded| {
                let [map, losses, allowances, holds] = MAPS.map(|name| loaded.map(name));
                let (map, losses, allowances, holds) = (map?, losses?, allowances?, Lines::of(holds?)?);
                let bytes = allowances.max_entries() as usize * size_of::<Entry>();
                let allowance_entries = Arc::new(Mapping::shared(allowances.as_fd(), 0, bytes)?);
                let [xdp, rest] = PROGRAMS.map(|name| loaded.program(name));
                Ok(Self {
                    xdp: xdp?,
                    rest: rest?,
                    map,
                    losses,
                    allowances,
                    allowance_entries,
                    holds: Arc::new(Holds(Box::new(holds.memory()?))),
                    holds_map: holds.map,
                    firsts: HashMap::default(),
                })
            },
        )
    }

    /// Gives these links places, as long as there are any. A link keeps the one that it has.
    pub(super) fn assign(&mut self, links: &[u32]) {
        self.firsts.retain(|link, _| links.contains(link));
        let taken: Vec<u32> = self.firsts.values().copied().collect();
        let free = (1..SOCKET_LINKS).map(|slot| slot * QUEUES_PER_LINK).filter(|first| !taken.contains(first));
        let new: Vec<u32> = links.iter().copied().filter(|link| !self.firsts.contains_key(link)).collect();
        self.firsts.extend(new.into_iter().zip(free));
    }

    pub(super) fn first(&self, link: u32) -> Option<u32> {
        self.firsts.get(&link).copied()
    }

    /// With no link, the queue is the host port's.
    fn place(&self, link: Option<u32>, queue: u32) -> Result<u32, SteeringError> {
        let first = link.map_or(Some(0), |link| self.first(link));
        Ok(first.filter(|_| queue < QUEUES_PER_LINK).ok_or(SteeringError::TooManySockets)? + queue)
    }

    pub(crate) fn allowance(&self, link: Option<u32>, queue: u32) -> Result<Allowance, SteeringError> {
        Ok(Allowance { entries: self.allowance_entries.clone(), place: self.place(link, queue)? as usize })
    }

    /// Sends a queue's packets to `socket`, until that is closed.
    pub(crate) fn set(
        &self,
        link: Option<u32>,
        queue: u32,
        socket: BorrowedFd<'_>,
    ) -> Result<SocketPlace, SteeringError> {
        let key = self.place(link, queue)?;
        (self.map.update(bytes_of(&key), bytes_of(&socket.as_raw_fd()), MapFlags::ANY))
            .map(|()| SocketPlace(key))
            .map_err(|cause| SteeringError::map(&self.map, cause))
    }

    /// Tells the programs that packet sockets read the host port, until `socket` is closed.
    pub(crate) fn note_packet_sockets(&self, socket: BorrowedFd<'_>) -> Result<SocketPlace, SteeringError> {
        self.set(None, PACKET_SOCKETS, socket)
    }

    /// Sends the queue's packets through the tc hook again. Closing the socket does the same, but only later.
    pub(crate) fn clear(&self, place: SocketPlace) {
        // The kernel has cleared the place itself if the link is gone.
        self.map.delete(bytes_of(&place.0)).ok();
    }

    /// Packets of ours that were dropped because no socket was there to take them.
    pub fn unserved(&self) -> u64 {
        self.lost(LOSS_NO_SOCKET)
    }

    /// Packets of ours that the kernel could not carry into or out of the host port.
    pub fn uncarried(&self) -> u64 {
        self.lost(LOSS_NOT_CARRIED)
    }

    /// Packets with no flow that were dropped because too many like them were waiting for the workers.
    pub fn shed(&self) -> u64 {
        self.lost(LOSS_SHED)
    }

    fn lost(&self, cause: u32) -> u64 {
        let count = self.losses.lookup(bytes_of(&cause), MapFlags::ANY).ok().flatten();
        count.and_then(|count| bytemuck::try_pod_read_unaligned(&count).ok()).unwrap_or(0)
    }
}
