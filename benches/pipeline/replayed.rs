//! The pipeline alone: the same capture files through `dpctl replay` and through VPP, in turns.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::floor::Floor;
use crate::report::{OURS, Report, Target};
use crate::vpp::{Ports, Vpp};
use crate::workload::{Kind, WAN, Workload, shuffled, write_frame};

/// Packets in one timed run of either contender.
const PACKETS: u32 = 4_000_000;
/// A small set of flows is repeated in other orders up to this length, so that no branch predictor learns it.
const LEAST_CAPTURE: u32 = 64_000;

/// Writes each flow's packet `passes` times, each pass in another order.
fn write_capture(path: &Path, workload: Workload, passes: u32) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    file.write_all(&words(&[0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65535, 1]))?;
    let (mut frame, flows) = ([0; 64], workload.flows);
    for (pass, n) in (0..passes).flat_map(|pass| (0..flows).map(move |n| (pass, n))) {
        let flow = shuffled((shuffled(n, flows) + (pass + passes) * 7919) % flows, flows);
        let len = write_frame(&mut frame, workload.ends(flow), Kind::Udp);
        file.write_all(&words(&[0, 0, len as u32, len as u32]))?;
        file.write_all(&frame[..len])?;
    }
    Ok(file.flush()?)
}

fn write_config(dir: &Path, workload: Workload, max_flows: u32) -> Result<PathBuf> {
    let items = workload.objects();
    fs::write(dir.join("services.json"), json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())?;
    let mut config = json!({"manifests": ["services.json"], "conntrack": {"maxFlows": max_flows}, "interfaces": []});
    for (index, name, own, routed) in workload.links() {
        let scheme = if index == WAN { "internet-facing" } else { "internal" };
        config["interfaces"].as_array_mut().context("a list")?.push(json!({"name": name, "scheme": scheme}));
        config["offline"][name] = json!({"addresses": [own], "routes": [routed]});
    }
    let path = dir.join("causeway.json");
    fs::write(&path, config.to_string())?;
    Ok(path)
}

/// Gives the summary of a replay in which everything was forwarded, and the most memory that it took, in bytes.
fn replay(capture: &Path, config: &Path, passes: u32) -> Result<(Value, f64)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dpctl"));
    command.arg("replay").arg(capture).arg("--config").arg(config).args(["--loop", &passes.to_string(), "-o", "json"]);
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let status = PathBuf::from(format!("/proc/{}/status", child.id()));
    let mut peak = 0.0;
    while child.try_wait()?.is_none() {
        peak = crate::memory::status_bytes(&status, "VmHWM:").unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    let summary: Value = serde_json::from_slice(&child.wait_with_output()?.stdout)?;
    ensure!(summary["forwarded"] == summary["packets"], "not all were forwarded: {summary}");
    Ok((summary, peak))
}

pub fn run(report: &mut Report, vpp: Option<&Path>, most_flows: u32, rounds: u32) -> Result<()> {
    if vpp.is_none() {
        println!("SKIPPED: the comparison with VPP; give --vpp DIR");
    }
    let core = causeway_runtime::worker::allowed_cores().pop().context("no CPU")?;
    let dir = tempfile::Builder::new().prefix("causeway-bench").tempdir()?;
    let (first, steady) = (dir.path().join("first.pcap"), dir.path().join("steady.pcap"));
    for (flows, least_speedup) in [(1000, 5.0), (most_flows / 10, 13.0), (most_flows, 13.0)] {
        let (workload, repeats) = (Workload::of(flows), (LEAST_CAPTURE / flows).max(2));
        write_capture(&first, workload, 1)?;
        write_capture(&steady, workload, repeats)?;
        let config = write_config(dir.path(), workload, most_flows)?;
        let mut floor = Floor::new(flows);
        // New flows, then established ones.
        let (mut ours, mut theirs, mut least) = ([f64::MAX; 2], [f64::MAX; 2], f64::MAX);
        let time = |summary: Value, key: &str| summary[key].as_f64().with_context(|| format!("no {key} in {summary}"));
        for _ in 0..rounds {
            ours[0] = ours[0].min(time(replay(&first, &config, 1)?.0, "firstPassNsPerPacket")?);
            ours[1] = ours[1].min(time(replay(&steady, &config, 1 + PACKETS / (flows * repeats))?.0, "nsPerPacket")?);
            least = least.min((0..30).map(|_| floor.slice()).sum::<f64>() / 30.0);
            if let Some(build) = vpp {
                let mut vpp = Vpp::start(build, dir.path(), workload, Ports::Generated, core)?;
                theirs = [theirs[0].min(vpp.play(&first, flows)?), theirs[1].min(vpp.play(&steady, PACKETS)?)];
            }
        }

        let is_largest = flows == most_flows;
        let new = is_largest.then(|| ("New flows".to_owned(), 0, 7.0));
        for (name, at, speedup) in [(format!("{flows} established flows"), 1, least_speedup)].into_iter().chain(new) {
            match vpp {
                Some(_) => {
                    crate::compare(report, &name, ("VPP", theirs[at]), (OURS, ours[at]), Target::AtLeast(speedup))
                }
                None => report.figure(&name, OURS, ours[at], "ns"),
            }
        }
        if is_largest {
            crate::compare(
                report,
                "Replay against the two-line floor",
                (OURS, ours[1]),
                ("floor", least),
                Target::AtMost(2.5),
            );
            // Without `--loop` the capture is streamed, so a second table of twice the size adds only its own memory.
            let small = replay(&first, &config, 1)?.1;
            let large = replay(&first, &write_config(dir.path(), workload, 2 * flows)?, 1)?.1;
            report.judge("Memory per IPv4 flow", (large - small) / f64::from(flows), "bytes", Target::AtMost(128.0));
        }
    }
    Ok(())
}
