//! A checkpoint and its amendments are together all that a restart needs to refuse whom this run refused.

use super::changes::{WITH_API, synced};
use super::*;

const NARROW: &str = "type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]";

fn restarted(changes: &str, saved: &[u8], last_run: &Planner) -> Planner {
    let amendments = last_run.amendments().map(|it| Amendments::decode(&it.encode()).unwrap());
    let mut planner = Planner::restore(&config(changes), Checkpoint::decode(saved).unwrap(), amendments);
    planner.take_changes();
    planner
}

fn saved(planner: &mut Planner) -> Vec<u8> {
    planner.note_saved(planner.revision());
    assert!(planner.amendments().unwrap().is_empty());
    planner.checkpoint().encode()
}

#[test]
fn every_change_but_of_endpoints_outlasts_two_kills() {
    let mut planner = synced(&[service("narrowed", 1, ""), slice("narrowed", &["1"]), service("deleted", 2, "")]);
    let saved = saved(&mut planner);
    planner.take_amended();
    planner.apply(Update::Put(slice("other", &["2"]), None));
    assert!(!planner.take_amended(), "endpoints change too often to wait for a write");

    planner.apply(Update::Put(service("narrowed", 1, NARROW), None));
    planner.apply(Update::Put(service("new", 3, NARROW), None));
    planner.apply(Update::Put(node("n", "a", "192.168.50.9"), None));
    planner.apply(Update::Deleted(Kind::Service, service("deleted", 2, "").name().clone()));
    assert!(planner.take_amended());
    planner.take_changes();
    let again = restarted(WITH_API, &saved, &restarted(WITH_API, &saved, &planner));
    assert_eq!(again.services(), planner.services());
    assert!(again.node_addresses().eq(planner.node_addresses()));
}

#[test]
fn an_amended_service_stays_with_its_manifest_when_that_breaks() {
    let mut planner = planned("", &[service("s", 1, ""), slice("s", &["1"])]);
    let saved = saved(&mut planner);
    planner.apply(file(&[service("s", 1, NARROW), slice("s", &["1"])]));
    planner.take_changes();
    let mut next = restarted("", &saved, &planner);
    next.apply(Update::Manifests(vec![Manifest { path: "/m/a.yaml".into(), objects: None }]));
    assert_eq!((changed(&mut next), next.services()), (String::new(), planner.services()));
}

#[test]
fn a_change_during_a_save_is_still_an_amendment_after_it() {
    let mut planner = synced(&[service("s", 1, "")]);
    let (revision, saved) = (planner.revision(), planner.checkpoint().encode());
    planner.apply(Update::Put(service("s", 1, NARROW), None));
    planner.note_saved(revision);
    assert!(spec(&restarted(WITH_API, &saved, &planner), "s").access.allow.is_some());
}

#[test]
fn with_the_amendments_lost_each_service_is_closed_until_its_source_is_read() {
    let (both, of_api, of_file) = ("kubeconfig: k", [service("api", 1, "")], [service("file", 2, "")]);
    let mut before = Planner::new(&config(both));
    list(&mut before, &Kind::ALL, &of_api);
    before.apply(file(&of_file));
    let mut planner = Planner::restore(&config(both), before.checkpoint(), None);
    let state = |planner: &mut Planner| {
        planner.take_changes();
        (["file", "api"].map(|name| spec(planner, name).access.closed), planner.amendments().is_some())
    };
    assert_eq!(state(&mut planner), ([true, true], false));
    assert_warning(&info(&planner, "api").warnings, "could not be stored");
    planner.apply(file(&of_file));
    assert_eq!(state(&mut planner), ([false, true], false));
    list(&mut planner, &Kind::ALL, &of_api);
    assert_eq!(state(&mut planner), ([false, false], true));
}

#[test]
fn a_cluster_ip_outside_any_range_stays_closed_when_its_deletion_is_only_an_amendment() {
    let mut planner = planned("", &[service("s", 1, "")]);
    let saved = saved(&mut planner);
    planner.apply(file(&[]));
    assert!(restarted("", &saved, &planner).retired().eq([std::net::IpAddr::from([10, 43, 0, 1])]));
}
