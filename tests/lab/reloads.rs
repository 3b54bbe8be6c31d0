//! A reload touches only what it names: each connection that the new config would admit goes on.

use std::net::SocketAddr;

use causeway_lab::{Client, Conversation, Dpd, Dual, Family, Netns, Server, Service, Topology, eventually, plan};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::traffic::{self, KEPT, NODE_PORT, WEB, WEB_CLUSTER_IP};

const RELOADS: usize = 16;
const ZONED: Dual = plan::ingress_ip(3);
const EXTERNAL: Dual = plan::ingress_ip(4);
/// Addresses to translate to, which the neighbours route to the gateway.
const SPARE: Dual = plan::ingress_ip(200);
const SPARE_ON_PODS: Dual = plan::ingress_ip(201);

/// A config in which each key that reloads has one of several values, or none.
fn random_config(rng: &mut Rng) -> Value {
    let mut pick = |values: Value| rng.choice(values.as_array().unwrap()).unwrap().clone();
    let mut interface = |name: &str, inside: Dual| {
        let mut entry = pick(json!([
            {"scheme": "internal"},
            {"scheme": "internet-facing"},
            {"scheme": "internet-facing", "internalSources": inside.subnets()},
        ]));
        (entry["name"], entry["attach"]) = (json!(name), pick(json!(["xdp", "tc"])));
        entry["snatAddresses"] = pick(json!([null, null, (name == "wan").then(|| SPARE.both())]));
        entry["reversePath"] = pick(json!(["strict", "strict", "strict", "loose"]));
        entry
    };
    let mut interfaces = vec![interface("wan", plan::OFFICE), interface("lan", plan::LAN)];
    let more = pick(json!([[], ["pods"], ["pods", "pod0"], ["pod*"]]));
    let sources = pick(json!([null, SPARE_ON_PODS.both()]));
    let inner = |name| json!({"name": name, "scheme": "internal", "snatAddresses": sources});
    interfaces.extend(more.as_array().unwrap().iter().map(inner));
    let (everybody, office) = (["0.0.0.0/0", "::/0"], plan::OFFICE.subnets());
    json!({
        "manifests": pick(json!([["services/"], ["services/objects.json"]])),
        "clusterCIDRs": pick(json!([plan::CLUSTER_CIDRS, plan::CLUSTER_CIDRS, null])),
        "serviceCIDRs": pick(json!([plan::SERVICE_CIDRS, null])),
        "interfaces": interfaces,
        "zones": {"staff": pick(json!([{"interfaces": ["lan"]}, {"sources": office}, {"interfaces": ["lan", "wan"]}]))},
        "nodePorts": pick(json!([
            {}, {"sourceRanges": everybody}, {"sourceRanges": office}, {"addresses": plan::GATEWAY_LAN.subnets()},
        ])),
        "externalIPs": pick(json!([{}, {"allow": plan::INGRESS_CIDRS}])),
        "egress": pick(json!([
            [], [{"from": plan::CLUSTER_CIDRS, "interface": "wan"}], [{"from": everybody, "interface": "wan", "except": office}],
            [{"from": plan::CLUSTER_CIDRS, "interface": "wan", "addresses": SPARE.both()}],
        ])),
        "snat": {"ports": pick(json!(["49152-65535", "40000-40999", "61000-65535"])), "always": pick(json!([true, false]))},
        "mssClamp": pick(json!([true, false])),
        "firewall": pick(json!(["consult", "bypass"])),
        "conntrack": {"maxFlows": 16384, "timeouts": {"udp": pick(json!(["5m", "1h"])), "udpExchange": "5m",
            "tcpEstablished": pick(json!(["1h", null]))}},
        "probes": pick(json!([{}, {"interval": "3s"}])),
    })
}

/// One way from a client to a destination, and the conversation on it.
struct Path {
    client: Client,
    question: String,
    to: SocketAddr,
    open: Option<Conversation>,
}

impl Path {
    fn all(host: &Netns, from: Dual, destinations: &[(Dual, u16)]) -> Vec<Self> {
        let each = destinations.iter().flat_map(|&(address, port)| address.ports(port));
        let of = |to: SocketAddr| {
            [("tcp", Client::tcp(host)), ("udp", Client::udp(host))].map(|(protocol, client)| {
                let question =
                    format!("explain --from {} --to {to} --protocol {protocol}", from.of(Family::of(to.ip())));
                Self { client: client.source(from), question, to, open: None }
            })
        };
        each.flat_map(of).collect()
    }
}

