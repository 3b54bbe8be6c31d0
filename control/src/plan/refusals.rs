//! Which ingress and external frontends a Service may not have, whoever else asks for them.

use std::net::{IpAddr, SocketAddr};

use causeway_dataplane::spec::{FrontendKind, Protocol};
use ipnet::IpNet;

use super::claims::{Claim, Frontend};
use super::prefixes::holding;
use super::service::Context;

impl Context<'_> {
    /// Why the Service may not have this frontend, if it may not. `is_hosts` says that the host listens there and no Service
    /// is entitled to share the port.
    pub(super) fn refusal(&self, kind: FrontendKind, (ip, port, protocol): Frontend, is_hosts: bool) -> Option<String> {
        if kind < FrontendKind::IngressIp {
            return None;
        }
        let within = |ranges: &[IpNet]| ranges.iter().copied().find(|net| net.contains(&ip));
        let is_link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let given = &self.config.cluster_cidrs;
        let pods = if given.is_empty() { holding(&self.memory.pod_ranges, ip) } else { within(given) };
        let (address, is_external) = (SocketAddr::new(ip, port), kind == FrontendKind::ExternalIp);
        let allowed = self.config.external_ips.allow.as_deref();
        Some(if ip.is_loopback() || is_link_local {
            "it is a loopback or link-local address; use a routable one".into()
        } else if let Some(range) = within(self.service_cidrs) {
            format!("it lies in the service range {range}; use an address outside it")
        } else if let Some(range) = pods {
            format!("it lies in the cluster range {range}; use an address outside it")
        } else if self.index.cluster_ips.contains(ip) {
            "it is a Service's ClusterIP; use another address".into()
        } else if is_external && allowed.is_some_and(|allowed| within(allowed).is_none()) {
            "it is outside the gateway's `externalIPs.allow`; use an address within it, or widen it".into()
        } else if is_external && protocol == Protocol::Tcp && self.api_servers().any(|server| *server == address) {
            format!("its port {port} is the API server's; use another address or port")
        } else if is_external
            && allowed.is_none()
            && !self.host.addresses.contains(&ip)
            && self.config.fleet.pool_of(ip).is_none()
        {
            let line = format!("externalIPs: {{allow: [{}]}}", IpNet::from(ip));
            format!("it is neither the gateway's nor in a pool; to serve it, add `{line}` to the gateway's config")
        } else if is_hosts {
            format!(
                "the gateway itself listens on its port {port}/{protocol}, or did lately; use another address or port"
            )
        } else {
            return None;
        })
    }

    /// Who has a frontend although the host listens there: who had it first, else one whose endpoint that listener is.
    pub(super) fn beside_listener(&self, frontend @ (ip, port, protocol): Frontend) -> Option<&Claim> {
        let is_listeners = |claim: &&Claim| {
            self.index.groups.get(&claim.owner).into_iter().flat_map(|group| &group.slices).any(|slice| {
                slice.ports.iter().any(|target| (target.port, target.protocol) == (port, protocol))
                    && slice.endpoints.iter().any(|endpoint| {
                        // A listener on one address is no endpoint at another.
                        let is_bound = || self.host.is_bound(protocol, SocketAddr::new(ip, port));
                        endpoint.address == ip || self.host.addresses.contains(&endpoint.address) && !is_bound()
                    })
            })
        };
        let (claims, holder) = (self.index.claims.on(frontend), self.memory.holders.get(&frontend));
        claims.iter().find(|claim| Some(&claim.owner) == holder).or_else(|| claims.iter().find(is_listeners))
    }
}
