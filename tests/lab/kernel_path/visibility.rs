//! `dpctl` and the metrics show what the programs carry.

use std::process::Stdio;

use causeway_lab::{Family, Process, output_of};

use super::*;

const BULK: u64 = 8 << 20;

#[test]
fn stats_and_metrics_count_bulk_data_in_segments() {
    for attach in ["tc", "xdp"] {
        let site = Site::new(config(attach));
        // With finished checksums, XDP can forward the frames.
        [&site.net.lan, &site.net.pods]
            .into_iter()
            .filter(|_| attach == "xdp")
            .for_each(|host| drop(host.run("ethtool -K eth0 tx off")));
        Client::tcp(&site.net.lan).open(WEB.port(Family::V4, 80)).echo(BULK as usize);
        let stats = site.dpd.ctl("stats");
        let number = |value: &Value| value.as_u64().unwrap();
        let link = |name| stats["interfaces"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        // Each way: 1,448 bytes of data and 66 of headers to a segment. A worker has the first few, until it knows the MACs.
        let least = BULK * 9 / 10;
        let (packets, bytes) = (least / 1448, least + least / 1448 * 66);
        for counts in [&stats, &stats["kernel"], &stats["services"][0], &stats["services"][0]["backends"][0]] {
            assert!((2 * packets..6 * packets).contains(&number(&counts["packets"])), "{counts}");
            assert!((2 * bytes..3 * bytes).contains(&number(&counts["bytes"])), "{counts}");
        }
        for (link, way) in [(link("lan"), "rx"), (link("lan"), "tx"), (link("pods"), "rx"), (link("pods"), "tx")] {
            assert!(number(&link[format!("{way}Packets")]) >= packets && number(&link[format!("{way}Bytes")]) >= bytes);
        }
        let metrics = site.dpd.metrics();
        let metric =
            |name| metrics.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse::<f64>().unwrap();
        assert_eq!(metric("causeway_kernel_path "), 1.0);
        for name in ["causeway_kernel_path_packets_total", r#"causeway_packets_total{verdict="forwarded"}"#] {
            assert!(metric(name) >= 2.0 * packets as f64, "{name}");
        }
        // Older kernels do not say which links can send XDP frames, so there the tc hook forwards them.
        if attach == "xdp" && causeway_runtime::features::has_tcx() {
            let redirected = site.net.gateway.sh("ethtool -S lan | grep xdp_redirect");
            assert!(redirected.split_whitespace().last().unwrap().parse::<u64>().unwrap() >= packets, "{redirected}");
        }
    }
}

fn sampling(site: &Site, arguments: &str, file: &str) -> Process {
    let mut command = site.dpd.ctl_command();
    command.args(arguments.split(' ')).arg(site.dpd.dir().join(file)).stdin(Stdio::null());
    Process::spawn(command)
}

#[test]
fn a_capture_has_both_sides_of_carried_packets() {
    for attach in ["tc", "xdp"] {
        let site = Site::new(config(attach));
        [&site.net.lan, &site.net.pods].into_iter().for_each(|host| drop(host.run("ethtool -K eth0 tx off")));
        let mut flows = WEB.ports(80).map(|to| Client::udp(&site.net.lan).open(to));
        let answers = ask_all(&mut flows);
        site.await_carrier("kernel");
        let mut capture = sampling(&site, "capture --count 4 --write", "carried.pcapng");
        capture.wait_for_log("capturing");
        flows.iter_mut().for_each(|flow| flow.echo(1000));
        capture.wait_for_log("4 packets captured, 0 samples lost");

        let mut tshark = site.net.lan.command("tshark");
        tshark.arg("-r").arg(site.dpd.dir().join("carried.pcapng")).args([
            "-o",
            "udp.check_checksum:TRUE",
            "-T",
            "fields",
        ]);
        tshark.args(
            ["udp.srcport", "udp.dstport", "udp.length", "udp.checksum.status"].into_iter().flat_map(|it| ["-e", it]),
        );
        let sides = flows.iter().zip(answers).flat_map(|(flow, answer)| {
            let (client, source) = (flow.local_address().port(), answer.source.port());
            [(client, 80), (source, 8080), (8080, source), (80, client)]
        });
        let expected: String = sides.map(|(from, to)| format!("{from}\t{to}\t1008\t1\n")).collect();
        assert_eq!(output_of(&mut tshark), expected);
    }
}

#[test]
fn a_trace_shows_a_gso_packet_with_its_segments() {
    let site = Site::new(config("tc"));
    let mut flow = Client::tcp(&site.net.lan).open(WEB.port(Family::V6, 80));
    let mut command = site.dpd.ctl_command();
    command.args(["trace", "--service", "default/web", "-o", "json"]);
    let mut trace = Process::spawn(command);
    trace.wait_for_log("tracing");
    flow.echo(1 << 20);
    let sample = causeway_lab::wait_for("a packet of many segments is traced", || {
        let log = trace.log();
        log.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .find(|it| it["segments"].as_u64() > Some(2) && it["interface"] == "lan")
    });
    assert_eq!(
        (&sample["path"], &sample["outInterface"], &sample["verdict"]),
        (&json!("kernel"), &json!("pods"), &json!("forwarded"))
    );
    assert_eq!(sample["outDestination"], json!(plan::A.port(Family::V6, plan::BACKEND_PORT)));
    assert!(sample["length"].as_u64() > Some(3000), "{sample}");
}
