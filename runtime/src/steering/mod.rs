//! Loads the steering programs, and keeps their maps true.
//!
//! Every start loads programs and maps of its own. Those of the last run keep steering our traffic to the host port
//! until the new ones are complete and take their place.

mod allowance;
mod handover;
mod index;
mod kernel_path;
mod maps;
mod object;
mod rules;
mod samples;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use ahash::HashMap;
use bytemuck::Zeroable;
use causeway_dataplane::layout::{QUEUES_PER_LINK, SOCKET_LINKS, STEERED_LEADS_OUT, STEERED_PRECEDED};
use causeway_dataplane::spec::{IpsecSpec, LinkKind, NetworkSpec, PolicySpec, ServiceSpec};
use causeway_dataplane::{ETHERNET_LEN, Endpoint, HashKey, Routing};
use ipnet::IpNet;
use libbpf_rs::{MapCore, MapFlags, MapHandle, OpenObject};

pub(crate) use self::allowance::Allowance;
pub use self::handover::Predecessor;
pub use self::index::IndexMap;
pub use self::kernel_path::KernelPath;
use self::maps::{CachedMap, Frontend, FrontendFlag, Link, Range, Settings};
pub use self::object::Program;
pub use self::samples::Samples;
pub(crate) use self::sockets::SocketPlace;
pub use self::sockets::Sockets;
use crate::{Bystanders, FlowMaps};

#[derive(Debug, thiserror::Error)]
pub enum SteeringError {
    #[error(
        "the kernel refused the steering programs: {cause} ({detail:?}); \
         dpd needs CAP_BPF and CAP_PERFMON, and a kernel with BPF, tc and AF_XDP"
    )]
    Load { cause: libbpf_rs::Error, detail: String },
    #[error("the steering map `{0}` is full; serve fewer frontends, ranges or interfaces")]
    Full(String),
    #[error("cannot write the steering map `{map}`: {cause}; free some memory, or use fewer ranges")]
    Map { map: String, cause: libbpf_rs::Error },
    #[error("cannot make the flow index: {0}; lower `conntrack.maxFlows`, or free some memory")]
    Index(io::Error),
    #[error("no room for more AF_XDP sockets ({} interfaces of {QUEUES_PER_LINK} queues); set `attach: tc` on some", SOCKET_LINKS - 1)]
    TooManySockets,
}

