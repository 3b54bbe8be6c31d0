//! The package with DPDK, under systemd, on emulated NICs that are bound to `vfio-pci`. `scripts/test-vm` runs this.

#[expect(dead_code, reason = "the other tests in guests use the rest")]
#[path = "vm/gateway.rs"]
mod gateway;
#[expect(dead_code, reason = "the other tests in guests use the rest")]
#[path = "vm/site.rs"]
mod site;

use std::process::Command;

use causeway_lab::{Linux, Model, built_program, eventually, output_of};
use serde_json::json;

use self::gateway::Gateway;
use self::site::{Site, assert_alive};

/// The guest's Debian has another DPDK than the one that `dpd` is linked with, so it is given this machine's.
fn lend_dpdk(gateway: &Gateway) {
    let script = r#"libdir=$(pkg-config --variable=libdir libdpdk)
        drivers=$(ls "$libdir"/librte_{bus_pci,mempool_ring,net_e1000}.so.[0-9][0-9])
        mkdir "$1/lent"
        for library in $drivers $(ldd "$0" $drivers | awk '$2 == "=>" {print $3}'); do cp "$library" "$1/lent"; done
        pmds=$(echo "$libdir"/dpdk/pmds-*)
        echo "cp --update=none /share/lent/* $libdir; mkdir -p $pmds"
        for driver in $drivers; do echo "ln -s $driver $pmds/$(basename "${driver%.*}")"; done"#;
    gateway.sh(&output_of(Command::new("bash").args(["-ec", script]).arg(built_program("dpd")).arg(gateway.share())));
}

#[test]
fn dpdk_serves_pci_devices_once_they_are_bound_and_there_are_huge_pages() {
    let site = Site::new(Linux::V6_12, Model::IgbBehindIommu, &[("office", Model::IgbBehindIommu)]);
    let (gateway, client, names) = (&site.gateway, &site.clients[0], ["office", "pods"]);
    lend_dpdk(gateway);
    let devices = names.map(|name| gateway.sh(&format!("basename $(readlink /sys/class/net/{name}/device)")));
    let entry =
        |at: usize| json!({"name": names[at], "scheme": "internal", "attach": "dpdk", "device": devices[at].trim()});
    gateway.configure(json!([entry(0), entry(1)]));
    gateway.sh("sed -i 's/^{/{\"workers\": {\"cores\": [0, 1]},/' /etc/causeway/causeway.yaml");
    gateway.restart();
    let await_complaint = |words: &str| {
        eventually(&format!("dpd says {words:?}"), || gateway.ctl("status")["warnings"].to_string().contains(words));
        let report = gateway.sh("dpctl doctor || true");
        assert!(report.contains(words), "{report}");
    };
    await_complaint("vfio-pci");

    for device in devices.iter().map(|device| device.trim()) {
        gateway.sh(&format!(
            "modprobe vfio-pci; cd /sys/bus/pci
            echo vfio-pci >devices/{device}/driver_override; echo {device} >devices/{device}/driver/unbind; echo {device} >drivers_probe"
        ));
    }
    await_complaint("needs huge pages");
    gateway.sh("sysctl vm.nr_hugepages=128");
    for name in names {
        assert_eq!(gateway.await_attachment(name, "dpdk", "stands for")["queues"], 2);
    }
    assert_eq!(gateway.sh("cat /sys/class/net/office/address").trim(), "52:54:00:00:00:00");
    client.exercise();
    let report = gateway.sh("dpctl doctor || true");
    assert_eq!(report.matches("behind an IOMMU, and has huge pages").count(), 2, "{report}");

    let mut open = Vec::from_iter((0..4).flat_map(|_| client.connections()));
    let workers = gateway.ctl("stats")["workers"].clone();
    assert!([0, 1].iter().all(|&at| workers[at]["packets"].as_u64() > Some(0)), "RSS leaves a worker idle: {workers}");
    gateway.signal("KILL");
    assert_alive(&mut open);
    gateway.set_carrier("pods", false);
    gateway.set_carrier("pods", true);
    assert_alive(&mut open);
    gateway.restart();
    assert_alive(&mut open);
    gateway.assert_no_complaints();
}
