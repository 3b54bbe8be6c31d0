//! What a manifest says is either used, or named by `dpd --check` and the log.

use causeway_lab::{Client, Dpd, Family, Service, Topology, eventually, plan};
use serde_json::json;

const WEB: &str = "kind: Service\nmetadata:\n  name: web\nspec:\n  clusterIP: 10.43.0.9\n  ports:\n  - port: 80\n";
const SLICE: &str = "---\nkind: EndpointSlice\nmetadata: {name: web-1, labels: {kubernetes.io/service-name: web}}\n\
                     ports: [{port: 8080}]\nendpoints: [{addresses: [10.42.0.11]}]\n";

fn gateway(net: &Topology) -> Dpd {
    let mut config = Topology::config();
    config["manifests"] = json!(["services/"]);
    Dpd::new(&net.gateway, &config)
}

fn check(dpd: &Dpd, manifest: &str) -> (bool, String) {
    dpd.write("services/m.yaml", manifest);
    let output = dpd.command().arg("--check").output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn an_endpoints_object_gives_backends() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let web = Service::new("web", plan::cluster_ip(10)).object();
    let (name, ready, unready) = (&web["spec"]["ports"][0]["name"], plan::A, plan::B);
    let subset = json!({
        "addresses": [{"ip": ready.v4}, {"ip": ready.v6}], "notReadyAddresses": [{"ip": unready.v4}],
        "ports": [{"name": name, "port": 8080, "protocol": web["spec"]["ports"][0]["protocol"]}],
    });
    let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}, "subsets": [subset]});
    let _dpd = Dpd::with_manifests(&net.gateway, Topology::config(), &[web, endpoints]);
    for family in Family::BOTH {
        assert_eq!(Client::tcp(&net.lan).survey(plan::cluster_ip(10).port(family, 80), 20), "a");
    }
}

#[test]
fn what_has_no_effect_is_named_in_a_warning() {
    let net = Topology::new();
    let mut dpd = gateway(&net);
    assert_eq!(check(&dpd, &format!("{WEB}  selector: {{app: web}}\n{SLICE}")), (true, String::new()));
    let cases = [
        (
            format!("{WEB}  type: LoadBalancer\n  loadBalancerIP: 192.0.2.9\n"),
            "`loadBalancerIP` \"192.0.2.9\" is not served",
        ),
        (WEB.replace("web\n", "web\n  annotations: {causeway/addresses: 192.0.2.9}\n"), "\"192.0.2.9\" is not served"),
        (format!("{WEB}  type: LoadBalancer\n"), "m.yaml:1: Service \"web\" has no ingress IP"),
        (format!("{WEB}  type: NodePort\n"), "has no `nodePort`"),
        (format!("{WEB}  selector: {{app: web}}\n"), "`selector` finds no pods"),
        (format!("{WEB}  loadBalancerSourceRanges: [10.0.0.0/8]\n"), "do not guard a ClusterIP"),
        (format!("{WEB}    externalIPs: [192.0.2.9]\n"), "m.yaml:8: `externalIPs` is ignored here"),
        (format!("apiVersion: apps/v1\n{WEB}"), "`apiVersion` \"apps/v1\""),
        (WEB.to_owned() + &SLICE.replace("labels", "annotations"), "has no label `kubernetes.io/service-name`"),
        (WEB.to_owned() + &SLICE.replace("web-1", "web-1, namespace: shop"), "no manifest has Service \"shop/web\""),
        (WEB.to_owned() + &SLICE.replace(".11", ".11, 10.42.0.12"), "only the first"),
        (format!("{WEB}{SLICE}addressType: FQDN\n"), "FQDN"),
        ("kind: ServiceCIDR\nmetadata: {name: c}\nspec: {cidrs: [10.43.0/16]}\n".into(), "\"10.43.0/16\""),
        ("kind: Node\nmetadata: {name: n}\nstatus: {addresses: [{type: InternalIP, address: gw}]}\n".into(), "\"gw\""),
    ];
    let outcomes = cases.iter().map(|(manifest, warning)| (warning, check(&dpd, manifest)));
    let failures: Vec<_> = outcomes.filter(|(warning, (passed, said))| !passed || !said.contains(**warning)).collect();
    assert!(failures.is_empty(), "{failures:#?}");

    dpd.start();
    for (manifest, warning) in [&cases[0], &cases[4]] {
        dpd.write("services/m.yaml", manifest);
        eventually(warning, || dpd.log().contains(warning));
    }
}

#[test]
fn an_access_rule_in_the_wrong_place_breaks_its_file() {
    let dpd = gateway(&Topology::new());
    let ranges = "loadBalancerSourceRanges: [10.0.0.0/8]";
    let in_metadata = |lines: &str| WEB.replace("web\n", &format!("web\n  {lines}\n"));
    let cases = [
        (format!("{WEB}    {ranges}\n"), 8),
        (format!("{WEB}    loadBalancerSourceRange: [10.0.0.0/8]\n"), 8),
        (format!("{WEB}  sourceRanges: [10.0.0.0/8]\n"), 8),
        (format!("{WEB}  loadBalancerSourceCIDRs: [10.0.0.0/8]\n"), 8),
        (format!("{WEB}status:\n  loadBalancer:\n    {ranges}\n"), 10),
        (format!("{WEB}---\n{ranges}\n"), 9),
        (format!("kind: List\nitems:\n- {}\n{ranges}\n", WEB.replace('\n', "\n  ")), 11),
        (format!("{WEB}{SLICE}{ranges}\n"), 13),
        (WEB.to_owned() + &SLICE.replace("labels", "annotations: {causeway/zones: vpn}, labels"), 10),
        (in_metadata("annotations:\n  causeway/zones: vpn"), 5),
        (in_metadata("notes: {networking.gke.io/load-balancer-type: Internal}"), 4),
        (format!("{WEB}  selector: {{causeway/scheme: internal}}\n"), 8),
        (format!("{WEB}    annotations: {{causeway/scheme: internal}}\n"), 8),
    ];
    let outcomes = cases.iter().map(|(manifest, line)| (manifest, format!("m.yaml:{line}: "), check(&dpd, manifest)));
    let failures: Vec<_> = outcomes.filter(|(_, place, (passed, said))| *passed || !said.contains(place)).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}
