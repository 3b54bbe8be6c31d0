//! Loads the steering programs, and keeps their maps true.
//!
//! Every start loads programs and maps of its own. Those of the last run keep steering our traffic to the host port
//! until the new ones are complete and take their place.

mod handover;
mod index;
mod maps;
mod object;
mod rules;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::AsFd;

use ahash::HashMap;
use bytemuck::bytes_of;
use causeway_dataplane::spec::{LinkKind, NetworkSpec, PolicySpec, ServiceSpec};
use causeway_dataplane::{ETHERNET_LEN, HashKey};
use libbpf_rs::{MapCore, MapFlags, MapHandle, OpenObject};

pub use self::handover::Predecessor;
pub use self::index::IndexMap;
use self::maps::{Frontend, Link, Mirror, QUEUES_PER_LINK, Range, Role, SOCKET_LINKS, Settings};
pub use self::object::Program;
pub(crate) use self::sockets::SocketPlace;
pub use self::sockets::Sockets;

const ONLY_ENTRY: [u8; 4] = [0; 4];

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

/// The programs, by where they go.
pub struct Programs {
    pub xdp: Program,
    pub ingress: Program,
    /// Also for `lo` and for the kernel's end of the host port.
    pub egress: Program,
    /// tc ingress on the kernel's end of the host port.
    pub orders: Program,
}

pub struct Steering {
    pub programs: Programs,
    pub sockets: Sockets,
    settings: (MapHandle, Settings),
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
    pub fn load(index: &IndexMap, key: HashKey, sockets: Sockets) -> Result<Self, SteeringError> {
        let choose = |object: &mut OpenObject| {
            object.progs_mut().for_each(|mut program| program.set_autoload(program.name() != sockets::PROGRAM));
            for mut map in object.maps_mut() {
                let made = [("flow_index", &index.map), ("sockets", &sockets.map), ("losses", &sockets.losses)];
                if let Some((_, made)) = made.into_iter().find(|(name, _)| map.name() == *name) {
                    map.reuse_fd(made.as_fd())?;
                }
            }
            Ok(())
        };
        let (programs, [settings, inbound, links, frontends, ranges]) = object::load(choose, |loaded| {
            let programs = Programs {
                xdp: loaded.program("causeway_xdp")?,
                ingress: loaded.program("causeway_in")?,
                egress: loaded.program("causeway_out")?,
                orders: loaded.program("causeway_order")?,
            };
            let map = |name| loaded.map(name);
            Ok((programs, [map("settings")?, map("inbound")?, map("links")?, map("frontends")?, map("ranges")?]))
        })?;
        Ok(Self {
            programs,
            sockets,
            settings: (settings, Settings { key: key.words(), buckets: index.layout.buckets as u32, host_port: 0 }),
            inbound,
            links: Mirror::new(links),
            frontends: Mirror::new(frontends),
            ranges: Mirror::new(ranges),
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
        self.sockets.assign(direct);
        let mut links = HashMap::default();
        for link in network.links.iter().filter(|link| hooked.contains(&link.index)) {
            let header_length = if link.kind == LinkKind::Tunnel { 0 } else { ETHERNET_LEN as u16 };
            let first_socket = self.sockets.first(link.index).unwrap_or(0);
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

    /// Takes over the inbound conversations that egress rules leave alone, keeping any that these programs have seen.
    pub fn inherit_inbound(&self, predecessor: &Predecessor) -> io::Result<()> {
        for [hash, seen] in predecessor.inbound()? {
            self.inbound.update(&hash, &seen, MapFlags::NO_EXIST).ok();
        }
        Ok(())
    }
}
