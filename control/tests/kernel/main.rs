//! The kernel-facing code against the real kernel, each test in network namespaces of its own.

mod announce;
mod doctor;
mod export;
mod hooks;
mod host;
mod host_port;
mod init;
mod network;
mod program;

use std::fmt::Debug;
use std::str::FromStr;

use causeway_control::kernel::Kernel;
use causeway_lab::Netns;

const CAP_SYS_ADMIN: u32 = 21;

/// Runs `test` in a new host that has the veth pairs `lan`/`lan-peer` and `wan`/`wan-peer`, all up.
fn in_host(test: impl FnOnce(&Netns, &Kernel)) {
    let host = Netns::new("gateway");
    for name in ["lan", "wan"] {
        host.ip(&format!("link add {name} type veth peer {name}-peer\nlink set {name} up\nlink set {name}-peer up"));
    }
    host.enter(|| test(&host, &Kernel::open().unwrap()));
}

/// Runs `work` on a thread in this thread's namespace that lacks the capabilities with these numbers.
#[allow(unsafe_code)]
fn without<T: Send>(capabilities: &[u32], work: impl FnOnce() -> T + Send) -> T {
    const VERSION_3: u32 = 0x2008_0522;
    let restricted = || {
        // Effective, permitted and inheritable, for the low and the high 32 capabilities.
        let (mut header, mut sets) = ([VERSION_3, 0], [[0u32; 3]; 2]);
        // SAFETY: both arrays have the layout that version 3 reads and writes.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) }, 0);
        for &capability in capabilities {
            sets[capability as usize / 32][0] &= !(1 << (capability % 32));
        }
        // SAFETY: as above.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }, 0);
        work()
    };
    std::thread::scope(|scope| scope.spawn(restricted).join().unwrap())
}

#[track_caller]
fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
