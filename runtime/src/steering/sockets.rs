//! The map of AF_XDP sockets, and the program that feeds the host port's. They are all that open flows need of a new
//! start, so they are loaded ahead of the rest.

use std::os::fd::{AsRawFd, BorrowedFd};

use ahash::HashMap;
use bytemuck::bytes_of;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::SteeringError;
use super::maps::{QUEUES_PER_LINK, SOCKET_LINKS};
use super::object::{self, Program};

pub(super) const PROGRAM: &str = "causeway_port";

/// Where a socket stands in the map.
pub(crate) struct SocketPlace(u32);

pub struct Sockets {
    /// XDP on the workers' end of the host port.
    pub program: Program,
    pub(super) map: MapHandle,
    pub(super) losses: MapHandle,
    /// Where each link's queues start in the map. The host port's start at zero.
    firsts: HashMap<u32, u32>,
}

impl Sockets {
    pub fn load() -> Result<Self, SteeringError> {
        object::load(
            |object| {
                object.progs_mut().for_each(|mut program| program.set_autoload(program.name() == PROGRAM));
                let mut others = object.maps_mut().filter(|map| map.name() != "sockets" && map.name() != "losses");
                others.try_for_each(|mut map| map.set_autocreate(false))
            },
            |loaded| {
                let (map, losses) = (loaded.map("sockets")?, loaded.map("losses")?);
                Ok(Self { program: loaded.program(PROGRAM)?, map, losses, firsts: HashMap::default() })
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

    /// Sends a queue's packets to `socket`, until that is closed. With no link, the queue is the host port's.
    pub(crate) fn set(
        &self,
        link: Option<u32>,
        queue: u32,
        socket: BorrowedFd<'_>,
    ) -> Result<SocketPlace, SteeringError> {
        let first = link.map_or(Some(0), |link| self.first(link));
        let key = first.filter(|_| queue < QUEUES_PER_LINK).ok_or(SteeringError::TooManySockets)? + queue;
        (self.map.update(bytes_of(&key), bytes_of(&socket.as_raw_fd()), MapFlags::ANY))
            .map(|()| SocketPlace(key))
            .map_err(|cause| SteeringError::map(&self.map, cause))
    }

    /// Sends the queue's packets through the tc hook again. Closing the socket does the same, but only later.
    pub(crate) fn clear(&self, place: SocketPlace) {
        // The kernel has cleared the place itself if the link is gone.
        self.map.delete(bytes_of(&place.0)).ok();
    }

    /// Packets of ours that were dropped because no socket was there to take them.
    pub fn unserved(&self) -> u64 {
        self.lost(0)
    }

    /// Packets of ours that the kernel could not carry into or out of the host port.
    pub fn uncarried(&self) -> u64 {
        self.lost(1)
    }

    fn lost(&self, cause: u32) -> u64 {
        let count = self.losses.lookup(bytes_of(&cause), MapFlags::ANY).ok().flatten();
        count.and_then(|count| bytemuck::try_pod_read_unaligned(&count).ok()).unwrap_or(0)
    }
}
