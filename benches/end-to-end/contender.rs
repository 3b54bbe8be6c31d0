//! What stands between the generator's two memif ports, all on one core: `dpd`, VPP or `testpmd`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use causeway_lab::{Dpd, Memif, Netns, Process, eventually, wait_for};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;

use crate::report::OURS;
use crate::vpp::{Ports, Vpp};
use crate::workload::{WAN, Workload};

/// It is a tenth faster than with its default of 32.
const TESTPMD_BURST: usize = 256;

#[derive(Clone, Copy)]
pub enum Entrant<'a> {
    Causeway,
    /// From this build.
    Vpp(&'a Path),
    Testpmd,
}

impl Entrant<'_> {
    pub fn name(self) -> &'static str {
        match self {
            Self::Causeway => OURS,
            Self::Vpp(_) => "VPP",
            Self::Testpmd => "testpmd",
        }
    }
}

enum Program {
    Causeway(Box<Dpd>, Netns),
    Vpp(Vpp),
    Testpmd(Process),
}

pub struct Contender {
    program: Program,
    id: Pid,
    _dir: TempDir,
}

fn socket(dir: &Path, link: &str) -> PathBuf {
    dir.join(link).with_extension("sock")
}

fn device(dir: &Path, number: u32, link: &str) -> String {
    format!(
        "net_memif{number},role=server,socket={},socket-abstract=no,mac=02:00:00:00:00:01",
        socket(dir, link).display()
    )
}

impl Contender {
    /// Starts it on `core`, and connects to its ports `wan` and `pods` with buffers of this length.
    pub fn start(
        entrant: Entrant<'_>,
        workload: Workload,
        core: usize,
        buffer_len: usize,
    ) -> Result<(Self, [Memif; 2])> {
        let (host, dir) = (Netns::new(entrant.name()), tempfile::Builder::new().prefix("causeway-bench").tempdir()?);
        let mut program = match entrant {
            Entrant::Causeway => Program::Causeway(Box::new(start_dpd(&host, dir.path(), workload, core)), host),
            Entrant::Vpp(build) => Program::Vpp(Vpp::start(build, dir.path(), workload, Ports::Memif, core)?),
            Entrant::Testpmd => {
                let [wan, pods] = workload.links().map(|(index, name, ..)| device(dir.path(), index, name));
                Program::Testpmd(host.spawn(&format!(
                    "dpdk-testpmd --lcores 0@{core},1@{core} --no-huge --no-pci --no-shconf -m 256 --vdev {wan} --vdev {pods} \
                     -- --total-num-mbufs 16383 --mbcache 512 --burst {TESTPMD_BURST} --no-flush-rx --stats-period 3600"
                )))
            }
        };
        let links = workload.links().map(|(_, name, ..)| {
            wait_for("the port takes a peer", || Memif::connect(&socket(dir.path(), name), buffer_len, true).ok())
        });
        let id = match &mut program {
            Program::Causeway(dpd, host) => {
                route(dpd, host, workload);
                dpd.process().id()
            }
            Program::Vpp(vpp) => vpp.id(),
            Program::Testpmd(process) => process.id(),
        };
        Ok((Self { program, id: Pid::from_raw(id as i32), _dir: dir }, links))
    }

    /// A contender that waits for its turn is stopped, since it would poll.
    pub fn set_running(&self, is_running: bool) -> Result<()> {
        Ok(kill(self.id, if is_running { Signal::SIGCONT } else { Signal::SIGSTOP })?)
    }

    /// What it says of the packets that it has lost.
    pub fn account(&mut self) -> Result<String> {
        match &mut self.program {
            Program::Causeway(dpd, _) => Ok(dpd.tell("stats")),
            Program::Vpp(vpp) => vpp.ask("show errors"),
            Program::Testpmd(process) => Ok(process.log()),
        }
    }
}

fn start_dpd(host: &Netns, dir: &Path, workload: Workload, core: usize) -> Dpd {
    let interfaces = workload.links().map(|(index, name, ..)| {
        let scheme = if index == WAN { "internet-facing" } else { "internal" };
        json!({"name": name, "scheme": scheme, "attach": "dpdk", "device": device(dir, index, name)})
    });
    host.forward();
    let mut dpd = Dpd::new(host, &json!({"manifests": ["services/"], "interfaces": interfaces}));
    dpd.set_manifests(&workload.objects());
    dpd.spawn_through(&format!("exec taskset --cpu-list {core} \"$@\""));
    dpd.wait_ready();
    dpd
}

/// Gives the host its addresses and its routers, and waits until `dpd` knows them.
fn route(dpd: &Dpd, host: &Netns, workload: Workload) {
    eventually("both ports have a link", || !dpd.tell("status").contains("no link"));
    for (_, name, own, routed) in workload.links() {
        let router = own.trunc().hosts().nth(8).expect("a subnet of 256");
        host.ip(&format!(
            "addr add {own} dev {name}
             neigh add {router} lladdr 02:00:00:00:00:99 dev {name}
             route add {} via {router}",
            routed.trunc()
        ));
    }
    let (client, frontend) = workload.ends(0);
    let question = format!("explain --protocol udp --from {} --to {frontend}", client.ip());
    let is_forwarded = || dpd.ctl_command().args(question.split(' ')).output().is_ok_and(|it| it.status.success());
    eventually("dpd forwards", is_forwarded);
    std::thread::sleep(Duration::from_millis(300));
}
