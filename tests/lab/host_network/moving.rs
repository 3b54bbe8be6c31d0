//! From kube-proxy to Causeway and back, under open connections, as the recipe has it.

use causeway_lab::{Client, Conversation, Dpd, Dual, Endpoint, KubeProxy, Role, Server, Topology, output_of, plan};

use crate::{cluster, traffic};

fn moves_in_and_out(mode: &str) {
    let (net, api, ingress) = (Topology::new(), cluster::api(), cluster::address());
    let web = cluster::service().load_balancer([ingress]).backends([plan::A, plan::B, plan::C]);
    let own = cluster::service().backends([Endpoint::local(plan::GATEWAY_LAN)]);
    api.apply(&[web.objects(), own.objects()].concat());
    let _servers = (
        net.serve_backends(),
        Server::start(&net.gateway, "host", &plan::GATEWAY_LAN.ports(plan::BACKEND_PORT)),
        Server::start(&net.internet, "outside", &plan::OFFICE.ports(80)),
    );
    let access = api.access(&net.gateway);
    let (kubeconfig, mode) = (access.kubeconfig(Role::NodeProxier), format!("--proxy-mode={mode}"));
    let start_proxy = || {
        let flags = [&*mode, "--healthz-bind-address=127.0.0.1:20256", "--metrics-bind-address=127.0.0.1:20249"];
        KubeProxy::spawn(&net.gateway, kubeconfig, plan::NODE, &flags)
    };
    let await_rules = |proxy: &mut KubeProxy, addresses: &[Dual]| {
        proxy.process.wait_until("has written its rules", |_| {
            let rules = net.gateway.sh("nft list ruleset 2>&1; iptables-nft-save; ip6tables-nft-save");
            addresses.iter().flat_map(|it| it.both()).all(|it| rules.contains(&it.to_string()))
        });
    };
    let masquerade = "table inet nat { chain it { type nat hook postrouting priority srcnat; iifname pod0 oifname wan masquerade; }; }";
    net.gateway.nft(masquerade);
    let (mut proxy, own_addresses) = (start_proxy(), net.gateway.ip("address"));

    let insiders = [&net.lan, &net.pod, &net.gateway].into_iter();
    let paths = insiders.flat_map(|host| [(host, web.cluster_ip()), (host, own.cluster_ip())]);
    let paths = paths.chain([(&net.internet, ingress), (&net.pod, plan::OFFICE)]);
    let paths = Vec::from_iter(paths.flat_map(|(host, to)| to.ports(80).map(|to| (host, to))));
    let is_served = |&(host, to)| Client::tcp(host).probe(to, causeway_lab::SILENCE).server().is_some();
    causeway_lab::eventually("kube-proxy serves", || paths.iter().all(is_served));
    let open = || paths.iter().flat_map(|&(host, to)| Client::both(host).map(|client| client.open(to)));
    let ask_all = |flows: &mut [Conversation]| Vec::from_iter(flows.iter_mut().map(|flow| flow.ask()));
    let mut flows = Vec::from_iter(open());
    let answers = ask_all(&mut flows);

    let mut dpd = Dpd::with_kubeconfig(&net.gateway, traffic::config(), kubeconfig);
    assert_eq!(ask_all(&mut flows), answers, "after the first start");
    // Each sync ends by clearing what kube-proxy takes for stale entries, so the second shows that the first is over.
    for _ in 0..2 {
        let other = cluster::service().backends([plan::A]);
        api.apply(&other.objects());
        await_rules(&mut proxy, &[other.cluster_ip()]);
    }
    assert_eq!(ask_all(&mut flows), answers, "after kube-proxy's syncs");

    flows.extend(open());
    let answers = ask_all(&mut flows);
    let moves = dpd.log().matches("from the kernel's NAT").count();
    drop(proxy);
    output_of(net.gateway.command("kube-proxy").arg("--cleanup"));
    net.gateway.nft("delete table inet nat");
    dpd.process().wait_until("has adopted the rest", |it| it.log().matches("from the kernel's NAT").count() > moves);
    assert_eq!(ask_all(&mut flows), answers, "without kube-proxy");

    flows.extend(open());
    let answers = ask_all(&mut flows);
    net.gateway.nft(masquerade);
    let mut proxy = start_proxy();
    await_rules(&mut proxy, &[web.cluster_ip(), own.cluster_ip()]);
    // As it starts, kube-proxy gives the host's own datagrams to backends of its choice.
    let is_hosts = |flow: &Conversation| own_addresses.contains(&format!(" {}/", flow.local_address().ip()));
    let lasting =
        flows.into_iter().zip(answers).filter(|(flow, _)| matches!(flow, Conversation::Tcp(_)) || !is_hosts(flow));
    let (mut flows, answers): (Vec<_>, Vec<_>) = lasting.unzip();
    assert_eq!(ask_all(&mut flows), answers, "beside kube-proxy again");
    dpd.stop();
    dpd.cleanup();
    assert_eq!(ask_all(&mut flows), answers, "after the cleanup");
    flows.iter_mut().for_each(|flow| flow.echo(if matches!(flow, Conversation::Tcp(_)) { 1 << 20 } else { 1200 }));
}

#[test]
fn with_kube_proxy_in_iptables_mode() {
    moves_in_and_out("iptables");
}

#[test]
fn with_kube_proxy_in_nftables_mode() {
    moves_in_and_out("nftables");
}
