//! Loads the steering programs, and keeps their maps true.
//!
//! Every start loads programs and maps of its own. Those of the last run keep steering, and so dropping, our traffic
//! until the new ones are complete and take their place.

mod handover;
mod maps;
mod rules;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use ahash::HashMap;
use bytemuck::bytes_of;
use causeway_dataplane::spec::{LinkKind, NetworkSpec, PolicySpec, ServiceSpec};
use causeway_dataplane::{ETHERNET_LEN, HashKey, Layout};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, ObjectBuilder, PrintLevel, libbpf_sys};

pub use self::handover::Predecessor;
use self::maps::{Frontend, Link, Mirror, QUEUES_PER_LINK, Range, Role, SOCKET_LINKS, Settings};
use crate::Mapping;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steering.o"));
const ONLY_ENTRY: [u8; 4] = [0; 4];

/// libbpf's complaints, which it only ever prints.
static COMPLAINTS: Mutex<String> = Mutex::new(String::new());

#[derive(Debug, thiserror::Error)]
pub enum SteeringError {
    #[error(
        "the kernel refused the steering programs: {cause} ({detail:?}); \
         dpd needs CAP_BPF and CAP_PERFMON, and a kernel with BPF, tc and AF_XDP"
    )]
    Load { cause: libbpf_rs::Error, detail: String },
    #[error(
        "cannot write the steering map `{map}`: {cause}; if it is full, serve fewer frontends, ranges or interfaces"
    )]
    Map { map: String, cause: libbpf_rs::Error },
    #[error("cannot make the flow index: {0}; lower `conntrack.maxFlows`, or free some memory")]
    Index(io::Error),
    #[error("no room for more AF_XDP sockets ({} interfaces of {QUEUES_PER_LINK} queues); set `attach: tc` on some", SOCKET_LINKS - 1)]
    TooManySockets,
}

impl SteeringError {
    fn map(map: &MapHandle, cause: libbpf_rs::Error) -> Self {
        Self::Map { map: map.name().to_string_lossy().into_owned(), cause }
    }
}

/// Where a socket stands in the programs' map.
pub(crate) struct SocketPlace(u32);

/// A loaded program.
pub struct Program {
    fd: OwnedFd,
    id: u32,
}

impl Program {
    /// Its descriptor, and the kernel's id for it.
    pub fn handle(&self) -> (BorrowedFd<'_>, u32) {
        (self.fd.as_fd(), self.id)
    }
}

/// The programs, by where they go.
pub struct Programs {
    pub xdp: Program,
    pub ingress: Program,
    /// Also for `lo` and for the kernel's end of the host port.
    pub egress: Program,
    /// tc ingress on the kernel's end of the host port.
    pub orders: Program,
    /// XDP on the workers' end of the host port.
    pub host_port: Program,
}

/// The memory of the flow table's index. The programs read it, so a flow is steered from the moment it exists.
///
/// It is made apart from them, so that it can be filled while the kernel verifies them.
pub struct IndexMap {
    map: MapHandle,
    layout: Layout,
}

impl IndexMap {
    pub fn new(layout: Layout) -> Result<Self, SteeringError> {
        let sz = size_of::<libbpf_sys::bpf_map_create_opts>() as _;
        let options =
            libbpf_sys::bpf_map_create_opts { sz, map_flags: libbpf_sys::BPF_F_MMAPABLE, ..Default::default() };
        let (line, lines) = (Layout::LINE_BYTES as u32, layout.index as u32);
        let map = MapHandle::create(MapType::Array, Some("flow_index"), ONLY_ENTRY.len() as u32, line, lines, &options);
        Ok(Self { map: map.map_err(|cause| SteeringError::Index(io::Error::other(cause)))?, layout })
    }

    pub fn memory(&self) -> Result<Mapping, SteeringError> {
        Mapping::shared(self.map.as_fd(), 0, self.layout.index * Layout::LINE_BYTES).map_err(SteeringError::Index)
    }
}

pub struct Steering {
    pub programs: Programs,
    settings: (MapHandle, Settings),
    sockets: MapHandle,
    losses: MapHandle,
    inbound: MapHandle,
    links: Mirror<u32, Link>,
    frontends: Mirror<Frontend, u32>,
    ranges: Mirror<Range, u32>,
    /// How many Services, and the host, want each role of an entry.
    wanted: HashMap<Frontend, [u32; 4]>,
    host_entries: Vec<(Frontend, Role)>,
}

impl Steering {
    /// Loads the programs for a flow table with this index and key. Nothing is attached.
    pub fn load(index: &IndexMap, key: HashKey) -> Result<Self, SteeringError> {
        fn collect(_: PrintLevel, message: String) {
            COMPLAINTS.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).push_str(&message);
        }
        libbpf_rs::set_print(Some((PrintLevel::Warn, collect)));
        Self::try_load(index, key).map_err(|cause| {
            let complaints = std::mem::take(&mut *COMPLAINTS.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
            // The verifier gives its reason just before its statistics.
            let before_statistics = complaints.lines().take_while(|line| !line.starts_with("processed ")).last();
            let detail =
                if complaints.contains("\nprocessed ") { before_statistics } else { complaints.lines().next() };
            SteeringError::Load { cause, detail: detail.unwrap_or_default().to_owned() }
        })
    }

