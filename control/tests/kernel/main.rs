//! The kernel-facing code against the real kernel, each test in network namespaces of its own.

mod announce;
mod export;
mod hooks;
mod host;
mod host_port;
mod network;
mod program;
mod routing;

use std::fmt::Debug;
use std::str::FromStr;

use causeway_control::kernel::Kernel;
use causeway_lab::Netns;
use causeway_lab::capabilities::{CAP_SYS_ADMIN, without};

/// Runs `test` in a new host that has the veth pairs `lan`/`lan-peer` and `wan`/`wan-peer`, all up.
fn in_host(test: impl FnOnce(&Netns, &Kernel)) {
    let host = Netns::new("gateway");
    for name in ["lan", "wan"] {
        host.ip(&format!("link add {name} type veth peer {name}-peer\nlink set {name} up\nlink set {name}-peer up"));
    }
    host.enter(|| test(&host, &Kernel::open().unwrap()));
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
