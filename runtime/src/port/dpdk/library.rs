//! Starts DPDK, which can be done only once in a process, and keeps its own thread from pulling rings from under a worker.

use std::ffi::{CString, c_int};
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use parking_lot::Mutex;

use super::{DpdkError, MOST_DEVICES, ffi};

pub const IS_BUILT: bool = cfg!(feature = "dpdk");

/// Without huge pages DPDK cannot grow its memory, and takes only what it touches of this much for a worker and a device.
const PLAIN_MEBIBYTES: usize = 32;
const GRACE_STEP: Duration = Duration::from_micros(100);
/// Some ten seconds, after which a worker is taken to be stuck elsewhere.
const GRACE_STEPS: usize = 100_000;

/// Whether DPDK has huge pages, once it has been started.
static STARTED: OnceLock<Result<bool, DpdkError>> = OnceLock::new();
/// How often each open queue has been polled.
static POLLS: Mutex<Vec<Weak<AtomicU64>>> = Mutex::new(Vec::new());

/// The sum over all sizes of huge page of a count in sysfs, such as `free_hugepages`.
pub fn huge_pages(count: &str) -> u64 {
    let sizes = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    sizes.filter_map(|size| fs::read_to_string(size.path().join(count)).ok()?.trim().parse::<u64>().ok()).sum()
}

/// Starts DPDK if it has not been, on huge pages if they are wanted and any are free. Its own threads keep off the first of the `cores`.
pub(super) fn ensure_started(is_for_pci: bool, wants_huge_pages: bool, cores: &[usize]) -> Result<(), DpdkError> {
    if !IS_BUILT {
        return Err(DpdkError::NotBuilt);
    }
    let has_huge_pages = wants_huge_pages && huge_pages("free_hugepages") > 0;
    if is_for_pci && !has_huge_pages && STARTED.get().is_none() {
        return Err(DpdkError::NoHugePages);
    }
    // DPDK pins the thread that starts it.
    let start = || thread::scope(|scope| scope.spawn(|| start(has_huge_pages, cores)).join());
    match STARTED.get_or_init(|| start().unwrap_or_else(|panic| std::panic::resume_unwind(panic))) {
        Ok(false) if is_for_pci => Err(DpdkError::StartedWithoutHugePages),
        started => started.clone().map(drop),
    }
}

fn start(has_huge_pages: bool, cores: &[usize]) -> Result<bool, DpdkError> {
    let memory = match has_huge_pages {
        // Allowing only the host bridge keeps DPDK from taking every device that is bound to it.
        true => "--in-memory --allow 0000:00:00.0".into(),
        false => format!("--no-huge --no-shconf --no-pci -m {}", PLAIN_MEBIBYTES * MOST_DEVICES * cores.len()),
    };
    let line = format!("dpd --lcores 0@{} --no-telemetry --log-level *:error {memory}", cores[0]);
    // DPDK reorders these, and may keep pointers into them.
    let arguments = Vec::from_iter(line.split(' ').map(|word| c_string(word).into_raw())).leak();
    // SAFETY: the arguments are as many C strings as is said, and live for ever.
    check(|| unsafe { ffi::cw_start(arguments.len() as c_int, arguments.as_mut_ptr(), await_workers) })
        .map_err(DpdkError::Start)?;
    Ok(has_huge_pages)
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// Runs a call of the shim's that gives a negative error number. Its error is what DPDK logged, or else that number.
pub(super) fn check(call: impl FnOnce() -> c_int) -> Result<(), String> {
    let complaint = || {
        let mut text = [0; 200];
        // SAFETY: the pointer and the length describe `text`.
        let len = unsafe { ffi::cw_take_complaint(text.as_mut_ptr(), text.len()) };
        // The messages that quote this keep the semicolon for their remedy.
        String::from_utf8_lossy(&text[..len]).trim().replace(|sign: char| sign.is_control() || sign == ';', " ")
    };
    complaint();
    match (call(), complaint()) {
        (0.., _) => Ok(()),
        (error, logged) if logged.is_empty() => Err(io::Error::from_raw_os_error(-error).to_string()),
        (_, logged) => Err(logged),
    }
}

/// A count for a queue to raise whenever it is polled.
pub(super) fn count_polls() -> Arc<AtomicU64> {
    let (count, mut all) = (Arc::default(), POLLS.lock());
    all.retain(|count| count.strong_count() > 0);
    all.push(Arc::downgrade(&count));
    count
}

/// Returns once every worker has left the driver call that it may have been in.
extern "C" fn await_workers() {
    fence(Ordering::SeqCst);
    let read = |count: &Weak<AtomicU64>| count.upgrade().map(|count| count.load(Ordering::SeqCst));
    let before = Vec::from_iter(POLLS.lock().iter().filter_map(|count| Some((count.clone(), read(count)?))));
    for _ in 0..GRACE_STEPS {
        // The first step may have been taken before the driver's change could be seen.
        if before.iter().all(|(count, before)| read(count).is_none_or(|now| now >= before + 2)) {
            return;
        }
        thread::sleep(GRACE_STEP);
    }
}
