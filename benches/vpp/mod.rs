//! Drives VPP's `cnat` on one core, with Maglev and source rewrite.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::workload::{BACKEND_PORT, FRONTEND_PORT, Workload};

const INPUT_AND_OUTPUT: [&str; 5] = ["pg-input", "pg0-output", "pg0-tx", "pg1-output", "pg1-tx"];
const PATIENCE: Duration = Duration::from_secs(120);

/// Ends the process when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// Where its packets come from.
#[derive(Clone, Copy)]
pub enum Ports {
    /// Its own packet generator.
    Generated,
    /// Memif servers at `wan.sock` and `pods.sock` in its folder.
    Memif,
}

pub struct Vpp {
    console: UnixStream,
    gigahertz: f64,
    process: Running,
}

fn find_plugins(folder: &Path) -> Option<PathBuf> {
    let folders =
        || folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    if folder.join("cnat_plugin.so").exists() {
        Some(folder.into())
    } else {
        folders().find_map(|inner| find_plugins(&inner))
    }
}

fn launch(build: &Path, dir: &Path, flows: u32, core: usize) -> Result<Running> {
    let shim = dir.join("huge_pages.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/vpp/huge_pages.c");
    ensure!(
        shim.exists()
            || Command::new("cc").args(["-O2", "-shared", "-fPIC", source, "-o"]).arg(&shim).status()?.success()
    );
    let plugins =
        find_plugins(&build.join("lib")).with_context(|| format!("no cnat_plugin.so under {}/lib", build.display()))?;
    let (here, heap, sessions) =
        (dir.display(), 256 + u64::from(flows) * 1400 / (1 << 20), (flows + flows / 20).max(65536));
    let config = format!(
        "unix {{ nodaemon nosyslog runtime-dir {here} cli-listen {here}/cli.sock cli-no-banner cli-no-pager }}
         cpu {{ main-core {core} }} memory {{ main-heap-size {heap}M main-heap-page-size 4k }}
         buffers {{ page-size 4k layout packed }} statseg {{ page-size 4k }} plugins {{ path {} }}
         cnat {{ session-max {sessions} session-max-age 600 }}\n",
        plugins.display()
    );
    fs::write(dir.join("vpp.conf"), config)?;
    fs::remove_file(dir.join("cli.sock")).ok();
    // With its own network and mounts, VPP sees no real interface and cannot reserve the machine's huge pages.
    let jail = "mount -t tmpfs none /dev/shm && mount -o remount,bind,ro /sys && exec env \"$@\"";
    let log = File::create(dir.join("vpp.log"))?;
    let mut command = Command::new("unshare");
    command.args(["-nm", "sh", "-c", jail, "sh", &format!("LD_PRELOAD={}", shim.display())]);
    command.arg(build.join("bin/vpp")).arg("-c").arg(dir.join("vpp.conf")).stdout(log.try_clone()?).stderr(log);
    Ok(Running(command.spawn()?))
}

fn setup(workload: Workload, ports: Ports, dir: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for (n, (_, name, _, routed)) in (0..).zip(workload.links()) {
        let (own, router) = (workload.prefix(0xac10_0001 | n << 8, 24), workload.address(0xac10_0002 | n << 8));
        let (port, made) = match ports {
            Ports::Generated => (format!("pg{n}"), vec![format!("create packet-generator interface pg{n}")]),
            Ports::Memif => {
                let (id, socket) = (n + 1, dir.join(name).with_extension("sock"));
                let listen = format!("create memif socket id {id} filename {}", socket.display());
                (format!("memif{id}/0"), vec![listen, format!("create interface memif id 0 socket-id {id} master")])
            }
        };
        lines.extend(made);
        lines.extend([
            format!("set interface mac address {port} 02:00:00:00:00:01"),
            format!("set interface state {port} up"),
            format!("set interface ip address {port} {own}"),
            format!("set ip neighbor {port} {router} 02:00:00:00:00:99 static"),
            format!("ip route add {} via {router} {port}", routed.trunc()),
        ]);
    }
    // A source address for each Service lets VPP keep every client's port, which spares it the search for one.
    for n in 0..workload.services {
        let source = workload.address(0x6440_0001 + n);
        let paths: Vec<_> = (0..workload.backends)
            .map(|at| format!("to {source} 0->{} {BACKEND_PORT}", workload.backend(n, at)))
            .collect();
        lines.push(format!("ip route add {} via local", ipnet::IpNet::from(source)));
        lines.push(format!(
            "cnat translation add proto UDP vip {} {FRONTEND_PORT} maglev {}",
            workload.frontend(n),
            paths.join(" ")
        ));
    }
    lines
}

