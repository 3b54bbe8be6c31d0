//! A process's memory, as the kernel counts it.

use std::path::Path;

/// One of the sizes in a process's `status` file.
pub fn status_bytes(status: &Path, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(status).ok()?;
    let kibibytes: f64 =
        status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok())?;
    Some(kibibytes * 1024.0)
}

pub fn resident_bytes() -> f64 {
    status_bytes("/proc/self/status".as_ref(), "VmRSS:").expect("/proc is mounted")
}
