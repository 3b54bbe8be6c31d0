//! The suggested config, on machines of several shapes.

use std::path::Path;

use causeway_control::config::{Attach, Config};
use causeway_dataplane::spec::Scheme::{Internal, InternetFacing};
use causeway_lab::{Netns, eventually};
use causeway_tools::init::suggest;

use crate::{assert_mentions, attach_foreign_xdp, in_host, parse};

fn load(text: &str) -> Config {
    Config::parse(text, Path::new("causeway.yaml")).unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

#[test]
fn only_links_that_the_internet_cannot_reach_are_internal() {
    in_host(|host, kernel| {
        attach_foreign_xdp(host, "wan");
        kernel.ensure_host_port(1).unwrap();
        host.sh("ip addr add 10.0.0.7/24 dev wan; ip route add default via 10.0.0.1
                 ip addr add 192.168.50.1/24 dev lan
                 ip link add name no type bridge; ip addr add 203.0.113.1/24 dev no
                 ip link add name '#\"1' type bridge; ip addr add 10.8.0.1/24 dev '#\"1'
                 ip link add cni0 type veth peer pod; ip link set cni0 up; ip link set pod up
                 ip addr add 10.42.3.1/24 dev cni0
                 ip link add spare type veth peer far; ip link set spare up; ip link set far up
                 ip addr add 10.1.0.7/24 dev spare; ip route add default via 10.1.0.1 metric 200");
        eventually("the links settle", || !host.ip("route").contains("linkdown"));
        let text = suggest().unwrap();
        let config = load(&text);
        let listed = Vec::from_iter(config.interfaces.iter().map(|entry| (&*entry.name, entry.scheme, entry.attach)));
        let expected = [
            ("lan", Internal, Attach::Auto),
            ("wan", InternetFacing, Attach::Auto),
            ("no", InternetFacing, Attach::Auto),
            ("#\"1", Internal, Attach::Auto),
            ("spare", InternetFacing, Attach::Auto),
        ];
        assert_eq!(listed, expected);
        assert_mentions(&text, &["10.42.3.0/24"]);

        let offered = ["internalSources:", "clusterCIDRs:", "egress:", "  - {from"];
        let accepted = load(&offered.iter().fold(text, |text, key| text.replace(&format!("# {key}"), key)));
        assert_eq!(accepted.interfaces[1].internal_sources, [parse::<ipnet::IpNet>("10.0.0.0/24")]);
        assert_eq!((accepted.cluster_cidrs.len(), &*accepted.egress[0].interface), (1, "wan"));
    });
}

#[test]
fn a_machine_with_no_network_still_gets_a_valid_config() {
    let config = load(&Netns::new("bare").enter(suggest).unwrap());
    assert_eq!(config.interfaces[0].scheme, InternetFacing);
}
