//! What somebody removes from the kernel is put back and reported.

use causeway_lab::{Topology, plan};

use super::{assert_answered, await_status, await_web, connections, started};
use crate::kernel_state::{remove_tcx_programs, tcx_lines, xdp_program};

#[test]
fn a_removed_program_route_or_host_port_is_put_back_and_reported() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), started(&net));
    let mut open = connections(&net);
    let [v4, v6] = plan::SERVICE_CIDRS;
    let removals = [
        ("ip link set lan xdpdrv off".to_owned(), "\"lan\""),
        ("tcx pod0".into(), "\"pod0\""),
        ("tcx pods".into(), "\"pods\""),
        ("tcx lo".into(), "\"lo\""),
        ("ip link set causeway1 xdpdrv off".into(), "\"causeway1\""),
        ("tcx causeway0".into(), "\"causeway0\""),
        (format!("ip route del {v4}"), "route"),
        (format!("ip -6 route del {v6}"), "route"),
        ("ip link set causeway0 down".into(), "causeway0"),
        ("ip link del causeway0".into(), "host port"),
    ];
    for (command, word) in removals {
        let before = dpd.ctl("status")["repairsTotal"].as_u64().unwrap();
        match command.strip_prefix("tcx ") {
            Some(interface) => remove_tcx_programs(&net.gateway, interface),
            None => drop(net.gateway.run(&command)),
        }
        await_status(&dpd, &format!("`{command}` is reported"), |status| {
            let new = (status["repairsTotal"].as_u64().unwrap() - before) as usize;
            let mut latest = status["repairs"].as_array().unwrap().iter().rev().take(new);
            latest.any(|repair| repair["message"].as_str().unwrap().contains(word))
        });
        [&net.lan, &net.pod, &net.gateway].into_iter().for_each(|host| await_web(host, "a"));
        assert_answered(&mut open);
    }
    assert!(xdp_program(&net.gateway, "lan").is_some());
    for (family, range) in [("-4", v4), ("-6", v6)] {
        assert!(net.gateway.run(&format!("ip {family} route show {range}")).contains("causeway0"));
    }
    assert_eq!(dpd.ctl("status")["faults"], serde_json::json!([]));
}

#[test]
fn what_is_removed_while_dpd_is_down_is_made_again_at_the_start() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let mut open = connections(&net);
    // The servers' last acknowledgements would be ours, with nothing there to take them.
    std::thread::sleep(causeway_lab::SILENCE);
    dpd.kill();
    net.gateway.sh("ip link del causeway0; ip link set pods xdpdrv off");
    remove_tcx_programs(&net.gateway, "lan");
    dpd.start();
    assert_eq!(tcx_lines(&net.gateway, "wan").map(|line| line.programs.len()), [1, 1]);
    assert_answered(&mut open);
    assert_eq!(dpd.ctl("status")["repairsTotal"], 0);
}
