//! Keeps each DPDK device open, and its tap device in step with it.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use causeway_dataplane::spec::{LinkSpec, Mac};
use causeway_runtime::dpdk::DeviceSpec;

use super::links::Links;
use crate::config::{Config, DeviceConfig};
use crate::gateway::datapath::{Datapath, LinkMode};
use crate::kernel::{self, HostNetwork, Kernel};

/// How soon a device that failed, or a client that has lost its server, is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// The last attempt to open a device.
struct Attempt {
    link: u32,
    spec: DeviceSpec,
    /// The device's own MAC, or why it is not open.
    outcome: Result<Mac, String>,
    /// When it was made, or else when the device last had a link.
    at: Instant,
    has_link: bool,
}

/// Both are by the interface's name.
#[derive(Default)]
pub(super) struct Devices {
    attempts: BTreeMap<String, Attempt>,
    /// Why taps could not be made.
    unmade: BTreeMap<String, String>,
}

impl Devices {
    /// Makes the taps that are missing. Call it before the links are read.
    pub fn make_stand_ins(&mut self, config: &Config, kernel: &Kernel) {
        let failure = |name: &str| Some((name.to_owned(), kernel.ensure_stand_in(name).err()?.to_string()));
        self.unmade = config.devices().filter_map(|(name, _)| failure(name)).collect();
    }

    /// Opens and closes devices as the config and the links ask, and passes on whether each has a link. Says whether
    /// that has changed any device's state.
    ///
    /// A device is opened only once its tap has our programs, which judge all that the workers leave to the kernel.
    pub fn follow(
        &mut self,
        config: &Config,
        (kernel, network, links): (&Kernel, &HostNetwork, &Links),
        datapath: &mut Datapath,
    ) -> bool {
        let states =
            |it: &Self| Vec::from_iter(it.attempts.values().map(|it| (it.link, it.outcome.clone(), it.has_link)));
        let before = states(self);
        let is_hooked = |link: &&LinkSpec| links.mode(link.index) == Some(LinkMode::Dpdk);
        let linked = |(name, device)| Some((name, (device, network.link_named(name).filter(is_hooked)?)));
        let wanted: BTreeMap<&str, (&DeviceConfig, &LinkSpec)> = config.devices().filter_map(linked).collect();
        self.attempts.retain(|name, attempt| {
            let holds =
                wanted.get(name.as_str()).is_some_and(|&(device, link)| attempt.holds_for(device, link, config))
                    && !datapath.workers_mut().device_needs_reopening(attempt.link);
            if !holds {
                datapath.workers_mut().close_device(attempt.link);
            }
            holds
        });
        for (name, (device, link)) in wanted {
            let attempt =
                self.attempts.entry(name.into()).or_insert_with(|| Attempt::new(device, link, config, datapath));
            let Ok(own) = attempt.outcome else { continue };
            let takes_own = device.has_fixed_mac() && own != link.mac && kernel.set_mac(link.index, own).is_ok();
            attempt.has_link = datapath.workers_mut().follow_device(link.index, if takes_own { own } else { link.mac });
            if attempt.has_link {
                attempt.at = Instant::now();
            }
        }
        states(self) != before
    }

    /// Removes the taps that `dpd` made for devices that the config no longer has. A failure is met again next time.
    pub fn remove_spare_stand_ins(config: &Config, kernel: &Kernel, network: &HostNetwork) {
        let is_spare = |link: &&LinkSpec| {
            network.details[&link.index].is_own_stand_in && config.devices().all(|(name, _)| name != link.name)
        };
        network.spec.links.iter().filter(is_spare).for_each(|link| _ = kernel.remove_link(link));
    }

    /// Whether the interface's device is open.
    pub fn is_open(&self, name: &str) -> bool {
        self.attempts.get(name).is_some_and(|attempt| attempt.outcome.is_ok())
    }

    /// Why no traffic goes through the interface's device.
    pub fn trouble(&self, name: &str, device: &DeviceConfig, network: &HostNetwork) -> Option<String> {
        let is_taken = network.link_named(name).is_some_and(|link| !network.details[&link.index].is_tap);
        let cause = match self.attempts.get(name) {
            _ if is_taken => format!("the kernel has an interface of that name; {}", remedy_for_name(device)),
            Some(Attempt { outcome: Err(cause), .. }) => cause.clone(),
            Some(Attempt { has_link: false, .. }) => "it has no link; check its cable, or start its peer".into(),
            _ => self.unmade.get(name)?.clone(),
        };
        Some(format!("{name:?} gets nothing from DPDK device {device}: {cause}"))
    }
}

fn remedy_for_name(device: &DeviceConfig) -> String {
    match device.is_pci().then(|| kernel::pci_binding(&device.name)) {
        Some(Err(kernel::PciObstacle::Bound { .. })) => format!("if that is this device, bind {device} to vfio-pci"),
        _ => "choose another name".into(),
    }
}

fn spec_of(device: &DeviceConfig, link: &LinkSpec, config: &Config) -> DeviceSpec {
    DeviceSpec {
        interface: link.name.clone(),
        arguments: device.arguments(),
        is_pci: device.is_pci(),
        is_memif: device.is_memif(),
        wants_huge_pages: config.devices().any(|(_, device)| device.is_pci()),
        mtu: link.mtu,
    }
}

/// A server that was killed leaves its socket's file, and the next cannot listen while that is there.
fn remove_if_dead(socket: &Path) {
    let is_dead = || UnixStream::connect(socket).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
    if fs::symlink_metadata(socket).is_ok_and(|file| file.file_type().is_socket()) && is_dead() {
        fs::remove_file(socket).ok();
    }
}

impl Attempt {
    fn new(device: &DeviceConfig, link: &LinkSpec, config: &Config, datapath: &mut Datapath) -> Self {
        let spec = spec_of(device, link, config);
        device.socket_file().into_iter().for_each(remove_if_dead);
        let outcome = match device.is_pci().then(|| kernel::pci_binding(&device.name)) {
            Some(Err(obstacle)) => Err(obstacle.to_string()),
            _ => datapath.workers_mut().open_device(link.index, &spec).map_err(|error| error.to_string()),
        };
        Self { link: link.index, spec, outcome, at: Instant::now(), has_link: false }
    }

    fn holds_for(&self, device: &DeviceConfig, link: &LinkSpec, config: &Config) -> bool {
        let is_hopeless = self.outcome.is_err() || device.connects_once() && !self.has_link;
        let spec = DeviceSpec { wants_huge_pages: self.spec.wants_huge_pages, ..spec_of(device, link, config) };
        (self.link, &self.spec) == (link.index, &spec) && !(is_hopeless && self.at.elapsed() > RETRY)
    }
}
