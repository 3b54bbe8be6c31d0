//! Following the API server and manifests under live traffic.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};
use std::{fs, thread};

use causeway_lab::{
    ApiServer, Client, Conversation, Dpd, Dual, Family, Role, Service, Topology, eventually, http, plan,
};
use serde_json::json;

use crate::cluster;

#[track_caller]
fn await_backend(net: &Topology, address: Dual, server: &str) {
    address.ports(80).into_iter().for_each(|frontend| Client::tcp(&net.lan).await_server(frontend, server));
}

#[test]
fn endpoint_churn_loses_no_packet_of_an_open_flow() {
    let (net, api, web) = (Topology::new(), cluster::api(), cluster::service());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    api.apply(&web.objects());
    let dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    let frontends = web.cluster_ip().ports(80);
    let clients = [Client::both(&net.lan), Client::both(&net.pod)].concat();
    let mut open: Vec<_> = clients.iter().flat_map(|client| frontends.map(|frontend| client.open(frontend))).collect();
    let first: Vec<_> = open.iter_mut().map(Conversation::ask).collect();

    thread::scope(|scope| {
        // Four writers at 25 changes a second each, every one on a slice of its own.
        let writers = [0, 1, 2, 3].map(|writer| {
            let (web, family) = (&web, Family::BOTH[writer % 2]);
            scope.spawn(move || {
                let start = Instant::now();
                for round in 0..75 {
                    let backends = &[plan::B, plan::C][..round % 3];
                    api.apply(&web.clone().only(family).backends(backends.to_vec()).slices(&format!("churn{writer}")));
                    thread::sleep(Duration::from_millis(40 * (round as u64 + 1)).saturating_sub(start.elapsed()));
                }
            })
        });
        // A datagram is sent only once, so a lost one fails the question.
        while !writers.iter().all(|writer| writer.is_finished()) {
            assert_eq!(open.iter_mut().map(Conversation::ask).collect::<Vec<_>>(), first);
            thread::sleep(Duration::from_millis(1));
        }
    });
    await_backend(&net, web.cluster_ip(), "c");
    assert_eq!(dpd.ctl("stats")["dropped"], 0);
}

#[test]
fn losing_the_api_server_keeps_traffic_and_health_and_changes_are_caught_up_with() {
    let (net, api) = (Topology::new(), cluster::api());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let (web, doomed) = (cluster::service(), cluster::service());
    api.apply(&[web.objects(), doomed.objects()].concat());
    let dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));

    access.cut();
    api.apply(&web.clone().backends([plan::B]).objects());
    api.delete(&doomed.objects());
    eventually("the loss is reported", || dpd.ctl("status")["sources"][0]["error"].is_string());
    assert!(["/healthz", "/livez", "/readyz"].iter().all(|path| http::is_ok(&net.gateway, Dpd::HEALTH, path)));
    assert_eq!(web.cluster_ip().ports(80).map(|frontend| Client::tcp(&net.lan).ask(frontend).server), ["a"; 2]);

    access.restore();
    await_backend(&net, web.cluster_ip(), "b");
    eventually("the deleted Service is gone", || {
        !dpd.ctl("services").to_string().contains(&format!("\"{}\"", doomed.name()))
    });
    Client::tcp(&net.lan).assert_silent(doomed.cluster_ip().ports(80));
}

#[test]
fn a_store_that_is_restored_from_a_backup_is_listed_afresh() {
    let (net, mut api) = (Topology::new(), ApiServer::start());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    let web = Service::new("web", plan::cluster_ip(10));
    api.apply(&web.clone().backends([plan::A]).objects());
    api.back_up();
    // The gateway's versions end up further ahead than the restored server will get by itself.
    for backend in [plan::C, plan::B].repeat(25) {
        api.apply(&web.clone().backends([backend]).slices("main"));
    }
    let _dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    await_backend(&net, web.cluster_ip(), "b");
    api.restore();
    await_backend(&net, web.cluster_ip(), "a");
}

