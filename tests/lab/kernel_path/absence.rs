//! What goes on while `dpd` is dead, and while it starts.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use causeway_lab::{DEADLINE, OpenVpn, SILENCE, bridge};

use super::*;

#[test]
fn open_flows_go_on_without_dpd_and_new_ones_get_nothing() {
    for attach in ["tc", "xdp"] {
        let mut site = Site::new(config(attach));
        let mut flows = site.open_all();
        let answers = ask_all(&mut flows);
        site.await_carrier("kernel");
        site.dpd.kill();
        assert_eq!(ask_all(&mut flows), answers);
        echo_all(&mut flows);
        Client::assert_all_silent(
            &Client::both(&site.net.lan),
            [WEB, NAT, LOCAL].into_iter().flat_map(|to| to.ports(80)),
        );
        Client::assert_all_silent(&Client::both(&site.net.pod), plan::OFFICE.ports(80));
    }
}

#[test]
fn flows_of_a_tunnel_and_of_a_bridge_go_on_too() {
    let net = Topology::new();
    let (laptop, _servers) = (net.remote_host(1), net.serve_backends());
    let _vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &plan::SERVICE_CIDRS);
    net.gateway.ip("addr flush dev pod0");
    bridge(&net.gateway, "cni0", &["pod0"]);
    net.gateway.add_address("cni0", plan::GATEWAY_POD);
    let mut config = config("auto");
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "tun0", "scheme": "internal"}));
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &services());
    let clients = [&laptop, &net.pod].into_iter().flat_map(Client::both);
    let mut flows: Vec<_> = clients.flat_map(|client| WEB.ports(80).map(|to| client.open(to))).collect();
    ask_all(&mut flows);
    dpd.kill();
    echo_all(&mut flows);
}

/// Counts the packets that any host's sockets send on the tests' flows, and those that any host's sockets receive.
fn count_at_both_ends(net: &Topology) -> impl Fn() -> [u64; 2] + use<> {
    let hosts = [&net.lan, &net.pods, &net.pod, &net.internet, &net.gateway].map(Netns::clone);
    for host in &hosts {
        let chain = |hook| {
            let rules =
                ["sport", "dport"].map(|end| format!("meta l4proto {{ tcp, udp }} th {end} {{ 80, 8080 }} counter;"));
            format!("chain {hook} {{ type filter hook {hook} priority 0; {} }};", rules.concat())
        };
        host.nft(&format!("table inet ends {{ {} {} }}", chain("output"), chain("input")));
    }
    move || {
        ["output", "input"].map(|hook| {
            let listings: String =
                hosts.iter().map(|host| host.run(&format!("nft list chain inet ends {hook}"))).collect();
            listings.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
        })
    }
}

#[test]
fn fifty_kills_at_any_moment_lose_no_packet() {
    let mut config = config("tc");
    config["interfaces"][0]["attach"] = json!("xdp");
    config["interfaces"][1]["attach"] = json!("xdp");
    let mut site = Site::new(config);
    let counts = count_at_both_ends(&site.net);
    let mut flows = site.open_all();
    // These say nothing throughout, so no packet of theirs renews a shortcut.
    let mut idle = site.open_all();
    let answers = ask_all(&mut idle);
    site.await_carrier("kernel");
    let (is_over, mut rng, mut start) = (AtomicBool::new(false), fastrand::Rng::with_seed(1), Duration::ZERO);
    thread::scope(|scope| {
        // A datagram is not repeated, so one that is lost fails its question.
        let talking = scope.spawn(|| {
            let deadline = Instant::now() + 50 * DEADLINE;
            while !is_over.load(SeqCst) && Instant::now() < deadline {
                ask_all(&mut flows);
            }
        });
        for kill in (0..50).take_while(|_| !talking.is_finished()) {
            site.dpd.kill();
            let spawned = Instant::now();
            site.dpd.spawn();
            if kill % 10 == 0 {
                site.dpd.wait_ready();
                start = spawned.elapsed();
            } else {
                thread::sleep(start.mul_f64(1.2 * rng.f64()));
            }
        }
        site.dpd.kill();
        is_over.store(true, SeqCst);
    });
    assert_eq!(ask_all(&mut idle), answers);
    eventually("all that was sent has arrived", || matches!(counts(), [sent, received] if sent == received));
    assert!(counts()[0] > 10_000);
}

