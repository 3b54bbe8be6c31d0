//! Checks the host as a whole: its kernel, privileges, forwarding, routing policy and ports.

use std::net::SocketAddr;

use causeway_control::api::Service;
use causeway_control::config::{Config, FirewallMode};
use causeway_control::kernel::{
    HostSocket, KERNEL_END, Kernel, KernelError, Legacy, Mirror, check_capabilities, check_kernel, sysctl,
};
use causeway_dataplane::spec::{FrontendKind, Protocol};
use causeway_runtime::features;
use ipnet::IpNet;

use super::{CheckStatus, Report, Topic, named};

pub(super) fn check_requirements(daemon_runs: bool, report: &mut Report) {
    let (mut topic, capabilities) = (report.topic("kernel"), check_capabilities());
    let release = nix::sys::utsname::uname().map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default();
    match capabilities.as_ref().map(|()| check_kernel()) {
        Ok(Err(error)) => topic.error(CheckStatus::Failure, &error),
        Ok(Ok(())) => {
            let hooks = if features::has_tcx() { "tcx" } else { "classic tc filters" };
            let sockets = if features::has_multi_buffer_sockets() { "multi" } else { "single" };
            topic.otherwise_ok(format!("Linux {release}, with {hooks} and {sockets}-buffer AF_XDP"));
        }
        Err(_) => topic.otherwise_ok(format!("Linux {release}, whose features only root can try")),
    }
    let mut topic = report.topic("privileges");
    match capabilities {
        _ if daemon_runs => topic.otherwise_ok("dpd has started, so it has the capabilities that it needs"),
        Ok(()) => topic.otherwise_ok("this user has the capabilities that dpd needs"),
        Err(error) => topic.error(CheckStatus::Failure, &error),
    }
}

pub(super) fn check_forwarding(config: &Config, report: &mut Report) {
    let mut topic = report.topic("forwarding");
    let masqueraded: Vec<&IpNet> = config.egress.iter().flat_map(|rule| &rule.from).collect();
    let mut checked = Vec::new();
    for (family, ipv6, setting) in
        [("IPv4", false, "net/ipv4/ip_forward"), ("IPv6", true, "net/ipv6/conf/all/forwarding")]
    {
        let in_family = |net: &IpNet| net.addr().is_ipv6() == ipv6;
        let has_egress = masqueraded.iter().any(|net| in_family(net));
        if ipv6 && !has_egress && !config.cluster_cidrs.iter().chain(&config.service_cidrs).any(in_family) {
            continue;
        }
        checked.push(family);
        if sysctl::read(setting).is_ok_and(|value| value != "0") {
            continue;
        }
        let remedy = format!("run `sysctl -w {}=1`, and keep it in /etc/sysctl.d", setting.replace('/', "."));
        if has_egress {
            topic.fail(format!("{family} forwarding is off, so no packet reaches the `egress` rules"), remedy);
        } else {
            topic.warn(
                format!("{family} forwarding is off, so pods and VPN clients cannot be routed through this host"),
                remedy,
            );
        }
    }
    topic.otherwise_ok(format!("on for {}", checked.join(" and ")));
}

pub(super) fn check_policy(kernel: &Kernel, mirror: &Mirror, report: &mut Report) {
    let mut topic = report.topic("routing policy");
    match kernel.ipsec() {
        Ok(ipsec) => {
            let (rules, policies) = (mirror.routing().rules.len(), ipsec.by_peer().count());
            topic
                .otherwise_ok(format!("{rules} ip rules and {policies} IPsec policies, which Service traffic follows"));
        }
        Err(error) => topic.error(CheckStatus::Warning, &error),
    }
}

