//! Reads and writes kernel settings, named by their path under `/proc/sys`. Those of `net` are the calling thread's.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// Room for the longest value: a list of every other port.
const LONGEST_VALUE: usize = 256 * 1024;
/// Names a second mount of `/proc/sys/net`, for a container, whose own is read-only.
const WRITABLE_NET: &str = "CAUSEWAY_PROC_SYS_NET";

pub(crate) fn path(name: &str) -> PathBuf {
    match (name.strip_prefix("net/"), std::env::var_os(WRITABLE_NET)) {
        (Some(rest), Some(mount)) => Path::new(&mount).join(rest),
        _ => Path::new("/proc/sys").join(name),
    }
}

pub fn read(name: &str) -> io::Result<String> {
    // In one read, since the kernel answers a second with nothing even if the first was cut short.
    let mut value = vec![0; LONGEST_VALUE];
    let length = File::open(path(name))?.read(&mut value)?;
    Ok(String::from_utf8_lossy(&value[..length]).trim().to_owned())
}

pub(super) fn write(name: &str, value: &str) -> io::Result<()> {
    fs::write(path(name), format!("{value}\n"))
}

/// The ranges in a list as the kernel writes those of ports and CPUs: `80,49152-65535`.
pub(crate) fn ranges_in(list: &str) -> impl Iterator<Item = RangeInclusive<u16>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).filter(|range| !range.is_empty())
}
