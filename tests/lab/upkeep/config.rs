//! The config is reloaded when it is whole and sound, however busy the gateway is.

use std::fs::{self, File};
use std::io::Write;

use causeway_lab::{Process, Topology, eventually};
use serde_json::json;

use super::{assert_served, await_status, catch_up, serves, service, started, text_of};

#[test]
fn a_mistyped_manifests_path_is_refused_until_it_exists() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let mut config = dpd.config();
    config["manifests"] = json!(["servcies/"]);
    dpd.reload(&config);
    await_status(&dpd, "the path is named", |status| status["reloadError"].to_string().contains("servcies"));
    assert!(!dpd.command().args(["--check", "--skip-manifests"]).output().unwrap().status.success());
    catch_up(&dpd, 1);
    assert_served(&net, 0);

    fs::create_dir(dpd.dir().join("new")).unwrap();
    dpd.write("new/m.json", &text_of(&service(2)));
    fs::rename(dpd.dir().join("new"), dpd.dir().join("servcies")).unwrap();
    eventually("the config is taken after all", || serves(&dpd, 2) && !serves(&dpd, 0));
}

#[test]
fn a_config_that_has_lost_its_manifests_key_keeps_the_services() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    dpd.reload(&Topology::config());
    await_status(&dpd, "a restart is asked for", |status| status["restartNeeded"] == json!(["kubeconfig"]));
    catch_up(&dpd, 1);
    assert_served(&net, 0);
}

#[test]
fn a_broken_manifest_blocks_neither_a_start_nor_a_reload() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), super::unstarted(&net));
    dpd.set_manifests(&service(0).objects());
    dpd.write("services/broken.yaml", "kind: [");
    dpd.start();
    // This is what the package's unit runs before it sends the signal.
    assert!(dpd.command().args(["--check", "--skip-manifests"]).output().unwrap().status.success());
    dpd.reload(&dpd.config());
    dpd.process().wait_for_log("the config is reloaded");
    assert_served(&net, 0);
}

#[test]
fn a_config_change_is_not_starved_by_route_events() {
    let net = Topology::new();
    let mut dpd = started(&net);
    let mut command = net.gateway.command("bash");
    // With no pause, since any gap between two events would let a reload through.
    let round = "route add 100.70.0.0/24 dev lan\nroute del 100.70.0.0/24";
    command.args(["-c", r#"exec ip -batch <(yes "$0" | head -n 50000000)"#, round]);
    let mut churn = Process::spawn(command);
    eventually("the routes change", || net.gateway.run("ip route").contains("100.70.0.0"));
    let mut config = dpd.config();
    config["snat"] = json!({"always": true});
    dpd.set_config(&config);
    eventually("the config is reloaded", || dpd.log().contains("the config is reloaded"));
    assert_eq!(churn.exit_status(), None, "the routes were changing all along");
}

#[test]
fn a_config_is_waited_for_while_its_writer_keeps_it_open() {
    let net = Topology::new();
    let mut dpd = started(&net);
    let text = fs::read(dpd.config_path()).unwrap();
    let mut writer = File::create(dpd.config_path()).unwrap();
    writer.write_all(&text).unwrap();
    await_status(&dpd, "the wait is shown", |status| status["reloadError"].to_string().contains("open for writing"));
    dpd.process().wait_for_log("open for writing");
    dpd.process().signal(libc::SIGHUP);
    catch_up(&dpd, 1);
    assert!(!dpd.log().contains("the config is reloaded"));
    drop(writer);
    dpd.process().wait_for_log("the config is reloaded");
    assert!(dpd.ctl("status")["reloadError"].is_null());
}
