//! Decides which programs each link gets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use causeway_dataplane::Wiring;
use causeway_dataplane::spec::{LinkKind, LinkSpec};
use causeway_runtime::steering::{Hooked, Sockets, Steering};
use causeway_runtime::worker::Carriage;

use super::{Links, is_named};
use crate::config::{Attach, Config};
use crate::kernel::{self, HostNetwork, Programs};

/// Every socket holds frames of its worker's, so further links are served by tc.
pub(super) const MOST_BY_XDP: usize = 16;
/// How long network plugins may take to set up a pod's link.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(5);

/// The programs that a link gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::gateway) enum Role {
    Xdp(Carriage),
    Tc,
    /// Beneath this bridge or ipvlan: only what goes to a frontend is taken. With none, only what would not go up.
    Port(Option<u32>),
    /// An ifb device, through which another's classic filter may send a link's packets before ours has seen them.
    Shaper,
    Loopback,
    KernelEnd,
    WorkerEnd(Carriage),
}

impl Role {
    pub(super) fn programs(self, steering: &Steering) -> Programs<'_> {
        let all = &steering.programs;
        let (xdp, ingress, egress) = match self {
            Self::Xdp(_) => (Some(&all.xdp), Some(&all.ingress), Some(&all.egress)),
            Self::Tc => (None, Some(&all.ingress), Some(&all.egress)),
            Self::Port(_) => (None, Some(&all.ingress), None),
            Self::Shaper => (None, None, Some(&all.ingress)),
            Self::Loopback => (None, None, Some(&all.egress)),
            Self::KernelEnd => (None, Some(&all.orders), Some(&all.egress)),
            Self::WorkerEnd(carriage) => return worker_end_programs(&steering.sockets, carriage),
        };
        let [xdp, ingress, egress] = [xdp, ingress, egress].map(|program| program.map(|program| program.handle()));
        Programs { xdp, ingress, egress }
    }

    /// What its sockets are for, if it has any.
    pub(super) fn carriage(self) -> Option<Carriage> {
        match self {
            Self::Xdp(carriage) | Self::WorkerEnd(carriage) => Some(carriage),
            _ => None,
        }
    }

    pub(super) fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp(_))
    }

    pub(super) fn is_host_port(self) -> bool {
        matches!(self, Self::KernelEnd | Self::WorkerEnd(_))
    }
}

/// These need no steering, so they can be attached before it is loaded.
pub(super) fn worker_end_programs(sockets: &Sockets, carriage: Carriage) -> Programs<'_> {
    let xdp = (carriage == Carriage::HostPort).then(|| sockets.xdp.handle());
    Programs { xdp, ingress: Some(sockets.rest.handle()), egress: None }
}

/// The role of a link that has a master. A switch's ports need none, as all their traffic becomes another link's.
fn role_under(network: &HostNetwork, master: u32) -> Option<Role> {
    let details = network.details.get(&master)?;
    match details.kind.as_deref()? {
        "bridge" if !details.filters_vlans => Some(Role::Port(Some(master))),
        "bridge" | "bond" | "team" => Some(Role::Port(None)),
        "vrf" => Some(Role::Tc),
        _ => None,
    }
}

