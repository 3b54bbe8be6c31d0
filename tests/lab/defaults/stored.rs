//! Not knowing means closed: after a reboot, with damaged files, and once a rule has gone with its Service.

use std::fs;
use std::path::Path;

use causeway_lab::{Client, Dpd, Outcome, Role, SILENCE, Server, Service, Topology, eventually, http, plan};
use causeway_runtime::state::{Document, StateDir};
use serde_json::json;

use super::config_without;
use crate::cluster;
use crate::reports::{await_drop, await_warning};

/// Narrows a Service whose backend is on the host, loses what `lose` does, and starts with the API server away.
fn start_after(lose: impl Fn(&Dpd, &Topology), is_served: bool) {
    let (net, api, port) = (Topology::new(), cluster::api(), cluster::port() - 20_000);
    let (access, frontends) = (api.access(&net.gateway), plan::GATEWAY_WAN.ports(port));
    let web = cluster::service().port(port, port).load_balancer([plan::GATEWAY_WAN]).backends([plan::GATEWAY_WAN]);
    let (_backend, _servers) = (Server::start(&net.gateway, "host", &frontends), net.serve_backends());
    let ingress = cluster::address();
    let far = cluster::service().load_balancer([ingress]).backends([plan::A]);
    api.apply(&[web.objects(), far.objects()].concat());
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    let [stranger, office] = [plan::STRANGER, plan::OFFICE].map(|source| Client::tcp(&net.internet).source(source));
    let mut open = ingress.ports(80).map(|to| stranger.open(to));
    open.iter_mut().for_each(|open| drop(open.ask()));
    api.apply(&[web, far].map(|service| service.source_ranges(plan::OFFICE.subnets()).object()));
    let question = format!("explain --from {} --to {}", plan::STRANGER.v4, ingress.ports(80)[0]);
    eventually("the stranger is refused", || dpd.ctl(&question)["verdict"] == "dropped");

    access.cut();
    for _ in 0..2 {
        dpd.kill();
        lose(&dpd, &net);
        dpd.spawn();
        eventually("dpd answers", || http::is_ok(&net.gateway, Dpd::HEALTH, "/livez"));
        stranger.assert_silent(frontends);
        for open in &mut open {
            open.set_patience(SILENCE);
            assert!(open.try_ask().is_err());
        }
        if is_served {
            frontends.into_iter().for_each(|to| assert_eq!(office.ask(to).server, "host"));
        } else {
            office.assert_silent(frontends);
            assert!(!http::is_ok(&net.gateway, Dpd::HEALTH, "/readyz"));
        }
    }
    access.restore();
    frontends.into_iter().for_each(|to| office.await_server(to, "host"));
}

#[test]
fn the_data_directory_stands_in_for_damaged_services() {
    start_after(|dpd, _| fs::write(dpd.state_dir().join("services"), "rubbish").unwrap(), true);
}

#[test]
fn after_a_reboot_the_last_services_hold_until_the_api_server_answers() {
    let reboot = |dpd: &Dpd, net: &Topology| {
        let files = ["services", "amendments"].map(|name| net.gateway.data_dir().join(name));
        let kept = files.clone().map(|path| fs::read(path).unwrap());
        dpd.cleanup();
        assert!(!files[0].exists(), "cleaning up forgets the Services");
        files.iter().zip(kept).for_each(|(path, content)| fs::write(path, content).unwrap());
    };
    start_after(reboot, true);
}

#[test]
fn with_both_copies_gone_what_was_a_frontend_stays_closed() {
    let lose = |dpd: &Dpd, net: &Topology| {
        [&dpd.state_dir(), net.gateway.data_dir()].iter().for_each(|dir| _ = fs::remove_file(dir.join("services")));
    };
    start_after(lose, false);
}

/// Cuts the end off the stored Services and puts both checksums right, so that only decoding all of them fails.
fn cut_services_short(dir: StateDir) {
    let mut content = dir.read(Document::Services).unwrap().unwrap();
    content.pop();
    let checksum = crc32c::crc32c(&content[16..]);
    content[12..16].copy_from_slice(&checksum.to_le_bytes());
    dir.write(Document::Services, &content).unwrap();
}

#[test]
fn the_data_directory_stands_in_for_services_that_fail_only_at_their_end() {
    let cut = |dir: &Path| dir.join("services").exists().then(|| cut_services_short(StateDir::open(dir).unwrap()));
    start_after(|dpd, _| _ = cut(&dpd.state_dir()), true);
}

