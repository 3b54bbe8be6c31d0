//! A gateway with two DPDK ports and a veth.

use std::path::PathBuf;

use causeway_lab::{Client, Dpd, Dual, MemifCable, Netns, Server, Service, Veth, eventually, plan};
use serde_json::{Value, json};

pub const CLUSTER_IP: Dual = plan::cluster_ip(10);
pub const WEB: Dual = plan::ingress_ip(1);
/// Its backend is the pod, so its traffic from the LAN crosses no DPDK port.
pub const LOCAL: Dual = plan::cluster_ip(11);
pub const NODE_PORT: u16 = 30080;
/// Where the gateway's host answers, as "host".
pub const HOST_PORT: u16 = 2222;

/// The lab's standard network, but that `wan` is a memif port with an abstract socket, and `pods` one with a file.
pub struct Site {
    pub dpd: Dpd,
    pub gateway: Netns,
    pub internet: Netns,
    pub lan: Netns,
    pub pods: Netns,
    pub wan_cable: MemifCable,
    pub pods_cable: MemifCable,
    _servers: [Server; 3],
}

impl Site {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Value)) -> Self {
        let [gateway, internet, lan, pods, pod] = ["gateway", "internet", "lan", "pods", "pod"].map(Netns::new);
        gateway.forward();
        Veth::default().connect((&gateway, "lan", plan::GATEWAY_LAN), (&lan, "eth0", plan::LAN));
        Veth::default().connect((&gateway, "pod0", plan::GATEWAY_POD), (&pod, "eth0", plan::POD));
        let wan_cable = MemifCable::new(&internet, &gateway, &PathBuf::from("@/run/wan.sock"));
        let pods_cable = MemifCable::new(&pods, &gateway, &gateway.run_dir().join("pods.sock"));
        internet.add_address("eth0", plan::INTERNET);
        internet.add_address("lo", plan::STRANGER);
        pods.add_address("eth0", plan::A);
        let routers = [plan::GATEWAY_WAN, plan::GATEWAY_LAN, plan::GATEWAY_PODS, plan::GATEWAY_POD];
        [&internet, &lan, &pods, &pod].into_iter().zip(routers).for_each(|(host, router)| host.default_route(router));

        let mut config = json!({
            "clusterCIDRs": plan::CLUSTER_CIDRS,
            "serviceCIDRs": plan::SERVICE_CIDRS,
            "interfaces": [
                {"name": "wan", "scheme": "internet-facing", "attach": "dpdk", "device": "net_memif0,role=server,socket=/run/wan.sock"},
                {"name": "pods", "scheme": "internal", "attach": "dpdk", "device": "net_memif1,role=server,socket=/run/pods.sock,socket-abstract=no"},
                {"name": "lan", "scheme": "internal"},
                {"name": "wg*", "scheme": "internal"},
            ],
            "conntrack": {"maxFlows": 16384},
        });
        change(&mut config);
        let web = Service::new("web", CLUSTER_IP).node_port(NODE_PORT).load_balancer([WEB]).backends([plan::A]);
        let web = web.source_ranges(plan::INTERNET.subnets());
        let objects = [web.objects(), Service::new("local", LOCAL).backends([plan::POD]).objects()].concat();
        let dpd = Dpd::with_manifests(&gateway, config, &objects);
        gateway.add_address("wan", plan::GATEWAY_WAN);
        gateway.add_address("pods", plan::GATEWAY_PODS);
        gateway.default_route(plan::INTERNET);
        let _servers = [
            Server::start(&pods, "a", &plan::A.ports(plan::BACKEND_PORT)),
            Server::start(&pod, "pod", &plan::POD.ports(plan::BACKEND_PORT)),
            Server::start(&gateway, "host", &plan::GATEWAY_WAN.ports(HOST_PORT)),
        ];
        let site = Self { dpd, gateway, internet, lan, pods, wan_cable, pods_cable, _servers };
        site.await_service();
        site
    }

    #[track_caller]
    pub fn await_service(&self) {
        WEB.ports(80).into_iter().for_each(|to| Client::tcp(&self.internet).await_server(to, "a"));
    }

    /// What `dpctl status` says of an interface.
    pub fn interface(&self, name: &str) -> Value {
        named(&self.dpd.ctl("status")["interfaces"], name)
    }

    #[track_caller]
    pub fn await_warning(&self, words: &str) {
        let warns = || self.dpd.ctl("status")["warnings"].to_string().contains(words);
        eventually(&format!("dpd warns with {words:?}"), warns);
    }

    /// Traffic that crosses no DPDK port.
    #[track_caller]
    pub fn assert_others_are_served(&self) {
        LOCAL.ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&self.lan).ask(to).server, "pod"));
        assert!(causeway_lab::http::is_ok(&self.gateway, Dpd::HEALTH, "/livez"));
    }
}

pub fn named(list: &Value, name: &str) -> Value {
    list.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
}
