//! A manifest that is not whole neither opens nor removes a Service.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixDatagram;

use causeway_lab::{Client, DEADLINE, Dpd, Topology, eventually, plan};

use super::{assert_served, await_status, catch_up, health, serves, service, started, text_of, unstarted};

const NOBODY: u32 = 65534;
const HEAD: &str = "kind: Service\nmetadata: {name: s9}\nstatus: {loadBalancer: {ingress: [{ip: 192.0.2.9}]}}\n\
                    spec:\n  type: LoadBalancer\n  clusterIP: 10.43.0.19\n  ports: [{port: 80}]\n";
const RANGES: &str = "  loadBalancerSourceRanges: [198.51.100.0/24]\n";

#[track_caller]
fn await_complaint(dpd: &Dpd, words: &str) {
    await_status(dpd, words, |status| status["sources"][0]["error"].to_string().contains(words));
    eventually("the log says so too", || dpd.log().contains(words));
}

fn write_head(dpd: &Dpd) -> File {
    let mut writer = File::create(dpd.dir().join("services/new.yaml")).unwrap();
    fchown(&writer, Some(NOBODY), None).unwrap();
    writer.write_all(HEAD.as_bytes()).unwrap();
    writer
}

#[track_caller]
fn assert_read_only_when_closed(net: &Topology, dpd: &Dpd, mut writer: File) {
    catch_up(dpd, 1);
    assert!(!serves(dpd, 9), "half a manifest is in force");
    writer.write_all(RANGES.as_bytes()).unwrap();
    drop(writer);
    eventually("the whole manifest is in force", || serves(dpd, 9));
    let frontend = plan::ingress_ip(9).ports(80)[0];
    Client::tcp(&net.internet).source(plan::STRANGER).assert_silent([frontend]);
    Client::tcp(&net.internet).source(plan::OFFICE).assert_refused(frontend);
}

#[test]
fn a_manifest_in_two_writes_is_read_when_its_writer_closes_it() {
    let net = Topology::new();
    let dpd = started(&net);
    assert_read_only_when_closed(&net, &dpd, write_head(&dpd));
}

#[test]
fn a_writer_is_waited_for_where_the_kernel_grants_no_lease() {
    let net = Topology::new();
    let mut dpd = unstarted(&net);
    dpd.spawn_through(r#"exec setpriv --bounding-set=-lease "$@""#);
    dpd.wait_ready();
    assert_read_only_when_closed(&net, &dpd, write_head(&dpd));
}

#[test]
fn a_writer_that_began_before_the_start_is_waited_for() {
    let net = Topology::new();
    let mut dpd = unstarted(&net);
    dpd.set_manifests(&service(0).objects());
    let writer = write_head(&dpd);
    dpd.start();
    assert_read_only_when_closed(&net, &dpd, writer);
}

#[test]
fn a_slow_generator_removes_no_service() {
    let net = Topology::new();
    let (_servers, mut dpd) = (net.serve_backends(), started(&net));
    let path = dpd.dir().join("services/objects.json");
    for (marker, removes_first, reloads) in [(1, false, false), (2, false, true), (3, true, false)] {
        if removes_first {
            fs::remove_file(&path).unwrap();
        }
        let mut writer = File::create(&path).unwrap();
        // It is valid YAML, and not empty.
        writer.write_all(b"# generated\n").unwrap();
        if reloads {
            dpd.process().signal(libc::SIGHUP);
            dpd.process().wait_for_log("the config is reloaded");
        }
        catch_up(&dpd, marker);
        assert!(serves(&dpd, 0), "round {marker}");
        await_complaint(&dpd, "open for writing");
        assert_served(&net, 0);
        writer.write_all(text_of(&service(0)).as_bytes()).unwrap();
        drop(writer);
        await_status(&dpd, "the file is read", |status| status["sources"][0]["error"].is_null());
    }
}

#[test]
fn an_empty_manifest_is_broken_and_one_with_a_comment_is_not() {
    let net = Topology::new();
    let (_servers, dpd) = (net.serve_backends(), started(&net));
    for (marker, text) in [(1, ""), (2, "\n")] {
        dpd.write("services/objects.json", text);
        catch_up(&dpd, marker);
        assert!(serves(&dpd, 0), "{text:?}");
        await_complaint(&dpd, "the file is empty");
        assert_served(&net, 0);
    }
    dpd.write("services/objects.json", "# none\n");
    eventually("the Service is gone", || !serves(&dpd, 0));
}

#[test]
fn a_first_start_with_nothing_readable_is_not_ready_and_still_starts() {
    for is_missing in [false, true] {
        let net = Topology::new();
        let (_servers, mut dpd) = (net.serve_backends(), unstarted(&net));
        let (folder, text) = (dpd.dir().join("services"), text_of(&service(0)));
        if is_missing {
            fs::remove_dir(&folder).unwrap();
        } else {
            dpd.write("services/m.json", &text[..text.len() / 2]);
        }
        let supervisor = UnixDatagram::bind(dpd.dir().join("notify")).unwrap();
        supervisor.set_read_timeout(Some(DEADLINE)).unwrap();
        dpd.spawn_through(r#"NOTIFY_SOCKET=$PWD/notify exec "$@""#);
        eventually("the supervisor hears of the start", || {
            let mut message = [0; 64];
            supervisor.recv(&mut message).unwrap();
            message.starts_with(b"READY=1")
        });
        drop(supervisor);
        assert_eq!(["/livez", "/readyz", "/healthz"].map(|path| health(&net, path)), [200, 503, 503]);

        fs::create_dir_all(&folder).unwrap();
        dpd.write("services/m.json", &text);
        dpd.wait_ready();
        assert_served(&net, 0);
    }
}
