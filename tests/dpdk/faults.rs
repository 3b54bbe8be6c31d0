//! Devices that are wrong, and peers that come and go.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use causeway_lab::{Client, DEADLINE, Dpd, Family, Memif, Netns, eventually, plan, wait_for};
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, listen, socket};
use serde_json::json;

use crate::site::*;

#[test]
fn a_wrong_device_is_named_with_its_cause_and_harms_no_other_link() {
    let wrong = [
        ("absent", "0000:fe:1f.7", "no such PCI device"),
        ("unknown", "net_nonesuch0", "install the librte-net package"),
        ("mistyped", "net_memif7,role=sever", "DPDK cannot open it"),
        ("pod0", "net_memif8", "the kernel has an interface of that name"),
    ];
    let entry = |(name, device, _)| json!({"name": name, "scheme": "internal", "attach": "dpdk", "device": device});
    let site = Site::with(|config| config["interfaces"].as_array_mut().unwrap().extend(wrong.map(entry)));
    let warnings = site.dpd.ctl("status")["warnings"].clone();
    for (name, _, cause) in wrong {
        let says = |line: &str| line.contains(&format!("{name:?} gets nothing")) && line.contains(cause);
        assert!(
            warnings.as_array().unwrap().iter().any(|it| says(it["message"].as_str().unwrap())),
            "{name}: {warnings}"
        );
    }
    assert_eq!(site.interface("absent")["attachment"], "failed");
    site.assert_others_are_served();
}

#[test]
fn a_peer_that_leaves_takes_the_carrier_and_its_flows_resume_when_it_is_back() {
    let site = Site::new();
    let mut open = Client::tcp(&site.internet).open(WEB.port(Family::V4, 80));
    open.ask();
    site.pods_cable.set_plugged(false);
    site.await_warning("it has no link");
    eventually("the tap has no carrier", || site.gateway.run("ip link show pods").contains("NO-CARRIER"));
    site.assert_others_are_served();
    assert_eq!(Client::tcp(&site.internet).ask(plan::GATEWAY_WAN.port(Family::V4, HOST_PORT)).server, "host");
    site.pods_cable.set_plugged(true);
    assert_eq!(open.ask().server, "a");
    eventually("the warning is gone", || site.dpd.ctl("status")["warnings"] == json!([]));
}

#[test]
fn a_peer_may_leave_while_a_worker_reads_its_rings() {
    let mut site = Site::with(|config| config["workers"] = json!({"busyPoll": true}));
    site.pods_cable.set_plugged(false);
    let (path, has_ended) = (site.gateway.run_dir().join("pods.sock"), AtomicBool::new(false));
    let sender = site.internet.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..200_000).take_while(|_| !has_ended.load(Ordering::SeqCst)) {
                sender.send_to(&[0; 1000], WEB.port(Family::V4, 80)).ok();
            }
        });
        for _ in 0..50 {
            let mut peer = wait_for("the server takes a peer", || Memif::connect(&path, 2048, true).ok());
            peer.send(Memif::SLOTS, |_| 1500);
        }
        has_ended.store(true, Ordering::SeqCst);
    });
    assert!(site.dpd.is_running());
    site.pods_cable.set_plugged(true);
    site.await_service();
}

#[test]
fn a_reload_or_an_mtu_closes_a_device_and_opens_it_again() {
    let mut site = Site::new();
    site.gateway.ip("link set wan mtu 9000");
    site.await_warning("does not start with an MTU of 9000");
    site.assert_others_are_served();
    site.gateway.ip("link set wan mtu 1500");
    site.await_service();

    let whole = site.dpd.config();
    let mut without = whole.clone();
    without["interfaces"].as_array_mut().unwrap().remove(0);
    site.dpd.reload(&without);
    eventually("the tap is gone", || !site.gateway.run("ip -brief link").contains("wan"));
    assert_eq!(Client::tcp(&site.lan).ask(CLUSTER_IP.port(Family::V4, 80)).server, "a");
    site.wan_cable.set_plugged(false);
    site.dpd.reload(&whole);
    site.await_warning("it has no link");
    site.wan_cable.set_plugged(true);
    site.gateway.add_address("wan", plan::GATEWAY_WAN);
    site.internet.ip("neigh flush dev eth0");
    site.await_service();
}

#[test]
fn a_client_finds_a_server_that_starts_later_or_starts_again() {
    let ([near, far], folder) = (["near", "far"].map(Netns::new), causeway_lab::scratch_dir("memif"));
    let start = |host: &Netns, role, address| {
        let device = format!("net_memif0,role={role},socket={}/link,socket-abstract=no", folder.path().display());
        let interfaces = json!([{"name": "link0", "scheme": "internal", "attach": "dpdk", "device": device}]);
        let dpd = Dpd::with_manifests(host, json!({"interfaces": interfaces, "conntrack": {"maxFlows": 1024}}), &[]);
        host.add_address("link0", address);
        dpd
    };
    let (_client, mut server) = (start(&near, "client", plan::LAN), start(&far, "server", plan::GATEWAY_LAN));
    let is_joined = || Client::ping(&near, plan::GATEWAY_LAN.v4.into(), DEADLINE / 100);
    eventually("the link carries a ping", is_joined);
    server.kill();
    server.start();
    eventually("the link carries a ping again", is_joined);
}

#[test]
fn a_server_that_is_frozen_or_a_socket_that_is_taken_holds_nothing_up_and_is_tried_again() {
    let (host, folder) = (Netns::new("gateway"), causeway_lab::scratch_dir("memif"));
    let [frozen, taken] = ["frozen", "taken"].map(|name| folder.path().join(name));
    let listener = socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
    bind(listener.as_raw_fd(), &UnixAddr::new(&frozen).unwrap()).unwrap();
    listen(&listener, Backlog::new(0).unwrap()).unwrap();
    std::fs::write(&taken, "").unwrap();
    let entry = |(n, role, path): (u8, &str, &Path)| {
        let device = format!("net_memif{n},role={role},socket={},socket-abstract=no", path.display());
        json!({"name": role, "scheme": "internal", "attach": "dpdk", "device": device})
    };
    let interfaces = [(0, "client", &*frozen), (1, "server", &*taken)].map(entry);
    let dpd = Dpd::with_manifests(&host, json!({"interfaces": interfaces, "conntrack": {"maxFlows": 1024}}), &[]);
    // The first try fills the server's backlog, and the second fails.
    eventually("the client gives up", || named(&dpd.ctl("status")["interfaces"], "client")["attachment"] == "failed");
    assert!(dpd.tell("status").contains("Address already in use"), "{}", dpd.tell("status"));
    std::fs::remove_file(&taken).unwrap();
    wait_for("the server listens", || Memif::connect(&taken, 2048, true).ok());
}
