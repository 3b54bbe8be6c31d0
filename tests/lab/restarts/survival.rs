//! A thousand flows of every kind carry on through kills, reloads, restarts and outages of the API server.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use causeway_lab::{
    ApiServer, Client, Crowd, Dpd, Dual, Endpoint, Netns, OpenVpn, Role, Server, Service, Topology, eventually, plan,
};
use serde_json::{Value, json};

use super::downtime::Leaks;
use super::{WEB, await_status};

const FLOWS: usize = 1000;
/// Set it to 50 for the full round.
const KILLS_VARIABLE: &str = "CAUSEWAY_KILLS";
const USUAL_KILLS: u64 = 5;
const LOCAL: Dual = plan::ingress_ip(1);
const NAT: Dual = plan::cluster_ip(12);
const VPN_CIDRS: [&str; 2] = ["10.8.0.0/24", "fd00:8::/64"];

struct Site {
    _vpn: OpenVpn,
    _servers: ([Server; 3], Server),
    laptop: Netns,
    net: Topology,
}

impl Site {
    fn new() -> Self {
        let net = Topology::new();
        let laptop = net.remote_host(1);
        let office = plan::OFFICE.hosts();
        let routes = [plan::SERVICE_CIDRS, plan::INGRESS_CIDRS, [&office[0], &office[1]]].concat();
        let vpn = OpenVpn::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &laptop, &routes);
        let servers = (net.serve_backends(), Server::start(&net.internet, "site", &plan::OFFICE.ports(80)));
        Self { _vpn: vpn, _servers: servers, laptop, net }
    }

    fn config() -> Value {
        let mut config = Topology::config();
        config["interfaces"].as_array_mut().unwrap().push(json!({"name": "tun0", "scheme": "internal"}));
        config["egress"] = json!([{"from": ([plan::CLUSTER_CIDRS, VPN_CIDRS].concat()), "interface": "wan"}]);
        config["conntrack"]["maxFlows"] = json!(65536);
        config
    }

    fn crowd(&self) -> Crowd {
        let Self { net, laptop, .. } = self;
        // With each, the source that the server must see.
        let routes = [
            (&net.lan, WEB, plan::GATEWAY_PODS),
            (&net.lan, LOCAL, plan::LAN),
            (&net.lan, NAT, plan::LAN),
            (laptop, WEB, plan::GATEWAY_PODS),
            (laptop, NAT, OpenVpn::CLIENT),
            (laptop, plan::OFFICE, plan::GATEWAY_WAN),
            (&net.pod, WEB, plan::POD),
            (&net.pod, plan::OFFICE, plan::GATEWAY_WAN),
            (&net.gateway, WEB, plan::GATEWAY_PODS),
            (&net.internet, LOCAL, plan::INTERNET),
        ];
        let (mut paths, mut sources) = (Vec::new(), Vec::new());
        for (host, to, source) in routes {
            for client in Client::both(host) {
                paths.extend(to.ports(80).map(|to: SocketAddr| (client.clone(), to)));
                sources.extend(source.both());
            }
        }
        let crowd = Crowd::gather(paths, FLOWS);
        let seen: Vec<_> = crowd.answers().iter().map(|answer| answer.source.ip()).collect();
        assert_eq!(seen, sources.into_iter().cycle().take(FLOWS).collect::<Vec<_>>());
        crowd
    }
}

fn services(backends: &[Dual]) -> Vec<Value> {
    let local =
        Service::new("local", plan::cluster_ip(11)).load_balancer([LOCAL]).spec("externalTrafficPolicy", "Local");
    let nat = Service::new("nat", NAT).annotate("causeway/forwarding", "nat");
    // Two kept-source Services cannot share a backend without their clients' ports clashing now and then.
    let [first, second] = [plan::A, plan::B].map(|address| [Endpoint::local(address)]);
    let web = Service::new("web", WEB).backends(backends.iter().copied());
    [web, local.backends(first), nat.backends(second)].iter().flat_map(Service::objects).collect()
}

#[track_caller]
fn assert_restored(dpd: &Dpd) {
    let restored = dpd.ctl("status")["flowsRestored"].as_u64().unwrap();
    assert!(restored >= FLOWS as u64, "only {restored} flows were taken over");
}

