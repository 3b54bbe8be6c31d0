//! Lists and watches, as dialogues with a server that misbehaves.

use std::time::{Duration, Instant};

use causeway_control::cluster::check_access;
use serde_json::{Value, json};

use crate::gateway::{Gateway, Runtime, config};
use crate::scripted::Scripted;

fn service(name: char, version: &str) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "default", "resourceVersion": version},
        "spec": {"clusterIP": format!("10.43.0.{}", name as u8), "ports": [{"port": 80}]},
    })
}

/// A gateway that has listed Service "a" at version 5.
fn listed() -> (Scripted, Gateway) {
    let server = Scripted::start("services");
    let mut gateway = server.gateway();
    server.list().page(&[service('a', "2")], "5", "");
    gateway.until_serving("a");
    (server, gateway)
}

#[test]
fn a_list_counts_only_with_its_last_page_and_restarts_when_it_expires() {
    let server = Scripted::start("services");
    let mut gateway = server.gateway();
    server.list().page(&[service('x', "1")], "4", "a+b/c=");
    let second = server.list();
    assert!(second.target.contains("&continue=a%2Bb%2Fc%3D"), "{}", second.target);
    second.refuse(410, "");

    let first = server.list();
    assert!(!first.target.contains("continue"));
    first.page(&[service('a', "1")], "5", "more");
    let last = server.list();
    gateway.catch_up();
    assert_eq!((gateway.served(), gateway.planner.is_synced()), (String::new(), false));
    last.page(&[service('b', "2")], "5", "");
    gateway.until_serving("a b");
    assert_eq!(gateway.api_status().addresses, [server.address]);
}

#[test]
fn a_watch_takes_up_after_its_last_event_or_bookmark() {
    let (server, mut gateway) = listed();
    let mut watch = server.watch_from("5").accept();
    let line = json!({"type": "ADDED", "object": service('b', "6")}).to_string();
    watch.write(&line[..20]);
    gateway.until("it is connected", |g| g.api_status().connected);
    watch.write(&format!("{}\n", &line[20..]));
    watch.event("DELETED", &service('a', "7"));
    gateway.until_serving("b");
    drop(watch);

    server.watch_from("7").accept().event("BOOKMARK", &json!({"metadata": {"resourceVersion": "90"}}));
    server.watch_from("90");
}

#[test]
fn an_expired_watch_leads_to_a_relist_that_prunes() {
    let (server, mut gateway) = listed();
    server.watch_from("5").accept().event("ERROR", &json!({"kind": "Status", "code": 410}));
    server.list().page(&[service('b', "8")], "9", "");
    gateway.until_serving("b");
    server.watch_from("9").refuse(410, "");
    server.list().page(&[], "12", "");
    gateway.until_serving("");
}

#[test]
fn a_refusal_is_reported_and_retried_while_the_last_objects_stay() {
    let (server, mut gateway) = listed();
    server.watch_from("5").refuse(403, "");
    server.list().refuse(403, "");
    let list = server.list();
    gateway.until_error("answered 403: not\\nnow; grant this");
    assert_eq!((gateway.served(), gateway.api_status().connected), ("a".into(), false));

    list.accept().write("<html>a proxy's page</html>");
    let list = server.list();
    gateway.until_error("cannot be understood");
    assert_eq!(gateway.served(), "a");

    list.page(&[service('b', "8")], "9", "");
    let _watch = server.watch_from("9").accept();
    gateway.until_serving("b");
    gateway.until("it has recovered", |g| g.api_status().connected && g.api_status().last_error.is_none());
}

#[test]
fn too_many_requests_waits_as_asked_and_keeps_its_place() {
    let (server, _gateway) = listed();
    let watch = server.watch_from("5");
    let refused = Instant::now();
    watch.refuse(429, "Retry-After: 2\r\n");
    server.watch_from("5");
    assert!(refused.elapsed() >= Duration::from_secs(2));
}

#[test]
fn an_error_within_a_watch_waits_as_its_status_asks() {
    let (server, _gateway) = listed();
    let mut watch = server.watch_from("5").accept();
    let refused = Instant::now();
    watch.event("ERROR", &json!({"kind": "Status", "code": 429, "details": {"retryAfterSeconds": 2}}));
    server.watch_from("5");
    assert!(refused.elapsed() >= Duration::from_secs(2));
}

#[test]
fn a_dead_connection_is_given_up_and_a_server_that_never_ends_a_watch_costs_one_list() {
    let (server, mut gateway) = listed();
    let _silent = server.watch_from("5").accept();
    let list = server.list();
    gateway.until_error("no answer for");
    list.page(&[service('b', "8")], "9", "");
    gateway.until_serving("b");
    let _quiet = server.watch_from("9").accept();
    server.watch_from("9");
}

#[test]
fn a_rotated_token_is_used_as_soon_as_the_old_one_fails() {
    let (server, mut gateway) = listed();
    let watch = server.watch_from("5");
    assert_eq!(watch.token, "first");
    server.set_token("second");
    watch.refuse(401, "");
    let list = server.list();
    assert_eq!(list.token, "second");
    list.page(&[service('b', "8")], "9", "");
    gateway.until_serving("b");
}

