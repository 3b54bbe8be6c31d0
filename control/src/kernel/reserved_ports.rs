//! Keeps the kernel from giving the SNAT ports to the host's own sockets.

use std::collections::BTreeSet;
use std::io::Write;
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fs, io};

use rangemap::RangeInclusiveSet;

use super::error::{KernelError, Result};
use super::{Kernel, sysctl};

/// Despite their names, both settings hold for IPv6 too.
const RESERVED: &str = "net/ipv4/ip_local_reserved_ports";
const EPHEMERAL: &str = "net/ipv4/ip_local_port_range";
const BOOT_ID: &str = "kernel/random/boot_id";
/// In the state directory: the boot's id, and on a second line the ports that were not reserved before we came.
const RECORD: &str = "reserved-ports";

impl Kernel {
    /// Reserves `range` and `more`, and frees what else an earlier call reserved. Others' reservations stay.
    ///
    /// If the range is reserved already nothing is written, so a read-only `/proc/sys` will do.
    pub fn reserve_ports(&self, range: RangeInclusive<u16>, more: &BTreeSet<u16>, state_dir: &Path) -> Result<()> {
        let current = parse(&read(RESERVED)?);
        let recorded = read_record(state_dir)?;
        // The record may have been deleted since this process wrote it.
        let mut remembered = self.reserved.lock();
        let others = without(&current, &(&recorded | &remembered));
        let ours = without(&more.iter().map(|&port| port..=port).chain([range]).collect(), &others);
        let wanted = &others | &ours;
        if wanted != current {
            check_ports_left(&wanted)?;
            // Old and new are both on record meanwhile, so that a kill at any point leaves no port unaccounted for.
            write_record(state_dir, &(&recorded | &ours))?;
            write_reserved(&wanted)?;
        }
        remembered.clone_from(&ours);
        if wanted == current && ours == recorded { Ok(()) } else { write_record(state_dir, &ours) }
    }

    /// The ports that the last call of `reserve_ports`, in any process, added to the host's own reservations.
    pub fn ports_reserved_by_us(&self, state_dir: &Path) -> Result<Vec<u16>> {
        Ok(read_record(state_dir)?.into_iter().flatten().collect())
    }

    /// Whether the host would have outgoing ports left, were `range` reserved as well. Changes nothing.
    pub fn check_reservable(&self, range: RangeInclusive<u16>) -> Result<()> {
        check_ports_left(&(&parse(&read(RESERVED)?) | &Ports::from_iter([range])))
    }

    pub(super) fn release_ports(&self, state_dir: &Path) -> Result<()> {
        let current = parse(&read(RESERVED)?);
        let others = without(&current, &read_record(state_dir)?);
        if others != current {
            write_reserved(&others)?;
        }
        ["", "new"].into_iter().try_for_each(|extension| {
            let path = state_dir.join(RECORD).with_extension(extension);
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(record_error("remove", &path, error)),
                _ => Ok(()),
            }
        })
    }
}

fn check_ports_left(reserved: &Ports) -> Result<()> {
    let ephemeral = read(EPHEMERAL)?.split_whitespace().collect::<Vec<_>>().join("-");
    if without(&parse(&ephemeral), reserved).is_empty() {
        return Err(KernelError::NoPortsLeft { ephemeral });
    }
    Ok(())
}

fn read(name: &str) -> Result<String> {
    sysctl::read(name).map_err(|cause| KernelError::File {
        action: "read",
        path: sysctl::path(name),
        cause,
        remedy: "mount /proc".into(),
    })
}

fn write_reserved(ports: &Ports) -> Result<()> {
    let ports = list(ports);
    sysctl::write(RESERVED, &ports).map_err(|cause| KernelError::File {
        action: "write",
        path: sysctl::path(RESERVED),
        cause,
        remedy: format!("make it writable, or run `sysctl -w net.ipv4.ip_local_reserved_ports={ports}` on the host"),
    })
}

/// A record from another boot speaks of settings that are gone, and counts as empty.
fn read_record(state_dir: &Path) -> Result<Ports> {
    let path = state_dir.join(RECORD);
    let record = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Ports::new()),
        other => other.map_err(|error| record_error("read", &path, error))?,
    };
    Ok(match String::from_utf8_lossy(&record).split_once('\n') {
        Some((boot, ports)) if boot == read(BOOT_ID)? => parse(ports),
        _ => Ports::new(),
    })
}

fn write_record(state_dir: &Path, ports: &Ports) -> Result<()> {
    let path = state_dir.join(RECORD);
    let draft = path.with_extension("new");
    let record = format!("{}\n{}\n", read(BOOT_ID)?, list(ports));
    (fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(&draft))
    .and_then(|mut file| file.write_all(record.as_bytes()))
    .and_then(|()| fs::rename(&draft, &path))
    .map_err(|error| record_error("write", &path, error))
}

fn record_error(action: &'static str, path: &Path, cause: io::Error) -> KernelError {
    let remedy = "`stateDir` must be a writable directory with free space".into();
    KernelError::File { action, path: path.into(), cause, remedy }
}

pub(super) type Ports = RangeInclusiveSet<u16>;

fn parse(list: &str) -> Ports {
    sysctl::ranges_in(list).collect()
}

/// As the kernel writes them: `80,49152-65535`.
fn list(ports: &Ports) -> String {
    let item = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    Vec::from_iter(ports.iter().map(item)).join(",")
}

fn without(ports: &Ports, others: &Ports) -> Ports {
    ports.iter().flat_map(|range| others.gaps(range)).collect()
}
