//! The gateways that the Service cases share, each run by one of the two proxies.

use std::ops::Deref;
use std::sync::OnceLock;
use std::time::Duration;

use causeway_lab::{
    Access, ApiServer, Client, Dpd, Dual, KubeProxy, Role, Server, Service, Topology, eventually, plan,
};
use serde_json::{Value, json};

use crate::cluster;

/// The Node of the [`Case::tuned`] gateways.
pub const TUNED_NODE: &str = "tuned";

#[derive(Clone, Copy, PartialEq)]
pub enum Proxy {
    Dpd,
    KubeProxy,
}

enum Running {
    Dpd(Dpd),
    KubeProxy(KubeProxy),
}

/// The standard network with its backends, and a proxy that has no more rights than kube-proxy's.
pub struct Gateway<'a> {
    pub net: Topology,
    api: &'a ApiServer,
    running: Running,
    _backends: [Server; 3],
    _access: Access,
}

impl<'a> Gateway<'a> {
    fn start(proxy: Proxy, api: &'a ApiServer, tuned: bool) -> Self {
        let net = Topology::new();
        let access = api.access(&net.gateway);
        let kubeconfig = access.kubeconfig(Role::NodeProxier);
        let node = if tuned { TUNED_NODE } else { plan::NODE };
        let running = match proxy {
            Proxy::Dpd => {
                let mut config = Topology::config();
                // Like kube-proxy, it is to learn these from the API.
                config.as_object_mut().unwrap().remove("serviceCIDRs");
                config["nodeName"] = json!(node);
                if tuned {
                    config["snat"] = json!({"always": true});
                    config["nodePorts"] =
                        json!({"addresses": plan::GATEWAY_WAN.subnets(), "sourceRanges": ["0.0.0.0/0", "::/0"]});
                }
                Running::Dpd(Dpd::with_kubeconfig(&net.gateway, config, kubeconfig))
            }
            Proxy::KubeProxy => {
                let addresses = if tuned { plan::GATEWAY_WAN.subnets().join(",") } else { "0.0.0.0/0,::/0".into() };
                let flags = [
                    &format!("--nodeport-addresses={addresses}"),
                    &format!("--masquerade-all={tuned}"),
                    "--iptables-min-sync-period=50ms",
                ];
                Running::KubeProxy(KubeProxy::start_zoned(&net.gateway, kubeconfig, node, &flags))
            }
        };
        Self { _backends: net.serve_backends(), net, api, running, _access: access }
    }

    /// Writes the Services and their slices, and waits until they are in force.
    #[track_caller]
    pub fn apply(&self, services: &[&Service]) {
        self.apply_objects(&services.iter().flat_map(|service| service.objects()).collect::<Vec<_>>());
    }

    #[track_caller]
    pub fn apply_objects(&self, objects: &[Value]) {
        self.api.apply(objects);
        self.catch_up();
    }

    #[track_caller]
    pub fn delete(&self, objects: &[Value]) {
        self.api.delete(objects);
        self.catch_up();
    }

    /// Watches keep order, so once a new Service answers, all earlier writes of Services and slices are in force.
    #[track_caller]
    pub fn catch_up(&self) {
        let marker = cluster::service();
        self.api.apply(&marker.objects());
        for frontend in marker.cluster_ip().ports(80) {
            let probe = || Client::tcp(&self.net.lan).probe(frontend, Duration::from_millis(100));
            eventually("the proxy has caught up", || probe().server().is_some());
        }
    }

    /// Puts a server called "beyond" at an address past the gateway, to show what is routed on untouched.
    pub fn serve_beyond(&self, address: Dual, port: u16) -> Server {
        self.net.internet.add_address("lo", address);
        Server::start(&self.net.internet, "beyond", &address.ports(port))
    }

    /// `None` under kube-proxy.
    pub fn dpd(&self) -> Option<&Dpd> {
        match &self.running {
            Running::Dpd(dpd) => Some(dpd),
            Running::KubeProxy(_) => None,
        }
    }
}

/// One case's use of the shared gateway.
pub struct Case {
    pub proxy: Proxy,
    gateway: &'static Gateway<'static>,
}

impl Case {
    pub fn new(proxy: Proxy) -> Self {
        static GATEWAYS: [OnceLock<Gateway>; 2] = [const { OnceLock::new() }; 2];
        Self { proxy, gateway: GATEWAYS[proxy as usize].get_or_init(|| Gateway::start(proxy, cluster::api(), false)) }
    }

    /// A second gateway in a network of its own. It translates every source, and serves node ports to everybody but
    /// only on its `wan` addresses.
    pub fn tuned(&self) -> Self {
        static GATEWAYS: [OnceLock<Gateway>; 2] = [const { OnceLock::new() }; 2];
        let gateway = GATEWAYS[self.proxy as usize].get_or_init(|| {
            cluster::api().apply(&[cluster::zoned_node(TUNED_NODE)]);
            Gateway::start(self.proxy, cluster::api(), true)
        });
        Self { proxy: self.proxy, gateway }
    }

    /// A gateway on another API server, for objects that could upset the shared ones.
    pub fn apart<'a>(&self, api: &'a ApiServer) -> Gateway<'a> {
        api.apply(&[cluster::zoned_node(plan::NODE)]);
        Gateway::start(self.proxy, api, false)
    }
}

impl Deref for Case {
    type Target = Gateway<'static>;

    fn deref(&self) -> &Self::Target {
        self.gateway
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            match &self.running {
                Running::Dpd(dpd) => dpd.show(),
                Running::KubeProxy(proxy) => proxy.process.show_log(),
            }
        }
    }
}

/// A LoadBalancer whose external traffic policy is Local. The API server would pick a health port that a test wants.
pub fn local_load_balancer(ingress: Dual, health_port: u16) -> Service {
    let service = cluster::service().load_balancer([ingress]);
    service.spec("externalTrafficPolicy", "Local").spec("healthCheckNodePort", health_port)
}

/// Asserts which servers, such as "a,b", take new TCP and UDP flows from a host to port 80, in both families.
#[track_caller]
pub fn assert_served(from: &causeway_lab::Netns, to: Dual, servers: &str) {
    // With three backends, 64 tries miss one of them once in 10^11 runs.
    for client in Client::both(from) {
        for frontend in to.ports(80) {
            assert_eq!(client.survey(frontend, 64), servers, "{client} to {frontend}");
        }
    }
}
