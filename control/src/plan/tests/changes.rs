//! Listing, relisting, restarting, and planning only what has changed.

use std::collections::BTreeMap;

use super::*;

pub(super) const WITH_API: &str = "kubeconfig: k\nmanifests: []";

pub(super) fn synced(objects: &[Object]) -> Planner {
    let mut planner = Planner::new(&config(WITH_API));
    list(&mut planner, &Kind::ALL, objects);
    planner.take_changes();
    planner
}

#[test]
fn nothing_of_the_api_counts_until_every_kind_is_listed() {
    let mut planner = Planner::new(&config("kubeconfig: k"));
    list(&mut planner, &[Kind::Service, Kind::Node], &[service("a", 1, ""), service("gone", 2, "")]);
    planner.apply(Update::Put(service("b", 3, ""), None));
    planner.apply(Update::Deleted(Kind::Service, service("gone", 2, "").name().clone()));
    planner.apply(Update::Unavailable(Kind::ServiceCidr));
    planner.apply(file(&[service("file", 4, "")]));
    assert_eq!((changed(&mut planner), planner.is_synced()), ("file".into(), false));

    list(&mut planner, &[Kind::Slice], &[slice("a", &["1"])]);
    assert_eq!((changed(&mut planner), planner.is_synced()), ("a b".into(), true));
    assert_eq!(backends(&planner, "a"), "1c");
}

#[test]
fn a_relist_removes_as_well_as_adds_and_reports_only_that() {
    let mut planner = synced(&[service("a", 1, ""), service("b", 2, ""), service("c", 3, ""), slice("a", &["1"])]);
    let relisted = [service("a", 1, ""), service("b", 2, ""), slice_with("new", "a", "{port: 1}", &["2"])];
    list(&mut planner, &Kind::ALL, &relisted);
    assert_eq!(changed(&mut planner), "a -c");
    assert_eq!(backends(&planner, "a"), "2c");

    let revision = planner.revision();
    list(&mut planner, &Kind::ALL, &relisted);
    assert_eq!((changed(&mut planner), planner.revision()), (String::new(), revision));
}

#[test]
fn a_manifest_overrides_the_api_and_a_broken_one_stands() {
    let mut planner = synced(&[service("a", 1, "")]);
    planner.apply(file(&[service("a", 2, ""), service("a", 3, "")]));
    planner.apply(Update::Put(service("a", 4, ""), None));
    for broken in ["/m/a.yaml", "/m"] {
        planner.apply(Update::Manifests(vec![Manifest { path: broken.into(), objects: None }]));
        planner.take_changes();
        assert_eq!(frontends(&planner, "a"), "10.43.0.3:80!");
        assert_warning(&info(&planner, "a").warnings, "the manifests hold Service \"a\" twice");
    }
    planner.apply(Update::Manifests(vec![]));
    planner.take_changes();
    assert_eq!(frontends(&planner, "a"), "10.43.0.4:80!");
}

#[test]
fn a_warning_is_given_once_and_only_the_apis_services_get_events() {
    let bad = |name, n| service_with(name, n, "uid: u1, annotations: {causeway/forwarding: x}", "", "");
    let mut planner = synced(&[bad("a", 1)]);
    let uids = |planner: &mut Planner| planner.take_warnings().into_iter().map(|w| w.uid).collect::<Vec<_>>();
    assert_eq!(uids(&mut planner), [Some("u1".into())]);
    planner.apply(Update::Put(slice("a", &["1"]), None));
    planner.apply(file(&[bad("b", 2)]));
    assert_eq!(changed(&mut planner), "a b");
    assert_eq!(uids(&mut planner), [None]);
}

#[test]
fn a_restored_planner_serves_at_once_and_is_pruned_only_by_a_full_list() {
    let second = slice_with("a-2", "a", "{port: 8080}", &["2"]);
    let mut objects =
        vec![service("a", 1, ""), slice("a", &["1"]), second, service_cidr("10.43.0.0/16"), service("b", 2, "")];
    let before = synced(&objects);
    let encoded = before.checkpoint().encode();
    let mut planner =
        Planner::restore(&config(WITH_API), Checkpoint::decode(&encoded).unwrap(), Some(Amendments::default()));
    assert_eq!((changed(&mut planner), planner.is_synced()), ("a b".into(), false));
    assert_eq!(planner.services(), before.services());

    objects.pop();
    list(&mut planner, &[Kind::Service, Kind::Node], &objects);
    planner.apply(Update::Unavailable(Kind::ServiceCidr));
    assert_eq!(changed(&mut planner), "");
    list(&mut planner, &[Kind::Slice], &objects);
    assert_eq!((changed(&mut planner), planner.is_synced()), ("-b".into(), true));
    assert_eq!(planner.service_cidrs(), before.service_cidrs());

    assert_eq!(
        changed(&mut Planner::restore(&config(""), Checkpoint::decode(&encoded).unwrap(), Some(Amendments::default()))),
        "",
        "the API is no longer a source"
    );
}

