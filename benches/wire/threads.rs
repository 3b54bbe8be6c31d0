//! The threads whose CPU time is charged, and where they run.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use causeway_lab::Netns;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The generator and the sink share one core, and all of the gateway has another.
#[derive(Clone, Copy)]
pub struct Cores {
    pub traffic: usize,
    pub gateway: usize,
}

impl Cores {
    pub fn choose() -> Option<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
        let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        Some(Self { traffic: cores.next()?, gateway: cores.next()? })
    }
}

pub fn pin(thread: i32, core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(thread), &cores)).expect("the core is allowed");
}

/// Runs `work` on a thread of its own, so that no process inherits the core.
pub fn on_core<T: Send>(core: usize, work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        pin(0, core);
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn numbered(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn of_process(process: u32) -> Vec<i32> {
    numbered(&format!("/proc/{process}/task")).collect()
}

/// The processes whose name, with its line break, starts so.
pub fn named(prefix: &str) -> impl Iterator<Item = i32> {
    numbered("/proc")
        .filter(move |id| fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name.starts_with(prefix)))
}

/// Every thread of the machine. A softirq's time falls to the one that it interrupts.
pub fn all() -> Vec<i32> {
    numbered("/proc").flat_map(|process| of_process(process as u32)).collect()
}

/// Moves an interface's receive work to kernel threads on `core`, and returns them.
pub fn thread_napi(host: &Netns, interface: &str, core: usize) -> Vec<i32> {
    let prefix = format!("napi/{interface}-");
    let before: BTreeSet<_> = named(&prefix).collect();
    host.sh(&format!("echo 1 > /sys/class/net/{interface}/threaded"));
    let new: Vec<_> = named(&prefix).filter(|id| !before.contains(id)).collect();
    assert!(!new.is_empty(), "{interface} got no NAPI thread that shows here; run outside any PID namespace");
    new.iter().for_each(|&thread| pin(thread, core));
    new
}

/// How long the threads have run, by the scheduler's count.
pub fn cpu_time(threads: &[i32]) -> Duration {
    let nanos = |id| fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok();
    Duration::from_nanos(threads.iter().filter_map(nanos).sum())
}
