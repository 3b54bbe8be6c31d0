//! The network around the test gateway, its policy, and its Services. All of it is dual-stack.

use super::message::*;
use crate::layout::MASQUERADE_MARK;
use crate::spec::*;
use crate::{PrefixTable, Routing, Wiring};

/// Interface indexes. The first three have AF_XDP sockets.
pub const WAN: u32 = 2;
pub const LAN: u32 = 3;
pub const PODS: u32 = 4;
pub const TUN: u32 = 5;
/// Not listed, with pods behind it.
pub const BRIDGE: u32 = 6;
/// Not listed, and with no hooks.
pub const UNHOOKED: u32 = 7;
pub const HOST_PORT: u32 = 8;
pub const LO: u32 = 1;
pub const TUN_MTU: u16 = 1400;
/// The number of an IPsec tunnel.
pub const TUNNEL: u32 = 7;

pub const OWN_WAN: At = at([203, 0, 113, 1], 4000);
pub const OWN_LAN: At = at([192, 168, 50, 1], 4000);
pub const OWN_PODS: At = at([10, 42, 0, 1], 4000);
pub const WAN_ROUTER: At = at([203, 0, 113, 254], 0);
pub const LAN_ROUTER: At = at([192, 168, 50, 254], 0);
pub const NODE: At = at([192, 168, 50, 2], 4000);

/// On the internet.
pub const CLIENT: At = at([198, 51, 100, 7], 4000);
pub const REMOTE: At = at([198, 18, 0, 9], 443);
/// On the LAN.
pub const OFFICE: At = at([192, 168, 50, 7], 4000);
/// Behind the LAN's router.
pub const DATA_CENTRE: At = at([172, 17, 0, 7], 4000);
pub const VPN: At = at([10, 8, 0, 2], 4000);
pub const POD: At = at([10, 42, 0, 50], 4000);
pub const UNROUTABLE: At = at([10, 99, 0, 1], 8080);

/// Backends on the pods' link.
pub const A: At = at([10, 42, 0, 11], 8080);
pub const B: At = at([10, 42, 0, 12], 8080);
/// A backend on `NODE`.
pub const FAR: At = at([10, 42, 1, 11], 8080);

/// The frontends of Service 0, which is called web. `nth` gives those of the others.
pub const CLUSTER_IP: At = at([10, 43, 0, 10], 80);
pub const INGRESS_IP: At = at([192, 0, 2, 10], 80);
pub const EXTERNAL_IP: At = at([192, 0, 2, 110], 80);
pub const NODE_PORT: u16 = 30080;

/// The address `n` after this one.
pub fn nth(address: At, n: u32) -> At {
    At::new((address.ip().to_bits() + n).into(), address.port())
}

/// One of very many clients on the internet.
pub fn stranger(n: u32) -> At {
    port(nth(at([100, 64, 0, 0], 0), n / 16), 4000 + (n % 16) as u16)
}

pub fn link_mac(link: u32) -> Mac {
    [2, 0xff, 0, 0, 0, link as u8]
}

pub fn mac(neighbour: At) -> Mac {
    let [a, b, c, d] = neighbour.ip().octets();
    [2, 0, a, b, c, d]
}

pub fn routes(prefix: &str, next_hops: &[(u32, Option<At>)]) -> [RouteSpec; 2] {
    Family::BOTH.map(|family| {
        let next_hop = |&(link, gateway): &(u32, Option<At>)| NextHopSpec {
            link,
            gateway: gateway.map(|gateway| family.ip(*gateway.ip())),
        };
        let destination = family.net(prefix).trunc();
        RouteSpec { destination, next_hops: next_hops.iter().map(next_hop).collect(), mtu: None }
    })
}

pub fn neighbours(link: u32, neighbour: At) -> [NeighbourSpec; 2] {
    Family::BOTH.map(|family| NeighbourSpec { link, address: family.ip(*neighbour.ip()), mac: mac(neighbour) })
}

/// The policies that want what they select in the IPsec tunnel `TUNNEL`.
pub fn protection(selector: impl Fn(Family) -> Selector) -> [IpsecPolicy; 2] {
    let action = IpsecAction::Protect(Some(TunnelId(TUNNEL)));
    Family::BOTH.map(|family| IpsecPolicy {
        ipv6: family == Family::V6,
        selector: selector(family),
        link: None,
        action,
    })
}

/// Everything about a gateway but its Services.
#[derive(Clone, Debug)]
pub struct Host {
    pub network: NetworkSpec,
    pub policy: PolicySpec,
    pub wiring: Wiring,
    /// Each with the routes of its table. They come between the local and the main table's rules.
    pub rules: Vec<(RuleSpec, Vec<RouteSpec>)>,
    pub ipsec: IpsecSpec,
}

