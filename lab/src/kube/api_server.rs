//! A real `etcd` and `kube-apiserver`.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::{self, Response};
use crate::{Access, Netns, Process, keys, output_of, plan, scratch_dir};

const ETCD: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2379);
/// Where `kubectl proxy` takes plain HTTP, which spares the lab a TLS client.
const PLAIN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8001);

/// Who a kubeconfig speaks as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    /// The user `system:kube-proxy`, who has the role `system:node-proxier` and no other.
    NodeProxier,
}

/// A dual-stack API server with RBAC, whose service ranges are [`plan::SERVICE_CIDRS`].
pub struct ApiServer {
    host: Netns,
    advertised: IpAddr,
    tokens: [String; 2],
    server: Option<Process>,
    etcd: Process,
    plain: Option<Process>,
    dir: TempDir,
}

impl ApiServer {
    pub const PORT: u16 = 6443;
    /// The `kubernetes` Service's backend, for a server from [`start`](Self::start).
    pub const ADVERTISED: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 168, 60, 1));

    /// Starts one in a host of its own, wired to nothing. Others reach it through [`access`](Self::access).
    #[track_caller]
    pub fn start() -> Self {
        let host = Netns::new("api");
        host.ip(&format!("addr add {} dev lo", Self::ADVERTISED));
        Self::start_in(&host, Self::ADVERTISED)
    }

    /// Starts one that listens on every address of `host`, and makes `advertised` the `kubernetes` Service's backend.
    #[track_caller]
    pub fn start_in(host: &Netns, advertised: IpAddr) -> Self {
        let dir = scratch_dir("api");
        let etcd = start_etcd(host, dir.path(), "etcd");
        keys::make_authority(dir.path());
        let service = plan::cluster_ip(1);
        let names = format!(
            "DNS:kubernetes,DNS:localhost,IP:127.0.0.1,IP:::1,IP:{},IP:{},IP:{advertised}",
            service.v4, service.v6
        );
        keys::issue(dir.path(), "server", &names);
        let tokens = [keys::random_token(), keys::random_token()];
        let users = format!("{},admin,1,system:masters\n{},system:kube-proxy,2\n", tokens[0], tokens[1]);
        fs::write(dir.path().join("tokens.csv"), users).expect("a scratch file");

        let mut api = Self { host: host.clone(), advertised, tokens, server: None, etcd, plain: None, dir };
        let mut plain = host.command("kubectl");
        let kubeconfig = api.kubeconfig((Ipv4Addr::LOCALHOST, Self::PORT).into(), Role::Admin);
        plain.arg("--kubeconfig").arg(kubeconfig).args(["proxy", &format!("--port={}", PLAIN.port())]);
        api.plain = Some(Process::spawn(plain));
        api.restart();
        api
    }

    fn launch(&self, port: u16, reconciler: &str, flags: &[&str]) -> Process {
        let mut command = self.host.command("kube-apiserver");
        command.current_dir(self.dir.path()).args([
            &format!("--etcd-servers=http://{ETCD}"),
            &format!("--secure-port={port}"),
            &format!("--advertise-address={}", self.advertised),
            &format!("--endpoint-reconciler-type={reconciler}"),
            &format!("--service-cluster-ip-range={}", plan::SERVICE_CIDRS.join(",")),
            "--cert-dir=.",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--enable-priority-and-fairness=false",
            "--allow-privileged",
        ]);
        command.args(flags);
        Process::spawn(command)
    }

    /// Kills the API server. `etcd` keeps the objects.
    pub fn stop(&mut self) {
        self.server = None;
    }

    /// Kills the API server if it runs, starts it, and waits until it is ready.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_with(&[]);
    }

    /// The same, with further flags. Their paths start at [`dir`](Self::dir).
    #[track_caller]
    pub fn restart_with(&mut self, flags: &[&str]) {
        self.stop();
        let mut server = self.launch(Self::PORT, "lease", flags);
        let paths = ["/readyz", "/api/v1/namespaces/default/services/kubernetes"];
        server.wait_until("is ready", |_| paths.iter().all(|path| http::is_ok(&self.host, PLAIN, path)));
        self.server = Some(server);
    }

    /// Copies what `etcd` holds now.
    #[track_caller]
    pub fn back_up(&mut self) {
        self.etcd.signal(libc::SIGSTOP);
        output_of(self.host.command("cp").current_dir(self.dir.path()).args(["-a", "etcd", "backup"]));
        self.etcd.signal(libc::SIGCONT);
    }

    /// Starts again from that copy, so that objects and their resource versions go back in time.
    #[track_caller]
    pub fn restore(&mut self) {
        self.stop();
        self.etcd.kill();
        self.etcd = start_etcd(&self.host, self.dir.path(), "backup");
        self.restart();
    }

    /// A further API server on the same `etcd` and host, ready on another port.
    #[track_caller]
    pub fn replica(&self, port: u16) -> Process {
        let mut replica = self.launch(port, "none", &[]);
        let url = format!("https://127.0.0.1:{port}/readyz");
        replica.wait_until("is ready", |_| {
            let probe = self.host.command("curl").arg("--cacert").arg(self.ca_file()).args(["-sf", &url]).output();
            probe.expect("curl runs").status.success()
        });
        replica
    }

    pub fn host(&self) -> &Netns {
        &self.host
    }

    /// Makes the server reachable on the loopback of another host, with no link between the two.
    pub fn access(&self, from: &Netns) -> Access {
        Access::open(self, from)
    }

    /// The server's own folder, which holds the authority's `ca.crt` and `ca.key`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.crt")
    }

    pub fn token(&self, role: Role) -> &str {
        &self.tokens[role as usize]
    }

    /// Writes a kubeconfig for any address that leads to this server.
    pub fn kubeconfig(&self, server: SocketAddr, role: Role) -> PathBuf {
        static WRITTEN: AtomicUsize = AtomicUsize::new(0);
        let mut cluster = json!({"server": format!("https://{server}"), "certificate-authority": self.ca_file()});
        if !server.ip().is_loopback() {
            cluster["tls-server-name"] = json!("kubernetes");
        }
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": self.token(role)}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        let path = self.dir.path().join(format!("kubeconfig-{}", WRITTEN.fetch_add(1, Ordering::SeqCst)));
        fs::write(&path, config.to_string()).expect("a scratch file");
        path
    }

    /// Any request, as the administrator. A body is given with its content type.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Option<(&str, &str)>) -> Response {
        http::request(&self.host, PLAIN, method, path, body).expect("kubectl proxy answers")
    }

    #[track_caller]
    fn demand(&self, method: &str, path: &str, body: Option<(&str, &Value)>) -> Value {
        let body = body.map(|(kind, value)| (kind, value.to_string()));
        let response = self.request(method, path, body.as_ref().map(|(kind, text)| (*kind, text.as_str())));
        assert!(response.status < 300, "{method} {path}: {} {}", response.status, response.body);
        response.json()
    }

    /// An object or a list, by its path.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.demand("GET", path, None)
    }

    /// Creates an object in one request, without its status.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        self.demand("POST", &collection(object), Some(("application/json", object)))
    }

    /// Creates or replaces the objects in order, each with its status if it has one.
    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        for object in objects {
            let path = Self::path(object);
            let response = self.request("PUT", &path, Some(("application/json", &object.to_string())));
            if response.status == 404 {
                self.create(object);
            } else {
                assert!(response.status < 300, "PUT {path}: {} {}", response.status, response.body);
            }
            if object.get("status").is_some() {
                self.demand("PUT", &format!("{path}/status"), Some(("application/json", object)));
            }
        }
    }

    /// Sends a JSON merge patch to a path.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.demand("PATCH", path, Some(("application/merge-patch+json", patch)))
    }

    #[track_caller]
    pub fn delete(&self, objects: &[Value]) {
        for object in objects {
            self.demand("DELETE", &Self::path(object), None);
        }
    }

    /// Where the API keeps an object. One whose metadata has no namespace is taken to be cluster-wide.
    pub fn path(object: &Value) -> String {
        format!("{}/{}", collection(object), object["metadata"]["name"].as_str().expect("the object has a name"))
    }
}

#[track_caller]
fn start_etcd(host: &Netns, dir: &Path, data: &str) -> Process {
    let (mut command, url) = (host.command("etcd"), format!("http://{ETCD}"));
    command.current_dir(dir).args(["--data-dir", data]).env("ETCD_UNSUPPORTED_ARCH", "arm64");
    command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
    command.args(["--heartbeat-interval", "20", "--election-timeout", "100"]);
    let mut etcd = Process::spawn(command);
    etcd.wait_until("is healthy", |_| http::is_ok(host, ETCD, "/health"));
    etcd
}

fn collection(object: &Value) -> String {
    let version = object["apiVersion"].as_str().expect("the object has an apiVersion");
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let kind = object["kind"].as_str().expect("the object has a kind").to_lowercase();
    format!("/{root}/{version}{scope}/{kind}s")
}
