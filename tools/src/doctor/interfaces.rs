//! Checks each listed interface: that it is there, how it is hooked, and what would make its driver refuse XDP.

use causeway_control::api::{Attachment, InterfaceStatus, Status};
use causeway_control::config::{Attach, Config, name_matches};
use causeway_control::kernel::{HostNetwork, Kernel, NoXdp, is_own_link};
use causeway_dataplane::spec::LinkSpec;

use super::{CheckStatus, Report, Topic};

/// The most that fits one page with XDP's headroom. Above it a driver must support multi-buffer XDP.
const SINGLE_BUFFER_MTU: u32 = 3498;
const SMALLEST_IPV6_MTU: u32 = 1280;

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
        if entry.device.is_some() && status.is_none() {
            report.topic(format!("interface {}", entry.name)).otherwise_ok("to be made by dpd, for its DPDK device");
            continue;
        }
        let (status, detail) = match (listed.is_empty() && config.devices().next().is_none(), entry.is_pattern()) {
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
        let is_stand_in =
            self.network.details[&self.link.index].is_tap && self.config.devices().any(|(listed, _)| listed == name);
        if is_stand_in && self.served.is_none() {
            return topic.warn("carries nothing, not even the host's own traffic, while dpd is down", "start dpd");
        }
        if !self.link.up && self.served.is_none_or(|served| served.attachment != Attachment::Failed) {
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
            Some(InterfaceStatus { attachment, reason: Some(reason), .. }) => {
                format!("served by {attachment}, as {reason}")
            }
            _ => self.forecast(&mut topic),
        };
        topic.otherwise_ok(format!("{hook}; MTU {mtu}"));
    }

    /// Says how a `dpd` would serve it, and warns of what may keep it from the XDP that it asks for.
    fn forecast(&self, topic: &mut Topic<'_>) -> String {
        let LinkSpec { index, name, mtu, .. } = self.link;
        if let Some(obstacle) = self.network.no_xdp(self.config, self.link, self.network.has_calico()) {
            if obstacle == NoXdp::Dpdk {
                topic.fail(
                    "is the kernel's, so DPDK cannot have its name",
                    "bind it to vfio-pci, or choose another name",
                );
            }
            return format!("to be served by tc, as {obstacle}");
        }
        let is_asked = self.config.interface(name).is_some_and(|interface| interface.attach != Attach::Auto);
        let details = &self.network.details[index];
        match details.xdp {
            Some(_) if self.kernel.has_own_xdp(*index).unwrap_or(false) => {
                return "has Causeway's native XDP program".into();
            }
            Some(xdp) => {
                let detail = format!("has an XDP program that is not Causeway's (id {})", xdp.id);
                if is_asked {
                    topic.warn(&detail, "set `attach: tc` for this interface, or remove that program");
                }
                return format!("to be served by tc, as it {detail}");
            }
            None if !is_asked || details.kind.is_some() => {}
            None if *mtu > SINGLE_BUFFER_MTU => topic.warn(
                format!("has an MTU of {mtu}, at which a driver without multi-buffer XDP refuses it"),
                format!("if dpd reports that, lower the MTU to {SINGLE_BUFFER_MTU} or set `attach: tc`"),
            ),
            None if self.kernel.offloads(name).is_ok_and(|on| on.iter().any(|it| it == "rx-lro")) => {
                topic.warn("has LRO on, with which many drivers refuse XDP", format!("run `ethtool -K {name} lro off`"))
            }
            None => {}
        }
        "to be served by native XDP if its driver takes it, else by tc".into()
    }
}
