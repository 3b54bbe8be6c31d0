//! Running `dpctl replay` in a folder that holds the fixtures.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use causeway_tools::capture::{Annotation, Format, Reader, Resolution, Writer};
use serde_json::Value;
use tempfile::TempDir;

use crate::packets::Seen;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/pcap-fixtures");
pub const CONFIG: &str = "--config causeway.yaml";
pub const SECOND: u64 = 1_000_000_000;

pub struct Folder(TempDir);

/// A replay's summary, and what it saved.
pub struct Replayed {
    pub summary: Value,
    pub left: Vec<(u64, Vec<u8>)>,
}

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for fixture in fs::read_dir(FIXTURES).unwrap().map(Result::unwrap) {
            fs::copy(fixture.path(), folder.path(fixture.file_name())).unwrap();
        }
        folder
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    pub fn dpctl(&self, arguments: &str) -> Command {
        self.command(env!("CARGO_BIN_EXE_dpctl"), arguments)
    }

    pub fn read(&self, name: &str) -> Vec<(u64, Vec<u8>)> {
        let mut reader = Reader::new(File::open(self.path(name)).unwrap()).unwrap();
        std::iter::from_fn(|| reader.next_packet().unwrap().map(|packet| (packet.time_ns, packet.frame.to_vec())))
            .collect()
    }

    /// Replays a file into `out.pcap`, and checks that the counts add up.
    pub fn replay_file(&self, name: &str, options: &str) -> Replayed {
        let summary = json(self.dpctl(&format!("replay {name} {options} --write out.pcap -o json")).output().unwrap());
        let count = |key: &str| summary[key].as_u64().unwrap();
        assert_eq!(
            count("packets"),
            ["forwarded", "passed", "answered", "dropped"].map(count).iter().sum::<u64>(),
            "{summary}"
        );
        let drops = summary["drops"].as_object().unwrap().values();
        assert_eq!(count("dropped"), drops.map(|count| count.as_u64().unwrap()).sum::<u64>(), "{summary}");
        Replayed { summary, left: self.read("out.pcap") }
    }

    pub fn replay_timed(&self, packets: &[(u64, Vec<u8>)], options: &str) -> Replayed {
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, Format::Pcapng, Resolution::Nanoseconds).unwrap();
        packets.iter().for_each(|(time, frame)| writer.write(*time, frame, Annotation::default()).unwrap());
        fs::write(self.path("in.pcapng"), file).unwrap();
        self.replay_file("in.pcapng", options)
    }

    /// Replays frames that all have the same timestamp, and so could share a batch.
    pub fn replay(&self, frames: &[Vec<u8>], options: &str) -> Replayed {
        self.replay_timed(&frames.iter().map(|frame| (SECOND, frame.clone())).collect::<Vec<_>>(), options)
    }

    /// Has tshark verify every checksum in `out.pcap`.
    #[track_caller]
    pub fn assert_checksums_are_good(&self) {
        let checks = ["ip", "tcp", "udp"].map(|layer| format!("-o {layer}.check_checksum:TRUE")).join(" ");
        let fields =
            ["ip", "tcp", "udp", "icmp", "icmpv6"].map(|layer| format!("-e {layer}.checksum.status")).join(" ");
        let output =
            self.command("tshark", &format!("-n -r out.pcap {checks} -T fields {fields}")).output().expect("tshark");
        let (statuses, good, bad) = (String::from_utf8(output.stdout).unwrap(), '1', '0');
        assert!(statuses.contains(good) && !statuses.contains(bad), "{statuses}");
    }
}

impl Replayed {
    /// Forwarded, passed, answered and dropped packets, and flows created.
    pub fn counts(&self) -> [u64; 5] {
        ["forwarded", "passed", "answered", "dropped", "flowsCreated"].map(|key| self.summary[key].as_u64().unwrap())
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.left.iter().map(|(_, frame)| frame.as_slice().into()).collect()
    }
}

#[track_caller]
pub fn json(output: Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