#[test]
fn the_restricted_part_of_a_checkpoint_holds_the_services_that_can_refuse_an_open_flow() {
    let mut all = synced(&[
        service("plain", 1, ""),
        service("ranges", 2, "type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]"),
        service_with("zoned", 3, "annotations: {causeway/zones: vpn}", "", ""),
        service("node-port", 4, "type: NodePort, ports: [{port: 80, nodePort: 30080}]"),
        slice("ranges", &["1"]),
        node("other", "a", "192.168.50.9"),
    ]);
    all.take_changes();
    let mut restricted = Planner::restore(
        &config(WITH_API),
        Checkpoint::decode_restricted(&all.checkpoint().encode()).unwrap(),
        Some(Amendments::default()),
    );
    assert_eq!(changed(&mut restricted), "node-port ranges zoned");
    assert!(["ranges", "zoned"].iter().all(|name| spec(&restricted, name).access == spec(&all, name).access));
    assert!(
        restricted.node_addresses().eq(all.node_addresses())
            && spec(&restricted, "ranges").ports[0].backends.is_empty()
    );
}

#[test]
fn a_damaged_checkpoint_is_never_trusted() {
    let encoded = synced(&[service("a", 1, ""), slice("a", &["1"])]).checkpoint().encode();
    for at in 0..encoded.len() {
        let mut damaged = encoded.clone();
        damaged[at] ^= 4;
        let error = Checkpoint::decode(&damaged).err();
        match at {
            0..8 => assert_eq!(error, Some(CheckpointError::Foreign)),
            8..12 => assert!(matches!(error, Some(CheckpointError::Version(_)))),
            _ => assert_eq!(error, Some(CheckpointError::Corrupt)),
        }
        assert_eq!(Checkpoint::decode(&encoded[..at]).err(), Some(CheckpointError::Corrupt));
    }
}

/// If this fails, the stored form has changed: give it a new version, and put the new checksum here.
#[test]
fn the_stored_form_changes_only_with_its_version() {
    let fields = "externalIPs: [192.0.2.1], loadBalancerSourceRanges: [a], sessionAffinity: ClientIP, internalTrafficPolicy: Local";
    let service =
        service_with("a", 1, "uid: u, annotations: {causeway/zones: z}", fields, "{ip: 192.0.2.2}, {hostname: h}");
    let objects =
        [service, slice("a", &["1 local draining zone=a"]), node("n", "a", "::9"), service_cidr("10.43.0.0/16")];
    let encoded = planned("", &objects).checkpoint().encode();
    assert_eq!((&encoded[..12], crc32c::crc32c(&encoded)), (b"CWAYSVCS\x03\0\0\0".as_slice(), 1_966_818_377));
}

/// Few names and addresses, so that objects keep getting in each other's way.
fn random_object(random: &mut fastrand::Rng) -> Object {
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let addresses = ["192.0.2.1", "192.0.2.2", "192.168.50.1", "10.43.0.1", "10.42.0.1"];
    let owners = ["a", "b", "c", "kubernetes"];
    match pick(&["service", "service", "service", "slice", "slice", "node", "cidr"]) {
        "service" => {
            let (age, annotation) =
                (pick(&["2020", "2021"]), pick(&["", "causeway/forwarding: dsr", "causeway/zones: dc"]));
            let metadata = format!("creationTimestamp: '{age}-01-01T00:00:00Z', annotations: {{{annotation}}}");
            let spec = format!(
                "clusterIP: {}, ports: [{{port: {}, nodePort: {}}}], externalIPs: [{}]",
                pick(&["10.43.0.1", "10.43.0.2", "10.43.0.3", "192.168.50.1", "None"]),
                pick(&["80", "81"]),
                pick(&["0", "80", "81"]),
                pick(&addresses),
            );
            service_with(pick(&owners), 0, &metadata, &spec, &format!("{{ip: {}}}", pick(&addresses)))
        }
        "slice" => {
            let endpoint = format!("{} {} {}", pick(&addresses), pick(&["local", "on=n"]), pick(&["zone=a", "zone=b"]));
            slice_with(pick(&["x", "y", "z"]), pick(&owners), "{port: 80}", &[&endpoint, "9 zone=b"])
        }
        "node" => node(pick(&["gw", "n"]), pick(&["a", "b"]), pick(&addresses)),
        _ => service_cidr(pick(&["10.43.0.0/16", "192.0.2.2/32"])),
    }
}

