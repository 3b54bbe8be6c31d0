//! Clients of the control socket that never read, or never ask.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::{fs, thread};

use causeway_control::api::{FlowQuery, Request, SOCKET_NAME, SampleQuery};
use causeway_lab::{Dpd, Dual, Family, SILENCE, Service, Topology, eventually, plan};
use serde_json::Value;

use crate::traffic::{self, KEPT, count, udp_socket};

const FLOWS: u64 = 30_000;

/// The most memory that the process has ever held, in MiB.
fn peak(process: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
}

fn crowded_service(n: u16) -> Vec<Value> {
    let backend = |host: u16| Dual::new([10, 42, 200, host as u8], [0xfd00, 0x42, 0, 0x80], host);
    Service::new(&format!("s{n}"), plan::cluster_ip(100 + n)).backends((1..=100).map(backend)).objects()
}

#[test]
fn unread_answers_share_bounded_memory_and_shut_nobody_out() {
    let net = Topology::new();
    let objects = [traffic::services(plan::A), (0..100).flat_map(crowded_service).collect()].concat();
    let mut config = traffic::config();
    config["conntrack"]["maxFlows"] = (2 * FLOWS).into();
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &objects);
    let _backend = udp_socket(&net.pods, plan::A.port(Family::V4, 8080));
    let send = |ports: std::ops::Range<u16>| {
        net.lan.enter(|| {
            for socket in ports.flat_map(|port| std::net::UdpSocket::bind(("0.0.0.0", port))) {
                socket.send_to(&[0; 1400], KEPT.port(Family::V4, 80)).unwrap();
            }
        });
    };
    let mut batches = (1024..65_000).step_by(500).map(|first| first..first + 500).cycle();
    eventually("the flows are open", || {
        batches.by_ref().take(8).for_each(send);
        count(&dpd, "/flows") >= FLOWS
    });

    let capture = Request::Samples(SampleQuery { snap_length: 9000, ..SampleQuery::default() });
    let requests = [Request::Flows(FlowQuery::default()), Request::Services(None), Request::Stats, capture];
    let mut failures = Vec::new();
    for request in requests.map(Some).into_iter().chain([None]) {
        // Each kind has a process of its own, whose peak no other has raised.
        dpd.restart();
        let process = dpd.process().id();
        let before = peak(process);
        let connect = |_| {
            let mut stream = UnixStream::connect(dpd.state_dir().join(SOCKET_NAME)).unwrap();
            // One that is turned away may be closed already.
            request.iter().for_each(|request| drop(stream.write_all(request.encode().as_bytes())));
            stream
        };
        let _unread: Vec<_> = (0..200).map(connect).collect();
        let mut last = 0;
        while std::mem::replace(&mut last, peak(process)) != last {
            batches.by_ref().take(2).for_each(send);
            thread::sleep(SILENCE * 2);
        }
        for command in ["drain", "status", "undrain", "flows --port 2000"] {
            let output = dpd.ctl_command().args(command.split(' ')).output().unwrap();
            if !output.status.success() {
                failures.push(format!("{command} beside {request:?}: {}", String::from_utf8_lossy(&output.stderr)));
            }
        }
        let grown = peak(process) - before;
        eprintln!("{request:?}: from {before} MiB, {grown} MiB more");
        // Each of the eight captures has up to 16 MiB of buffers of its own.
        if grown > if matches!(request, Some(Request::Samples(_))) { 160 } else { 48 } {
            failures.push(format!("{request:?} took {grown} MiB"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
