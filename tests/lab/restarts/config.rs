//! A changed config takes effect whole or not at all, and `dpctl status` says which.

use causeway_lab::{Client, Dpd, Topology, http, plan};
use serde_json::{Value, json};

use super::{WEB, assert_answered, await_status, connections, started};

/// Whether a pod's source is translated at a ClusterIP, which `snat.always` decides.
fn is_masquerading(net: &Topology) -> bool {
    Client::tcp(&net.pod).ask(WEB.ports(80)[0]).source.ip() != plan::POD.v4
}

fn masquerading(dpd: &Dpd) -> Value {
    let mut config = dpd.config();
    config["snat"] = json!({"always": true});
    config
}

#[test]
fn a_changed_file_is_reloaded_without_a_signal() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let mut open = connections(&net);
    assert!(!is_masquerading(&net));
    dpd.set_config(&masquerading(&dpd));
    dpd.process().wait_for_log("the config is reloaded");
    assert!(is_masquerading(&net));
    assert_answered(&mut open);
}

#[test]
fn sighup_reloads() {
    let net = Topology::new();
    let mut dpd = started(&net);
    dpd.process().signal(libc::SIGHUP);
    dpd.process().wait_for_log("the config is reloaded");
}

#[test]
fn a_bad_config_is_refused_whole_until_it_is_corrected() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let (mut open, good) = (connections(&net), masquerading(&dpd));
    let with = |key: &str, value: Value| {
        let mut config = good.clone();
        config[key] = value;
        Some(format!("{config:#}"))
    };
    let cases = [
        (with("mssClump", json!(true)), "mssClump"),
        (with("zones", json!({"vpn": {"interfaces": ["tum0"]}})), "tum0"),
        (with("interfaces", json!([{"name": "eth7", "scheme": "internal"}])), "eth7"),
        (with("snat", json!({"always": true, "ports": "1024-65535"})), "snat.ports"),
        (Some("interfaces: [".into()), "causeway.yaml:"),
        (None, "No such file"),
    ];
    for (text, word) in cases {
        match text {
            Some(text) => dpd.write("causeway.yaml", &text),
            None => std::fs::remove_file(dpd.config_path()).unwrap(),
        }
        dpd.process().signal(libc::SIGHUP);
        await_status(&dpd, word, |status| status["reloadError"].as_str().is_some_and(|error| error.contains(word)));
        assert!(!is_masquerading(&net), "part of the config with {word} is in force");
        assert!(http::is_ok(&net.gateway, Dpd::HEALTH, "/healthz"));
        assert_answered(&mut open);
    }
    assert!(dpd.metrics().contains("causeway_config_reload_failed 1"));
    dpd.set_config(&good);
    await_status(&dpd, "the error is gone", |status| status["reloadError"].is_null());
    assert!(is_masquerading(&net));
}

#[test]
fn a_key_that_needs_a_restart_is_named_until_it_gets_one() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let (original, mut config) = (dpd.config(), masquerading(&dpd));
    config["conntrack"]["maxFlows"] = json!(20000);
    config["log"] = json!({"level": "debug"});
    let await_named =
        |dpd: &Dpd, keys: Value| await_status(dpd, "the keys are named", |status| status["restartNeeded"] == keys);

    dpd.reload(&config);
    await_named(&dpd, json!(["conntrack.maxFlows", "log"]));
    assert_eq!(dpd.ctl("status")["maxFlows"], original["conntrack"]["maxFlows"]);
    assert!(is_masquerading(&net), "the other keys take effect");
    config["log"] = Value::Null;
    dpd.reload(&config);
    await_named(&dpd, json!(["conntrack.maxFlows"]));
    dpd.restart();
    await_named(&dpd, json!([]));
    assert_eq!(dpd.ctl("status")["maxFlows"], 20000);
}
