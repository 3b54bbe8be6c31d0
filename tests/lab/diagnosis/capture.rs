//! `dpctl capture` and `dpctl trace`, with real readers and with one that has stopped.

use causeway_lab::{Client, Dpd, Family, Process, Topology, built_program, eventually, plan};
use serde_json::json;

use super::{Trace, metric};
use crate::traffic::{KEPT, WEB, WEB_CLUSTER_IP, count, gateway};

/// Starts `dpctl capture ARGUMENTS | READER`.
fn capture_into(net: &Topology, arguments: &str, reader: &str) -> Process {
    let mut command = net.gateway.command("bash");
    let script = format!("\"$0\" capture {arguments} | {reader}");
    command.args(["-o", "pipefail", "-c", &script]).arg(built_program("dpctl"));
    let mut process = Process::spawn(command);
    process.wait_for_log("capturing");
    process
}

fn finish(mut process: Process) -> String {
    process.wait_until("ends", |process| process.log().contains("captured"));
    assert!(process.wait().success(), "{}", process.log());
    process.log()
}

#[test]
fn a_capture_pipes_into_tcpdump_and_tshark_with_its_verdicts() {
    let net = Topology::new();
    let (_servers, _dpd) = (net.serve_backends(), gateway(&net));
    let tcpdump = capture_into(&net, "--count 6 --protocol udp", "tcpdump -tnqr -");
    let fields = "-T fields -e frame.interface_name -e udp.dstport -e frame.comment";
    let tshark = capture_into(&net, "--count 6 --protocol udp", &format!("tshark -nr - {fields}"));
    let client = Client::udp(&net.internet).source_port(4000);
    let sources = WEB.ports(80).map(|frontend| client.ask(frontend).source);
    WEB_CLUSTER_IP.ports(80).into_iter().for_each(|frontend| client.assert_silent([frontend]));

    let (tcpdump, tshark) = (finish(tcpdump), finish(tshark));
    for (family, source) in Family::BOTH.into_iter().zip(sources) {
        let [client, web, backend] = [plan::INTERNET, WEB, plan::A].map(|address| address.of(family));
        let (gateway, port) = (source.ip(), source.port());
        for line in [
            format!("{client}.4000 > {web}.80: UDP, length 4"),
            format!("{gateway}.{port} > {backend}.8080: UDP, length 4"),
            format!("{backend}.8080 > {gateway}.{port}: UDP"),
            format!("{web}.80 > {client}.4000: UDP"),
        ] {
            assert!(tcpdump.contains(&line), "no {line:?} in {tcpdump}");
        }
    }
    for line in [
        "wan\t80\tbefore: forwarded, default/web",
        "pods\t8080\tafter: forwarded, default/web",
        "wan\t4000\tafter: forwarded, default/web",
        "wan\t80\tbefore: dropped (internal-only), default/web",
    ] {
        assert_eq!(tshark.matches(line).count(), 2, "{line:?} in {tshark}");
    }
}

#[test]
fn a_trace_shows_only_what_its_filters_select() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), gateway(&net));
    let filters = ["--service default/kept", "--address 192.168.50.0/24", "--port 4001"];
    let mut traces = filters.map(|filter| Trace::start(&dpd, &format!("--count 2 {filter}")));
    Client::udp(&net.internet).ask(WEB.port(Family::V4, 80));
    Client::udp(&net.lan).source_port(4001).ask(KEPT.port(Family::V4, 80));
    for trace in &mut traces {
        assert!(trace.0.wait().success());
        let path =
            |it: &serde_json::Value| json!([it["interface"], it["source"], it["outInterface"], it["outDestination"]]);
        assert_eq!(
            trace.samples().iter().map(path).collect::<Vec<_>>(),
            [
                json!(["lan", "192.168.50.10:4001", "pods", "10.42.0.11:8080"]),
                json!(["pods", "10.42.0.11:8080", "lan", "192.168.50.10:4001"])
            ]
        );
    }
}

#[test]
fn a_stopped_or_dead_reader_costs_counted_samples_and_no_packets() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), gateway(&net));
    let start = |dpd: &Dpd| {
        let mut command = dpd.ctl_command();
        command.args(["capture", "--write"]).arg(dpd.dir().join("slow.pcapng"));
        let mut reader = Process::spawn(command);
        reader.wait_for_log("capturing");
        reader
    };
    let mut reader = start(&dpd);
    reader.signal(libc::SIGSTOP);
    // A datagram is sent only once, so a lost one fails its echo.
    let mut flow = Client::udp(&net.lan).open(WEB.port(Family::V6, 80));
    eventually("samples are lost", || {
        (0..100).for_each(|_| flow.echo(14_000));
        count(&dpd, "/samplesLost") > 0
    });
    assert!(metric(&dpd, "causeway_samples_lost_total") > 0);
    reader.kill();
    flow.echo(14_000);
    assert_eq!(count(&dpd, "/dropped"), 0);
    // There are places for eight readers, and the dead give theirs up.
    (0..9).for_each(|_| drop(start(&dpd)));
}
