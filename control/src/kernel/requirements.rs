//! Checks that the process is privileged enough and the kernel able enough, before anything is attached.

use caps::CapSet;
use caps::Capability::{self, CAP_BPF, CAP_IPC_LOCK, CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON, CAP_SYS_ADMIN};
use causeway_runtime::features;

use super::error::{KernelError, Result};

/// Names the capabilities that are missing, or else the kernel's features.
pub fn check_requirements() -> Result<()> {
    check_capabilities()?;
    check_kernel()
}

/// Asking the kernel for its features takes the capabilities.
pub fn check_kernel() -> Result<()> {
    let missing = features::missing();
    if missing.is_empty() { Ok(()) } else { Err(KernelError::MissingFeatures(missing)) }
}

pub fn check_capabilities() -> Result<()> {
    check_effective(|capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false))
}

fn check_effective(has: impl Fn(Capability) -> bool) -> Result<()> {
    // The kernel accepts `CAP_SYS_ADMIN` in place of the two that were split from it.
    let split = [CAP_PERFMON, CAP_BPF].into_iter().filter(|_| !has(CAP_SYS_ADMIN));
    let needed = [CAP_NET_ADMIN, CAP_NET_RAW, CAP_IPC_LOCK].into_iter().chain(split);
    let missing: Vec<_> = needed.filter(|&it| !has(it)).map(|it| it.to_string()).collect();
    if missing.is_empty() { Ok(()) } else { Err(KernelError::MissingCapabilities(missing)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_missing_capabilities_are_named() {
        let message =
            check_effective(|it| ![CAP_NET_RAW, CAP_BPF, CAP_SYS_ADMIN].contains(&it)).unwrap_err().to_string();
        assert!(message.starts_with("missing CAP_NET_RAW, CAP_BPF;"), "{message}");
        assert!(
            check_effective(|it| ![CAP_PERFMON, CAP_BPF].contains(&it)).is_ok(),
            "CAP_SYS_ADMIN stands in for both"
        );
    }
}
