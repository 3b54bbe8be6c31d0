//! Gives the workers the queues of DPDK devices, and takes them back.

use std::sync::Arc;
use std::time::Instant;

use causeway_dataplane::spec::Mac;

use super::Workers;
use super::batch::{Attached, Kind};
use super::thread::Command;
use crate::port::Holder;
use crate::port::dpdk::{Device, DeviceSpec, DpdkError};

pub(super) struct Opened {
    pub device: Arc<Device>,
    holder: Holder,
}

impl Workers {
    /// Opens the device for which the tap `link` stands, and gives the MAC that it came with.
    pub fn open_device(&mut self, link: u32, spec: &DeviceSpec) -> Result<Mac, DpdkError> {
        let (device, ports) = Device::open(spec, &Vec::from_iter(self.handles.iter().map(|handle| handle.core)))?;
        self.next_holder += 1;
        let (holder, mac) = (Holder(self.next_holder), device.own_mac());
        for (worker, port) in self.handles.iter().zip(ports) {
            worker.send(Command::Add(Attached {
                port: Box::new(port),
                holder,
                link,
                kind: Kind::Device,
                has_output: false,
            }));
        }
        self.devices.insert(link, Opened { device, holder });
        Ok(mac)
    }

    /// Tells the device the MAC of its tap, and the tap whether the device has a link, which it also returns.
    pub fn follow_device(&self, link: u32, mac: Mac) -> bool {
        self.devices.get(&link).is_some_and(|Opened { device, .. }| {
            device.set_mac(mac);
            device.follow_link()
        })
    }

    pub fn device_needs_reopening(&self, link: u32) -> bool {
        self.devices.get(&link).is_some_and(|opened| opened.device.needs_reopening())
    }

    /// Returns once the device is closed, so that it can be opened again.
    pub fn close_device(&mut self, link: u32) {
        let Some(Opened { holder, .. }) = self.devices.remove(&link) else { return };
        self.handles.iter().for_each(|worker| worker.send(Command::Remove(holder)));
        drop(self.pause());
        self.reclaim_frames(Instant::now());
    }
}

/// DPDK's devices must be closed one at a time, and before the process ends.
impl Drop for Workers {
    fn drop(&mut self) {
        while let Some(&link) = self.devices.keys().next() {
            self.close_device(link);
        }
    }
}
