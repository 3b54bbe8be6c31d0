//! Going without the kernel path, by choice or for want of a bpffs, and what is pinned.

use std::fs;

use causeway_lab::SILENCE;

use super::*;

const WITHOUT_BPFFS: &str = r#"unset CAUSEWAY_BPFFS; exec "$@""#;

fn pinned_maps(host: &Netns) -> usize {
    host.pins().iter().filter(|pin| pin.file_name().unwrap().to_string_lossy().starts_with("map-")).count()
}

#[test]
fn flows_move_between_the_kernel_and_the_workers_at_a_restart() {
    let mut site = Site::new(config("tc"));
    let mut flows = site.open_all();
    let answers = ask_all(&mut flows);
    for (is_on, max_flows, path) in [(false, 16384, "workers"), (true, 16384, "kernel"), (true, 4096, "kernel")] {
        let mut config = site.dpd.config();
        (config["kernelPath"], config["conntrack"]["maxFlows"]) = (json!(is_on), json!(max_flows));
        site.dpd.kill();
        site.dpd.set_config(&config);
        site.dpd.start();
        let status = site.dpd.ctl("status");
        assert_eq!((&status["kernelPath"], &status["warnings"]), (&json!(is_on), &json!([])));
        assert_eq!(
            (&status["flowsRestored"], pinned_maps(&site.net.gateway)),
            (&json!(flows.len()), if is_on { 4 } else { 1 })
        );
        site.await_carrier(path);
        assert_eq!(ask_all(&mut flows), answers);
        assert_eq!(site.dpd.ctl("stats")["kernel"]["packets"] != 0, is_on);
    }
    let mut config = site.dpd.config();
    config["kernelPath"] = json!(false);
    site.dpd.reload(&config);
    eventually("a restart is asked for", || site.dpd.ctl("status")["restartNeeded"] == json!(["kernelPath"]));
}

#[test]
fn with_no_bpffs_the_workers_carry_everything_and_dpd_says_so() {
    let mut site = Site::new(config("tc"));
    let mut flows = site.open_all();
    let answers = ask_all(&mut flows);
    site.dpd.kill();
    site.dpd.spawn_through(WITHOUT_BPFFS);
    site.dpd.wait_ready();
    let status = site.dpd.ctl("status");
    let warning = status["warnings"][0]["message"].as_str().unwrap();
    assert!(warning.contains("no bpffs is mounted on /sys/fs/bpf") && site.dpd.log().contains(warning), "{status}");
    assert_eq!(status["kernelPath"], false);
    assert_eq!(ask_all(&mut flows), answers);
    site.await_carrier("workers");
    site.dpd.kill();
    flows[0].set_patience(SILENCE);
    assert!(flows[0].try_ask().is_err());
}

#[test]
fn what_comes_in_by_a_zero_copy_link_is_left_to_the_workers() {
    let mut config = config("tc");
    config["interfaces"][1]["attach"] = json!("zero-copy");
    let site = Site::new(config);
    let mut flow = Client::udp(&site.net.lan).open(WEB.ports(80)[0]);
    (0..10).for_each(|_| drop(flow.ask()));
    site.await_carrier("workers");
    eventually("the worker has counted each question", || {
        site.dpd.ctl("stats")["workers"][0]["packets"].as_u64() >= Some(10)
    });
}

#[test]
fn a_zero_copy_link_says_when_its_mtu_keeps_it_copying() {
    let (net, mut config) = (Topology::new(), config("tc"));
    config["interfaces"][1]["attach"] = json!("zero-copy");
    let dpd = Dpd::with_manifests(&net.gateway, config, &[]);
    let most = if causeway_runtime::features::has_multi_buffer_sockets() { 3046 } else { 1766 };
    for (mtu, cause) in [(most + 1, &*format!("an MTU of at most {most}")), (most, "its driver refuses")] {
        net.gateway.ip(&format!("link set lan mtu {mtu}"));
        eventually(cause, || dpd.ctl("status")["interfaces"].to_string().contains(cause));
    }
}

#[test]
fn deleted_pins_come_back_and_a_cleanup_removes_them_all() {
    let mut site = Site::new(config("tc"));
    let mut flows = site.open_all();
    site.net.gateway.pins().iter().for_each(|pin| fs::remove_file(pin).unwrap());
    eventually("the maps are pinned again", || pinned_maps(&site.net.gateway) == 3);
    site.dpd.restart();
    assert_eq!(site.dpd.ctl("status")["flowsRestored"], flows.len());
    ask_all(&mut flows);
    site.dpd.stop();
    site.dpd.cleanup();
    assert_eq!(site.net.gateway.sh("ls $CAUSEWAY_BPFFS | grep causeway || true"), "");
}
