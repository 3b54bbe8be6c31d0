//! Source ranges and annotations.

use causeway_dataplane::spec::{AccessSpec, Forwarding};

use super::*;
use crate::cluster::annotations;

const BETA: &str = "service.beta.kubernetes.io";

fn annotated(changes: &str, annotations: &str, spec: &str) -> (Arc<ServiceSpec>, Vec<String>) {
    let service = service_with("s", 1, &format!("annotations: {{{annotations}}}"), spec, "{ip: 192.0.2.1}");
    let info = info(&planned(changes, &[service]), "s");
    (info.spec.unwrap(), info.warnings)
}

#[test]
fn source_ranges_fail_closed() {
    for (field, annotation, allowed, warning) in [
        ("", "", "None", ""),
        ("' 10.1.2.3/8 ', '2001:db8::1/32'", "", "Some([10.0.0.0/8, 2001:db8::/32])", ""),
        ("010.001.0.0/16, '::ffff:9.0.0.0/104'", "", "Some([9.0.0.0/8, 10.1.0.0/16])", ""),
        ("", " 10.0.0.0/8 , 11.0.0.0/8,", "Some([10.0.0.0/8, 11.0.0.0/8])", ""),
        ("", "10.0.0.0/8 11.0.0.0/8", "Some([10.0.0.0/8, 11.0.0.0/8])", ""),
        ("12.0.0.0/8", "10.0.0.0/8", "Some([12.0.0.0/8])", ""),
        ("10.0.0.0/8, 10.0.0.0/33", "", "Some([10.0.0.0/8])", "invalid source ranges admit nobody (\"10.0.0.0/33\")"),
        ("everybody", "10.0.0.0/8", "Some([])", "no source range is valid"),
        ("''", "", "Some([])", "no source range is valid"),
        ("", ",", "Some([])", "no source range is valid"),
        ("'::/0'", "", "Some([::/0])", "no IPv4 range, so IPv4 is closed"),
    ] {
        let annotation = format!("{BETA}/load-balancer-source-ranges: '{annotation}'");
        let (spec, warnings) = annotated("", &annotation, &format!("loadBalancerSourceRanges: [{field}]"));
        assert_eq!(format!("{:?}", spec.access.allow), allowed, "{field} {annotation}");
        assert_warning(&warnings, warning);
    }
}