impl Links {
    /// Decides each link's role. Whatever a link is, the kernel would take a frontend's packets from it, so all have one.
    pub fn plan(&mut self, config: &Config, network: &HostNetwork) {
        let attach = |link: &LinkSpec| config.interface(&link.name).map(|interface| interface.attach);
        self.refused.retain(|&link, refused| {
            network.link(link).is_some_and(|link| (link.mtu, attach(link)) == (refused.mtu, Some(refused.attach)))
        });
        self.has_met_calico |= network.has_calico();
        self.note_newcomers(config, network);
        // A plugin makes a pod's end of a veth here and moves it while it is down, and our programs would go along.
        let stays = |link: &&LinkSpec| {
            is_named(config, link)
                || network.details[&link.index].is_enabled && !self.is_left_to_plugins(link.index, network)
                || self.wanted.contains_key(&link.index)
                || self.inherited.contains(&link.index)
                || link.kind == LinkKind::Loopback
        };
        let links = || network.spec.links.iter().filter(stays);
        let suits = |link: &&LinkSpec| network.no_xdp(config, link, self.is_xdp_contested()).is_none();
        let mut by_xdp: Vec<_> = links().filter(suits).filter(|link| !self.refused.contains_key(&link.index)).collect();
        by_xdp
            .sort_by_key(|link| (!is_named(config, link), !self.wanted.get(&link.index).is_some_and(|it| it.is_xdp())));
        by_xdp.truncate(MOST_BY_XDP);
        // An ipvlan shares its parent's MAC, so the parent's hook cannot leave its frames to it.
        let listed = links().filter(|link| attach(link).is_some());
        let ipvlans: BTreeMap<u32, u32> =
            listed.filter_map(|link| Some((network.details[&link.index].ipvlan_parent?, link.index))).collect();
        let role = |link: &LinkSpec| match network.details[&link.index].master {
            _ if link.index == self.host_port.kernel_end => Some(Role::KernelEnd),
            _ if link.index == self.host_port.worker_end => Some(Role::WorkerEnd(self.host_port_carriage(network))),
            _ if link.kind == LinkKind::Loopback => Some(Role::Loopback),
            _ if kernel::is_own_link(&link.name) => None,
            _ if network.details[&link.index].kind.as_deref() == Some("ifb") => {
                (!network.has_tcx).then_some(Role::Shaper)
            }
            Some(master) => role_under(network, master),
            None if attach(link).is_none() && ipvlans.contains_key(&link.index) => {
                Some(Role::Port(Some(ipvlans[&link.index])))
            }
            None if !by_xdp.iter().any(|it| it.index == link.index) => Some(Role::Tc),
            None if attach(link) == Some(Attach::ZeroCopy) => Some(Role::Xdp(Carriage::ZeroCopy)),
            None => Some(Role::Xdp(Carriage::Copy)),
        };
        self.wanted = links().filter_map(|link| Some((link.index, role(link)?))).collect();
        self.newcomers.retain(|link, _| !self.wanted.contains_key(link));
    }

    pub(super) fn host_port_carriage(&self, network: &HostNetwork) -> Carriage {
        let can_have_xdp = network.has_multi_buffer_sockets && !self.host_port_lost_xdp;
        if can_have_xdp { Carriage::HostPort } else { Carriage::HostPortWithoutXdp }
    }

    pub(super) fn is_xdp_contested(&self) -> bool {
        self.host_port_lost_xdp || self.has_met_calico
    }

    /// Classic filters need a qdisc, and the bandwidth plugin fails a pod whose veth has one already.
    fn note_newcomers(&mut self, config: &Config, network: &HostNetwork) {
        let is_new = |link: &&LinkSpec| {
            let details = &network.details[&link.index];
            details.kind.as_deref() == Some("veth")
                && details.is_enabled
                && details.master.is_none_or(|master| role_under(network, master).is_some())
                && !self.wanted.contains_key(&link.index)
                && !is_named(config, link)
                && !kernel::is_own_link(&link.name)
        };
        let is_watching = !network.has_tcx && !self.wanted.is_empty();
        let since =
            |link: &LinkSpec| (link.index, self.newcomers.get(&link.index).copied().unwrap_or_else(Instant::now));
        self.newcomers = network.spec.links.iter().filter(|_| is_watching).filter(is_new).map(since).collect();
    }

    /// A pod that has a neighbour's entry has spoken or been spoken to, so its plugins have finished.
    fn is_left_to_plugins(&self, link: u32, network: &HostNetwork) -> bool {
        let is_routable = |address: IpAddr| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        self.newcomers.get(&link).is_some_and(|since| since.elapsed() < PLUGIN_PATIENCE)
            && !network.spec.neighbours.iter().any(|it| it.link == link && is_routable(it.address))
    }

    /// Whether a link that was left to the plugins can have its programs now.
    pub fn has_newcomer_ready(&self, network: &HostNetwork) -> bool {
        self.newcomers.keys().any(|&link| !self.is_left_to_plugins(link, network))
    }

    pub fn wiring(&self) -> Wiring {
        let with = |chosen: fn(Role) -> bool| {
            self.wanted.iter().filter(|&(_, &role)| chosen(role)).map(|(&link, _)| link).collect()
        };
        Wiring {
            direct: with(Role::is_xdp),
            hooked: with(|role| matches!(role, Role::Xdp(_) | Role::Tc | Role::Loopback)),
            host_port: Some(self.host_port.kernel_end),
        }
    }

    /// What the steering programs must know of the links that they are on.
    pub fn hooked(&self, network: &HostNetwork) -> Vec<Hooked> {
        let hooked = |(&link, &role): (&u32, &Role)| {
            let owner = match role {
                Role::Xdp(_) | Role::Tc | Role::Loopback => Some(link),
                Role::Port(owner) => owner,
                Role::Shaper | Role::KernelEnd | Role::WorkerEnd(_) => return None,
            };
            Some(Hooked { link, owner, has_sockets: role.is_xdp(), is_preceded: network.details[&link].is_preceded })
        };
        self.wanted.iter().filter_map(hooked).collect()
    }
}
