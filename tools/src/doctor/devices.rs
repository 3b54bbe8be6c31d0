//! Checks what a DPDK device needs: the build, its binding, the IOMMU and huge pages.

use causeway_control::api::{Attachment, Status};
use causeway_control::config::Config;
use causeway_control::kernel::pci_binding;
use causeway_runtime::dpdk::{self, DpdkError};

use super::{CheckStatus, Report};

pub(super) fn check(config: &Config, status: Option<&Status>, report: &mut Report) {
    for (name, device) in config.devices() {
        let mut topic = report.topic(format!("device {device}"));
        let served = status.and_then(|status| status.interfaces.iter().find(|served| served.name == name));
        if !dpdk::IS_BUILT && status.is_none() {
            topic.message(CheckStatus::Failure, &DpdkError::NotBuilt.to_string(), "");
        }
        let is_open = served.is_some_and(|served| served.attachment == Attachment::Dpdk);
        // A running dpd has taken its huge pages already, so none need be free.
        if device.is_pci() && !is_open && dpdk::huge_pages("free_hugepages") == 0 {
            topic.message(CheckStatus::Failure, &DpdkError::NoHugePages.to_string(), "");
        }
        match device.is_pci().then(|| pci_binding(&device.name)) {
            None => topic.otherwise_ok("is virtual, and needs no huge pages"),
            Some(Err(obstacle)) => topic.message(CheckStatus::Failure, &obstacle.to_string(), ""),
            Some(Ok(binding)) if binding.is_confined => {
                topic.otherwise_ok(format!("is bound to {} behind an IOMMU, and has huge pages", binding.driver));
            }
            Some(Ok(binding)) => topic.add(
                CheckStatus::Note,
                &format!("is bound to {} with no IOMMU, so it can write to any memory", binding.driver),
                Some("turn the IOMMU on if the machine has one, or else give dpd CAP_SYS_ADMIN and CAP_SYS_RAWIO"),
            ),
        }
    }
}