impl SteeringError {
    fn map(map: &MapHandle, cause: libbpf_rs::Error) -> Self {
        let map = map.name().to_string_lossy().into_owned();
        if cause.kind() == libbpf_rs::ErrorKind::TooBig { Self::Full(map) } else { Self::Map { map, cause } }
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

/// A link that has our tc programs.
#[derive(Clone, Copy, Debug)]
pub struct Hooked {
    pub link: u32,
    /// The link on which its packets count as arriving: itself, or the one above it. With none they are dropped.
    pub owner: Option<u32>,
    pub has_sockets: bool,
    /// Another's filter runs before ours, and may send its packets through an ifb device, where ours is too.
    pub is_preceded: bool,
}

/// The programs and their maps. A write that fails is not an error: `retry` repeats it, and tells of it.
pub struct Steering {
    pub programs: Programs,
    pub sockets: Sockets,
    settings: (CachedMap<u32, Settings>, Settings),
    inbound: MapHandle,
    links: CachedMap<u32, Link>,
    frontends: CachedMap<Frontend, u32>,
    ranges: CachedMap<Range, u32>,
    guarded: CachedMap<Range, u32>,
    endpoints: CachedMap<Frontend, u32>,
    tunnels: CachedMap<Range, u32>,
    gateways: CachedMap<u32, [u8; 16]>,
    /// How many Services, and the host, want each flag of an entry.
    wanted: HashMap<Frontend, [u32; 4]>,
    host_entries: Vec<(Frontend, FrontendFlag)>,
    inherited_entries: Vec<(Frontend, FrontendFlag)>,
}

impl Steering {
    /// Loads the programs for a flow table with this index and key. Nothing is attached.
    ///
    /// If its records are in `maps`, the programs carry open flows themselves.
    pub fn load(
        index: &IndexMap,
        key: HashKey,
        sockets: Sockets,
        maps: Option<&FlowMaps>,
        bystanders: &Bystanders,
    ) -> Result<(Self, Option<KernelPath>), SteeringError> {
        let (stripes, clock_offset) = (kernel_path::stripes(), kernel_path::clock_offset().unwrap_or(0));
        let choose = |object: &mut OpenObject| {
            object.progs_mut().for_each(|mut program| program.set_autoload(!sockets::is_own(program.name())));
            for mut map in object.maps_mut() {
                let made = [
                    ("flow_index", &index.lines.map),
                    ("bystanders", &bystanders.lines.map),
                    ("holds", &sockets.holds_map),
                    ("sockets", &sockets.map),
                    ("losses", &sockets.losses),
                    ("allowances", &sockets.allowances),
                ];
                if let Some((_, made)) = made.into_iter().find(|(name, _)| map.name() == *name) {
                    map.reuse_fd(made.as_fd())?;
                } else if map.name() == ".rodata.ipsec" {
                    let has_ipsec = libbpf_rs::ProgramType::SchedCls
                        .is_helper_supported(libbpf_rs::libbpf_sys::BPF_FUNC_skb_get_xfrm_state);
                    map.set_initial_value(&[has_ipsec.unwrap_or(false).into()])?;
                } else if let Some(maps) = maps {
                    KernelPath::prepare(&mut map, maps, stripes)?;
                }
            }
            Ok(())
        };
        let (
            programs,
            kernel_path,
            [settings, inbound, links, frontends, ranges, guarded, endpoints, tunnels, gateways],
        ) = object::load(choose, |loaded| {
            let programs = Programs {
                xdp: loaded.program("causeway_xdp")?,
                ingress: loaded.program("causeway_in")?,
                egress: loaded.program("causeway_out")?,
                orders: loaded.program("causeway_order")?,
            };
            let (map, kernel_path) = (|name| loaded.map(name), maps.map(|maps| KernelPath::new(loaded, maps)));
            let own = [
                map("settings")?,
                map("inbound")?,
                map("links")?,
                map("frontends")?,
                map("ranges")?,
                map("guarded")?,
                map("endpoints")?,
                map("tunnels")?,
                map("gateways")?,
            ];
            Ok((programs, kernel_path.transpose()?, own))
        })?;
        let (buckets, run) = (index.size.buckets as u32, kernel_path.as_ref().map_or(0, |path| path.run));
        let fixed = Settings { key: key.words(), buckets, run, stripes, clock_offset, ..Settings::zeroed() };
        let steering = Self {
            programs,
            sockets,
            settings: (CachedMap::new(settings), fixed),
            inbound,
            links: CachedMap::new(links),
            frontends: CachedMap::new(frontends),
            ranges: CachedMap::new(ranges),
            guarded: CachedMap::new(guarded),
            endpoints: CachedMap::new(endpoints),
            tunnels: CachedMap::new(tunnels),
            gateways: CachedMap::new(gateways),
            wanted: HashMap::default(),
            host_entries: Vec::new(),
            inherited_entries: Vec::new(),
        };
        Ok((steering, kernel_path))
    }

    /// Sets the host's addresses, ranges and egress rules, its hooked links, and the kernel's end of the host port.
    ///
    /// It must be called before any program is attached.
    pub fn set_host(&mut self, network: &NetworkSpec, policy: &PolicySpec, hooked: &[Hooked], host_port: u32) {
        let (has_egress_rules, wants_closes) = ((!policy.egress.is_empty()).into(), policy.follows_closes().into());
        self.change_settings(|old| Settings { host_port, has_egress_rules, wants_closes, ..old });
        let direct: Vec<u32> = hooked.iter().filter(|it| it.has_sockets).map(|it| it.link).collect();
        self.sockets.assign(&direct);
        let hooked: HashMap<u32, &Hooked> = hooked.iter().map(|it| (it.link, it)).collect();
        let outer = rules::outer_links(network, policy);
        let links = network.links.iter().filter_map(|link| {
            let Hooked { owner, is_preceded, .. } = hooked.get(&link.index)?;
            let entry = Link {
                mac: link.mac,
                header_length: if link.kind == LinkKind::Tunnel { 0 } else { ETHERNET_LEN as u8 },
                flags: u8::from(outer.contains(&link.index)) * STEERED_LEADS_OUT
                    + u8::from(*is_preceded) * STEERED_PRECEDED,
                first_socket: self.sockets.first(link.index).unwrap_or(0),
                owner: owner.unwrap_or(0),
            };
            Some((link.index, entry))
        });
        self.links.replace(&links.collect());
        self.ranges.replace(&rules::ranges(network, policy));

        let entries = rules::of_host(network, policy);
        self.want(&entries, 1);
        let old = std::mem::replace(&mut self.host_entries, entries);
        self.want(&old, -1);
    }

    /// Sets whose packets for pods' own addresses are ours.
    pub fn set_restricted(&mut self, policy: &PolicySpec, blocks: &[IpNet]) {
        let guarded = rules::guarded(policy, blocks);
        self.guarded.replace(&guarded);
        self.change_settings(|old| Settings { restricts: (!guarded.is_empty()).into(), ..old });
    }

    pub fn set_endpoint(&mut self, Endpoint(address, port): Endpoint, is_guarded: bool) {
        let key = port.map_or(Frontend::address(address), |(port, protocol)| Frontend::port(address, port, protocol));
        self.endpoints.set(key, is_guarded.then_some(1));
    }

    pub fn keep_tallies(&mut self, keeps: bool) {
        self.change_settings(|old| Settings { keeps_tallies: keeps.into(), ..old });
    }

    fn change_settings(&mut self, change: impl FnOnce(Settings) -> Settings) {
        let (map, settings) = &mut self.settings;
        *settings = change(*settings);
        map.set(0, Some(*settings));
    }

    /// Sets the sources that lie behind IPsec tunnels, so that the programs can carry what is decrypted.
    pub fn set_ipsec(&mut self, ipsec: &IpsecSpec) {
        let tunnels = rules::tunnels(ipsec);
        self.tunnels.replace(&tunnels);
        self.change_settings(|old| Settings { has_tunnels: (!tunnels.is_empty()).into(), ..old });
    }

    /// Sets the ports whose flows may be answered from another.
    pub fn set_tftp_ports(&mut self, ports: &[u16]) {
        let tftp_ports = std::array::from_fn(|n| ports.get(n).map_or(0, |port| port.to_be()));
        self.change_settings(|old| Settings { tftp_ports, ..old });
    }

    /// Sets the IPv6 gateways that a worker's orders may name.
    pub fn set_gateways(&mut self, routing: &Routing) {
        self.gateways.replace(&rules::gateways(routing));
    }

    /// Starts taking these Services' traffic. Call it before they enter the tables.
    ///
    /// Should the map be full, it is the largest that lack entries.
    pub fn add_services<'a>(&mut self, services: impl IntoIterator<Item = &'a Arc<ServiceSpec>>) {
        let mut services: Vec<_> = services.into_iter().collect();
        services.sort_by_cached_key(|service| service.ports.iter().map(|port| port.frontends.len()).sum::<usize>());
        services.into_iter().for_each(|service| self.want(&rules::of_service(service), 1));
    }

    /// Undoes the adding of one. The Service's open flows are still steered, by the index.
    pub fn remove_service(&mut self, service: &ServiceSpec) {
        self.want(&rules::of_service(service), -1);
    }

    fn want(&mut self, entries: &[(Frontend, FrontendFlag)], change: i32) {
        for &(key, flag) in entries {
            let counts = self.wanted.entry(key).or_default();
            counts[flag as usize] = counts[flag as usize].saturating_add_signed(change);
            let flags: u32 = counts.iter().zip(0..).map(|(&count, bit)| u32::from(count > 0) << bit).sum();
            if flags == 0 {
                self.wanted.remove(&key);
            }
            self.frontends.set(key, (flags != 0).then_some(flags));
        }
    }

    /// Repeats the writes that failed. For each map that still lacks some, gives their number and the cause.
    pub fn retry(&mut self) -> impl Iterator<Item = (usize, &SteeringError)> {
        let Self { settings, links, ranges, frontends, guarded, endpoints, tunnels, gateways, .. } = self;
        let [frontends, endpoints] = [frontends, endpoints].map(CachedMap::retry);
        let [ranges, guarded, tunnels] = [ranges, guarded, tunnels].map(CachedMap::retry);
        let failures =
            [settings.0.retry(), links.retry(), ranges, frontends, guarded, endpoints, tunnels, gateways.retry()];
        failures.into_iter().flatten()
    }

    /// Goes on taking all that the last run's programs took for a frontend, until `forget_inherited`.
    pub fn inherit_frontends(&mut self, predecessor: &Predecessor) -> io::Result<()> {
        let flags_of = |(key, flags): (Frontend, u64)| {
            let held = [FrontendFlag::Exclusive, FrontendFlag::Shared]
                .into_iter()
                .filter(move |&flag| flags >> flag as u32 & 1 != 0);
            held.map(move |flag| (key, flag))
        };
        let entries: Vec<_> = predecessor.frontends()?.into_iter().flat_map(flags_of).collect();
        self.want(&entries, 1);
        self.inherited_entries.extend(entries);
        Ok(())
    }

    pub fn forget_inherited(&mut self) {
        let entries = std::mem::take(&mut self.inherited_entries);
        self.want(&entries, -1);
    }

    /// Takes over the inbound conversations that egress rules leave alone, keeping any that these programs have seen.
    pub fn inherit_inbound(&self, predecessor: &Predecessor) -> io::Result<()> {
        for [hash, seen] in predecessor.inbound()? {
            self.inbound.update(&hash, &seen, MapFlags::NO_EXIST).ok();
        }
        Ok(())
    }
}
