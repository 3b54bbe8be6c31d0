//! What keeps DPDK from a PCI device, as sysfs shows it. The bus is the same in every network namespace.

use std::fs;
use std::path::Path;

/// The drivers that give a device to user space, and those whose own DPDK drivers share it with the kernel.
const GIVING_DRIVERS: [&str; 3] = ["vfio-pci", "igb_uio", "uio_pci_generic"];
const SHARING_DRIVERS: [&str; 2] = ["mlx4_core", "mlx5_core"];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PciObstacle {
    #[error("this machine has no such PCI device; `dpdk-devbind.py --status` lists those that it has")]
    Absent,
    #[error("it is bound to {driver}; run `modprobe vfio-pci` and `dpdk-devbind.py --bind=vfio-pci {address}`")]
    Bound { address: String, driver: String },
    #[error(
        "it is behind no IOMMU, which vfio-pci needs; turn that on in the firmware and with `intel_iommu=on`, \
         or in a virtual machine load vfio with `enable_unsafe_noiommu_mode=1`"
    )]
    NoIommu,
}

/// How a device is given to DPDK.
pub struct PciBinding {
    pub driver: String,
    /// An IOMMU confines what it may write.
    pub is_confined: bool,
}

pub fn pci_binding(address: &str) -> Result<PciBinding, PciObstacle> {
    let device = Path::new("/sys/bus/pci/devices").join(address);
    let driver = fs::read_link(device.join("driver")).unwrap_or_default();
    let driver = driver.file_name().map_or("no driver".into(), |name| name.to_string_lossy().into_owned());
    let reads = |path: &Path, text| fs::read_to_string(path).is_ok_and(|found| found.trim() == text);
    let is_confined = device.join("iommu_group").exists() && !reads(&device.join("iommu_group/name"), "vfio-noiommu");
    match () {
        () if !device.exists() => Err(PciObstacle::Absent),
        () if GIVING_DRIVERS.iter().chain(&SHARING_DRIVERS).any(|it| *it == driver) => {
            Ok(PciBinding { driver, is_confined })
        }
        () if is_confined || reads("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode".as_ref(), "Y") => {
            Err(PciObstacle::Bound { address: address.into(), driver })
        }
        () => Err(PciObstacle::NoIommu),
    }
}
