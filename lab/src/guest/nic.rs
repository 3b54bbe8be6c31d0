//! A guest's NICs: what QEMU emulates, and how the guest names and addresses each.

use crate::{Dual, Netns};

/// A kind of NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    Virtio,
    /// With four queues, of which the guest uses as many as it has CPUs.
    VirtioMultiqueue,
    /// Its receive offloads cannot be turned off, as under some clouds' hypervisors.
    VirtioFixedOffloads,
    /// It goes through the DMA API, which zero-copy needs.
    VirtioDma,
    Igb,
    /// The guest gets an IOMMU for it, which `vfio-pci` needs.
    IgbBehindIommu,
    E1000,
    Vmxnet3,
}

/// A NIC, and the host at the other end of its cable, where that is `eth0`.
#[derive(Clone)]
pub struct Nic {
    /// Its name in the guest.
    pub name: &'static str,
    pub model: Model,
    pub peer: Netns,
    /// The `[Network]` section of its file for systemd-networkd, and any after that.
    pub network: String,
}

impl Nic {
    /// With the addresses in a /24 and a /64.
    pub fn new(name: &'static str, model: Model, peer: &Netns, Dual { v4, v6 }: Dual) -> Self {
        Self { name, model, peer: peer.clone(), network: format!("Address={v4}/24\nAddress={v6}/64\n") }
    }

    pub fn default_route(mut self, Dual { v4, v6 }: Dual) -> Self {
        self.network += &format!("Gateway={v4}\nGateway={v6}\n");
        self
    }

    fn mac(slot: usize) -> String {
        format!("52:54:00:00:00:{slot:02x}")
    }

    pub(super) fn netdev(&self) -> String {
        let queues = if self.model == Model::VirtioMultiqueue { 4 } else { 1 };
        format!("tap,id={0},ifname={0},script=no,downscript=no,vhost=off,queues={queues}", self.name)
    }

    pub(super) fn device(&self, slot: usize) -> String {
        let model = match self.model {
            Model::Virtio => "virtio-net-pci",
            Model::VirtioMultiqueue => "virtio-net-pci,mq=on,vectors=10",
            Model::VirtioFixedOffloads => "virtio-net-pci,ctrl_guest_offloads=off",
            Model::VirtioDma => "virtio-net-pci,iommu_platform=on,disable-legacy=on",
            Model::Igb | Model::IgbBehindIommu => "igb",
            Model::E1000 => "e1000",
            Model::Vmxnet3 => "vmxnet3",
        };
        format!("{model},id=nic-{0},netdev={0},bus=slot{slot},mac={1},romfile=", self.name, Self::mac(slot))
    }

    /// A script that gives it its name and addresses, at every boot and whenever it is plugged in.
    pub(super) fn setup(&self, slot: usize) -> String {
        let (name, mac, network) = (self.name, Self::mac(slot), &self.network);
        format!(
            "echo '[Match]\nPermanentMACAddress={mac}\n[Link]\nName={name}' >/etc/systemd/network/10-{name}.link
            echo '[Match]\nName={name}\n[Network]\nIPv6AcceptRA=no\nIPv6DuplicateAddressDetection=0\n{network}' \
                >/etc/systemd/network/10-{name}.network\n"
        )
    }
}