#[test]
fn planning_by_changes_equals_planning_afresh() {
    let configs = ["", "nodePorts: {addresses: []}", "zones: {dc: {sources: []}}\noffline: {}"];
    let configs = configs.map(|changes| config(&format!("kubeconfig: k\n{changes}")));
    let host = |config: &Config| HostFacts::new(config, &offline_network(config).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let objects: Vec<_> = (0..300).map(|_| random_object(&mut random)).collect();
    let (mut config, mut facts) = (&configs[0], host(&configs[0]));
    let mut planner = Planner::new(config);
    planner.set_host(facts.clone());
    list(&mut planner, &Kind::ALL, &[]);
    let mut tables = BTreeMap::new();

    for step in 0..5000 {
        let object = objects[random.usize(..objects.len())].clone();
        match random.u8(..20) {
            0 => config = &configs[random.usize(..configs.len())],
            1 => facts = host(&configs[random.usize(..configs.len())]),
            2 => planner.apply(file(&[object])),
            3..7 => planner.apply(Update::Deleted(object.kind(), object.name().clone())),
            _ => planner.apply(Update::Put(object, None)),
        }
        planner.set_config(config);
        planner.set_host(facts.clone());
        if random.u8(..4) == 0 {
            continue;
        }
        for (name, spec) in planner.take_changes() {
            let old = if let Some(spec) = spec.clone() { tables.insert(name, spec) } else { tables.remove(&name) };
            assert_ne!(old, spec, "step {step} reported no change");
        }
        let mut fresh = Planner::restore(
            config,
            Checkpoint::decode(&planner.checkpoint().encode()).unwrap(),
            Some(Amendments::default()),
        );
        fresh.set_host(facts.clone());
        let expected: BTreeMap<_, _> =
            fresh.take_changes().into_iter().map(|(name, spec)| (name, spec.unwrap())).collect();
        assert_eq!(tables, expected, "step {step}");
        assert_eq!(planner.services(), fresh.services(), "step {step}");

        let mut taken = ahash::AHashSet::new();
        let mut frontends = tables.values().flat_map(|spec| &spec.ports).flat_map(|port| &port.frontends);
        assert!(frontends.all(|frontend| taken.insert(frontend.address)), "step {step} shares a frontend");
    }
}

#[test]
fn a_change_replans_only_what_it_concerns() {
    let services = (1..=50).flat_map(|n| [service(&format!("s{n}"), n, ""), slice(&format!("s{n}"), &["1"])]);
    let mut planner = synced(&services.collect::<Vec<_>>());
    for (object, stale) in [
        (slice("s7", &["1", "2"]), 1),
        (service("s7", 7, "externalIPs: [192.0.2.1]"), 1),
        (node("n", "a", "192.168.50.9"), 0),
        (service_cidr("10.43.0.0/16"), 1),
        (node("gw", "a", "192.168.50.1"), 50),
    ] {
        planner.apply(Update::Put(object, None));
        assert_eq!(planner.stale_count(), stale);
        planner.take_changes();
    }
}

#[test]
fn the_node_is_leaving_when_deleted_or_tainted() {
    for (name, metadata, taint, leaving) in [
        ("gw", "", "other", false),
        ("gw", "deletionTimestamp: '2024-01-01T00:00:00Z'", "other", true),
        ("gw", "", "ToBeDeletedByClusterAutoscaler", true),
        ("n", "", "ToBeDeletedByClusterAutoscaler", false),
    ] {
        let node = object(&format!(
            "{{kind: Node, metadata: {{name: {name}, {metadata}}}, spec: {{taints: [{{key: {taint}}}]}}}}"
        ));
        assert_eq!(synced(&[node]).node_is_leaving(), leaving, "{name} {metadata} {taint}");
    }
}
