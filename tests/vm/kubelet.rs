//! The image and the chart under a real kubelet and containerd, beside pods that real network plugins set up.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use causeway_lab::{ApiServer, Client, Linux, Server, Service, output_of, plan, wait_up_to};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::gateway::{HOST_PORT, HOST_SERVER};
use crate::site::{WEB, assert_alive, exercise_service, move_bulk};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const CONTAINERD: &str = r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pod:latest"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"#;

static IMAGES: LazyLock<PathBuf> =
    LazyLock::new(|| output_of(&mut Command::new(Path::new(ROOT).join("scripts/guests.d/images"))).trim().into());

/// A kubelet under emulation takes minutes.
#[track_caller]
fn await_objects(cluster: &Cluster, what: &str, path: &str, holds: impl Fn(&[Value]) -> bool) {
    wait_up_to(Duration::from_secs(400), what, || {
        std::thread::sleep(Duration::from_secs(1));
        holds(cluster.api.get(path)["items"].as_array().unwrap()).then_some(())
    });
}

fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
        && object["metadata"]["deletionTimestamp"].is_null()
}

/// Has new pods set up by a plugin, in the `n`th pod subnet, and then shaped.
fn use_plugin(cluster: &Cluster, plugin: &str, n: u8) {
    let ranges = [format!("10.42.{n}.0/24"), format!("fd00:42:0:{n}::/64")].map(|subnet| json!([{"subnet": subnet}]));
    let ipam = json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
    let plugins = json!([
        {"type": plugin, "bridge": "cni0", "isGateway": true, "ipam": ipam},
        {"type": "bandwidth", "capabilities": {"bandwidth": true}},
    ]);
    let network = json!({"cniVersion": "1.0.0", "name": plugin, "plugins": plugins});
    cluster.gateway.write("/etc/cni/net.d/pods.conflist", &network.to_string());
}

fn join(cluster: &Cluster) {
    let gateway = &cluster.gateway;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "cgroupDriver": "systemd", "makeIPTablesUtilChains": false, "localStorageCapacityIsolation": false,
        "authentication": {"webhook": {"enabled": false}}, "authorization": {"mode": "AlwaysAllow"},
    });
    gateway.write("/etc/kubelet.yaml", &kubelet.to_string());
    gateway.write("/etc/containerd/config.toml", CONTAINERD);
    use_plugin(cluster, "bridge", 1);
    gateway.sh("systemctl start containerd");
    for image in ["pod.tar", "causeway.tar"] {
        fs::copy(IMAGES.join(image), gateway.share().join(image)).unwrap();
        gateway.sh(&format!("ctr --namespace k8s.io images import /share/{image}; rm /share/{image}"));
    }
    let [v4, v6] = plan::GATEWAY_LAN.both();
    gateway.sh(&format!(
        "systemd-run --unit kubelet kubelet --config /etc/kubelet.yaml --kubeconfig /root/.kube/config \
            --node-ip {v4},{v6} --node-labels causeway/gateway=true"
    ));
    await_objects(cluster, "the node is ready", "/api/v1/nodes", |nodes| nodes.iter().any(is_ready));
}

fn helm(cluster: &Cluster, arguments: &str) {
    let values = json!({
        "image": {"repository": "localhost/causeway", "tag": "test"},
        "apiServer": {"host": plan::LAN.v4, "port": ApiServer::PORT},
        "config": {
            "clusterCIDRs": plan::CLUSTER_CIDRS,
            "interfaces": [{"name": "wan", "scheme": "internet-facing"}, {"name": "lan", "scheme": "internal"}],
        },
    });
    fs::write(cluster.api.dir().join("gateway.yaml"), values.to_string()).unwrap();
    let mut helm = cluster.lan.command("helm");
    helm.current_dir(cluster.api.dir())
        .args(["upgrade", "--install", "causeway"])
        .arg(Path::new(ROOT).join("deploy/helm"));
    let options =
        format!("--kubeconfig admin --namespace causeway --create-namespace --values gateway.yaml {arguments}");
    output_of(helm.args(options.split_whitespace()));
}

/// Waits until a gateway's pod other than `old` is ready, and returns its name.
#[track_caller]
fn await_gateway(cluster: &Cluster, old: &Value) -> Value {
    let path = "/api/v1/namespaces/causeway/pods";
    await_objects(cluster, "dpd is ready", path, |pods| {
        pods.iter().any(|pod| is_ready(pod) && pod["metadata"]["name"] != *old)
    });
    let pod = cluster.api.get(path)["items"][0].clone();
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0, "{pod}");
    pod["metadata"]["name"].clone()
}

