//! The changelog's steps, on a gateway that the release's manual has set up.

use std::collections::BTreeSet;

use causeway_lab::output_of;

use super::*;

const COMMANDS: [&str; 9] = [
    "status",
    "stats",
    "services",
    "services default/web",
    "flows",
    "explain --from 192.168.50.10 --to default/web:80",
    "doctor",
    "drain",
    "undrain",
];

fn fields(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    found.insert(path.into());
    match value {
        Value::Object(all) => all.iter().for_each(|(key, value)| fields(&format!("{path}.{key}"), value, found)),
        Value::Array(all) => all.iter().for_each(|value| fields(&format!("{path}[]"), value, found)),
        _ => {}
    }
}

/// Every field that `dpctl` prints, and every metric with its labels' names.
fn names(dpd: &Dpd, dpctl: impl Fn() -> Command) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for command in COMMANDS {
        let output = dpctl().args(command.split(' ')).args(["-o", "json"]).output().unwrap();
        fields(command, &serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}")), &mut found);
    }
    for line in dpd.metrics().lines().filter(|line| !line.starts_with('#')) {
        let (name, labels) = line.split_once(['{', ' ']).unwrap();
        let keys = labels.split(',').filter_map(|label| label.split_once('=')).map(|(key, _)| key);
        found.insert(format!("{name}{:?}", BTreeSet::from_iter(keys)));
    }
    found
}

#[test]
fn the_changelogs_steps_keep_every_connection_and_every_name_that_the_release_showed() {
    let (net, external, mut config) = (Topology::new(), plan::ingress_ip(7), Topology::config());
    let firewall = "table inet filter { chain forward { type filter hook forward priority 0; policy drop; }; }";
    net.gateway.nft(firewall);
    net.gateway.ip("rule add pref 100 from 172.31.0.0/16 lookup 7");
    config.as_object_mut().unwrap().remove("externalIPs");
    (config["manifests"], config["routing"]) = (json!(["services/"]), json!({"ignoreRules": [100]}));
    let (_servers, mut dpd) = (net.serve_backends(), Dpd::new(&net.gateway, &config));
    let web = Service::new("web", WEB).node_port(30080).external_ips([external]).backends([plan::A]);
    dpd.set_manifests(&web.objects());
    dpd.write("causeway.yaml", &config.to_string());
    dpd.spawn_through(r#"shift; exec released-dpd "$@""#);
    dpd.wait_ready();
    let frontends = [WEB.ports(80), external.ports(80), plan::GATEWAY_LAN.ports(30080)].concat();
    let open = || Vec::from_iter(frontends.iter().flat_map(|&to| Client::both(&net.lan).map(|client| client.open(to))));
    let ask_all = |flows: &mut [Conversation]| Vec::from_iter(flows.iter_mut().map(Conversation::ask));
    let mut flows = open();
    let (answers, old) = (ask_all(&mut flows), names(&dpd, || net.gateway.command("released-dpctl")));

    let check = dpd.command().arg("--check").output().unwrap();
    assert!(!check.status.success() && String::from_utf8_lossy(&check.stderr).contains("routing"), "{check:?}");
    config.as_object_mut().unwrap().remove("routing");
    config["externalIPs"] = json!({"allow": external.hosts()});
    net.gateway.nft("add rule inet filter forward ct status dnat accept");
    dpd.stop();
    dpd.set_config(&config);
    output_of(dpd.command().arg("--check"));
    dpd.start();

    assert_eq!(ask_all(&mut flows), answers);
    ask_all(&mut open());
    let new = names(&dpd, || dpd.ctl_command());
    assert!(old.len() > 200);
    assert_eq!(Vec::from_iter(old.difference(&new)), [""; 0]);
}
