//! The manual's config and the package's hooks, with real VPN servers.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use causeway_lab::{
    Client, DEADLINE, Dpd, Dual, OpenVpn, Topology, WireGuard, built_program, eventually, output_of, plan,
};
use serde_json::json;

use super::*;
use crate::reports::await_interface;

const HOOKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/hooks");
const ROUTES: [&str; 4] =
    [plan::SERVICE_CIDRS[0], plan::SERVICE_CIDRS[1], plan::CLUSTER_CIDRS[0], plan::CLUSTER_CIDRS[1]];

fn path() -> String {
    format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", built_program("dpctl").parent().unwrap().display())
}

fn from_the_manual(net: &Topology) -> Dpd {
    let config = include_str!("../../../docs/access.md").split("```").nth(1).unwrap();
    let config = config.replacen("yaml", "manifests: [services/]\nconntrack: {maxFlows: 16384}", 1);
    let mut dpd = Dpd::from_yaml(&net.gateway, &config.replace("/var/log/causeway", "log"));
    dpd.set_manifests(&services("web"));
    dpd.start();
    dpd
}

#[test]
fn two_people_have_their_own_rights_over_openvpn_and_one_is_blocked_in_mid_download() {
    const SECOND: Dual = Dual::new([10, 8, 0, 3], [0xfd00, 8, 0, 0], 0x1001);
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), from_the_manual(&net));
    let (ada, ben) = (net.remote_host(1), net.remote_host(2));
    let options = format!("script-security 2\nlearn-address {HOOKS}/openvpn\nsetenv PATH {}\n", path());
    let people = [(&ada, "dev-ada"), (&ben, "oncall-ben")];
    let _vpn = OpenVpn::with_clients((&net.gateway, &options), plan::GATEWAY_WAN.v4.into(), &people, &ROUTES);
    await_interface(&dpd, "tun0");
    STAGING.ports(80).into_iter().for_each(|to| Client::tcp(&ada).await_server(to, "a"));

    let mut working = open(&Client::both(&ada), WEB, 443);
    Client::assert_all_silent(&Client::both(&ada), [DB.ports(80), plan::C.ports(plan::BACKEND_PORT)].concat());
    open(&Client::both(&ben), plan::C, plan::BACKEND_PORT);
    for (to, address) in DB.ports(80).into_iter().zip(SECOND.both()) {
        let mut download = ben.enter(|| TcpStream::connect(to)).unwrap();
        let client = download.local_addr().unwrap();
        download.write_all(b"echo\n").unwrap();
        let mut part = |patience| {
            download.set_read_timeout(Some(patience))?;
            download.write_all(&[7; 20_000]).and_then(|()| download.read_exact(&mut [0; 20_000]))
        };
        (0..10).for_each(|_| part(DEADLINE).unwrap());
        dpd.tell(&format!("block {address}"));
        assert!(part(SILENCE).is_err());
        let closed = await_record(&dpd, json!({"event": "close", "client": client}));
        assert_eq!(
            [&closed["clientName"], &closed["service"], &closed["reason"]],
            ["oncall-ben", "prod/db", "blocked"]
        );
        assert!(closed["backendBytes"].as_u64() > Some(200_000), "{closed}");
    }
    Client::assert_all_silent(&Client::both(&ben), [DNS.ports(80), plan::C.ports(plan::BACKEND_PORT)].concat());
    assert_alive(&mut working);
    await_record(
        &dpd,
        json!({"event": "open", "clientName": "dev-ada", "service": "prod/web", "zones": ["vpn", "dev"], "interface": "tun0"}),
    );
    await_record(&dpd, json!({"event": "refused", "clientName": "dev-ada", "service": "prod/db", "reason": "access"}));
    await_record(&dpd, json!({"event": "refused", "clientName": "oncall-ben", "reason": "blocked"}));
}

#[test]
fn wireguard_peers_are_named_from_their_config() {
    let net = Topology::new();
    let (_servers, dpd, phone) = (net.serve_backends(), from_the_manual(&net), net.remote_host(1));
    let _vpn = WireGuard::start(&net.gateway, plan::GATEWAY_WAN.v4.into(), &phone, &ROUTES);
    await_interface(&dpd, "wg0");
    DNS.ports(80).into_iter().for_each(|to| Client::tcp(&phone).await_server(to, "a"));
    let name_peers = |comment: &str| {
        let [v4, v6] = WireGuard::CLIENT.hosts();
        let text = format!(
            "[Interface]\r\nListenPort = 51820\r\n[Peer]\r\n{comment}\r\nPublicKey = a+b/c=\r\nAllowedIPs = {v4}, 0.0.0.0/0\r\n\
             allowedips={v6} # new\r\n[Peer]\r\n# Name = other\r\nAllowedIPs = 10.9.0.9/32"
        );
        fs::write(dpd.dir().join("wg0.conf"), text).unwrap();
        output_of(
            net.gateway.command(format!("{HOOKS}/wireguard")).env("PATH", path()).arg(dpd.dir().join("wg0.conf")),
        );
        Vec::from_iter(dpd.ctl("client list").as_array().unwrap().iter().map(|it| it["name"].clone()))
    };
    assert_eq!(name_peers("# Name = dev-a $(b) *"), ["dev-a $(b) *", "dev-a $(b) *", "other"]);
    let mut flows = open(&Client::both(&phone), STAGING, 80);
    Client::assert_all_silent(&Client::both(&phone), DB.ports(80));
    assert_eq!(name_peers(""), ["a+b/c=", "a+b/c=", "other"]);
    assert_dead(&mut flows);
    eventually("the log has it", || records(&dpd, &json!({"event": "close", "clientName": "dev-a $(b) *"})).len() == 4);
}

#[test]
fn a_wireguard_peer_never_gets_its_neighbours_name_nor_keeps_one_that_has_left_the_file() {
    let net = Topology::new();
    let dpd = from_the_manual(&net);
    let names = |text: &str| {
        let (file, peer) =
            (dpd.dir().join("wg0.conf"), |n| format!("[Peer]\nPublicKey = k{n}\nAllowedIPs = 10.9.0.{n}/32"));
        fs::write(&file, text.replace("P1", &peer(1)).replace("P2", &peer(2))).unwrap();
        let output = net.gateway.command(format!("{HOOKS}/wireguard")).env("PATH", path()).arg(file).output().unwrap();
        let named = |it: &Value| {
            format!("{}={}", it["address"], it["name"]).replace(['"'], "").replace("10.9.0.", "").replace("/32", "")
        };
        let mut list = Vec::from_iter(dpd.ctl("client list").as_array().unwrap().iter().map(named));
        list.sort();
        if output.status.success() { list.join(" ") } else { String::from_utf8(output.stderr).unwrap() }
    };
    assert_eq!(names("[Interface]\n# Name = a\nP1\n\n# Name = b\nP2"), "1=a 2=b");
    assert_eq!(names("P1\n# Name = c\n\nP2\n\n# Name = d\n"), "1=c 2=d");
    assert_eq!(names("[Interface]\n# Name = server\nListenPort = 1\n\nP1\nP2"), "1=k1 2=k2");
    assert!(names("P1\n# Name = a\nP2").contains("wg0.conf:4: this name could be of either peer"));
    assert!(names("# Name = a\nP1\n# Name = b\n").contains("wg0.conf:5: this is a second name"));
    assert_eq!(names("P2"), "2=k2");
    assert_eq!(names("[Interface]"), "");
}