#[test]
fn a_flow_that_is_busy_meanwhile_stays_and_an_idle_one_expires() {
    let mut config = config("tc");
    config["conntrack"]["timeouts"] = json!({"udp": "3s"});
    let mut site = Site::new(config);
    let [mut busy, mut idle] = [(); 2].map(|()| Client::udp(&site.net.lan).open(WEB.ports(80)[0]));
    for _ in 0..2 {
        [&mut busy, &mut idle].into_iter().for_each(|flow| drop(flow.ask()));
    }
    site.dpd.kill();
    let killed = Instant::now();
    while killed.elapsed() < Duration::from_secs(4) {
        busy.ask();
        thread::sleep(Duration::from_millis(50));
    }
    idle.set_patience(SILENCE);
    assert!(idle.try_ask().is_err());
    site.dpd.spawn();
    eventually("dpd is back", || {
        busy.ask();
        site.dpd.log().contains("in step with")
    });
    let flows = site.dpd.ctl("flows");
    assert_eq!((flows.as_array().unwrap().len(), &flows[0]["client"]), (1, &json!(busy.local_address())));
    assert!(flows[0]["ageSeconds"].as_u64().unwrap() >= 4, "{flows}");
}

#[test]
fn silent_flows_follow_a_change_before_dpd_dies_and_refused_ones_stay_refused() {
    let mut site = Site::new(config("tc"));
    let open = |to: Dual| Client::both(&site.net.lan).map(|client| to.ports(80).map(|to| client.open(to)));
    let [mut moved, mut refused] = [WEB, NAT].map(|to| Vec::from_iter(open(to).into_iter().flatten()));
    // A datagram flow would start afresh, with the new link's address.
    moved.retain(|flow| matches!(flow, Conversation::Tcp(_)));
    let answers = ask_all(&mut moved);
    ask_all(&mut refused);

    // The backends are now reached by another link.
    let [near, far] = [1, 2].map(|last| Dual::new([10, 42, 9, last], [0xfd00, 0x42, 0, 9], last.into()));
    causeway_lab::Veth::default().connect((&site.net.gateway, "detour", near), (&site.net.pods, "eth1", far));
    crate::reports::await_interface(&site.dpd, "detour");
    site.net.pods.route(plan::GATEWAY_PODS.hosts(), near);
    site.net.gateway.route(plan::A.hosts(), far);
    let nat = Service::new("nat", NAT).annotate("causeway/deny-source-ranges", &plan::LAN.hosts().join(","));
    let web = Service::new("web", WEB).backends([plan::A]);
    site.dpd.set_manifests(&[web.objects(), nat.backends([plan::B]).objects()].concat());
    eventually("dpd knows both changes", || {
        let detours = |to: &SocketAddr| {
            let from = if to.is_ipv4() { plan::LAN.v4.to_string() } else { plan::LAN.v6.to_string() };
            site.dpd.ctl(&format!("explain --from {from} --to {to}")).to_string().contains("detour")
        };
        site.dpd.ctl("services").as_array().unwrap().len() == 2 && WEB.ports(80).iter().all(detours)
    });
    site.dpd.kill();

    assert_eq!(ask_all(&mut moved), answers);
    for flow in &mut refused {
        flow.set_patience(SILENCE);
        assert!(flow.try_ask().is_err(), "{flow:?}");
    }
}

#[test]
fn a_neighbours_new_mac_is_followed_without_dpd() {
    let mut site = Site::new(config("tc"));
    let mut flows = Client::both(&site.net.lan).map(|client| client.open(WEB.ports(80)[0]));
    let answers = ask_all(&mut flows);
    site.dpd.kill();
    site.net.pods.ip("link set eth0 address 02:00:00:00:00:77");
    site.net.gateway.ip("neigh flush dev pods");
    assert_eq!(ask_all(&mut flows), answers);
}