impl Host {
    pub fn routing(&self) -> Routing {
        let mut routing = Routing::plain(&self.network);
        let mut rules = routing.rules.to_vec();
        for (rule, routes) in &self.rules {
            rules.push(rule.clone());
            let RuleAction::Lookup(id) = rule.action else { continue };
            for route in routes {
                routing.tables.entry(id).or_default().set(route.destination, Some(routing.ways.len() as u32));
                let next_hops = route.next_hops.iter().map(|&next| (next, 1)).collect();
                routing.ways.push(WaySpec { kind: WayKind::Forward, next_hops, ..WaySpec::default() }.into());
            }
        }
        routing.tables.values_mut().for_each(PrefixTable::seal);
        rules.sort_by_key(|rule| rule.priority);
        Routing { rules: rules.into(), ..routing }
    }

    pub fn link(&mut self, index: u32) -> &mut LinkSpec {
        self.network.links.iter_mut().find(|link| link.index == index).unwrap()
    }

    pub fn interface(&mut self, link: u32) -> &mut InterfaceSpec {
        self.policy.interfaces.iter_mut().find(|interface| interface.link == link).unwrap()
    }

    /// Has what `rule` selects routed by a table of its own, which holds one route.
    pub fn route_by(&mut self, rule: impl Fn(Family) -> RuleSpec, prefix: &str, next_hop: (u32, Option<At>)) {
        let number = 100 + self.rules.len() as u32;
        for (family, route) in Family::BOTH.into_iter().zip(routes(prefix, &[next_hop])) {
            let (ipv6, action) = (family == Family::V6, RuleAction::Lookup(number));
            self.rules.push((RuleSpec { ipv6, priority: number, action, ..rule(family) }, vec![route]));
        }
    }

    /// Leads what comes from the pods' link to `CLIENT` by the LAN's router.
    pub fn route_by_link(&mut self) {
        let from_pods = |_| RuleSpec { link: Some("pods".into()), ..RuleSpec::default() };
        self.route_by(from_pods, "198.51.100.0/24", (LAN, Some(LAN_ROUTER)));
    }

    /// Leads what has kube-proxy's mark to `A` by `NODE`, and from there to `CLIENT` by the tunnel.
    pub fn route_by_mark(&mut self) {
        let marked = |_| RuleSpec { mark: MASQUERADE_MARK, mark_mask: MASQUERADE_MARK, ..RuleSpec::default() };
        self.route_by(marked, "10.42.0.11/32", (LAN, Some(NODE)));
        self.route_by(|family| RuleSpec { link: Some("lan".into()), ..marked(family) }, "198.51.100.0/24", (TUN, None));
    }

    /// Puts `peer` behind the IPsec tunnel `TUNNEL`, in both directions.
    pub fn protect(&mut self, peer: At) {
        let peer = |family: Family| Some(family.ip(*peer.ip()).into());
        self.ipsec.forwarded.extend(protection(|family| Selector { source: peer(family), ..Selector::default() }));
        self.ipsec.outbound.extend(protection(|family| Selector { destination: peer(family), ..Selector::default() }));
    }

    /// Masquerades pods and VPN clients on the way to the internet.
    pub fn masquerade(&mut self) -> &mut EgressSpec {
        let from = nets(&["10.42.0.0/16", "10.8.0.0/24"]);
        self.policy.egress.push(EgressSpec {
            place: self.policy.egress.len(),
            from,
            link: WAN,
            except: Vec::new(),
            addresses: Vec::new(),
        });
        self.policy.egress.last_mut().unwrap()
    }
}