    fn try_load(index: &IndexMap, key: HashKey) -> libbpf_rs::Result<Self> {
        let mut object = ObjectBuilder::default().open_memory(OBJECT)?;
        for mut map in object.maps_mut().filter(|map| map.name() == "flow_index") {
            map.reuse_fd(index.map.as_fd())?;
        }
        let object = object.load()?;
        let missing = || io::Error::from(io::ErrorKind::NotFound);
        let map = |name: &str| MapHandle::try_from(&object.maps().find(|map| map.name() == name).ok_or_else(missing)?);
        let program = |name: &str| -> libbpf_rs::Result<Program> {
            let fd = object
                .progs()
                .find(|program| program.name() == name)
                .ok_or_else(missing)?
                .as_fd()
                .try_clone_to_owned()?;
            Ok(Program { id: libbpf_rs::Program::id_from_fd(fd.as_fd())?, fd })
        };
        Ok(Self {
            programs: Programs {
                xdp: program("causeway_xdp")?,
                ingress: program("causeway_in")?,
                egress: program("causeway_out")?,
                orders: program("causeway_order")?,
                host_port: program("causeway_port")?,
            },
            settings: (
                map("settings")?,
                Settings { key: key.words(), buckets: index.layout.buckets as u32, host_port: 0 },
            ),
            sockets: map("sockets")?,
            losses: map("losses")?,
            inbound: map("inbound")?,
            links: Mirror::new(map("links")?),
            frontends: Mirror::new(map("frontends")?),
            ranges: Mirror::new(map("ranges")?),
            wanted: HashMap::default(),
            host_entries: Vec::new(),
        })
    }

    /// Sets the kernel's end of the host port. It must be set before any program is attached.
    pub fn set_host_port(&mut self, kernel_end: u32) -> Result<(), SteeringError> {
        let (map, settings) = &mut self.settings;
        settings.host_port = kernel_end;
        map.update(&ONLY_ENTRY, bytes_of(settings), MapFlags::ANY).map_err(|cause| SteeringError::map(map, cause))
    }

    /// Sets the host's addresses, ranges and egress rules, the links that are hooked, and those that will have sockets.
    pub fn set_host(
        &mut self,
        network: &NetworkSpec,
        policy: &PolicySpec,
        hooked: &[u32],
        direct: &[u32],
    ) -> Result<(), SteeringError> {
        let first_socket =
            |index: &u32| self.links.get(index).map(|link| link.first_socket).filter(|&first| first != 0);
        let taken: Vec<u32> = direct.iter().filter_map(first_socket).collect();
        let mut free = (1..SOCKET_LINKS).map(|slot| slot * QUEUES_PER_LINK).filter(|first| !taken.contains(first));
        let mut links = HashMap::default();
        for link in network.links.iter().filter(|link| hooked.contains(&link.index)) {
            let header_length = if link.kind == LinkKind::Tunnel { 0 } else { ETHERNET_LEN as u16 };
            let has_sockets = direct.contains(&link.index);
            let first_socket =
                has_sockets.then(|| first_socket(&link.index).or_else(|| free.next())).flatten().unwrap_or(0);
            links.insert(link.index, Link { mac: link.mac, header_length, first_socket });
        }
        self.links.replace(&links)?;
        self.ranges.replace(&rules::ranges(policy))?;

        let entries = rules::of_host(network, policy);
        let added = self.want(&entries, 1);
        let old = std::mem::replace(&mut self.host_entries, entries);
        added.and(self.want(&old, -1))
    }

    /// Starts taking a Service's traffic. Call it before the Service enters the tables.
    pub fn add_service(&mut self, service: &ServiceSpec) -> Result<(), SteeringError> {
        self.want(&rules::of_service(service), 1)
    }

    /// Undoes one `add_service`, even one that failed. The Service's open flows are still steered, by the index.
    pub fn remove_service(&mut self, service: &ServiceSpec) -> Result<(), SteeringError> {
        self.want(&rules::of_service(service), -1)
    }

    fn want(&mut self, entries: &[(Frontend, Role)], change: i32) -> Result<(), SteeringError> {
        let mut outcome = Ok(());
        for &(key, role) in entries {
            let counts = self.wanted.entry(key).or_default();
            counts[role as usize] = counts[role as usize].saturating_add_signed(change);
            let flags: u32 = counts.iter().zip(0..).map(|(&count, bit)| u32::from(count > 0) << bit).sum();
            if flags == 0 {
                self.wanted.remove(&key);
            }
            outcome = outcome.and(self.frontends.set(key, (flags != 0).then_some(flags)));
        }
        outcome
    }

    /// Sends a queue's packets to `socket`, until that is closed. With no link, the queue is the host port's.
    pub(crate) fn set_socket(
        &self,
        link: Option<u32>,
        queue: u32,
        socket: BorrowedFd<'_>,
    ) -> Result<SocketPlace, SteeringError> {
        let first = link
            .map_or(Some(0), |link| self.links.get(&link).map(|link| link.first_socket).filter(|&first| first != 0));
        let key = first.filter(|_| queue < QUEUES_PER_LINK).ok_or(SteeringError::TooManySockets)? + queue;
        (self.sockets.update(bytes_of(&key), bytes_of(&socket.as_raw_fd()), MapFlags::ANY))
            .map(|()| SocketPlace(key))
            .map_err(|cause| SteeringError::map(&self.sockets, cause))
    }

    /// Sends the queue's packets through the tc hook again. Closing the socket does the same, but only later.
    pub(crate) fn clear_socket(&self, place: SocketPlace) {
        // The kernel has cleared the place itself if the link is gone.
        self.sockets.delete(bytes_of(&place.0)).ok();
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

    /// Takes over the inbound conversations that egress rules leave alone, keeping any that these programs have seen.
    pub fn inherit_inbound(&self, predecessor: &Predecessor) -> io::Result<()> {
        for [hash, seen] in predecessor.inbound()? {
            self.inbound.update(&hash, &seen, MapFlags::NO_EXIST).ok();
        }
        Ok(())
    }
}
