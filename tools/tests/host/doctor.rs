//! The doctor's findings on a sound gateway and on broken ones, with `dpd` down and up.

use std::fs;
use std::net::{TcpListener, UdpSocket};

use causeway_control::api::{self, Attachment, InterfaceStatus, Reply, Request, SourceStatus, Status};
use causeway_control::config::Config;
use causeway_lab::capabilities::{CAP_NET_RAW, CAP_SYS_ADMIN, without};
use causeway_lab::{ApiServer, Dual, Netns, Role, Service, eventually, plan};
use causeway_tools::doctor::CheckStatus::{self, Failure, Note, Warning};
use causeway_tools::doctor::{self, Check};
use serde_json::{Value, json};

use crate::{attach_foreign_xdp, in_host, parse};

/// Makes the host sound, and returns a config for it with `changes` made at the top level.
fn gateway(host: &Netns, services: &[Service], changes: Value) -> Config {
    host.forward();
    host.add_address("lan", plan::GATEWAY_PODS);
    host.add_address("wan", plan::GATEWAY_WAN);
    eventually("the links settle", || !host.sh("ip route; ip -6 route").contains("linkdown"));
    let objects = Vec::from_iter(services.iter().flat_map(Service::objects).map(|object| object.to_string()));
    fs::write(host.run_dir().join("services.yaml"), objects.join("\n---\n")).unwrap();
    let mut config = json!({
        "nodeName": plan::NODE,
        "manifests": ["services.yaml"],
        "stateDir": ".",
        "clusterCIDRs": plan::CLUSTER_CIDRS,
        "serviceCIDRs": plan::SERVICE_CIDRS,
        "interfaces": [{"name": "lan", "scheme": "internal", "attach": "xdp"}, {"name": "wan", "scheme": "internet-facing", "attach": "xdp"}],
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::parse(&config.to_string(), &host.run_dir().join("causeway.yaml")).unwrap()
}

fn web(name: &str, number: u16) -> Service {
    Service::new(name, plan::cluster_ip(number)).backends([plan::A])
}

#[track_caller]
fn expect(checks: &[Check], name: &str, status: CheckStatus, parts: &[&str]) {
    let fits = |check: &&Check| {
        let text = format!("{}; {}", check.detail, check.remedy.as_deref().unwrap_or_default());
        check.name == name && check.status == status && parts.iter().all(|part| text.contains(part))
    };
    assert!(checks.iter().any(|check| fits(&check)), "no {status:?} of {name} with {parts:?} in {checks:#?}");
    assert!(checks.iter().all(|check| check.remedy.is_some() == (check.status != CheckStatus::Ok)), "{checks:#?}");
}

#[test]
fn a_sound_gateway_lacks_only_its_daemon() {
    in_host(|host, _| {
        let config = gateway(host, &[web("web", 10)], json!({}));
        let checks = without(&[CAP_SYS_ADMIN], || doctor::run(&config));
        let findings = checks.iter().filter(|check| check.status != CheckStatus::Ok);
        let findings = Vec::from_iter(findings.map(|check| (&*check.name, check.status)));
        assert_eq!(findings, [("dpd", Warning)], "{checks:#?}");
        expect(&checks, "interface lan", CheckStatus::Ok, &["native XDP", "MTU 1500"]);
        expect(&checks, "routes to backends", CheckStatus::Ok, &["all 2"]);
        let json = serde_json::to_value(&checks[0]).unwrap();
        assert_eq!((&json["status"], &json["remedy"]), (&json!("warning"), &json!("start dpd")));
    });
}

#[test]
fn each_fault_of_the_host_comes_with_its_remedy() {
    in_host(|host, _| {
        let listed =
            ["lan", "wan", "tun0", "wg*"].map(|name| json!({"name": name, "scheme": "internal", "attach": "xdp"}));
        let changes = json!({
            "interfaces": listed,
            "egress": [{"from": ["10.42.0.0/16"], "interface": "wan"}],
            "snat": {"ports": "1024-65535"},
        });
        let config = gateway(host, &[web("web", 10).node_port(30080)], changes);
        attach_foreign_xdp(host, "wan");
        host.ip("link add br0 type bridge\nlink set lan master br0 down mtu 1000");
        host.nft("table inet guard { chain routed { type filter hook forward priority 0; ip saddr 10.1.1.1 drop; }; }");
        host.sysctl("net/ipv4/ip_forward", "0");
        host.sysctl("net/ipv6/conf/all/forwarding", "0");
        let _sockets = (TcpListener::bind("[::]:10256").unwrap(), UdpSocket::bind("0.0.0.0:30080").unwrap());

        let checks = without(&[CAP_NET_RAW], || doctor::run(&config));
        expect(&checks, "privileges", Failure, &["CAP_NET_RAW"]);
        expect(&checks, "interface wan", Warning, &["not Causeway's", "attach: tc"]);
        for part in ["ip link set lan up", "list br0 instead", "MTU of 1000"] {
            expect(&checks, "interface lan", Warning, &[part]);
        }
        expect(&checks, "interface tun0", Warning, &["does not exist"]);
        expect(&checks, "interface wg*", Note, &["matches nothing"]);
        expect(&checks, "forwarding", Failure, &["egress", "net.ipv4.ip_forward=1"]);
        expect(&checks, "forwarding", Warning, &["net.ipv6.conf.all.forwarding=1"]);
        expect(&checks, "firewall", Note, &["`nft list chain inet guard routed`"]);
        expect(&checks, "ports", Failure, &["10256", "healthzBindAddress"]);
        expect(&checks, "ports", Failure, &["snat.ports"]);
        expect(&checks, "ports", Warning, &["30080/udp of default/web"]);
    });
}

#[test]
fn services_that_nobody_can_reach_are_named() {
    in_host(|host, _| {
        let services = [
            web("fine", 1),
            Service::new("empty", plan::cluster_ip(2)),
            web("garbled", 3).annotate("causeway/scheme", "pri\u{1b}vate"),
            web("zoned", 4).annotate("causeway/zones", "nowhere"),
            web("inside", 5).annotate("causeway/scheme", "internal"),
            web("denied", 6)
                .load_balancer([plan::ingress_ip(6)])
                .source_ranges(["10.8.0.0/24"])
                .annotate("causeway/deny-source-ranges", "10.0.0.0/8"),
            web("far", 7).backends([Dual { v4: parse("10.42.9.9"), v6: parse("fd00:42:0:9::9") }]),
        ];
        let config = gateway(host, &services, json!({"interfaces": [{"name": "wan", "scheme": "internet-facing"}]}));
        host.ip("route add default via 203.0.113.254");
        let checks = doctor::run(&config);
        expect(&checks, "Services", Warning, &["also denied: default/denied;"]);
        for name in ["empty", "garbled", "zoned", "inside"] {
            expect(&checks, "Services", Warning, &[&format!("default/{name}")]);
        }
        expect(&checks, "routes to backends", Failure, &["no usable route to fd00:42:0:9::9;"]);
        expect(&checks, "routes to backends", Failure, &["default route leads to the pods 10.42.9.9;"]);
        assert!(checks.iter().all(|check| !check.detail.contains("default/fine") && !check.detail.contains('\u{1b}')));

        fs::write(host.run_dir().join("services.yaml"), "kind: [").unwrap();
        let checks = doctor::run(&config);
        expect(&checks, "source manifests", Failure, &["services.yaml"]);
        expect(&checks, "Services", Warning, &["could not be read"]);
    });
}

#[test]
fn api_access_is_tried_with_the_configured_credentials() {
    let server = ApiServer::start();
    server.apply(&Service::new("empty", plan::cluster_ip(20)).objects());
    in_host(|host, _| {
        let access = server.access(host);
        let good = access.kubeconfig(Role::Admin);
        let config = gateway(host, &[], json!({"kubeconfig": good, "manifests": []}));
        let checks = doctor::run(&config);
        expect(&checks, "source api", CheckStatus::Ok, &["list and watch"]);
        expect(&checks, "Services", Warning, &["no backend", "default/empty"]);

        let expired = host.run_dir().join("expired");
        fs::write(&expired, fs::read_to_string(good).unwrap().replace(server.token(Role::Admin), "expired")).unwrap();
        let api = causeway_control::config::ApiAccess::Kubeconfig(expired);
        expect(&doctor::run(&Config { api, ..config.clone() }), "source api", Failure, &["401", "renew"]);
        access.cut();
        expect(&doctor::run(&config), "source api", Failure, &["cannot be reached"]);
    });
}

#[test]
fn a_running_daemons_own_account_is_used() {
    in_host(|host, _| {
        let config = gateway(host, &[], json!({}));
        let interface = |name: &str, attachment, note: Option<&str>| InterfaceStatus {
            name: name.into(),
            scheme: None,
            attachment,
            up: true,
            queues: 1,
            mtu: 1500,
            reason: note.is_none().then(|| "it was asked for".into()),
            note: note.map(Into::into),
        };
        let status = Status {
            ready: true,
            faults: vec!["worker 0 is stuck".into()],
            restart_needed: vec!["workers".into()],
            sources: vec![SourceStatus { name: "api".into(), synced: true, error: Some("403; grant it".into()) }],
            interfaces: vec![
                interface("lan", Attachment::XdpCopy, None),
                interface("wan", Attachment::Failed, Some("refused; lower the MTU")),
            ],
            ..Status::default()
        };
        let _its_own_port = TcpListener::bind("0.0.0.0:10256").unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let checks = runtime.block_on(async {
            let (sender, mut calls) = tokio::sync::mpsc::channel(1);
            tokio::spawn(api::Server::bind(&config.state_dir).unwrap().run(sender));
            tokio::spawn(async move {
                while let Some(call) = calls.recv().await {
                    if call.request == Request::Status {
                        call.answer(Reply::Status(Box::new(status.clone())));
                    }
                }
            });
            tokio::task::spawn_blocking(move || doctor::run(&config)).await.unwrap()
        });
        expect(&checks, "dpd", Failure, &["worker 0 is stuck"]);
        expect(&checks, "dpd", Warning, &["workers", "restart dpd"]);
        expect(&checks, "source api", Failure, &["403; grant it"]);
        expect(&checks, "interface lan", CheckStatus::Ok, &["xdp-copy", "it was asked for"]);
        expect(&checks, "interface wan", Failure, &["lower the MTU"]);
        expect(&checks, "ports", CheckStatus::Ok, &[]);
        expect(&checks, "firewall", CheckStatus::Ok, &["no netfilter chain"]);
    });
}
