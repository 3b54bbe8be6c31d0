//! The real kube-proxy, as the yardstick.

use std::path::Path;

use crate::{Dpd, Netns, Process, http, plan};

/// kube-proxy in nftables mode. Dropping it kills it, and leaves its rules in the host.
pub struct KubeProxy {
    pub process: Process,
}

impl KubeProxy {
    /// Starts it without waiting. The Node must exist; later flags override the lab's.
    #[track_caller]
    pub fn spawn(host: &Netns, kubeconfig: &Path, node: &str, flags: &[&str]) -> Self {
        let mut command = host.command("kube-proxy");
        command.arg("--kubeconfig").arg(kubeconfig).args([
            "--proxy-mode=nftables",
            &format!("--hostname-override={node}"),
            &format!("--cluster-cidr={}", plan::CLUSTER_CIDRS.join(",")),
            // Otherwise it sets conntrack limits that belong to the whole machine.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
            "--oom-score-adj=0",
        ]);
        command.args(flags);
        Self { process: Process::spawn(command) }
    }

    /// Starts it and waits until it has written its rules for both families.
    #[track_caller]
    pub fn start(host: &Netns, kubeconfig: &Path, node: &str, flags: &[&str]) -> Self {
        let mut proxy = Self::spawn(host, kubeconfig, node, flags);
        proxy.process.wait_until("has written its rules", |_| {
            http::is_ok(host, Dpd::HEALTH, "/livez") && host.run("nft list tables").matches("kube-proxy").count() == 2
        });
        proxy
    }

    /// [`Self::start`], for a Node with a zone. kube-proxy 1.34 listens for its zone only after its Node informer
    /// runs, so it can miss the first value, and then ignores zone hints until the label changes. Such a one is replaced.
    #[track_caller]
    pub fn start_zoned(host: &Netns, kubeconfig: &Path, node: &str, flags: &[&str]) -> Self {
        let flags = [flags, &["--vmodule=proxier=4"]].concat();
        for _ in 0..5 {
            let proxy = Self::start(host, kubeconfig, node, &flags);
            if proxy.process.log().contains("Updated proxier node topology labels") {
                return proxy;
            }
            drop(proxy);
            host.run("nft delete table ip kube-proxy");
            host.run("nft delete table ip6 kube-proxy");
        }
        panic!("kube-proxy never learns the zone of {node}");
    }
}