impl Vpp {
    pub fn start(build: &Path, dir: &Path, workload: Workload, ports: Ports, core: usize) -> Result<Self> {
        let (mut process, deadline) = (launch(build, dir, workload.flows, core)?, Instant::now() + PATIENCE);
        let mut console = loop {
            if let Ok(console) = UnixStream::connect(dir.join("cli.sock")) {
                break console;
            }
            if process.0.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("VPP did not start (it needs root): {}", fs::read_to_string(dir.join("vpp.log"))?);
            }
            std::thread::sleep(Duration::from_millis(20));
        };
        console.set_read_timeout(Some(PATIENCE))?;
        // The console speaks telnet, and first asks for the terminal's type.
        console.write_all(b"\xff\xfa\x18\x00dumb\xff\xf0")?;
        let mut vpp = Self { console, gigahertz: 0.0, process };
        vpp.read()?;
        let cpu = vpp.ask("show cpu")?;
        let frequency = cpu.split_once("Base frequency:").and_then(|(_, rest)| rest.split_whitespace().next());
        vpp.gigahertz = frequency.context("no frequency in `show cpu`")?.parse()?;
        for line in setup(workload, ports, dir) {
            let answer = vpp.ask(&line)?.to_lowercase();
            ensure!(!["unknown", "error", "fail"].iter().any(|word| answer.contains(word)), "VPP refused: {answer}");
        }
        Ok(vpp)
    }

    pub fn id(&self) -> u32 {
        self.process.0.id()
    }

    fn read(&mut self) -> Result<String> {
        let (mut answer, mut part) = (Vec::new(), [0; 4096]);
        while !answer.ends_with(b"vpp# ") {
            let len = self.console.read(&mut part)?;
            ensure!(len > 0, "VPP has exited");
            answer.extend_from_slice(&part[..len]);
        }
        Ok(String::from_utf8_lossy(&answer).into_owned())
    }

    pub fn ask(&mut self, line: &str) -> Result<String> {
        writeln!(self.console, "{line}")?;
        self.read()
    }

    /// Sends `packets` of a capture, going round it as often as it takes, and returns the nanoseconds per packet.
    /// They are those of every graph node but the generator and the output, as a replay leaves out reading and writing.
    pub fn play(&mut self, capture: &Path, packets: u32) -> Result<f64> {
        let stream =
            format!("name s limit {packets} maxframe 256 node ethernet-input source pg0 pcap {}", capture.display());
        for line in
            [&format!("packet-generator new {{ {stream} }}"), "clear runtime", "packet-generator enable-stream s"]
        {
            self.ask(line)?;
        }
        while self.ask("show packet-generator")?.contains("Yes") {
            std::thread::sleep(Duration::from_millis(50));
        }
        let (mut clocks, mut sent) = (0.0, 0.0);
        for line in self.ask("show runtime")?.lines() {
            if let [node, "active" | "polling" | "disabled", _, vectors, _, each, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            {
                let (vectors, each): (f64, f64) = (vectors.parse()?, each.parse()?);
                clocks += if INPUT_AND_OUTPUT.contains(&node) { 0.0 } else { vectors * each };
                sent += if node == "pg1-tx" { vectors } else { 0.0 };
            }
        }
        ensure!(sent == f64::from(packets), "{sent} of {packets} packets left VPP: {}", self.ask("show errors")?);
        Ok(clocks / self.gigahertz / sent)
    }
}