#[test]
fn annotations_set_access_or_close_the_service() {
    let open = AccessSpec::default;
    let internal = || AccessSpec { internal_only: true, ..open() };
    let closed = || AccessSpec { closed: true, ..open() };
    let zones = |names: &[&str]| Some(names.iter().map(|name| name.to_string()).collect());
    let deny = vec!["10.0.0.0/8".parse().unwrap(), "2001:db8::1/128".parse().unwrap()];
    let cases: &[(&str, AccessSpec, &str)] = &[
        ("causeway/scheme: ' internal '", internal(), ""),
        ("causeway/scheme: internet-facing", open(), ""),
        ("causeway/scheme: private", closed(), "holds \"private\", so the Service admits nobody"),
        ("causeway/scheme: ''", closed(), "admits nobody"),
        ("BETA/aws-load-balancer-scheme: internal", internal(), ""),
        ("BETA/aws-load-balancer-internal: 0.0.0.0/0", internal(), ""),
        ("BETA/aws-load-balancer-internal: 'false'", open(), ""),
        ("networking.gke.io/load-balancer-type: Internal", internal(), ""),
        ("cloud.google.com/load-balancer-type: internal", internal(), ""),
        ("BETA/azure-load-balancer-internal: true", internal(), ""),
        ("BETA/azure-load-balancer-internal: maybe", closed(), "admits nobody"),
        ("BETA/openstack-internal-load-balancer: 'true'", internal(), ""),
        ("BETA/aws-load-balancer-scheme: internal, causeway/scheme: internet-facing", internal(), "says otherwise"),
        ("causeway/zones: ' vpn , office'", AccessSpec { zones: zones(&["vpn", "office"]), ..open() }, ""),
        (
            "causeway/zones: 'vpn,dc'",
            AccessSpec { zones: zones(&["vpn", "dc"]), ..open() },
            "zone \"dc\" admits nobody",
        ),
        ("causeway/zones: ''", AccessSpec { zones: zones(&[]), ..closed() }, "admits nobody"),
        ("causeway/deny-source-ranges: '10.1.0.0/8, 2001:db8::1'", AccessSpec { deny, ..open() }, ""),
        ("causeway/deny-source-ranges: ''", open(), ""),
        ("causeway/deny-source-ranges: 10.0.0/8", closed(), "holds \"10.0.0/8\""),
        ("causeway/forwarding: masquerade", open(), "is ignored"),
        ("causeway/health-check: \"http:/a\\r\\nX: y\"", open(), "is ignored"),
        ("causeway/health-check: 'http://a/b'", open(), "is ignored"),
        ("causeway/zones: \"vpn\\n office\"", AccessSpec { zones: zones(&["vpn", "office"]), ..open() }, ""),
        ("causeway/zone: vpn", closed(), "admits nobody; did you mean `causeway/zones`?"),
        ("causeway/forwardin: nat", closed(), "did you mean `causeway/forwarding`?"),
        ("causeway/internal: 'true'", closed(), "admits nobody; ours are"),
        ("causeway/refused: my own words", closed(), "annotation \"causeway/refused\" is unknown"),
        ("causeway.io/zones: vpn", closed(), "did you mean `causeway/zones`?"),
        ("causeway.io/allow: vpn", closed(), "admits nobody"),
        ("gateway.causeway.dev/Scheme: internal", closed(), "did you mean `causeway/scheme`?"),
        ("Causeway/zones: vpn", closed(), "admits nobody"),
        ("causway/deny_source_ranges: 10.0.0.0/8", closed(), "did you mean `causeway/deny-source-ranges`?"),
        ("causeway-zones: vpn", closed(), "admits nobody"),
        ("\"\\u200bcauseway/zones\": vpn", closed(), "admits nobody"),
        ("causeway.io/forwarding: nat", open(), "is ignored; did you mean `causeway/forwarding`?"),
        ("BETA/aws-load-balancer-schema: internal", closed(), "aws-load-balancer-scheme`?"),
        ("BETA/aws-loadbalancer-internal: 'yes'", closed(), "aws-load-balancer-internal`?"),
        ("service.kubernetes.io/azure-load-balancer-internal: 'true'", closed(), "admits nobody"),
        ("networking.gke.io/load-balancer: Internal", closed(), "admits nobody"),
        ("BETA/gce-load-balancer-internal: 'true'", closed(), "admits nobody"),
        ("loadBalancerSourceRanges: 10.0.0.0/8", closed(), "load-balancer-source-ranges`?"),
        ("causeway.example.com/team: a, gateway/zone: b, topology.kubernetes.io/zone: c, causeway: d", open(), ""),
        ("BETA/aws-load-balancer-type: nlb, BETA/aws-load-balancer-name: internal", open(), ""),
        ("BETA/azure-load-balancer-internal-subnet: internal, oci.oraclecloud.com/load-balancer-type: nlb", open(), ""),
    ];
    for (annotations, access, warning) in cases {
        let (spec, warnings) = annotated("", &annotations.replace("BETA", BETA), "");
        assert_eq!((&spec.access, spec.forwarding), (access, None), "{annotations}");
        assert_warning(&warnings, warning);
    }
}

#[test]
fn a_rule_that_is_written_as_a_label_closes_the_service() {
    for (labels, closed, warning) in [
        ("causeway/zones: vpn", true, "is a label, so the Service admits nobody; make it an annotation"),
        ("causeway.io/zone: vpn", true, "label \"causeway.io/zone\" is unknown"),
        ("cloud.google.com/load-balancer-type: Internal", true, "is a label"),
        ("causeway/forwarding: nat", false, "is a label and is ignored"),
        ("app.kubernetes.io/name: causeway, zone: vpn", false, ""),
    ] {
        let info = info(&planned("", &[service_with("s", 1, &format!("labels: {{{labels}}}"), "", "")]), "s");
        assert_eq!(info.spec.unwrap().access.closed, closed, "{labels}");
        assert_warning(&info.warnings, warning);
    }
}

#[test]
fn a_refusal_closes_the_service_and_is_its_warning() {
    let Object::Service(mut service) = service("s", 1, "") else { panic!() };
    Arc::make_mut(&mut service)
        .annotations
        .push((crate::cluster::annotations::REFUSED.into(), "it is too large".into()));
    let settings = settings::Settings::of(&service);
    assert_eq!((settings.access.closed, settings.warnings), (true, vec!["it is too large".to_owned()]));
}

