//! A network namespace, and ways to act inside it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::bpffs::Bpffs;
use crate::process::checked;
use crate::{Dual, Process, output_of, scratch_dir};

const DATA_DIR: &std::ffi::CStr = c"/var/lib/causeway";
const THREAD_NETNS: &str = "/proc/thread-self/ns/net";

/// One host of the lab. Clones share it.
///
/// It is held by a descriptor and mounted nowhere, so the kernel removes it with its last handle, socket and process.
/// Programs started in it see its own `/sys`, and have an empty `/run` and a bpffs of its own.
#[derive(Clone)]
pub struct Netns(Arc<Inner>);

struct Inner {
    name: String,
    handle: File,
    run: TempDir,
    data: TempDir,
    bpffs: Bpffs,
}

/// Takes the thread back to the namespace that it was in, also on a panic.
struct Return(File);

impl Return {
    fn here() -> Self {
        Self(File::open(THREAD_NETNS).expect("/proc is mounted"))
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("the thread returns to its namespace");
    }
}

impl Netns {
    /// A host with `lo` up. The name only labels messages, and need not be unique.
    pub fn new(name: &str) -> Self {
        let origin = File::open(THREAD_NETNS).expect("/proc is mounted");
        if let Err(error) = unshare(CloneFlags::CLONE_NEWNET) {
            panic!("cannot make a network namespace ({error}): the lab needs root, so run scripts/test with sudo");
        }
        let back = Return(origin);
        let handle = File::open(THREAD_NETNS).expect("/proc is mounted");
        drop(back);

        std::fs::create_dir_all(&*DATA_DIR.to_string_lossy()).expect("a place to mount on");
        let (run, data, bpffs) = (scratch_dir(name), scratch_dir(name), Bpffs::new().expect("the kernel has bpffs"));
        let host = Self(Arc::new(Inner { name: name.to_owned(), handle, run, data, bpffs }));
        for scope in ["all", "default"] {
            host.sysctl(&format!("net/ipv6/conf/{scope}/accept_dad"), "0");
            // IPv4 settings are inherited from the machine.
            host.sysctl(&format!("net/ipv4/conf/{scope}/rp_filter"), "0");
        }
        host.sysctl("net/ipv4/ip_forward", "0");
        // A rate-limited rejection would pass for silence.
        host.sysctl("net/ipv4/icmp_ratemask", "0");
        host.sysctl("net/ipv6/icmp/ratelimit", "0");
        host.ip("link set lo up");
        host
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A path that `ip link set … netns` and `nsenter --net` accept.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.handle.as_raw_fd())
    }

    /// The folder that programs in this host see as `/run`.
    pub fn run_dir(&self) -> &Path {
        self.0.run.path()
    }

    /// The folder that they see as `/var/lib/causeway`.
    pub fn data_dir(&self) -> &Path {
        self.0.data.path()
    }

    /// All that they have pinned.
    pub fn pins(&self) -> Vec<PathBuf> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        entries(self.0.bpffs.path()).flat_map(entries).collect()
    }

    /// Runs `work` on this thread, inside the namespace. Sockets and threads made there stay there.
    ///
    /// `/proc/sys/net` and `/proc/thread-self/net` follow the thread; `/sys` and `/proc/net` do not.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _back = Return::here();
        setns(self, CloneFlags::CLONE_NEWNET).expect("the thread enters the namespace");
        work()
    }

    /// A command that runs in this host. It is killed when the thread that starts it ends, unless a [`Process`] starts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let host = self.clone();
        let [run, data] = [self.run_dir(), self.data_dir()]
            .map(|path| CString::new(path.as_os_str().as_bytes()).expect("a path has no NUL"));
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).env("CAUSEWAY_BPFFS", self.0.bpffs.path());
        let setup = move || {
            set_pdeathsig(Signal::SIGKILL)?;
            host.0.bpffs.keep_open()?;
            setns(&host, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(c"none", c"/", c"none", libc::MS_REC | libc::MS_SLAVE)?;
            mount(c"sysfs", c"/sys", c"sysfs", 0)?;
            mount(&data, DATA_DIR, c"none", libc::MS_BIND)?;
            mount(&run, c"/run", c"none", libc::MS_BIND)
        };
        // SAFETY: `setup` makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(setup) };
        command
    }

    /// Runs a command line, split at spaces, and returns its output. Panics if it fails.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        output_of(&mut self.command_line(line))
    }

    /// Runs a shell script with `-e`, and returns its output. Panics if it fails.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        output_of(self.command("sh").args(["-ec", script]))
    }

    /// Starts a command line, split at spaces, in the background.
    #[track_caller]
    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(self.command_line(line))
    }

    fn command_line(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program"));
        command.args(words);
        command
    }

    /// Runs `ip` commands, one to a line, without the leading `ip`.
    #[track_caller]
    pub fn ip(&self, lines: &str) -> String {
        self.feed(Command::new("ip").args(["-batch", "-"]), lines)
    }

    /// What `ip -json -details` prints for the arguments.
    #[track_caller]
    pub fn ip_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("ip -json -details {arguments}"))).expect("ip prints JSON")
    }

    /// Loads nftables rules.
    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.feed(Command::new("nft").args(["-f", "-"]), rules);
    }

    #[track_caller]
    fn feed(&self, command: &mut Command, input: &str) -> String {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let output = self.enter(|| {
            let mut child = command.spawn()?;
            // A program that stops reading has failed, and says why.
            let _ = writeln!(child.stdin.take().expect("a pipe"), "{input}");
            child.wait_with_output()
        });
        checked(&format!("{command:?} in {} on\n{input}\n", self.name()), output)
    }

    /// Sets a key such as `net/ipv4/ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, key: &str, value: &str) {
        assert!(key.starts_with("net/"), "{key} does not belong to a network namespace");
        if let Err(error) = self.enter(|| fs::write(format!("/proc/sys/{key}"), value)) {
            panic!("cannot set {key} in {}: {error}", self.name());
        }
    }

    /// Makes the host a router, in both families.
    pub fn forward(&self) {
        self.sysctl("net/ipv4/ip_forward", "1");
        self.sysctl("net/ipv6/conf/all/forwarding", "1");
    }

    /// Gives an interface the addresses in a /24 and a /64, or on `lo` as single hosts.
    #[track_caller]
    pub fn add_address(&self, interface: &str, Dual { v4, v6 }: Dual) {
        let (length4, length6) = if interface == "lo" { (32, 128) } else { (24, 64) };
        self.ip(&format!("addr add {v4}/{length4} dev {interface}\naddr add {v6}/{length6} dev {interface} nodad"));
    }

    /// Adds or replaces a route to each prefix, through the router's address of the same family.
    #[track_caller]
    pub fn route(&self, prefixes: impl IntoIterator<Item = impl AsRef<str>>, via: Dual) {
        let line = |prefix: &str| {
            let router = if prefix.contains(':') { via.v6.to_string() } else { via.v4.to_string() };
            format!("route replace {prefix} via {router}\n")
        };
        self.ip(&prefixes.into_iter().map(|prefix| line(prefix.as_ref())).collect::<String>());
    }

    #[track_caller]
    pub fn default_route(&self, via: Dual) {
        self.route(["0.0.0.0/0", "::/0"], via);
    }

    #[track_caller]
    pub fn index(&self, interface: &str) -> u32 {
        match self.enter(|| nix::net::if_::if_nametoindex(interface)) {
            Ok(index) => index,
            Err(error) => panic!("no interface {interface} in {}: {error}", self.name()),
        }
    }

    #[track_caller]
    pub fn mac(&self, interface: &str) -> [u8; 6] {
        let link = self.ip_json(&format!("link show dev {interface}"));
        let bytes = link[0]["address"].as_str().expect("an Ethernet interface").split(':');
        let bytes: Vec<_> = bytes.map(|byte| u8::from_str_radix(byte, 16).expect("a hex byte")).collect();
        bytes.try_into().expect("six bytes")
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.handle.as_fd()
    }
}

fn mount(source: &CStr, target: &CStr, kind: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    // SAFETY: the strings end in NUL, and the data argument may be null.
    let status = unsafe { libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, std::ptr::null()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
