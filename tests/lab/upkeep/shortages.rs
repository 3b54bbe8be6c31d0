//! A log that nobody reads, too few descriptors and a full disk hold nothing up.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::OpenOptionsExt;

use causeway_lab::{Client, DEADLINE, Dpd, SILENCE, Service, Topology, eventually, http, plan};
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use super::outsiders::{checked, port};
use super::{assert_served, await_status, catch_up, health, service, text_of, unstarted};

/// 600 Services, each of which draws several warnings.
fn doubtful(round: u16) -> Vec<Value> {
    let ports: Value = (0..5).map(|n| json!({"name": format!("p{n}"), "port": 70_000 + n})).collect();
    let service =
        |n: u16| Service::new(&format!("r{round}-{n}"), plan::cluster_ip(1000 + n)).spec("ports", ports.clone());
    (0..600).map(|n| service(n).object()).collect()
}

#[test]
fn a_stalled_reader_of_the_log_costs_only_lines() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), unstarted(&net));
    let pipe = dpd.dir().join("pipe");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let _reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&pipe).unwrap();
    dpd.spawn_through(r#"exec "$@" >pipe 2>&1"#);
    dpd.wait_ready();
    let is_counted = (0..20).any(|round| {
        dpd.set_manifests(&doubtful(round.into()));
        // Unlike dpctl, a client gives up on a gateway that hangs.
        dpd.write(&format!("services/s{round}.json"), &text_of(&service(round)));
        Client::tcp(&net.lan).await_server(service(round).cluster_ip().ports(80)[0], "a");
        dpd.metrics().lines().any(|line| line.starts_with("causeway_log_lines_lost_total ") && !line.ends_with(" 0"))
    });
    assert!(is_counted);
    assert_eq!(health(&net, "/livez"), 200);
    assert_served(&net, 0);
    dpd.stop();
}

fn with_health_ports(net: &Topology, count: u8, limit: &str) -> Dpd {
    let mut dpd = unstarted(net);
    dpd.set_manifests(&(0..count).flat_map(|n| checked(n).objects()).collect::<Vec<_>>());
    dpd.spawn_through(&format!(r#"exec prlimit --nofile={limit} "$@""#));
    dpd.wait_ready();
    dpd
}

fn health_port(n: u8) -> SocketAddr {
    plan::GATEWAY_LAN.ports(port(n))[0]
}

#[track_caller]
fn assert_responsive(net: &Topology, dpd: &Dpd) {
    assert_eq!(health(net, "/livez"), 200);
    catch_up(dpd, 240);
    assert!(http::is_ok(&net.lan, health_port(0), "/"));
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    let net = Topology::new();
    let dpd = with_health_ports(&net, 220, "1024:8192");
    assert_responsive(&net, &dpd);
    (0..220).for_each(|n| assert!(http::is_ok(&net.lan, health_port(n), "/"), "port {}", port(n)));
}

#[test]
fn a_low_hard_limit_costs_only_the_health_ports_that_do_not_fit() {
    let net = Topology::new();
    let dpd = with_health_ports(&net, 220, "1024:1024");
    assert_responsive(&net, &dpd);
    await_status(&dpd, "the limit is named", |status| status["warnings"].to_string().contains("limit on open files"));
}

#[test]
fn idle_clients_of_many_ports_use_up_no_descriptors() {
    rlimit::increase_nofile_limit(1 << 14).unwrap();
    let net = Topology::new();
    let mut dpd = with_health_ports(&net, 20, "1024:1024");
    let connect = |n: u16| TcpStream::connect_timeout(&health_port((n % 20) as u8), DEADLINE).unwrap();
    let _idle: Vec<_> = net.lan.enter(|| (0..1200).map(connect).collect());
    std::thread::sleep(SILENCE);
    let open = fs::read_dir(format!("/proc/{}/fd", dpd.process().id())).unwrap().count();
    assert!(open < 512, "{open} descriptors are open");
    assert_responsive(&net, &dpd);
}

#[test]
fn a_drain_holds_on_a_full_disk_and_is_stored_once_there_is_room() {
    let net = Topology::new();
    let mut dpd = unstarted(&net);
    dpd.set_manifests(&service(0).objects());
    dpd.spawn_through(r#"mkdir /run/causeway; mount -t tmpfs -o size=3m state /run/causeway; exec "$@""#);
    dpd.wait_ready();
    let state = format!("/proc/{}/root/run/causeway", dpd.process().id());
    assert!(fs::write(format!("{state}/filler"), vec![1; 3 << 20]).is_err());

    let drain = dpd.ctl_command().args(["--state-dir", &state, "drain"]).output().unwrap();
    let warning = String::from_utf8_lossy(&drain.stderr);
    assert!(drain.status.success() && warning.contains("not stored"), "{warning}");
    assert_eq!(health(&net, "/healthz"), 503);
    assert!(dpd.metrics().contains("causeway_unapplied 1"));

    fs::remove_file(format!("{state}/filler")).unwrap();
    eventually("the drain is stored", || fs::exists(format!("{state}/drain")).unwrap());
    eventually("nothing is left to do", || dpd.metrics().contains("causeway_unapplied 0"));
}