/// A shaped pod that first moves data through [`WEB`] and to its node, and then serves. Its Service has the number `n`.
fn run_pod(cluster: &Cluster, name: &str, n: u8) {
    let echo = |to| format!("(echo echo; cat /tmp/sent) | socat -t 60 - TCP:{to} | cmp - /tmp/sent\n");
    let trips: String = [WEB.ports(80), plan::GATEWAY_LAN.ports(HOST_PORT)].concat().into_iter().map(echo).collect();
    let script = format!(
        "head -c 2097152 /dev/urandom >/tmp/sent\n{trips}echo \"$0\" >/tmp/server
        exec socat -t 60 TCP6-LISTEN:8080,ipv6only=0,fork 'EXEC:sh /tmp/server'"
    );
    let limits = json!({"kubernetes.io/ingress-bandwidth": "1G", "kubernetes.io/egress-bandwidth": "1G"});
    let container = json!({
        "name": "server", "image": "localhost/pod:latest", "imagePullPolicy": "Never",
        "command": ["sh", "-ec", script, HOST_SERVER],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 2},
    });
    cluster.api.create(&json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "labels": {"app": name}, "annotations": limits},
        "spec": {"containers": [container], "restartPolicy": "Never", "automountServiceAccountToken": false},
    }));
    let (cluster_ip, ingress) = (plan::cluster_ip(20 + u16::from(n)), plan::ingress_ip(n));
    let service = Service::new(name, cluster_ip).ports(&[("tcp", "TCP", 80, 8080)]).load_balancer([ingress]);
    cluster.api.apply(&[service.spec("selector", json!({"app": name})).object()]);
    await_objects(cluster, &format!("{name} is ready"), &format!("/api/v1/pods?labelSelector=app={name}"), |pods| {
        assert_ne!(pods[0]["status"]["phase"], "Failed", "{}", pods[0]);
        is_ready(&pods[0])
    });
    move_bulk(&cluster.lan, "host", cluster_ip.ports(80));
    move_bulk(&cluster.internet, "host", ingress.ports(80));
    let failures = cluster.api.get("/api/v1/namespaces/default/events?fieldSelector=reason=FailedCreatePodSandBox");
    assert_eq!(failures["items"], json!([]));
}

fn the_chart_serves(linux: Linux) {
    LazyLock::force(&IMAGES);
    let cluster = Cluster::new(linux);
    let (gateway, _scheduler) = (&cluster.gateway, Cluster::component(&cluster.api, "kube-scheduler", ""));
    let _backend = Server::start(&cluster.pods, "a", &plan::A.ports(plan::BACKEND_PORT));
    cluster.lan.default_route(plan::GATEWAY_LAN);
    cluster.api.apply(&Service::new("web", WEB).backends([plan::A]).objects());
    join(&cluster);
    helm(&cluster, "");
    let first = await_gateway(&cluster, &Value::Null);
    exercise_service(&cluster.lan, "a", WEB.ports(80));
    move_bulk(&cluster.lan, "host", plan::GATEWAY_LAN.ports(HOST_PORT));
    // The runtime's AppArmor profile must let it pin.
    assert!(gateway.sh("ls /sys/fs/bpf/causeway-*").contains("map-"));

    run_pod(&cluster, "bridged", 1);
    use_plugin(&cluster, "ptp", 2);
    run_pod(&cluster, "routed", 2);
    assert_eq!(
        gateway.sh("ip -oneline link show type ifb | grep -c bwp; ip route show 10.42.2.2 | grep -c veth"),
        "2\n1\n"
    );

    let frontends = [WEB, plan::cluster_ip(21), plan::cluster_ip(22)].map(|address| address.ports(80)).concat();
    let mut open = Vec::from_iter(frontends.into_iter().map(|to| Client::tcp(&cluster.lan).open(to)));
    assert_alive(&mut open);
    helm(&cluster, "--set podAnnotations.revision=second");
    await_gateway(&cluster, &first);
    assert_alive(&mut open);

    cluster.api.patch("/api/v1/nodes/gateway", &json!({"metadata": {"labels": {"causeway/gateway": null}}}));
    helm(&cluster, "--set cleanupNodes={gateway}");
    let jobs = "/apis/batch/v1/namespaces/causeway/jobs";
    await_objects(&cluster, "the node is cleaned up", jobs, |jobs| {
        jobs.iter().any(|job| job["status"]["succeeded"] == 1)
    });
    let state = gateway.sh("ip link; nft list tables; bpftool net; ls /sys/fs/bpf");
    assert!(!state.contains("causeway"), "{state}");
}

#[test]
fn on_linux_6_1() {
    the_chart_serves(Linux::V6_1);
}

#[test]
fn on_linux_6_12() {
    the_chart_serves(Linux::V6_12);
}
