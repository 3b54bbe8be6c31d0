//! Names and blocks, as `dpctl` sets them.

use causeway_lab::{Client, eventually, output_of, plan};
use serde_json::json;

use super::*;
use crate::reports::await_drop;

#[test]
fn an_address_that_passes_on_loses_its_flows_and_names_outlast_a_kill() {
    const HOSTILE: &str = "oncall-\x1b[2J\"\n{x}";
    let net = network();
    let (_servers, mut dpd) = (net.serve_backends(), gateway(&net, config()));
    let ben = clients(&net.lan, BEN);
    let mut unnamed = open(&ben, DNS, 80);
    name(&dpd, "oncall-ben", BEN);
    let mut flows = open(&ben[..1], DB, 80);
    name(&dpd, "oncall-ben", BEN);
    dpd.kill();
    dpd.start();
    [&mut flows, &mut unnamed].into_iter().for_each(|flows| assert_alive(flows));
    assert_eq!(dpd.ctl("flows --service prod/db")[0]["clientName"], "oncall-ben");

    output_of(dpd.ctl_command().args(["client", "add", HOSTILE]).args(BEN.hosts()));
    assert_dead(&mut flows);
    let _held = open(&ben, DB, 80);
    let closed = await_record(&dpd, json!({"event": "close", "service": "prod/db"}));
    assert_eq!([&closed["clientName"], &closed["reason"]], ["oncall-ben", "renamed"]);
    assert_eq!(
        await_record(&dpd, json!({"event": "close", "service": "kube-system/kube-dns"})).get("clientName"),
        None
    );
    await_record(&dpd, json!({"event": "open", "clientName": HOSTILE}));
    for command in
        ["client list", "flows", "stats --clients", "access --to prod/db", "explain --from 192.168.50.22 --to prod/db"]
    {
        let text = dpd.tell(command);
        assert!(text.contains("[2J") && !text.contains('\x1b') && !text.contains("\n{x}"), "{command}: {text}");
    }
    let refused = dpd.ctl_command().args(["client", "remove", "192.168.50.21"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("named by the config"));

    // So it is when the config changes while no daemon runs.
    let mut flows = open(&clients(&net.lan, ADA)[..1], STAGING, 80);
    dpd.stop();
    let mut config = dpd.config();
    config["clients"] = json!({"dev-eve": ADA.hosts()});
    dpd.set_config(&config);
    dpd.start();
    assert_dead(&mut flows);
    await_record(&dpd, json!({"event": "close", "service": "staging-1/app", "clientName": "dev-ada"}));
}

#[test]
fn a_block_holds_at_once_outlasts_a_reboot_and_expires() {
    let net = network();
    let (_servers, mut dpd) = (net.serve_backends(), gateway(&net, Topology::config()));
    let (ada, ben) = (clients(&net.lan, ADA), clients(&net.lan, BEN));
    let mut flows = Vec::from_iter(
        [(DB, 80), (plan::A, plan::BACKEND_PORT)].into_iter().flat_map(|(to, port)| open(&ada, to, port)),
    );
    let mut others = open(&ben, DB, 80);
    ADA.both().into_iter().for_each(|address| drop(dpd.tell(&format!("block {address}"))));
    dpd.kill();
    assert_dead(&mut flows);

    dpd.start();
    assert_alive(&mut others);
    dpd.stop();
    dpd.cleanup();
    dpd.start();
    Client::assert_all_silent(&ada, [DB.ports(80), plan::A.ports(plan::BACKEND_PORT)].concat());
    await_drop(&dpd, "blocked");
    assert_eq!(dpd.ctl("blocks").as_array().unwrap().len(), 2);

    dpd.tell(&format!("unblock {}", ADA.v4));
    dpd.tell(&format!("block {} --for 0.3", ADA.v6));
    eventually("it has run out", || dpd.ctl("blocks") == json!([]));
    open(&ada, DB, 80);
    dpd.tell("block 192.168.50.0/24");
    let refused = dpd.ctl_command().args(["unblock", "192.168.50.21"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("stays blocked, as part of 192.168.50.0/24"));
    dpd.tell("client add office 192.168.50.0/24");
    let refused = dpd.ctl_command().args(["client", "remove", "192.168.50.21"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("has its name as part of 192.168.50.0/24"));
}
