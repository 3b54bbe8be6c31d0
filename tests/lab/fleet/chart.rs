//! The Helm chart, installed by `helm` and run with only what it grants.

use std::fs;
use std::process::Command;

use causeway_lab::routers::TABLE;
use causeway_lab::{
    Access, ApiServer, Client, FleetTopology as Net, Netns, Role, Service, Topology, eventually, output_of, plan,
};
use serde_json::{Value, json};

use super::pod::Pod;
use super::{await_answers, await_event, create, internal, load_balancer, pool};
use crate::cluster::{self, api};
use crate::kernel_state::Snapshot;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm");

/// A release in a namespace of the same name.
struct Release {
    name: &'static str,
    host: Netns,
    access: Access,
    values: Value,
}

impl Release {
    fn new(name: &'static str, host: &Netns, config: Value) -> Self {
        let access = api().access(host);
        let server = json!({"host": access.address().ip(), "port": access.address().port()});
        let values = json!({"image": {"repository": "example.com/causeway"}, "apiServer": server, "config": config});
        Self { name, host: host.clone(), access, values }
    }

    fn helm(&self, arguments: &[&str]) -> Command {
        fs::write(self.host.run_dir().join("values.json"), self.values.to_string()).expect("a scratch file");
        let mut helm = self.host.command("helm");
        helm.env("HOME", "/run").env("KUBECONFIG", self.access.kubeconfig(Role::Admin)).args(arguments);
        helm.args([self.name, CHART, "--namespace", self.name, "--values", "/run/values.json"]);
        helm
    }

    /// Returns the DaemonSet.
    fn install(&self) -> Value {
        output_of(&mut self.helm(&["upgrade", "--install", "--create-namespace"]));
        api().get(&format!("/apis/apps/v1/namespaces/{0}/daemonsets/{0}", self.name))
    }

    fn start(&self, daemon_set: &Value) -> Pod {
        let mut pod = Pod::spawn(&self.host, self.name, daemon_set);
        pod.await_probes();
        pod
    }

    fn may(&self, mut request: Value) -> bool {
        request["namespace"] = json!(self.name);
        let user = format!("system:serviceaccount:{0}:{0}", self.name);
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview",
            "spec": {"user": user, "resourceAttributes": request},
        });
        api().create(&review)["status"]["allowed"] == true
    }

    fn may_write_addresses(&self) -> bool {
        self.may(json!({"verb": "patch", "resource": "services", "subresource": "status"}))
    }

    fn may_hold(&self, lease: &str) -> bool {
        self.may(json!({"verb": "patch", "group": "coordination.k8s.io", "resource": "leases", "name": lease}))
    }
}

#[test]
fn a_plain_release_passes_traffic_keeps_it_through_an_update_and_cleans_up() {
    let net = Topology::new();
    let _servers = net.serve_backends();
    let before = Snapshot::of(&net.gateway);
    let mut config = Topology::config();
    config["serviceCIDRs"].take();
    config["conntrack"]["maxFlows"] = json!(1_000_000);
    let mut release = Release::new("plain", &net.gateway, config);
    let listed = Service::new("listed", plan::cluster_ip(64)).backends([plan::A]);
    release.values["manifests"] = json!(listed.objects());
    let first = release.install();
    let mut pod = release.start(&first);
    assert!(!release.may_write_addresses() && !release.may_hold("causeway-announce"));

    let service = cluster::service();
    api().apply(&service.objects());
    await_answers(&net.lan, service.cluster_ip());
    await_answers(&net.lan, listed.cluster_ip());
    assert_eq!(net.gateway.run("cat /proc/sys/net/ipv4/ip_local_reserved_ports"), "49152-65535\n");
    let mut open = service.cluster_ip().ports(80).map(|to| Client::tcp(&net.lan).open(to));
    let answers = open.each_mut().map(|conversation| conversation.ask());

    // Pods are replaced only for what a reload cannot apply.
    release.values["config"]["mssClamp"] = json!(false);
    assert_eq!(release.install()["spec"]["template"], first["spec"]["template"]);
    release.values["config"]["conntrack"]["maxFlows"] = json!(16384);
    let second = release.install();
    assert_ne!(second["spec"]["template"], first["spec"]["template"]);
    assert_eq!(second["spec"]["updateStrategy"]["rollingUpdate"], json!({"maxSurge": 0, "maxUnavailable": 1}));
    assert!(pod.process.terminate().success());
    pod = release.start(&second);
    assert_eq!(open.each_mut().map(|conversation| conversation.ask()), answers);
    assert!(!pod.process.log().contains("answered 403"), "{}", pod.process.log());

    assert!(pod.process.terminate().success());
    release.values["cleanupNodes"] = json!(["plain"]);
    release.install();
    let jobs = api().get("/apis/batch/v1/namespaces/plain/jobs");
    assert!(Pod::spawn(&net.gateway, "plain", &jobs["items"][0]).process.wait().success());
    before.assert_unchanged(&net.gateway);
}