#[test]
fn policies_affinity_and_forwarding_pass_through() {
    let fields = "internalTrafficPolicy: Local, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 7}}";
    for (word, forwarding) in [("snat", Forwarding::Snat), ("nat", Forwarding::Nat), ("dsr", Forwarding::Dsr)] {
        let (s, _) = annotated("", &format!("causeway/forwarding: {word}"), fields);
        assert_eq!(
            (s.forwarding, s.internal_local, s.external_local, s.affinity),
            (Some(forwarding), true, false, Some(7))
        );
    }
}

#[test]
fn an_internal_service_with_no_way_in_draws_a_warning() {
    let one_nic = |more: &str| {
        format!(
            "interfaces: [{{name: wan, scheme: internet-facing, {more}}}]\nzones: {{dc: {{sources: [172.17.0.0/16]}}}}"
        )
    };
    for (changes, zones, warning) in [
        (String::new(), "causeway/zones: vpn", ""),
        (String::new(), "causeway/zones: office", "none of its zones arrives by an internal interface"),
        (one_nic(""), "", "no interface is internal"),
        (one_nic("internalSources: [172.16.0.0/12]"), "causeway/zones: dc", ""),
        (one_nic("internalSources: [10.0.0.0/8]"), "causeway/zones: dc", "none of its zones"),
    ] {
        assert_warning(&annotated(&changes, &format!("causeway/scheme: internal, {zones}"), "").1, warning);
    }
}

#[test]
fn a_flood_of_faults_gives_few_warnings_each_on_one_line() {
    let addresses = (0..500).map(|n| format!("\"\\e[2J\\n{n}\"")).collect::<Vec<_>>().join(",");
    let (_, warnings) = annotated("", "", &format!("externalIPs: [{addresses}]"));
    assert_eq!(warnings.len(), 16);
    assert!(!warnings.concat().contains(char::is_control));
}

#[test]
fn the_manual_names_every_annotation_that_is_read() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/services.md")).unwrap();
    let schemes = annotations::SCHEMES.map(|(key, ..)| key);
    for key in annotations::OURS.iter().chain(&schemes).chain([&annotations::OLD_SOURCE_RANGES]) {
        assert!(manual.contains(&format!("`{key}")), "{key}");
    }
}

#[test]
fn each_large_clouds_word_for_private_makes_a_service_internal() {
    let private = [
        "load-balancer.hetzner.cloud/disable-public-network: 'true'",
        "service.beta.kubernetes.io/oci-load-balancer-internal: 'true'",
        "oci-network-load-balancer.oraclecloud.com/internal: 'true'",
        "service.kubernetes.io/ibm-load-balancer-cloud-provider-ip-type: private",
        "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-address-type: intranet",
        "service.kubernetes.io/qcloud-loadbalancer-internal-subnetid: subnet-1",
        "service.beta.kubernetes.io/do-loadbalancer-network: INTERNAL",
        "service.beta.kubernetes.io/scw-loadbalancer-private: 'true'",
    ];
    let access = |annotation: &str| {
        let service = service_with("s", 1, &format!("annotations: {{{annotation}}}"), "", "");
        let access = spec(&planned("", &[service]), "s").access.clone();
        (access.internal_only, access.closed)
    };
    private.into_iter().for_each(|annotation| assert_eq!(access(annotation), (true, false), "{annotation}"));
    for public in ["load-balancer.hetzner.cloud/disable-private-ingress: 'true'", "example.com/internal: 'true'"] {
        assert_eq!(access(public), (false, false), "{public}");
    }
}

#[test]
fn a_range_that_has_lost_a_digit_closes_its_service_and_breaks_a_config() {
    for (range, is_mistyped) in
        [("198.51.100.0/2", true), ("2001:db8::/4", true), ("198.51.100.10/24", false), ("128.0.0.0/1", false)]
    {
        let allowing =
            service("s", 1, &format!("type: LoadBalancer, loadBalancerSourceRanges: ['{range}', 192.0.2.0/24]"));
        let denying = service_with("s", 1, &format!("annotations: {{causeway/deny-source-ranges: '{range}'}}"), "", "");
        for service in [allowing, denying] {
            assert_eq!(spec(&planned("", &[service]), "s").access.closed, is_mistyped, "{range}");
        }
        let config = format!("interfaces: [{{name: a, scheme: internal}}]\nzones: {{z: {{sources: ['{range}']}}}}");
        assert_eq!(Config::parse(&config, Path::new("c")).is_err(), is_mistyped, "{range}");
    }
}