#[test]
fn readiness_waits_for_the_first_list() {
    let (net, api, web) = (Topology::new(), cluster::api(), cluster::service());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    api.apply(&web.objects());
    access.cut();
    let mut config = Topology::config();
    config["kubeconfig"] = json!(access.kubeconfig(Role::NodeProxier));
    let mut dpd = Dpd::new(&net.gateway, &config);
    dpd.spawn();
    eventually("it is alive", || http::is_ok(&net.gateway, Dpd::HEALTH, "/livez"));
    assert_eq!(http::get(&net.gateway, Dpd::HEALTH, "/readyz").unwrap().status, 503);
    access.restore();
    dpd.wait_ready();
    assert_eq!(web.cluster_ip().ports(80).map(|frontend| Client::tcp(&net.lan).ask(frontend).server), ["a"; 2]);
}

#[test]
fn manifests_follow_a_configmaps_symlink_swap_and_outlast_a_broken_file() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let mut config = Topology::config();
    config["manifests"] = json!(["services/"]);
    let mut dpd = Dpd::new(&net.gateway, &config);
    let folder = dpd.dir().join("services");
    // As the kubelet does it: a new folder, then one rename of the link that every file goes through.
    let publish = |version: &str, text: &str| {
        fs::create_dir(folder.join(version)).unwrap();
        fs::write(folder.join(version).join("web.yaml"), text).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    let web = Service::new("web", plan::cluster_ip(10));
    let documents = |backend| -> String {
        web.clone().backends([backend]).objects().iter().map(|object| format!("---\r\n{object}\r\n")).collect()
    };
    publish("..1", &documents(plan::A));
    symlink("..data/web.yaml", folder.join("web.yaml")).unwrap();
    dpd.start();
    await_backend(&net, web.cluster_ip(), "a");

    publish("..2", &documents(plan::B));
    await_backend(&net, web.cluster_ip(), "b");

    publish("..3", "kind: Service\nspec: {ports: ]\n");
    eventually("the file and its line are named", || dpd.log().contains("web.yaml:2"));
    assert_eq!(web.cluster_ip().ports(80).map(|frontend| Client::tcp(&net.lan).ask(frontend).server), ["b"; 2]);

    publish("..4", &documents(plan::C));
    await_backend(&net, web.cluster_ip(), "c");
}

#[test]
fn a_service_with_5000_backends_and_one_with_10000_source_ranges_work() {
    let net = Topology::new();
    // Every address of this subnet is the pods' own, and one wildcard server answers on all of them.
    let crowd = (0..5000u16)
        .map(|n| Dual::new([10, 42, 128 + (n / 250) as u8, (n % 250) as u8], [0xfd00, 0x42, 0, 0x80], n + 1));
    let ranges = ["10.42.128.0/17", "fd00:42:0:80::/64"];
    net.pods.ip(&ranges.map(|range| format!("route add local {range} dev lo")).join("\n"));
    net.gateway.route(ranges, plan::A);
    let _server = causeway_lab::Server::start(&net.pods, "crowd", &["[::]:8080".parse().unwrap()]);
    let crowded = Service::new("crowded", plan::cluster_ip(10)).backends(crowd);
    let decoys = (0..9998u16).map(|n| match n % 2 {
        0 => format!("100.{}.{}.0/25", 64 + n / 256, n % 256),
        _ => format!("2001:db8:ffff:{n:x}::/64"),
    });
    let guarded =
        Service::new("guarded", plan::cluster_ip(11)).load_balancer([plan::ingress_ip(1)]).backends([plan::A]);
    let guarded = guarded.source_ranges(decoys.chain(plan::OFFICE.subnets()));
    let dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &[crowded.objects(), guarded.objects()].concat());

    for family in Family::BOTH {
        assert_eq!(Client::tcp(&net.lan).survey(crowded.cluster_ip().port(family, 80), 100), "crowd");
        Client::tcp(&net.internet).source(plan::OFFICE).ask(plan::ingress_ip(1).port(family, 80));
    }
    Client::tcp(&net.internet).source(plan::STRANGER).assert_silent(plan::ingress_ip(1).ports(80));
    let flows = dpd.ctl("flows --service default/crowded");
    let backends: std::collections::BTreeSet<_> =
        flows.as_array().unwrap().iter().map(|flow| flow["backend"].to_string()).collect();
    assert!(backends.len() > 150, "200 flows reached only {} backends", backends.len());
}