#[test]
fn a_service_that_cannot_be_decoded_closes_and_stops_only_itself() {
    let with = |name, version, field: &str, value: Value| {
        let mut service = service(name, version);
        service["spec"][field] = value;
        service
    };
    let server = Scripted::start("services");
    let mut gateway = server.gateway();
    let partly = with('b', "2", "ports", json!([{"port": "eighty"}, {"port": 81}]));
    let mut deep = service('c', "3");
    deep["metadata"]["managedFields"] = (0..200).fold(json!({}), |inner, _| json!({"f:a": inner}));
    server.list().page(&[service('a', "1"), partly, json!(7), deep], "5", "");
    gateway.until_serving("a b c");
    let mut watch = server.watch_from("5").accept();
    watch.event("MODIFIED", &with('a', "6", "ports", json!({"of": "the future"})));
    watch.event("ADDED", &with('d', "7", "loadBalancerSourceRanges", json!("10.0.0.0/8")));
    watch.event("ADDED", &service('e', "8"));
    gateway.until_serving("a b c d e");
    let closed = |gateway: &Gateway| {
        let specs = gateway.planner.services().into_iter().flat_map(|service| service.spec);
        let closed = specs.filter(|spec| spec.access.closed);
        closed.map(|spec| spec.ports[0].frontends[0].address.to_string()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(closed(&gateway), "10.43.0.97:80 10.43.0.98:81 10.43.0.100:80");
    let warnings = gateway.planner.take_warnings();
    assert_eq!(warnings.iter().filter(|warning| warning.message.contains("cannot be decoded")).count(), 3);

    watch.event("MODIFIED", &service('d', "9"));
    watch.event("DELETED", &with('b', "10", "type", json!(7)));
    gateway.until("one is mended and one gone", |g| closed(g) == "10.43.0.97:80");

    // An event that names no object may have been about any of them.
    watch.write("{\"type\": \"MODIFIED\", \"object\": {\"metadata\": \n");
    watch.event("ADDED", &service('f', "12"));
    server.list().page(&[with('a', "6", "clusterIP", json!([]))], "12", "");
    gateway.until_serving("a");
    assert_eq!(closed(&gateway), "10.43.0.97:80");
}

#[test]
fn a_watch_that_breaks_off_is_followed_by_a_list() {
    let (server, mut gateway) = listed();
    server.watch_from("5").accept_chunked();
    server.list().page(&[service('b', "1")], "2", "");
    gateway.until_serving("b");
    server.watch_from("2").accept().event("ERROR", &json!({"kind": "Status", "code": 500}));
    server.list();
}

#[test]
fn watches_that_end_at_once_are_spaced_out() {
    let (server, _gateway) = listed();
    let start = Instant::now();
    (0..6).for_each(|_| drop(server.watch_from("5").accept()));
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_proxy_that_cuts_quiet_watches_costs_one_list() {
    let (server, _gateway) = listed();
    let cut_when_quiet = || {
        let _watch = server.watch_from("5").accept_chunked();
        std::thread::sleep(Duration::from_secs(3));
    };
    cut_when_quiet();
    server.list().page(&[service('a', "2")], "5", "");
    cut_when_quiet();
    cut_when_quiet();

    // Once a watch has ended as it should, a cut means trouble again.
    drop(server.watch_from("5").accept());
    cut_when_quiet();
    server.list();
}

#[test]
fn the_servers_address_is_known_without_an_answer_or_credentials() {
    let server = Scripted::start("services");
    server.remove_token();
    let mut gateway = server.gateway();
    gateway.until("it has failed", |g| g.api_status().last_error.is_some());
    gateway.until("the address is known", |g| g.api_status().addresses == [server.address]);
}

#[test]
fn service_cidrs_are_optional_and_may_be_beta() {
    let cidr = json!({"metadata": {"name": "kubernetes"}, "spec": {"cidrs": ["10.43.0.0/16"]}});
    for (refusals, ranges) in [(&[404, 404][..], 0), (&[403], 0), (&[404], 1)] {
        let server = Scripted::start("servicecidrs");
        let mut gateway = server.gateway();
        refusals.iter().for_each(|&code| server.list().refuse(code, ""));
        if ranges == 1 {
            let beta = server.list();
            assert!(beta.target.contains("/v1beta1/"));
            beta.page(std::slice::from_ref(&cidr), "1", "");
        }
        let _watch = (ranges == 1).then(|| server.watch_from("1").accept());
        gateway.until("it is synced", |g| g.planner.is_synced() && g.api_status().connected);
        assert_eq!(gateway.planner.service_cidrs().len(), ranges);
    }
}

#[test]
fn a_bad_kubeconfig_is_one_line_that_shows_no_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "users:\n- name: u\n  user: {token: hunter2}\n  : [\n").unwrap();
    let keys = format!("kubeconfig: {:?}", file.path());
    let error = check_access(&config(&keys).api).unwrap_err().to_string();
    assert!(error.starts_with("kubeconfig /") && !error.contains("hunter2") && !error.contains('\n'), "{error}");
    Gateway::start(Runtime::start(), &keys).until_error(&error);
}

#[test]
fn a_proxys_404_deletes_no_node() {
    let server = Scripted::start("nodes");
    let mut gateway = server.gateway();
    let node =
        json!({"metadata": {"name": "n"}, "status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.9"}]}});
    server.list().page(&[node], "1", "");
    gateway.until("it is synced", |g| g.planner.is_synced());
    server.watch_from("1").refuse(404, "");
    // It lists again only after it has told the planner.
    drop(server.list());
    gateway.catch_up();
    assert_eq!(gateway.planner.node_addresses().count(), 1);
}
