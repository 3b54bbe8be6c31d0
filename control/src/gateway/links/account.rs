//! Says what each link got, and why.

use causeway_dataplane::spec::LinkSpec;
use causeway_runtime::worker::Workers;

use super::roles::MOST_BY_XDP;
use super::{Links, is_named, name_of};
use crate::config::{Attach, Config};
use crate::kernel::{HostNetwork, NoXdp};

impl Links {
    /// Why links lack their programs: those that the gateway cannot do without if `is_vital`, else the others.
    pub fn failures(&self, config: &Config, network: &HostNetwork, is_vital: bool) -> Vec<String> {
        let is_needed = |link: &u32| {
            self.wanted.get(link).is_some_and(|role| role.is_host_port())
                || network.link(*link).is_some_and(|link| is_named(config, link))
        };
        self.failures.iter().filter(|(link, _)| is_needed(link) == is_vital).map(|(_, why)| why.clone()).collect()
    }

    /// Why the link is served in the way that it is.
    pub fn reason(&self, config: &Config, network: &HostNetwork, workers: &Workers, link: &LinkSpec) -> String {
        let attach = config.interface(&link.name).map(|interface| interface.attach);
        if let Some(obstacle) = network.no_xdp(config, link, self.is_xdp_contested()) {
            return obstacle.to_string();
        }
        match (self.refused.get(&link.index), workers.link(link.index).no_zero_copy) {
            (Some(refused), _) => refused.cause.clone(),
            _ if !self.wanted.get(&link.index).is_some_and(|role| role.is_xdp()) => {
                format!("{MOST_BY_XDP} interfaces have XDP, which is the most")
            }
            (_, Some(obstacle)) => format!("it cannot have zero-copy: {obstacle}"),
            _ if attach == Some(Attach::ZeroCopy) => "`attach: zero-copy` asks for it".into(),
            _ if attach == Some(Attach::Xdp) => "`attach: xdp` asks for it".into(),
            _ => "it is a physical NIC whose driver takes XDP".into(),
        }
    }

    /// Why a link is not served, or not in the way that was asked for.
    pub fn note(&self, config: &Config, network: &HostNetwork, workers: &Workers, link: &LinkSpec) -> Option<String> {
        let name = &link.name;
        if let Some(failure) = self.failures.get(&link.index) {
            return Some(failure.clone());
        }
        let (interface, details) = (config.interface(name)?, network.details.get(&link.index)?);
        if let Some(master) = details.master {
            let master = name_of(network, master);
            return (!interface.is_pattern())
                .then(|| format!("{name:?} is a port of {master:?}, and is not served; list that in its place"));
        }
        if matches!(interface.attach, Attach::Auto | Attach::Tc) {
            return None;
        }
        if let Some(refused) = self.refused.get(&link.index) {
            return Some(format!("{}; until then {name:?} is served by tc", refused.message));
        }
        let has_xdp = self.wanted.get(&link.index).is_some_and(|role| role.is_xdp());
        let reason = || self.reason(config, network, workers, link);
        match network.no_xdp(config, link, self.is_xdp_contested()) {
            None if has_xdp => workers
                .link(link.index)
                .no_zero_copy
                .map(|why| format!("{name:?} copies, as it cannot have zero-copy: {why}")),
            None if interface.is_pattern() => None,
            Some(NoXdp::Stacked) => None,
            _ => Some(format!("{name:?} is served by tc, as {}; set `attach: tc` to say so", reason())),
        }
    }
}
