//! As many pod links as a node will ever have.
//!
//! The kernel holds a lock of the whole machine's while it frees each link's hooks, so this runs apart from other tests.

use std::net::Ipv4Addr;

use causeway_lab::{Client, Dpd, Dual, Family, Netns, Service, Topology, eventually, http, plan};
use serde_json::json;

const WEB: Dual = plan::cluster_ip(10);

#[test]
fn a_thousand_pod_links_come_and_go_and_all_are_served() {
    const LINKS: u16 = 1000;
    let (net, pods, mut config) = (Topology::new(), Netns::new("many"), Topology::config());
    config["interfaces"].as_array_mut().unwrap().push(json!({"name": "cali*", "scheme": "internal"}));
    let _servers = net.serve_backends();
    let mut dpd = Dpd::with_manifests(&net.gateway, config, &Service::new("web", WEB).backends([plan::A]).objects());
    // The neighbour tables are the whole machine's, and only fixed entries do not count against their limit.
    [&net.gateway, &pods].into_iter().for_each(|host| host.sysctl("net/ipv6/conf/default/disable_ipv6", "1"));
    let address = |n: u16| Ipv4Addr::new(10, 42, 64 + (n / 250) as u8, 1 + (n % 250) as u8);
    let for_each =
        |links: &std::ops::Range<u16>, line: &dyn Fn(u16) -> String| links.clone().map(line).collect::<String>();
    let add = |links: std::ops::Range<u16>| {
        let (near, far) = ("02:00:00:00:00:01", "02:00:00:00:00:02");
        let queues = "numtxqueues 1 numrxqueues 1";
        net.gateway.ip(&for_each(&links, &|n| {
            format!(
                "link add cali{n} up address {near} {queues} type veth peer name p{n} address {far} {queues} \
                 netns {}\n\
                 route add {1} dev cali{n}\nneighbour add {1} dev cali{n} lladdr {far}\n",
                pods.path(),
                address(n),
            )
        }));
        pods.ip(&for_each(&links, &|n| {
            format!(
                "link set p{n} up\naddress add {0} dev p{n}\nneighbour add 169.254.1.1 dev p{n} lladdr {near}\n\
                 route add default via 169.254.1.1 dev p{n} onlink table {1}\nrule add from {0} table {1}\n",
                address(n),
                1000 + n,
            )
        }));
    };
    let assert_served = |dpd: &Dpd, links: std::ops::Range<u16>| {
        eventually("every link is served", || {
            let status = dpd.ctl("status");
            let all = status["interfaces"].as_array().unwrap().iter();
            let is_served = |it: &&serde_json::Value| it["up"] == true && it["attachment"] != "failed";
            all.filter(|it| it["name"].as_str().unwrap().starts_with("cali")).filter(is_served).count() == links.len()
        });
        for n in links {
            let client = Client::udp(&pods).source(Dual { v4: address(n), ..plan::POD });
            assert_eq!(client.ask(WEB.port(Family::V4, 80)).server, "a");
        }
        assert!(http::is_ok(&net.gateway, Dpd::HEALTH, "/healthz"));
        assert_eq!(dpd.ctl("status")["warnings"], json!([]));
    };
    add(0..LINKS);
    assert_served(&dpd, 0..LINKS);
    dpd.kill();
    dpd.start();
    assert_served(&dpd, 0..LINKS);
    let remove = |links| net.gateway.ip(&for_each(&links, &|n| format!("link del cali{n}\n")));
    remove(0..LINKS);
    add(LINKS..LINKS + 40);
    assert_served(&dpd, LINKS..LINKS + 40);
    remove(LINKS..LINKS + 40);
}
