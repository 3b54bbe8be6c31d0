//! The one guest that `scripts/test` boots: the oldest kernel, with a cloud's NIC and a physical one.

use causeway_lab::{Linux, Model};

use crate::site::{Site, assert_alive};

#[test]
fn the_package_serves_on_linux_6_1_with_the_defaults_and_survives_a_kill() {
    let site = Site::new(Linux::V6_1, Model::Igb, &[("cloud", Model::VirtioFixedOffloads)]);
    site.configure(None);
    site.gateway.restart();
    site.gateway.await_attachment("cloud", "tc", "paravirtual");
    site.gateway.await_attachment("pods", "xdp-copy", "physical");
    site.clients[0].exercise();
    let mut open = site.clients[0].connections();
    site.gateway.signal("KILL");
    assert_alive(&mut open);
    site.gateway.assert_no_complaints();
    assert_eq!(site.gateway.ctl("status")["kernelPath"], true);
    site.gateway.sh("systemctl stop causeway");
    assert_alive(&mut open);
}