pub(super) fn check_firewall(config: &Config, kernel: &Kernel, mirror: &Mirror, report: &mut Report) {
    let mut topic = report.topic("firewall");
    let survey = match kernel.survey_firewall(true) {
        Ok(survey) => survey,
        Err(error) => return topic.error(CheckStatus::Warning, &error),
    };
    let chains = survey.refusing.iter().map(|chain| format!("`nft list chain {chain}`"));
    let Some(places) = named(chains.chain(Legacy::tables().iter().map(|table| format!("`{table} -S`")))) else {
        return topic.otherwise_ok("no netfilter chain can refuse a forwarded packet");
    };
    if config.firewall == FirewallMode::Bypass {
        let detail = "Service traffic skips the host's netfilter, and with it any NetworkPolicy that is enforced there";
        topic.add(CheckStatus::Note, detail, Some("remove `firewall: bypass`"));
    } else {
        let remedy = format!(
            "for drops as `firewall`, look at {places}; rules there see the client's address and the backend's"
        );
        topic.add(CheckStatus::Note, "each new flow is put to the host's netfilter", Some(&remedy));
    }
    let closed = survey.refusing.iter().filter(|chain| chain.is_native_filter());
    let may_route = mirror.has_doubts() || kernel.ipsec().is_ok_and(|ipsec| ipsec.by_peer().next().is_some());
    if let Some(chains) = named(closed.filter(|_| may_route)) {
        topic.add(
            CheckStatus::Note,
            &format!("flows that the kernel encrypts or routes for us cross {chains} untracked"),
            Some(&format!("accept `iifname {KERNEL_END}` there")),
        );
    }
}

pub(super) fn check_ports(
    config: &Config,
    kernel: &Kernel,
    sockets: Result<Vec<HostSocket>, KernelError>,
    daemon_runs: bool,
    services: &[Service],
    report: &mut Report,
) {
    let mut topic = report.topic("ports");
    if let Err(error) = kernel.check_reservable(config.snat.ports.clone()) {
        topic.error(CheckStatus::Failure, &error);
    }
    match sockets {
        Ok(sockets) => {
            // While dpd runs, the listeners on its ports are its own.
            if !daemon_runs {
                check_own_listeners(config, &sockets, &mut topic);
            }
            check_node_ports(services, &sockets, &mut topic);
        }
        Err(error) => topic.error(CheckStatus::Warning, &error),
    }
    topic.otherwise_ok("the host's sockets clash with none of dpd's ports or node ports");
}

fn check_own_listeners(config: &Config, sockets: &[HostSocket], topic: &mut Topic<'_>) {
    let own =
        [("healthzBindAddress", config.healthz_bind_address), ("metricsBindAddress", config.metrics_bind_address)];
    for (key, address) in own {
        let Some(address) = address else { continue };
        if sockets.iter().any(|socket| socket.protocol == Protocol::Tcp && overlap(socket.address, address)) {
            topic.fail(
                format!("another process listens on port {}, which `{key}` needs", address.port()),
                format!("stop it (kube-proxy has the same defaults; `ss -ltnp` names it), or change `{key}`"),
            );
        }
    }
}

fn check_node_ports(services: &[Service], sockets: &[HostSocket], topic: &mut Topic<'_>) {
    let mut clashes = Vec::new();
    for service in services {
        for port in &service.ports {
            for frontend in port.frontends.iter().filter(|frontend| frontend.kind == FrontendKind::NodePort) {
                let hidden = |socket: &HostSocket| {
                    socket.protocol == port.protocol
                        && !socket.address.ip().is_loopback()
                        && overlap(socket.address, frontend.address)
                };
                if sockets.iter().any(hidden) {
                    clashes.push(format!("{}/{} of {}", frontend.address.port(), port.protocol, service.name));
                }
            }
        }
    }
    clashes.sort();
    clashes.dedup();
    if let Some(clashes) = named(clashes) {
        topic.warn(
            format!("a process on the host listens on a node port, whose traffic it will not get: {clashes}"),
            "move the process to another port, or give the Service another `nodePort`",
        );
    }
}

fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    a.port() == b.port()
        && a.is_ipv4() == b.is_ipv4()
        && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
}