#[test]
fn a_last_copy_that_fails_only_at_its_end_is_set_aside_and_open_flows_wait() {
    let (net, api, ingress) = (Topology::new(), cluster::api(), cluster::address());
    let (_servers, access) = (net.serve_backends(), api.access(&net.gateway));
    api.apply(&cluster::service().load_balancer([ingress]).backends([plan::A]).objects());
    let mut dpd = Dpd::with_kubeconfig(&net.gateway, Topology::config(), access.kubeconfig(Role::NodeProxier));
    let mut open = Client::tcp(&net.internet).open(ingress.ports(80)[0]);
    open.ask();

    access.cut();
    dpd.kill();
    fs::remove_file(dpd.state_dir().join("services")).unwrap();
    cut_services_short(StateDir::open_lasting(net.gateway.data_dir()).unwrap());
    dpd.spawn();
    eventually("dpd answers", || http::is_ok(&net.gateway, Dpd::HEALTH, "/livez"));
    open.set_patience(SILENCE);
    assert!(open.try_ask().is_err(), "nothing says that its Service still admits it");
    await_drop(&dpd, "starting");
    assert!(net.gateway.data_dir().join("services.rejected").exists());
}

#[test]
fn a_connection_that_was_cut_off_stays_so_when_its_service_is_deleted() {
    let net = Topology::new();
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::ingress_ip(1)]).backends([plan::A]);
    let other = Service::new("other", plan::cluster_ip(11)).objects();
    let (_servers, dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, Topology::config(), &web.objects()));
    let stranger = Client::tcp(&net.internet).source(plan::STRANGER);
    let closed = web.clone().annotate("causeway/scheme", "?");
    let endings = [
        (web.clone().source_ranges(plan::OFFICE.subnets()), other.clone()),
        (closed.clone(), other),
        (closed.clone(), closed.load_balancer([]).objects()),
    ];
    for (narrowed, afterwards) in endings {
        let frontends = plan::ingress_ip(1).ports(80);
        dpd.set_manifests(&web.objects());
        stranger.await_server(frontends[0], "a");
        let mut open = frontends.map(|to| stranger.open(to));
        open.iter_mut().for_each(|open| drop(open.ask()));
        let question = format!("explain --from {} --to {}", plan::STRANGER.v4, frontends[0]);
        for (objects, verdict) in [(narrowed.objects(), "dropped"), (afterwards, "passed")] {
            dpd.set_manifests(&objects);
            eventually("the change is in force", || dpd.ctl(&question)["verdict"] == verdict);
        }
        for mut open in open {
            assert_eq!(Outcome::from(open.try_ask()), Outcome::Refused);
        }
    }
}

#[test]
fn ipv6_that_only_a_stored_service_has_is_served_when_the_flows_are_set_aside() {
    let (net, mut config) = (Topology::new(), config_without(&["clusterCIDRs"]));
    config["serviceCIDRs"] = json!([plan::SERVICE_CIDRS[0]]);
    let web = Service::new("web", plan::cluster_ip(10)).backends([plan::A]);
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &web.objects()));
    dpd.kill();
    fs::write(dpd.state_dir().join("flows"), "rubbish").unwrap();
    dpd.start();
    web.cluster_ip().ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.lan).ask(to).server, "a"));
}

#[test]
fn a_reload_while_a_clients_link_is_away_does_not_end_its_connection() {
    let (net, mut config) = (Topology::new(), Topology::config());
    config["zones"] = json!({"staff": {"interfaces": ["lan"]}});
    let web = Service::new("web", plan::cluster_ip(10)).annotate("causeway/zones", "staff").backends([plan::A]);
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &web.objects()));
    let mut open = Client::tcp(&net.lan).open(web.cluster_ip().ports(80)[0]);
    open.ask();
    net.gateway.ip("link set lan down\nlink set lan name away");
    let mut config = dpd.config();
    config["mssClamp"] = json!(false);
    dpd.set_config(&config);
    eventually("the config is reloaded", || dpd.log().contains("the config is reloaded"));
    net.gateway.ip("link set away name lan\nlink set lan up");
    Client::tcp(&net.lan).await_server(web.cluster_ip().ports(80)[0], "a");
    assert_eq!(open.ask().server, "a");
}

#[test]
fn a_data_directory_that_cannot_be_made_stops_nothing_and_is_filled_once_it_can() {
    let (net, mut config) = (Topology::new(), Topology::config());
    config["dataDir"] = json!("/run/blocked/data");
    let blocked = net.gateway.run_dir().join("blocked");
    fs::write(&blocked, "").unwrap();
    let web = Service::new("web", plan::cluster_ip(10)).backends([plan::A]);
    let (_servers, dpd) = (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &web.objects()));
    assert_eq!(Client::tcp(&net.lan).ask(web.cluster_ip().ports(80)[0]).server, "a");
    await_warning(&dpd, &["/run/blocked/data", "dataDir"]);
    fs::remove_file(&blocked).unwrap();
    eventually("both files are whole", || {
        let is_whole = |name| fs::metadata(blocked.join("data").join(name)).is_ok_and(|file| file.len() > 0);
        is_whole("services") && is_whole("amendments") && dpd.ctl("status")["warnings"] == json!([])
    });
}