#[test]
fn a_release_with_the_fleet_features_hands_out_announces_and_exports_an_address() {
    let net = Net::new();
    let fleet = json!({
        "loadBalancerClass": "example.com/chart",
        "pools": [pool("internal", Net::on_lan(220), Net::on_lan(220))],
        "announce": {"interfaces": ["lan"]},
        "bgp": {"table": TABLE},
        "replication": {"address": Net::on_lan(Net::gateway_number(0)).ports(10257)[0]},
    });
    let mut release = Release::new("full", &net.gateways[0], Net::config(fleet));
    release.values["fleetKeySecret"] = json!("fleet");
    let daemon_set = release.install();
    let (metadata, key) = (json!({"name": "fleet", "namespace": "full"}), json!({"key": "k".repeat(32)}));
    api().create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": key}));
    let pod = release.start(&daemon_set);
    assert!(release.may_write_addresses() && release.may_hold("causeway-pools") && !release.may_hold("another"));

    let frontend = create(&internal(load_balancer("chart")));
    await_answers(&net.office, frontend);
    eventually("the address is exported", || {
        let routes = net.gateways[0].ip("route show table all proto 202");
        frontend.both().iter().all(|address| routes.contains(&format!("{address} dev causeway-bgp")))
    });
    let unlucky = internal(load_balancer("chart"));
    api().apply(&unlucky.objects());
    await_event(&unlucky, "PoolEmpty");
    assert!(pod.process.log().contains("this gateway has its peers' flows"), "{}", pod.process.log());
    assert!(!pod.process.log().contains("answered 403"), "{}", pod.process.log());
}

#[test]
fn values_that_cannot_work_are_refused_by_name() {
    let mut release = Release::new("refused", &Netns::new("helm"), Topology::config());
    let good = release.values.clone();
    for (section, key, value) in [
        ("image", "repository", json!("")),
        ("apiServer", "host", json!("")),
        ("config", "interfaces", json!([])),
        ("config", "nodeName", json!("gw-1")),
        ("config", "healthzBindAddress", json!("")),
    ] {
        release.values = good.clone();
        release.values[section][key] = value;
        let output = release.helm(&["template"]).output().expect("helm runs");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(&format!("{section}.{key}")), "{message}");
    }
}

/// As on GKE, the system's priority classes are only for namespaces with a quota that names them.
fn api_that_limits_critical_pods() -> ApiServer {
    let classes = ["system-node-critical", "system-cluster-critical"];
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": classes});
    let version = "apiserver.config.k8s.io/v1";
    let quota = json!({
        "apiVersion": version, "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": [scope]}],
    });
    let plugins = json!([{"name": "ResourceQuota", "configuration": quota}]);
    let admission = json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": plugins});
    let mut api = ApiServer::start();
    fs::write(api.dir().join("admission.json"), admission.to_string()).expect("a scratch file");
    api.restart_with(&["--admission-control-config-file=admission.json"]);
    api
}

/// Creates a pod of the namespace's DaemonSet and of its Job, as their controllers would. Gives each priority or refusal.
fn create_pods(api: &ApiServer, namespace: &str) -> [Result<Value, String>; 2] {
    [("apps", "daemonsets"), ("batch", "jobs")].map(|(group, kind)| {
        let mut workloads = api.get(&format!("/apis/{group}/v1/namespaces/{namespace}/{kind}"));
        let is_kept = |workload: &&mut Value| workload["metadata"]["deletionTimestamp"].is_null();
        let workload = workloads["items"].as_array_mut().expect("a list").iter_mut().find(is_kept).expect(kind);
        let mut pod = workload["spec"]["template"].take();
        pod["metadata"]["generateName"] = json!(format!("{kind}-"));
        let path = format!("/api/v1/namespaces/{namespace}/pods");
        let response = api.request("POST", &path, Some(("application/json", &pod.to_string())));
        if response.status == 201 { Ok(response.json()["spec"]["priority"].take()) } else { Err(response.body) }
    })
}

