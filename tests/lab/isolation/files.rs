//! The state directory, deleted or damaged under a running gateway.

use std::fs::{self, File};

use causeway_lab::{Client, Dpd, Topology, eventually};

use super::assert_unharmed;
use crate::kernel_state::Snapshot;
use crate::traffic::{self, WEB};

#[test]
fn a_deleted_state_directory_is_made_again_with_all_that_it_held() {
    let net = Topology::new();
    let (_servers, before, mut dpd) = (net.serve_backends(), Snapshot::of(&net.gateway), traffic::gateway(&net));
    let open = || WEB.ports(80).map(|frontend| Client::tcp(&net.lan).open(frontend));
    let (early, dir) = (open(), dpd.state_dir());
    dpd.ctl("drain");
    fs::rename(&dir, dir.with_extension("gone")).and_then(|()| fs::remove_dir_all(dir.with_extension("gone"))).unwrap();
    let names = ["lock", "control.sock", "flows", "services", "drain", "reserved-ports"];
    eventually("every file is back", || names.iter().all(|name| dir.join(name).exists()));
    assert!(dpd.ctl("status")["repairs"].to_string().contains("flows was removed"));

    let late = open();
    dpd.kill();
    dpd.spawn();
    dpd.process().wait_for_log("in step with");
    assert_eq!((&dpd.ctl("status")["flowsRestored"], &dpd.ctl("status")["draining"]), (&4.into(), &true.into()));
    early.into_iter().chain(late).for_each(|mut connection| assert_eq!(connection.ask().server, "a"));
    dpd.stop();
    dpd.cleanup();
    before.assert_unchanged(&net.gateway);
}

#[test]
fn a_truncated_file_is_written_again_or_named_as_dpd_ends() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), traffic::gateway(&net));
    assert_unharmed(&net.gateway, &net.lan);
    let [services, flows] = ["services", "flows"].map(|name| dpd.state_dir().join(name));
    File::create(&services).unwrap();
    eventually("the Services are stored again", || fs::metadata(&services).is_ok_and(|it| it.len() > 0));

    // With the kernel path the records are not in the file.
    if Dpd::has_kernel_path() {
        let mut open = Client::tcp(&net.lan).open(WEB.ports(80)[0]);
        let answer = open.ask();
        File::create(&flows).unwrap();
        dpd.process().wait_for_log("flows was removed or damaged");
        dpd.restart_without_kernel_path();
        assert_eq!(open.ask(), answer);
    }
    File::create(flows).unwrap();
    assert_eq!(dpd.process().wait().code(), Some(1));
    assert!(dpd.log().contains("flows was cut short while in use"));
    dpd.start();
    assert_unharmed(&net.gateway, &net.lan);
}
