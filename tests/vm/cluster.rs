//! A guest on the lab's standard addresses, and a control plane outside it, on its LAN.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use causeway_lab::{ApiServer, Guest, Linux, Model, Netns, Nic, Process, Role, output_of, plan};

use crate::gateway::Gateway;
use crate::site::wire;

pub struct Cluster {
    /// Its `kubectl` is the administrator.
    pub gateway: Gateway,
    pub internet: Netns,
    pub lan: Netns,
    pub pods: Netns,
    _controllers: Process,
    pub api: ApiServer,
}

impl Cluster {
    pub fn new(linux: Linux) -> Self {
        let [internet, lan, pods] = ["internet", "lan", "pods"].map(Netns::new);
        let nics = vec![
            Nic::new("wan", Model::Virtio, &internet, plan::GATEWAY_WAN).default_route(plan::INTERNET),
            Nic::new("lan", Model::Virtio, &lan, plan::GATEWAY_LAN),
            Nic::new("pods", Model::Virtio, &pods, plan::GATEWAY_PODS),
        ];
        let kubelet = PathBuf::from(lan.sh("command -v kubelet").trim());
        let gateway = Gateway::new(Guest::boot(linux, nics, &[(kubelet.parent().unwrap(), "/usr/local/bin")]));
        wire(&internet, plan::INTERNET, plan::GATEWAY_WAN);
        wire(&pods, plan::A, plan::GATEWAY_PODS);
        lan.add_address("eth0", plan::LAN);
        [plan::OFFICE, plan::STRANGER].into_iter().for_each(|address| internet.add_address("lo", address));

        let api = ApiServer::start_in(&lan, plan::LAN.v4.into());
        let admin = api.kubeconfig(SocketAddr::new(plan::LAN.v4.into(), ApiServer::PORT), Role::Admin);
        let whole =
            output_of(lan.command("kubectl").arg("--kubeconfig").arg(&admin).args(["config", "view", "--flatten"]));
        fs::write(api.dir().join("admin"), &whole).unwrap();
        gateway.write("/root/.kube/config", &whole);
        let flags =
            "--service-account-private-key-file=server.key --root-ca-file=ca.crt --node-monitor-grace-period=1h";
        let _controllers = Self::component(&api, "kube-controller-manager", flags);
        Self { gateway, internet, lan, pods, _controllers, api }
    }

    /// Starts a part of the control plane.
    pub fn component(api: &ApiServer, program: &str, flags: &str) -> Process {
        let mut command = api.host().command(program);
        command.current_dir(api.dir()).args(["--kubeconfig=admin", "--leader-elect=false", "--secure-port=0"]);
        command.args(flags.split_whitespace());
        Process::spawn(command)
    }
}
