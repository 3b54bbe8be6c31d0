//! Which endpoints become backends.

use super::*;

#[test]
fn the_sets_follow_readiness_locality_and_hints() {
    let cases: &[(&str, &[&str], &str)] = &[
        ("ready ones, sorted", &["2", "1 local", "3 unready"], "1cl 2c"),
        ("a draining one keeps only its flows", &["1 draining", "2"], "1 2c"),
        ("draining ones are the last resort", &["1 draining", "2 unready", "3 serving"], "1c 3"),
        ("the local set falls back by itself", &["1 local draining", "2"], "1l 2c"),
        ("but not while a local one is ready", &["1 local draining", "2 local"], "1 2cl"),
        ("the local duplicate wins", &["1 on=other", "1 local"], "1cl"),
        ("even when it is unready", &["1 local unready", "1 on=other"], ""),
        ("else the ready one", &["1 unready", "1"], "1c"),
        ("zone hints narrow", &["1 zone=a", "2 zone=b local"], "1c 2l"),
        ("unless one has none", &["1 zone=a", "2 zone=b", "3"], "1c 2c 3c"),
        ("an unready one needs none", &["1 zone=a", "2 zone=b", "3 draining"], "1c 2 3"),
        ("or none names our zone", &["1 zone=b", "2 zone=c", "3 zone=a unready"], "1c 2c"),
        ("node hints come first", &["1 zone=a node=x", "2 zone=b node=gw"], "1 2c"),
        ("and give way to zones", &["1 zone=a node=x", "2 zone=b node=y"], "1c 2"),
        ("or when one has none", &["1 zone=a", "2 zone=b node=gw"], "1c 2"),
        ("the last resort ignores hints", &["1 zone=a draining", "2 zone=b draining"], "1c 2c"),
    ];
    for (why, endpoints, expected) in cases {
        let planner = planned("", &[service("s", 1, ""), slice("s", endpoints), node("gw", "a", "192.168.50.1")]);
        assert_eq!(backends(&planner, "s"), *expected, "{why}");
    }
}

#[test]
fn slices_merge_by_port_name_protocol_and_family() {
    let ports = "ports: [{name: dns, port: 53, targetPort: 1}, {name: dns, port: 53, protocol: UDP}]";
    let planner = planned(
        "",
        &[
            service("s", 1, &format!("clusterIPs: [10.43.0.1, 'fd00:43::1'], {ports}")),
            slice_with("a", "s", "{name: dns, port: 5353}, {name: other, port: 9}", &["1"]),
            slice_with("b", "s", "{name: dns, port: 5454}, {name: dns, port: 54, protocol: UDP}", &["1"]),
            slice_with("c", "s", "{name: dns, port: 55, protocol: UDP}", &["fd00:42::1"]),
            slice_with("d, namespace: elsewhere", "s", "{name: dns, port: 1}", &["9"]),
        ],
    );
    let spec = spec(&planner, "s");
    let addresses =
        spec.ports.iter().map(|port| port.backends.iter().map(|backend| backend.address).collect::<Vec<_>>());
    let expected = "[[10.42.0.1:5353, 10.42.0.1:5454], [10.42.0.1:54], [], [[fd00:42::1]:55]]";
    assert_eq!(format!("{:?}", addresses.collect::<Vec<_>>()), expected);
}

#[test]
fn a_slice_that_cannot_serve_says_why() {
    for (slice, expected, warning) in [
        (slice_with("a", "s", "{name: http, port: 1}", &["1"]), "", "none of its ports has the name"),
        (slice("s", &["1", "10.42.0.256"]), "1c", "endpoint \"10.42.0.256\" is not a unicast address"),
    ] {
        let planner = planned("", &[service("s", 1, ""), slice]);
        assert_eq!(backends(&planner, "s"), expected);
        assert_warning(&info(&planner, "s").warnings, warning);
    }
}

#[test]
fn the_health_check_counts_distinct_ready_local_addresses() {
    let local = "type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 31000";
    let endpoints = ["1 local", "2 local", "3 local draining", "4"];
    let objects = [service("s", 1, local), slice("s", &endpoints), slice_with("b", "s", "{port: 9}", &["1 local"])];
    let mut planner = planned("", &objects);
    let mut checks = |objects: &[Object]| {
        planner.apply(file(objects));
        planner.take_changes();
        planner
            .take_health_checks()
            .map(|all| all.iter().map(|(&port, c)| (port, c.local_endpoints)).collect::<Vec<_>>())
    };
    assert_eq!(checks(&objects), Some(vec![(31000, 2)]));
    assert_eq!(checks(&objects[..2]), None);
    assert_eq!(checks(&objects[..1]), Some(vec![(31000, 0)]));
    assert_eq!(checks(&[]), Some(vec![]));
}

#[test]
fn direct_return_follows_the_backends_nodes() {
    let dsr = service_with("s", 1, "annotations: {causeway/forwarding: dsr}", "", "");
    let mut objects = vec![dsr, slice("s", &["1 on=n1", "2 on=n2"]), node("n1", "a", "192.168.50.11")];
    let mut planner = planned("", &objects);
    let nodes = |p: &Planner| {
        format!("{:?}", spec(p, "s").ports[0].backends.iter().map(|b| b.node_address).collect::<Vec<_>>())
    };
    assert_eq!(nodes(&planner), "[Some(192.168.50.11), None]");
    objects.push(node("n2", "a", "192.168.50.12"));
    planner.apply(file(&objects));
    assert_eq!(changed(&mut planner), "s");
    assert_eq!(nodes(&planner), "[Some(192.168.50.11), Some(192.168.50.12)]");
}

#[test]
fn a_failing_backend_leaves_unless_all_fail() {
    let probed = service_with("s", 1, "annotations: {causeway/health-check: 'http:/readyz'}", "", "");
    let mut planner = planned("", &[probed, slice("s", &["1", "2"]), service("t", 2, ""), slice("t", &["1"])]);
    let mut probes = planner.take_probes().unwrap();
    probes.sort();
    assert_eq!(
        probes[0],
        Probe { address: "10.42.0.1:8080".parse().unwrap(), kind: ProbeKind::Http("/readyz".into()) }
    );
    for (probe, passes, expected, warning) in
        [(0, false, "2c", ""), (1, false, "1c 2c", "all are used"), (0, true, "1c", "")]
    {
        planner.set_probe(&probes[probe], (!passes).then(|| "refused".into()));
        assert_eq!(changed(&mut planner), "s");
        assert_eq!(backends(&planner, "s"), expected);
        assert_warning(&info(&planner, "s").warnings, warning);
        assert_eq!(planner.take_probes(), None);
    }
    assert_eq!(info(&planner, "s").probes, [(probes[0].clone(), None), (probes[1].clone(), Some("refused".into()))]);
    assert_eq!(info(&planner, "s").left_out, [(0, probes[1].address)]);

    let mut restored = Planner::restore(
        &config(""),
        Checkpoint::decode(&planner.checkpoint().encode()).unwrap(),
        Some(Amendments::default()),
    );
    restored.take_changes();
    assert_eq!(backends(&restored, "s"), "1c");

    planner.apply(file(&[]));
    planner.take_changes();
    assert_eq!(planner.take_probes(), Some(vec![]));
}
