//! Checks that the process is privileged enough and the kernel able enough, before anything is attached.

use std::{fs, io};

use causeway_runtime::features;

use super::error::{KernelError, Result};

/// What `dpd` needs, each with the bits of which any one grants it.
const CAPABILITIES: &[(&str, u64)] = &[
    ("CAP_NET_ADMIN", 1 << 12),
    ("CAP_NET_RAW", 1 << 13),
    ("CAP_IPC_LOCK", 1 << 14),
    ("CAP_PERFMON", 1 << 38 | SYS_ADMIN),
    ("CAP_BPF", 1 << 39 | SYS_ADMIN),
];
/// The kernel accepts this in place of the two that were split from it.
const SYS_ADMIN: u64 = 1 << 21;
const STATUS: &str = "/proc/thread-self/status";

/// Names the capabilities that are missing, or else the kernel's features.
pub fn check_requirements() -> Result<()> {
    check_capabilities()?;
    check_kernel()
}

/// It takes the capabilities.
pub fn check_kernel() -> Result<()> {
    let missing = features::missing();
    if missing.is_empty() { Ok(()) } else { Err(KernelError::MissingFeatures(missing)) }
}

pub fn check_capabilities() -> Result<()> {
    let effective = fs::read_to_string(STATUS).and_then(|status| {
        let bits = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        bits.ok_or_else(|| io::Error::other("it lists no capabilities"))
    });
    let unreadable =
        |cause| KernelError::File { action: "read", path: STATUS.into(), cause, remedy: "mount /proc".into() };
    check_effective(effective.map_err(unreadable)?)
}

fn check_effective(effective: u64) -> Result<()> {
    let missing: Vec<_> =
        CAPABILITIES.iter().filter(|(_, bits)| effective & bits == 0).map(|(name, _)| *name).collect();
    if missing.is_empty() { Ok(()) } else { Err(KernelError::MissingCapabilities(missing)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_missing_capabilities_are_named() {
        let message = check_effective(!(1 << 13 | 1 << 39 | SYS_ADMIN)).unwrap_err().to_string();
        assert!(message.starts_with("missing CAP_NET_RAW, CAP_BPF;"), "{message}");
        assert!(check_effective(!(1 << 38 | 1 << 39)).is_ok(), "CAP_SYS_ADMIN stands in for both");
    }
}