impl Default for Host {
    fn default() -> Self {
        let links: [(_, _, _, &[&str]); 8] = [
            (LO, "lo", LinkKind::Loopback, &[]),
            (WAN, "wan", LinkKind::Ethernet, &["203.0.113.1/24"]),
            (LAN, "lan", LinkKind::Ethernet, &["192.168.50.1/24"]),
            (PODS, "pods", LinkKind::Ethernet, &["10.42.0.1/24"]),
            (TUN, "tun0", LinkKind::Tunnel, &["10.8.0.1/24"]),
            (BRIDGE, "cni0", LinkKind::Bridge, &["10.42.2.1/24"]),
            (UNHOOKED, "docker0", LinkKind::Bridge, &["172.18.0.1/24"]),
            (HOST_PORT, "causeway0", LinkKind::Ethernet, &[]),
        ];
        let mut network = NetworkSpec::default();
        for (index, name, kind, addresses) in links {
            network.routes.extend(addresses.iter().flat_map(|subnet| routes(subnet, &[(index, None)])));
            network.links.push(LinkSpec {
                index,
                name: name.into(),
                kind,
                mac: link_mac(index),
                mtu: if index == TUN { TUN_MTU.into() } else { 1500 },
                up: true,
                addresses: nets(addresses),
                is_virtual: index != WAN,
            });
        }
        network.routes.extend(routes("0.0.0.0/0", &[(WAN, Some(WAN_ROUTER))]));
        network.routes.extend(routes("172.17.0.0/16", &[(LAN, Some(LAN_ROUTER))]));
        network.routes.extend(routes("10.42.1.0/24", &[(LAN, Some(NODE))]));
        network.routes.extend(routes("10.43.0.0/16", &[(HOST_PORT, None)]));
        network.routes.extend(routes("10.99.0.0/16", &[]));
        let known =
            [(WAN, WAN_ROUTER), (LAN, LAN_ROUTER), (LAN, NODE), (LAN, OFFICE), (PODS, A), (PODS, B), (PODS, POD)];
        network.neighbours.extend(known.into_iter().flat_map(|(link, neighbour)| neighbours(link, neighbour)));

        let interface = |link| InterfaceSpec {
            link,
            scheme: if link == WAN { Scheme::InternetFacing } else { Scheme::Internal },
            internal_sources: Vec::new(),
            snat_addresses: Vec::new(),
            loose_reverse_path: false,
        };
        let policy = PolicySpec {
            interfaces: [WAN, LAN, PODS, TUN].map(interface).into(),
            cluster_cidrs: nets(&["10.42.0.0/16"]),
            pod_sources: [BRIDGE, UNHOOKED].map(|link| (link, nets(&["10.42.0.0/16"]))).into(),
            service_cidrs: nets(&["10.43.0.0/16"]),
            zones: vec![
                ZoneSpec { name: "vpn".into(), links: Some(vec![TUN]), ..ZoneSpec::default() },
                ZoneSpec {
                    name: "dc".into(),
                    links: Some(vec![LAN]),
                    sources: Some(nets(&["172.17.0.0/16"])),
                    ..ZoneSpec::default()
                },
            ],
            node_ports: NodePortSpec {
                addresses: ips(&[OWN_WAN, OWN_LAN]),
                internal_sources: nets(&["10.42.0.0/16", "192.168.50.0/24", "10.8.0.0/24"]),
                ..NodePortSpec::default()
            },
            ..PolicySpec::default()
        };
        let (direct, hooked) = (vec![WAN, LAN, PODS], vec![WAN, LAN, PODS, TUN, BRIDGE]);
        let wiring = Wiring { direct, uncarried: Vec::new(), hooked, host_port: Some(HOST_PORT) };
        Self { network, policy, wiring, rules: Vec::new(), ipsec: IpsecSpec::default() }
    }
}

pub fn service_name(n: u32) -> ServiceName {
    ServiceName { namespace: "default".into(), name: if n == 0 { "web".into() } else { format!("other-{n}") } }
}

/// Service `n`, with every kind of frontend in TCP, UDP and SCTP.
pub fn service(n: u32, backends: &[At]) -> ServiceSpec {
    let frontends = [
        (FrontendKind::ClusterIp, nth(CLUSTER_IP, n), true),
        (FrontendKind::NodePort, at([0; 4], NODE_PORT + n as u16), true),
        (FrontendKind::IngressIp, nth(INGRESS_IP, n), true),
        (FrontendKind::ExternalIp, nth(EXTERNAL_IP, n), false),
    ];
    let port = |family: Family, protocol: Protocol| PortSpec {
        name: protocol.to_string(),
        port: CLUSTER_IP.port(),
        protocol,
        ipv6: family == Family::V6,
        frontends: frontends
            .map(|(kind, at, exclusive)| FrontendSpec { kind, address: family.socket(at), exclusive })
            .into(),
        backends: Vec::new(),
    };
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let mut spec = ServiceSpec {
        name: service_name(n),
        labels: Vec::new(),
        access: AccessSpec::default(),
        ports: Family::BOTH.into_iter().flat_map(|family| protocols.map(|protocol| port(family, protocol))).collect(),
        internal_local: false,
        external_local: false,
        affinity: None,
        forwarding: None,
    };
    set_backends(&mut spec, backends, &[]);
    spec
}

/// Gives a Service the backends that take new flows, and those that only keep old ones. All but `FAR` are local.
pub fn set_backends(spec: &mut ServiceSpec, chosen: &[At], terminating: &[At]) {
    for port in &mut spec.ports {
        let family = if port.ipv6 { Family::V6 } else { Family::V4 };
        let backend = |backend: &At| BackendSpec {
            address: family.socket(*backend),
            in_cluster_set: chosen.contains(backend),
            in_local_set: chosen.contains(backend) && *backend != FAR,
            node_address: (*backend == FAR).then(|| family.ip(*NODE.ip())),
        };
        port.backends = chosen.iter().chain(terminating).map(backend).collect();
        port.backends.sort_by_key(|backend| backend.address);
    }
}