#[test]
fn whatever_the_new_config_admits_goes_on_through_a_reload() {
    let seed = std::env::var("CAUSEWAY_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let (net, mut rng) = (Topology::new(), Rng::with_seed(seed));
    let (_servers, _outside) =
        (net.serve_backends(), Server::start(&net.internet, "outside", &plan::STRANGER.ports(80)));
    // With no egress rule a pod is routed as it is.
    net.internet.route(plan::CLUSTER_CIDRS, plan::GATEWAY_WAN);
    let zoned = Service::new("zoned", plan::cluster_ip(12)).load_balancer([ZONED]).annotate("causeway/zones", "staff");
    let external = Service::new("external", plan::cluster_ip(13)).external_ips([EXTERNAL]);
    let objects =
        [traffic::services(plan::A), zoned.backends([plan::B]).objects(), external.backends([plan::C]).objects()];
    let mut dpd = Dpd::with_manifests(&net.gateway, random_config(&mut rng), &objects.concat());

    let frontends = [WEB_CLUSTER_IP, WEB, KEPT, ZONED, EXTERNAL].map(|address| (address, 80));
    let frontends = [&frontends[..], &[(plan::GATEWAY_LAN, NODE_PORT), (plan::GATEWAY_WAN, NODE_PORT)]].concat();
    let clients = [
        (&net.lan, plan::LAN),
        (&net.internet, plan::OFFICE),
        (&net.pod, plan::POD),
        (&net.gateway, plan::GATEWAY_LAN),
    ];
    let mut paths: Vec<_> = clients.into_iter().flat_map(|(host, from)| Path::all(host, from, &frontends)).collect();
    paths.extend(Path::all(&net.pod, plan::POD, &[(plan::STRANGER, 80)]));
    let direct = plan::A.ports(plan::BACKEND_PORT);
    let mut hosts_own: Vec<_> = Client::both(&net.gateway).iter().flat_map(|it| direct.map(|to| it.open(to))).collect();

    let (mut carried, mut refused) = (0, 0);
    for _ in 0..RELOADS {
        for path in &mut paths {
            let told = dpd.ctl(&path.question);
            // An egress rule also forwards what goes to an external IP that is refused.
            if told["verdict"] != "forwarded" || told["service"].is_null() && EXTERNAL.both().contains(&path.to.ip()) {
                refused += usize::from(path.open.take().is_some());
                continue;
            }
            carried += usize::from(path.open.is_some());
            let asked = path.open.get_or_insert_with(|| path.client.open(path.to)).try_ask();
            assert!(
                asked.is_ok(),
                "seed {seed}: `{}` admits it, but {asked:?} under {:#}",
                path.question,
                dpd.config()
            );
        }
        hosts_own.iter_mut().for_each(|own| assert_eq!(own.ask().server, "a"));
        let reloads = dpd.log().matches("the config is reloaded").count();
        dpd.set_config(&random_config(&mut rng));
        eventually("the config is reloaded", || dpd.log().matches("the config is reloaded").count() > reloads);
    }
    assert!(carried > 500 && refused > 20, "{carried} carried and {refused} refused show too little");
}

#[test]
fn snat_ports_stay_reserved_while_flows_have_them() {
    let (net, mut config) = (Topology::new(), traffic::config());
    config["snat"] = json!({"ports": "40000-40003"});
    let (_servers, mut dpd) =
        (net.serve_backends(), Dpd::with_manifests(&net.gateway, config, &traffic::services(plan::A)));
    let mut open = Client::tcp(&net.lan).open(WEB.port(Family::V4, 80));
    let port = open.ask().source.port();
    let mut config = dpd.config();
    config["snat"] = json!({"ports": "61000-65535"});
    dpd.set_config(&config);
    let is_reserved = |ports: &str| net.gateway.run("cat /proc/sys/net/ipv4/ip_local_reserved_ports").trim() == ports;
    eventually("the port in use is kept", || is_reserved(&format!("{port},61000-65535")));
    dpd.restart();
    assert!(is_reserved(&format!("{port},61000-65535")));
    assert_eq!(open.ask().server, "a");
    dpd.ctl("flows --delete --all");
    eventually("it is given back", || is_reserved("61000-65535"));
}