#[test]
fn a_thousand_flows_survive_kills_reloads_and_restarts() {
    let kills = std::env::var(KILLS_VARIABLE).map_or(USUAL_KILLS, |kills| kills.parse().expect("a number of kills"));
    let site = Site::new();
    let mut dpd = Dpd::with_manifests(&site.net.gateway, Site::config(), &services(&[plan::A, plan::B]));
    let leaks = Leaks::watch(&site.net);
    let crowd = site.crowd();
    // From here on, a flow that was lost and made again would likely get another backend.
    dpd.set_manifests(&services(&[plan::A, plan::B, plan::C]));
    Client::udp(&site.net.lan).await_server(WEB.ports(80)[0], "c");

    let random = RandomState::new();
    for kill in 0..kills {
        let pause = |salt, most| thread::sleep(Duration::from_millis(random.hash_one((kill, salt)) % most));
        pause(0, 300);
        dpd.kill();
        pause(1, 100);
        dpd.spawn();
        // Every third is killed somewhere in its start.
        if kill % 3 != 1 {
            dpd.wait_ready();
        }
        // Or TCP's backoff would leave ever more flows idle.
        if kill % 6 == 5 {
            crowd.assert_unharmed();
            leaks.assert_none();
        }
    }
    dpd.wait_ready();
    assert_restored(&dpd);
    crowd.assert_unharmed();
    eprintln!("{kills} kills, with {} new flows meanwhile", crowd.arrivals());

    let mut config = dpd.config();
    config["snat"] = json!({"ports": "61000-65000"});
    config["interfaces"][1]["attach"] = json!("tc");
    dpd.reload(&config);
    dpd.process().wait_for_log("the config is reloaded");
    crowd.assert_unharmed();

    config["interfaces"][1]["attach"] = json!("xdp");
    dpd.stop();
    dpd.set_config(&config);
    dpd.start();
    assert_restored(&dpd);
    crowd.assert_unharmed();

    let cores = causeway_runtime::worker::allowed_cores();
    for (max_flows, workers) in [(100_000, cores.len().min(2)), (32_768, 1)] {
        config["conntrack"]["maxFlows"] = json!(max_flows);
        config["workers"] = json!({"cores": cores[..workers]});
        dpd.kill();
        dpd.set_config(&config);
        dpd.start();
        let status = dpd.ctl("status");
        assert_eq!((&status["maxFlows"], &status["workers"]), (&json!(max_flows), &json!(workers)));
        assert_restored(&dpd);
        crowd.assert_unharmed();
    }
    leaks.assert_none();
}

#[test]
fn a_thousand_flows_survive_an_upgrade_from_the_release() {
    let (site, mut config) = (Site::new(), Site::config());
    config["manifests"] = json!(["services/"]);
    // The default, which is XDP in the release and tc here.
    config["interfaces"][1].as_object_mut().unwrap().remove("attach");
    let mut dpd = Dpd::new(&site.net.gateway, &config);
    dpd.set_manifests(&services(&[plan::A, plan::B]));
    // As it is, with no key that the release lacks.
    dpd.write("causeway.yaml", &config.to_string());
    dpd.spawn_through(r#"shift; exec released-dpd "$@""#);
    dpd.wait_ready();
    let (leaks, crowd) = (Leaks::watch(&site.net), site.crowd());
    // From here on, a flow that was lost and made again would likely get another backend.
    dpd.set_manifests(&services(&[plan::A, plan::B, plan::C]));
    Client::udp(&site.net.lan).await_server(WEB.ports(80)[0], "c");
    let format = |dpd: &Dpd| std::fs::read(dpd.state_dir().join("flows")).unwrap()[8];
    let has_old_programs = || site.net.gateway.sh("tc filter show dev lan ingress").contains("causeway");

    dpd.kill();
    assert_eq!((format(&dpd), has_old_programs()), (1, true));
    dpd.set_config(&config);
    for _ in ["the migration", "a restart after it"] {
        dpd.start();
        assert_restored(&dpd);
        assert_eq!(dpd.ctl("status")["warnings"], json!([]));
        crowd.assert_unharmed();
        dpd.kill();
    }
    assert_eq!((format(&dpd), has_old_programs()), (2, false));
    leaks.assert_none();
}

#[test]
fn a_thousand_flows_survive_an_outage_of_the_api_server() {
    let (site, mut api) = (Site::new(), ApiServer::start());
    let lan = Client::tcp(&site.net.lan);
    let [doomed, late] =
        [("doomed", 20), ("late", 21)].map(|(name, n)| Service::new(name, plan::cluster_ip(n)).backends([plan::A]));
    api.apply(&[services(&[plan::A, plan::B]), doomed.objects()].concat());
    let access = api.access(&site.net.gateway);
    let mut dpd = Dpd::with_kubeconfig(&site.net.gateway, Site::config(), access.kubeconfig(Role::NodeProxier));
    let crowd = site.crowd();

    api.stop();
    dpd.kill();
    dpd.start();
    assert_restored(&dpd);
    assert_eq!(dpd.ctl("status")["sources"][0]["synced"], false);
    crowd.assert_unharmed();
    assert_eq!(lan.ask(doomed.cluster_ip().ports(80)[0]).server, "a");
    drop(crowd);

    // Once with a gateway that has never heard from the server, which then restarts under a gateway that has.
    api.restart();
    await_status(&dpd, "the Services are listed", |status| status["sources"][0]["synced"] == true);
    let crowd = site.crowd();
    access.cut();
    api.restart();
    api.apply(&[services(&[plan::A, plan::B, plan::C]), late.objects()].concat());
    api.delete(&doomed.objects());
    crowd.assert_unharmed();
    access.restore();
    lan.await_server(late.cluster_ip().ports(80)[0], "a");
    lan.await_server(WEB.ports(80)[0], "c");
    eventually("the deleted Service is gone", || !dpd.ctl("services").to_string().contains("doomed"));
    crowd.assert_unharmed();
}
