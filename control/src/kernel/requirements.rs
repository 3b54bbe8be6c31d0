//! Checks that the kernel is new enough and the process privileged enough, before anything is attached.

use std::{fs, io};

use super::error::{Context, KernelError, Result};

/// The first with multi-buffer AF_XDP.
const OLDEST_KERNEL: (u32, u32) = (6, 6);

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

/// Refuses an old kernel, or missing capabilities, by name.
pub fn check_requirements() -> Result<()> {
    check_kernel()?;
    check_capabilities()
}

/// Returns the kernel's release.
pub(crate) fn check_kernel() -> Result<String> {
    let system = nix::sys::utsname::uname().map_err(io::Error::from).context(|| "read the kernel's version")?;
    let release = system.release().to_string_lossy().into_owned();
    check_release(&release).map(|()| release)
}

pub(crate) fn check_capabilities() -> Result<()> {
    let effective = fs::read_to_string(STATUS).and_then(|status| {
        let bits = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        bits.ok_or_else(|| io::Error::other("it lists no capabilities"))
    });
    let unreadable =
        |cause| KernelError::File { action: "read", path: STATUS.into(), cause, remedy: "mount /proc".into() };
    check_effective(effective.map_err(unreadable)?)
}

fn check_release(release: &str) -> Result<()> {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
        return Err(KernelError::OldKernel { found: release.into(), needed: OLDEST_KERNEL });
    }
    Ok(())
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
    fn an_old_kernel_is_refused_by_name() {
        for release in ["6.6.0", "6.12.9+deb13-amd64", "6.10-rc1", "7.0"] {
            assert!(check_release(release).is_ok(), "{release}");
        }
        for release in ["6.5.13", "5.15.0-91-generic", "4.19"] {
            let message = check_release(release).unwrap_err().to_string();
            assert_eq!(message, format!("Linux {release} is too old; Causeway needs 6.6 or later"));
        }
    }

    #[test]
    fn only_the_missing_capabilities_are_named() {
        let message = check_effective(!(1 << 13 | 1 << 39 | SYS_ADMIN)).unwrap_err().to_string();
        assert!(message.starts_with("missing CAP_NET_RAW, CAP_BPF;"), "{message}");
        assert!(check_effective(!(1 << 38 | 1 << 39)).is_ok(), "CAP_SYS_ADMIN stands in for both");
    }
}
