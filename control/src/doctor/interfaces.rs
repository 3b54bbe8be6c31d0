//! Checks each listed interface: that it is there, how it is hooked, and what would make its driver refuse XDP.

use causeway_dataplane::spec::LinkSpec;

use super::{CheckStatus, Report, Topic};
use crate::api::{Attachment, InterfaceStatus, Status};
use crate::config::{Config, name_matches};
use crate::kernel::{HostNetwork, Kernel, XdpMode, is_own_link};

/// The most that fits one page with XDP's headroom. Above it a driver must support multi-buffer XDP.
const SINGLE_BUFFER_MTU: u32 = 3498;
const SMALLEST_IPV6_MTU: u32 = 1280;
/// Offloads that merge packets before XDP could see them: the kernel's name for each, and ethtool's.
const MERGING_OFFLOADS: [(&str, &str); 2] = [("rx-lro", "lro"), ("rx-gro-hw", "rx-gro-hw")];

pub(super) fn check(
    config: &Config,
    kernel: &Kernel,
    network: &HostNetwork,
    status: Option<&Status>,
    report: &mut Report,
) {
    let links = network.spec.links.iter().filter(|link| !is_own_link(&link.name));
    let listed: Vec<_> = links.filter(|link| config.interface(&link.name).is_some()).collect();
    for entry in &config.interfaces {
        if listed.iter().any(|link| name_matches(&entry.name, &link.name)) {
            continue;
        }
        let (status, detail) = match (listed.is_empty(), entry.is_pattern()) {
            (true, _) => (CheckStatus::Failure, "does not exist, nor does any other listed interface"),
            (false, true) => (CheckStatus::Note, "matches nothing now, and is served once it does"),
            (false, false) => (CheckStatus::Warning, "does not exist now, and is served once it does"),
        };
        let remedy = "compare the name with `ip link`, or start what creates the interface";
        report.topic(format!("interface {}", entry.name)).add(status, detail, Some(remedy));
    }
    for link in listed {
        let served = status.and_then(|status| status.interfaces.iter().find(|served| served.name == link.name));
        Interface { kernel, network, link, config, served }.check(report.topic(format!("interface {}", link.name)));
    }
}

struct Interface<'a> {
    kernel: &'a Kernel,
    network: &'a HostNetwork,
    link: &'a LinkSpec,
    config: &'a Config,
    /// What a running `dpd` says of it.
    served: Option<&'a InterfaceStatus>,
}

impl Interface<'_> {
    fn check(&self, mut topic: Topic<'_>) {
        let LinkSpec { name, mtu, .. } = self.link;
        if !self.link.up {
            topic.warn(
                "is down, or has no carrier",
                format!("run `ip link set {name} up`, and check its cable or peer"),
            );
        }
        if let Some(master) = self.network.details[&self.link.index].master.and_then(|master| self.network.link(master))
        {
            let master = &master.name;
            topic.warn(
                format!("is a port of {master}, which has the addresses and routes"),
                format!("list {master} instead"),
            );
        }
        if *mtu < SMALLEST_IPV6_MTU {
            topic.warn(
                format!("has an MTU of {mtu}, too small for IPv6"),
                format!("raise it to {SMALLEST_IPV6_MTU} or more"),
            );
        }
        if let Some(InterfaceStatus { attachment, note: Some(note), .. }) = self.served {
            let status = if *attachment == Attachment::Failed { CheckStatus::Failure } else { CheckStatus::Note };
            topic.message(status, note, "look at dpd's log");
        }
        let hook = match self.served {
            Some(served) if served.attachment == Attachment::Tc => "served by tc".to_owned(),
            _ if self.network.wants_xdp(self.config, self.link) => self.check_xdp(&mut topic),
            _ => "to be served by tc".to_owned(),
        };
        topic.otherwise_ok(format!("{hook}, MTU {mtu}"));
    }

    /// Returns a description of the hook.
    fn check_xdp(&self, topic: &mut Topic<'_>) -> String {
        let LinkSpec { index, name, mtu, .. } = self.link;
        let ours = self.kernel.has_own_xdp(*index).unwrap_or(false);
        match self.network.details[index].xdp {
            Some(xdp) if !ours => {
                let mode = match xdp.mode {
                    XdpMode::Native => "native",
                    XdpMode::Generic => "generic",
                    XdpMode::Offloaded => "offloaded",
                };
                topic.fail(
                    format!("has an XDP program that is not Causeway's (id {}, {mode} mode)", xdp.id),
                    "set `attach: tc` for this interface, or remove that program",
                );
            }
            Some(_) => {}
            None => {
                if *mtu > SINGLE_BUFFER_MTU && self.network.details[index].kind.is_none() {
                    topic.warn(
                        format!("has an MTU of {mtu}, at which a driver without multi-buffer XDP refuses it"),
                        format!("if dpd reports that, lower the MTU to {SINGLE_BUFFER_MTU} or set `attach: tc`"),
                    );
                }
            }
        }
        match self.kernel.offloads(name) {
            Ok(active) => {
                for (offload, flag) in
                    MERGING_OFFLOADS.iter().filter(|(offload, _)| active.iter().any(|on| on == offload))
                {
                    let detail = format!("has {offload} on, with which many drivers refuse XDP");
                    topic.warn(detail, format!("run `ethtool -K {name} {flag} off`"));
                }
            }
            Err(error) => topic.error(CheckStatus::Warning, &error),
        }
        let queues = self.kernel.rx_queues(*index).unwrap_or_else(|error| {
            topic.error(CheckStatus::Warning, &error);
            0
        });
        let hook = match self.served {
            Some(served) if matches!(served.attachment, Attachment::XdpZeroCopy | Attachment::XdpCopy) => {
                if served.queues < queues {
                    let detail = format!("has {queues} queues, but dpd serves {}", served.queues);
                    topic.fail(detail, "restart dpd; connections survive it");
                }
                format!("served by native XDP ({})", served.attachment.name())
            }
            _ if ours => "has Causeway's native XDP program".into(),
            _ => "to be served by native XDP".into(),
        };
        format!("{hook}, {queues} queue{}, no offload in the way", if queues == 1 { "" } else { "s" })
    }
}