#[test]
fn the_default_pods_are_admitted_where_system_node_critical_is_not() {
    let api = api_that_limits_critical_pods();
    let access = api.access(api.host());
    let helm = |namespace: &str, arguments: &[&str]| {
        let mut helm = api.host().command("helm");
        helm.env("HOME", "/run").env("KUBECONFIG", access.kubeconfig(Role::Admin));
        output_of(helm.args(arguments).args(["--namespace", namespace]));
    };
    let install = |namespace: &str, more: &str| {
        let values = "image.repository=example.com/causeway,apiServer.host=192.0.2.1,cleanupNodes={former},\
                      config.interfaces[0].name=eth0,config.interfaces[0].scheme=internal";
        let values = format!("--set={values}{more}");
        helm(namespace, &["upgrade", "--install", "--create-namespace", "causeway", CHART, &values]);
    };
    let classes = || {
        let own = api.get("/apis/scheduling.k8s.io/v1/priorityclasses?labelSelector=app.kubernetes.io/name=causeway");
        own["items"].as_array().expect("a list").len()
    };
    let admitted = [Ok(json!(1_000_000_000)), Ok(json!(1_000_000_000))];

    install("edge", ",priorityClassName=system-node-critical");
    for outcome in create_pods(&api, "edge") {
        assert!(outcome.as_ref().is_err_and(|why| why.contains("insufficient quota")), "{outcome:?}");
    }
    assert_eq!(classes(), 0);

    // An upgrade, and a new release of the same name in a namespace whose name no class may begin with.
    for namespace in ["edge", "system-edge"] {
        install(namespace, "");
        assert_eq!(create_pods(&api, namespace), admitted);
    }
    helm("edge", &["uninstall", "causeway"]);
    assert_eq!(classes(), 1);
    assert_eq!(create_pods(&api, "system-edge"), admitted);
}

#[test]
fn the_chart_ships_the_monitor_the_alerts_and_the_dashboard() {
    let host = Netns::new("operator");
    let mut release = Release::new("watched", &host, json!({"interfaces": [{"name": "eth0", "scheme": "internal"}]}));
    release.values["monitoring"] =
        json!({"podMonitor": true, "alerts": true, "dashboard": true, "labels": {"release": "stack"}});
    let refusal = release.helm(&["template"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("set config.metricsBindAddress"));

    release.values["config"]["metricsBindAddress"] = "0.0.0.0:9249".into();
    fs::write(host.run_dir().join("rendered.yaml"), output_of(&mut release.helm(&["template"]))).unwrap();
    let stream = host.sh("kubectl label --local --filename /run/rendered.yaml --output json seen=yes");
    let objects = Vec::from_iter(serde_json::Deserializer::from_str(&stream).into_iter::<Value>().map(Result::unwrap));
    let find = |kind: &str, name: &str| {
        objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name).unwrap()
    };
    let (monitor, pod) = (find("PodMonitor", "watched"), &find("DaemonSet", "watched")["spec"]["template"]);
    let port = json!([{"name": monitor["spec"]["podMetricsEndpoints"][0]["port"], "containerPort": 9249}]);
    assert_eq!(
        (&pod["spec"]["containers"][0]["ports"], &monitor["metadata"]["labels"]["release"]),
        (&port, &json!("stack"))
    );
    let first = &find("PrometheusRule", "watched")["spec"]["groups"][0]["rules"][0];
    assert!(first["annotations"]["summary"].as_str().unwrap().contains("{{ $labels.instance }}"), "{first}");
    let dashboard = find("ConfigMap", "watched-dashboard");
    assert_eq!(dashboard["data"]["causeway.json"], include_str!("../../../deploy/dashboard.json"));
    assert_eq!(dashboard["metadata"]["labels"]["grafana_dashboard"], "1");
}
