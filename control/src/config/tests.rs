//! Configs as people write them, right and wrong, and the manual's account of them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::*;

const LAN: &str = "interfaces: [{name: lan, scheme: internal}, {name: wan, scheme: internet-facing}]\n";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/cw/c.yaml")).map_err(|error| error.to_string())
}

/// `more` begins on line 2.
fn with(more: &str) -> Config {
    parse(&format!("{LAN}{more}")).unwrap()
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn manual() -> String {
    fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md")).unwrap()
}

#[test]
fn every_key_reaches_its_field() {
    let config = parse(
        r#"
nodeName: gw-1
kubeconfig: kube/config
manifests: [services/, /srv/a.yaml]
clusterCIDRs: [10.42.0.9/16, "fd00:42::/56"]
serviceCIDRs: [10.43.0.0/16]
interfaces:
  - {name: "tun*", scheme: internal}
  - {name: eth9, scheme: internet-facing, internalSources: [10.0.0.0/8], snatAddresses: [10.0.0.7], attach: tc, reversePath: loose}
clients: {ada: [10.8.0.2]}
zones: {vpn: {interfaces: [tun0], clients: ["a*"]}, dc: {sources: [172.17.0.1], ipsec: true}}
access:
  vpn: [{namespaces: [a], services: ["a/*"], labels: {v: 1}, ports: [80, 90-99], addresses: [10.1.0.0/16]}]
  dc:
connectionLog: {file: log, ipfix: 192.0.2.9}
limits: {internet-facing: {flows: 20, newFlowsPerSecond: 2}, internal: {flows: 30}}
nodePorts: {addresses: [192.168.50.0/24], sourceRanges: []}
externalIPs: {allow: [192.0.2.0/24]}
egress: [{from: [10.8.0.0/24], interface: eth9, except: [10.0.0.0/8], addresses: [203.0.113.2]}]
snat: {ports: 2000-2999, always: true}
conntrack:
  maxFlows: 1024
  timeouts: {tcpOpening: 1, tcpEstablished: 2h, tcpHalfClosed: 1m30s, tcpClosed: 4s, tcpReset: "5", udp: 6,
             udpExchange: 7, udpDns: 8, sctp: 1d, icmp: 0.5m}
mssClamp: false
kernelPath: false
firewall: bypass
workers: {cores: [3, 1], busyPoll: true}
stateDir: state
healthzBindAddress: "[::]:1"
metricsBindAddress: ""
log: {format: json, level: debug}
probes: {interval: 500ms, timeout: .2s, rise: 4, fall: 5, concurrency: 6}
fleet:
  lease: {namespace: gw, name: edge, duration: 3s}
  loadBalancerClass: example.com/gw
  pools: [{name: p, scheme: internal, autoAssign: false, addresses: [192.0.2.16/30, "2001:db8::1 - 2001:db8::9"]}]
  announce: {interfaces: [eth9], serviceRange: ["tun*"]}
  bgp: {table: 200, grace: 4s}
  track: [cni0]
  replication: {address: ":10257", keyFile: key}
offline: {tun0: {addresses: [10.8.0.1/24], routes: [0.0.0.0/0], mtu: 1400}}
"#,
    )
    .unwrap();
    let tunnels = InterfaceConfig {
        name: "tun*".into(),
        scheme: Scheme::Internal,
        internal_sources: vec![],
        snat_addresses: vec![],
        attach: Attach::Auto,
        device: None,
        reverse_path: ReversePath::Strict,
    };
    let nic = InterfaceConfig {
        name: "eth9".into(),
        scheme: Scheme::InternetFacing,
        internal_sources: vec![net("10.0.0.0/8")],
        snat_addresses: vec![ip("10.0.0.7")],
        attach: Attach::Tc,
        device: None,
        reverse_path: ReversePath::Loose,
    };
    let timeouts = Timeouts {
        tcp_opening: 1,
        tcp_established: 7200,
        tcp_half_closed: 90,
        tcp_closed: 4,
        tcp_reset: 5,
        udp: 6,
        udp_exchange: 7,
        udp_dns: 8,
        sctp: 86400,
        icmp: 30,
    };
    let addresses = vec![ip("192.0.2.16")..=ip("192.0.2.19"), ip("2001:db8::1")..=ip("2001:db8::9")];
    let millis = Duration::from_millis;
    let grant = causeway_dataplane::spec::GrantSpec {
        namespaces: Some(vec!["a".into()]),
        services: Some(vec!["a/*".into()]),
        labels: Some(vec![("v".into(), "1".into())]),
        ports: Some(vec![80..=80, 90..=99]),
        addresses: Some(vec![net("10.1.0.0/16")]),
    };
    let expected = Config {
        node_name: "gw-1".into(),
        api: ApiAccess::Kubeconfig("/etc/cw/kube/config".into()),
        manifests: vec!["/etc/cw/services".into(), "/srv/a.yaml".into()],
        cluster_cidrs: vec![net("10.42.0.0/16"), net("fd00:42::/56")],
        service_cidrs: vec![net("10.43.0.0/16")],
        interfaces: vec![tunnels, nic],
        zones: vec![
            ZoneConfig {
                name: "vpn".into(),
                interfaces: Some(vec!["tun0".into()]),
                clients: Some(vec!["a*".into()]),
                ..Default::default()
            },
            ZoneConfig {
                name: "dc".into(),
                sources: Some(vec![net("172.17.0.1/32")]),
                ipsec: true,
                ..Default::default()
            },
        ],
        clients: vec![("ada".into(), vec![net("10.8.0.2/32")])],
        access: vec![("vpn".into(), vec![grant]), ("dc".into(), vec![])],
        connection_log: ConnectionLogConfig { file: Some("/etc/cw/log".into()), ipfix: "192.0.2.9:4739".parse().ok() },
        limits: Limits {
            internet_facing: ClientLimit { flows: Some(20), new_flows_per_second: Some(2) },
            internal: ClientLimit { flows: Some(30), new_flows_per_second: None },
        },
        node_ports: NodePortsConfig { addresses: Some(vec![net("192.168.50.0/24")]), source_ranges: Some(vec![]) },
        external_ips: ExternalIpsConfig { allow: Some(vec![net("192.0.2.0/24")]) },
        egress: vec![EgressConfig {
            from: vec![net("10.8.0.0/24")],
            interface: "eth9".into(),
            except: vec![net("10.0.0.0/8")],
            addresses: vec![ip("203.0.113.2")],
        }],
        snat: SnatConfig { ports: 2000..=2999, always: true },
        conntrack: ConntrackConfig { max_flows: 1024, timeouts },
        mss_clamp: false,
        kernel_path: false,
        firewall: FirewallMode::Bypass,
        workers: WorkersConfig { cores: vec![3, 1], busy_poll: true },
        state_dir: "/etc/cw/state".into(),
        data_dir: "/etc/cw/state/data".into(),
        node_name_is_guessed: false,
        healthz_bind_address: Some("[::]:1".parse().unwrap()),
        metrics_bind_address: None,
        log: LogConfig { format: LogFormat::Json, level: tracing::Level::DEBUG },
        probes: ProbeConfig { interval: millis(500), timeout: millis(200), rise: 4, fall: 5, concurrency: 6 },
        fleet: FleetConfig {
            lease: LeaseConfig { namespace: "gw".into(), name: "edge".into(), duration: millis(3000) },
            load_balancer_class: Some("example.com/gw".into()),
            pools: vec![PoolConfig { name: "p".into(), scheme: Scheme::Internal, addresses, auto_assign: false }],
            announce: Some(AnnounceConfig { interfaces: vec!["eth9".into()], service_range: vec!["tun*".into()] }),
            bgp: Some(BgpConfig { table: 200, grace: millis(4000) }),
            track: vec!["cni0".into()],
            replication: Some(ReplicationConfig {
                address: "0.0.0.0:10257".parse().unwrap(),
                key_file: "/etc/cw/key".into(),
            }),
        },
        offline: vec![OfflineLink {
            name: "tun0".into(),
            addresses: vec![net("10.8.0.1/24")],
            routes: vec![net("0.0.0.0/0")],
            mtu: 1400,
        }],
    };
    assert_eq!(config, expected);
}

#[test]
fn the_api_server_is_used_unless_only_manifests_are_given() {
    for (text, api) in [
        ("", ApiAccess::InCluster),
        ("manifests: [a]", ApiAccess::None),
        ("manifests: []", ApiAccess::None),
        ("manifests: [a]\nkubeconfig: in-cluster", ApiAccess::InCluster),
        ("manifests: [a]\nkubeconfig: /k", ApiAccess::Kubeconfig("/k".into())),
    ] {
        assert_eq!(with(text).api, api, "{text}");
    }
}

#[test]
fn a_device_is_read_as_lspci_and_dpdk_write_it() {
    for (written, arguments) in [
        ("0000:00:04.0", "0000:00:04.0"),
        ("00:04.0", "0000:00:04.0"),
        ("3B:00.1", "0000:3b:00.1"),
        ("net_memif0, role=server, id=1", "net_memif0,role=server,id=1"),
    ] {
        let config =
            parse(&format!("interfaces:\n- name: e\n  scheme: internal\n  attach: dpdk\n  device: {written}")).unwrap();
        assert_eq!(Vec::from_iter(config.devices().map(|(_, device)| device.arguments())), [arguments]);
    }
}

#[test]
fn each_mistake_is_named_with_its_line() {
    let pool = |addresses: &str| format!("fleet: {{pools: [{{name: a, scheme: internal, addresses: [{addresses}]}}]}}");
    let after_interfaces: &[(&str, &str)] = &[
        ("clusterCidrs: []", "2: unknown key \"clusterCidrs\" in the config; did you mean `clusterCIDRs`?"),
        ("snat:\n  colour: 1", "3: unknown key \"colour\" in `snat`; the keys here are ports, always"),
        ("\"a\\e[2J\\n\": 1", "2: unknown key \"a\\u{1b}[2J\\n\""),
        ("mssClamp: true\nmssClamp: false", "3: the key \"mssClamp\" is already given on line 2"),
        ("mssClamp: 1", "2: `mssClamp` is \"1\"; write `true` or `false`"),
        ("clusterCIDRs: 10.0.0.0/8", "2: `clusterCIDRs` is \"10.0.0.0/8\"; write a list"),
        ("clusterCIDRs:\n- 10.0.0.0/8\n- 10.0.0.0/33", "4: an entry of `clusterCIDRs` is \"10.0.0.0/33\""),
        ("clusterCIDRs: [010.0.0.0/8]", "2: an entry of `clusterCIDRs` is \"010.0.0.0/8\""),
        ("clusterCIDRs: ['::ffff:10.0.0.0/104']", "2: an entry of `clusterCIDRs`"),
        ("clusterCIDRs: [10.0.0.0/8 11.0.0.0/8]", "2: an entry of `clusterCIDRs`"),
        ("serviceCIDRs: [0.0.0.0/0]", "2: an entry of `serviceCIDRs`"),
        (
            "zones:\n  vpn: {interfaces: [tum0]}",
            "3: zone \"vpn\" names interface \"tum0\", which is not in `interfaces` (lan, wan)",
        ),
        ("zones:\n  vpn:", "3: zone \"vpn\" gives no list"),
        ("zones: {'a,b': {sources: []}}", "2: an entry of `zones` is \"a,b\""),
        ("externalIPs:\n  allow:\n", "3: `externalIPs.allow` is empty; write a list, `[]` for none, or remove the key"),
        ("egress: [{from: [10.0.0.0/8], interface: eth7}]", "2: an egress rule names interface \"eth7\""),
        ("egress: [{interface: wan}]", "2: an entry of `egress` has no `from`"),
        ("egress: [{from: [], interface: wan}]", "2: `egress.from` is an empty list"),
        ("egress: [{from: [10.0.0.0/8], interface: wan, addresses: [0.0.0.0]}]", "2: an entry of `egress.addresses`"),
        ("snat: {ports: 9-8}", "2: `snat.ports` is \"9-8\""),
        ("snat: {ports: 0-8}", "2: `snat.ports`"),
        ("snat: {ports: 1-65536}", "2: `snat.ports`"),
        (
            "conntrack: {maxFlows: 134217729}",
            "2: `conntrack.maxFlows` is \"134217729\"; write a whole number from 1 to 134217728",
        ),
        ("conntrack: {maxFlows: 0}", "2: `conntrack.maxFlows`"),
        ("conntrack: {maxFlows: 0100}", "2: `conntrack.maxFlows`"),
        ("conntrack: {maxFlows: 1.000}", "2: `conntrack.maxFlows`"),
        ("conntrack: {maxFlows: 1,048,576}", "2: unknown key \"048\""),
        ("conntrack: {timeouts: {udp: 1500ms}}", "2: `conntrack.timeouts.udp` is \"1500ms\"; write whole seconds"),
        ("conntrack: {timeouts: {udp: 1m30}}", "2: `conntrack.timeouts.udp`"),
        ("conntrack: {timeouts: {udp: -1}}", "2: `conntrack.timeouts.udp`"),
        ("limits: {internal: {flows: 0}}", "2: `limits.internal.flows` is \"0\"; write a whole number from 1"),
        ("limits: {internetFacing: {flows: 1}}", "2: unknown key \"internetFacing\" in `limits`; did you mean"),
        ("limits: {flows: 1}", "2: unknown key \"flows\" in `limits`"),
        ("workers: {cores: [1, 1]}", "2: `workers.cores` names CPU 1 twice"),
        ("healthzBindAddress: localhost:1", "2: `healthzBindAddress` is \"localhost:1\""),
        ("metricsBindAddress: 127.0.0.1:10256", "2: `healthzBindAddress` and `metricsBindAddress` share port 10256"),
        ("probes: {interval: 1s, timeout: 2s}", "2: `probes.timeout`"),
        ("offline: {'tun*': {}}", "2: an entry of `offline` is \"tun*\""),
        ("fleet: {bgp: {table: 254}}", "2: `fleet.bgp.table`"),
        ("fleet: {lease: {namespace: a.b}}", "2: `fleet.lease.namespace`"),
        ("fleet: {lease: {namespace: ../x}}", "2: `fleet.lease.namespace`"),
        ("fleet: {announce: {}}", "2: `fleet.announce` names no interface"),
        ("fleet: {announce: {serviceRange: [wan]}}", "2: an entry of `fleet.announce.serviceRange` is \"wan\""),
        (&pool("192.0.2.0/24, 192.0.2.9"), "2: an entry of `fleet.pools.addresses` is \"192.0.2.9\""),
        (&pool("192.0.2.9-192.0.2.1"), "2: an entry of `fleet.pools.addresses`"),
        (&format!("clusterCIDRs: [10.0.0.0/8]\n{}", pool("10.1.0.0/24")), "3: an entry of `fleet.pools.addresses`"),
        (&format!("manifests: [a]\n{}", pool("10.1.0.0/24")), "3: `fleet.pools` needs an API server"),
        ("---\nmssClamp: true", "3: a second YAML document"),
        ("nodeName: !env NAME", "2: the tag \"!env\" is not supported"),
        ("nodeName: {{ .Values.name }}", "2: a key is a list or a mapping"),
        ("snat:\n\talways: true", "3: not valid YAML"),
        ("nodePorts:\n  sourceRanges:", "3: `nodePorts.sourceRanges` is empty; write a list, `[]` for none"),
        ("zones:\n  vpn:\n    interfaces: [lan]\n    sources:", "5: `zones.*.sources` is empty; write a list"),
        ("fleet: {bgp: {}}", "2: `fleet.bgp` has no `table`; add it, as in `{table: 200}`"),
        ("log: {level: 3}", "2: `log.level` is \"3\"; write `error` or"),
        ("conntrack: {timeouts: {udp: 010}}", "2: `conntrack.timeouts.udp`"),
        ("a: &a [*a]", "2: an alias stands inside"),
    ];
    let whole = [
        ("# nothing\n", "1: the config is empty"),
        ("hello", "1: the config is \"hello\""),
        ("nodeName: a", "1: the config has no `interfaces`"),
        ("interfaces: []", "1: `interfaces` is an empty list"),
        ("interfaces:\n- name: eth0", "2: an entry of `interfaces` has no `scheme`"),
        (
            "interfaces:\n- {name: eth0, scheme: public}",
            "2: `interfaces.scheme` is \"public\"; write `internal` or `internet-facing`",
        ),
        ("interfaces:\n- {name: lo, scheme: internal}", "2: interface \"lo\" cannot be listed"),
        ("interfaces:\n- {name: a234567890123456, scheme: internal}", "2: `interfaces.name`"),
        (
            "interfaces:\n- {name: 'e*', scheme: internal}\n- {name: e0, scheme: internet-facing}",
            "3: interface \"e0\" is already matched by \"e*\"",
        ),
        (
            "interfaces:\n- {name: e, scheme: internal, internalSources: [10.0.0.0/8]}",
            "2: interface \"e\" is internal for every source",
        ),
        (
            "interfaces:\n- {name: e, scheme: internal, attach: dpdk}",
            "2: interface \"e\" has `attach: dpdk` and no `device`",
        ),
        (
            "interfaces:\n- {name: e, scheme: internal, device: net_memif0}",
            "2: interface \"e\" has a `device`; add `attach",
        ),
        (
            "interfaces:\n- {name: e, scheme: internal, attach: dpdk, device: eth0}",
            "2: `interfaces.device` is \"eth0\"",
        ),
        ("interfaces:\n- {name: e, scheme: internal, attach: dpdk, device: '00:20.0'}", "2: `interfaces.device`"),
        (
            "interfaces:\n- {name: e, scheme: internal, attach: dpdk, device: 'net_memif0,server'}",
            "2: `interfaces.device`",
        ),
        (
            "interfaces:\n- {name: e, scheme: internal, attach: dpdk, device: 'net_memif0,secrt=x'}",
            "2: `interfaces.device`",
        ),
        (
            "interfaces:\n- {name: 'e*', scheme: internal, attach: dpdk, device: net_memif0}",
            "2: interface \"e*\" is a pattern",
        ),
        (
            "interfaces:\n- {name: a, scheme: internal, attach: dpdk, device: '0000:0b:00.1'}\n\
             - {name: b, scheme: internal, attach: dpdk, device: 0B:00.1}",
            "3: interface \"b\" has the same device as \"a\"",
        ),
    ];
    let cases = after_interfaces.iter().map(|&(text, start)| (format!("{LAN}{text}"), start));
    for (text, start) in cases.chain(whole.map(|(text, start)| (text.to_owned(), start))) {
        let error = parse(&text).expect_err(&text);
        assert!(error.starts_with(&format!("/etc/cw/c.yaml:{start}")), "{text}\ngave {error}");
        assert!(error.contains("; ") && !error.contains(char::is_control), "{error}");
    }
}

#[test]
fn no_slip_in_access_admits_anybody() {
    let zones = "zones: {vpn: {interfaces: [lan]}, named: {clients: [a]}}\n";
    for (text, start) in [
        ("access:", "3: `access` is"),
        ("access: {vnp: []}", "3: `access` names zone \"vnp\", which is not in `zones`; did you mean `vpn`?"),
        ("access: {named: []}", "3: `access` names zone \"named\", which does not say where"),
        ("access:\n  vpn:\n  - {}", "5: an entry of `access.*`"),
        ("access:\n  vpn:\n  -", "5: an entry of `access.*`"),
        ("access:\n  vpn:\n  - namespaces: [a]\n    ports:", "6: `access.*.ports` has no value"),
        ("access: {vpn: [{namespaces: [a], labels: {}}]}", "3: `access.*.labels` has no value"),
        ("access: {vpn: [{labels: {tier: }}]}", "3: an entry of `access.*.labels`"),
        ("access: {vpn: [{labels: {tier: 'w*'}}]}", "3: an entry of `access.*.labels`"),
        ("access: {vpn: [{namespace: [a]}]}", "3: unknown key \"namespace\""),
        ("access: {vpn: [{namespaces: ['a.*']}]}", "3: an entry of `access.*.namespaces`"),
        ("access: {vpn: [{services: [web]}]}", "3: an entry of `access.*.services`"),
        ("access: {vpn: [{ports: [https]}]}", "3: an entry of `access.*.ports`"),
        ("access: {vpn: {namespaces: [a]}}", "3: an entry of `access`"),
        ("clients:\n  a: [10.0.0.1]\n  b: [10.0.0.1/32]", "5: an entry of `clients.*`"),
        ("clients: {10.0.0.1: [10.0.0.1]}", "3: an entry of `clients`"),
        ("connectionLog: {ipfix: 'collector:4739'}", "3: `connectionLog.ipfix`"),
    ] {
        let error = parse(&format!("{LAN}{zones}{text}")).expect_err(text);
        assert!(error.starts_with(&format!("/etc/cw/c.yaml:{start}")) && error.contains("; "), "{text}\ngave {error}");
    }
    for clients in ["", "['dev-[0-9]']", "[10.8.0.2]"] {
        assert!(parse(&format!("{LAN}zones: {{z: {{interfaces: [lan], clients: {clients}}}}}")).is_err(), "{clients}");
    }
}

#[test]
fn other_spellings_read_the_same() {
    let plain = "nodeName: 'no'\ninterfaces:\n- {name: a, scheme: internal}\n- {name: b, scheme: internal}\nconntrack: {maxFlows: 2000000}\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let json = "{\n\t\"nodeName\": \"no\", \"conntrack\": {\"maxFlows\": 2000000}, \"zones\": null,\n\t\"interfaces\": \
                [{\"name\": \"a\", \"scheme\": \"internal\"},{\"name\":\"b\",\"scheme\":\"internal\"}]}";
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [
        plain.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{plain}").into_bytes(),
        format!("---\n{plain}...\n---\n# the end\n").into_bytes(),
        plain.replace("'no'", "no").replace("2000000", "2e+06").into_bytes(),
        plain.replace("{name: a", "&a {name: a").replace("b, scheme: internal", "b, <<: *a").into_bytes(),
        format!("{plain}mssClamp:\nsnat:\n  ports:\negress:\nfleet: {{bgp: ~}}\n").into_bytes(),
        json.into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        fs::write(&file, &bytes).unwrap();
        assert_eq!(Config::load(file.path()), Ok(parse(plain).unwrap()), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn damaged_and_oversized_files_meet_a_limit() {
    let bomb = (1..12).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","))
    });
    let deep_aliases = (1..100).fold("a0: &a0 []\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{}]\n", n - 1));
    let long_aliases = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), ["*a"; 1000].join(","));
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, part) in [
        (bomb.into_bytes(), "aliases expand past the limit"),
        (long_aliases.into_bytes(), "aliases expand past the limit"),
        (deep_aliases.into_bytes(), "nested deeper than the limit of 64"),
        (format!("{}{}", "[".repeat(100), "]".repeat(100)).into_bytes(), "nested deeper than the limit of 64"),
        ("[".repeat(100_000).into_bytes(), "nested deeper than the limit of 64"),
        ("- ".repeat(100_000).into_bytes(), "nested deeper than the limit of 64"),
        (vec![b'#'; (1 << 20) + 1], "larger than the limit of 1 MiB"),
        (format!("{LAN}\0snat: 1").into_bytes(), ":2: the text holds a NUL byte"),
        (b"\n\n# caf\xe9".to_vec(), ":3: the text is not UTF-8"),
    ] {
        fs::write(&file, bytes).unwrap();
        let error = Config::load(file.path()).unwrap_err().to_string();
        assert!(error.contains(part), "{error}");
    }
    assert!(Config::load(&file.path().with_extension("absent")).unwrap_err().to_string().contains("cannot be read"));
}

#[test]
fn patterns_match_whole_names() {
    for (pattern, name, matches) in [
        ("tun0", "tun0", true),
        ("tun", "tun0", false),
        ("tun*", "tun", true),
        ("tun*", "atun0", false),
        ("*.10", "eth0.10.10", true),
        ("*.10", "eth0.100", false),
        ("e*s?", "enp0s3", true),
        ("wg?", "wg10", false),
    ] {
        assert_eq!(name_matches(pattern, name), matches, "{pattern} {name}");
    }
    let config = parse("interfaces: [{name: wan, scheme: internet-facing}, {name: '*', scheme: internal}]").unwrap();
    let schemes = ["wan", "eth0", "lo", "causeway0"].map(|name| config.interface(name).map(|found| found.scheme));
    assert_eq!(schemes, [Some(Scheme::InternetFacing), Some(Scheme::Internal), None, None]);
}

#[test]
fn a_reload_names_and_holds_back_the_keys_that_need_a_restart() {
    let running = with("");
    let reloadable = "mssClamp: false\nconntrack: {timeouts: {udp: 9}}";
    assert_eq!(with(reloadable).keys_needing_restart(&running), [""; 0]);
    let changed = with(
        "mssClamp: false\nconntrack: {maxFlows: 9, timeouts: {udp: 9}}\nnodeName: renamed\nkubeconfig: k\nstateDir: s\n\
         workers: {busyPoll: on}\nhealthzBindAddress: ':1'\nmetricsBindAddress: ':2'\nlog: {level: warn}",
    );
    let keys = changed.keys_needing_restart(&running);
    assert_eq!(
        keys.join(" "),
        "nodeName kubeconfig conntrack.maxFlows workers stateDir healthzBindAddress metricsBindAddress log"
    );
    assert_eq!(changed.reloaded_over(&running), with(reloadable));
    let manual = manual();
    let (_, reloading) = manual.split_once("## Reloading").unwrap();
    assert!(keys.iter().all(|key| reloading.contains(&format!("`{key}`"))));
}

/// The key and the default of each row of the manual's tables of keys.
fn documented_keys(manual: &str) -> Vec<(&str, &str)> {
    let tables = manual.split("| Key | Default | Meaning |\n|---|---|---|\n").skip(1);
    let rows = tables.flat_map(|table| table.lines().take_while(|line| line.starts_with('|')));
    rows.map(|row| row.split('|').map(str::trim).collect::<Vec<_>>()).map(|cells| (cells[1], cells[2])).collect()
}

/// Every key at or under `path`, found by offering a key that no section has, as itself, in a list and under a name.
fn keys_under(path: &str) -> Vec<String> {
    let section = ["", "[]", ".*", ".*[]"].into_iter().find_map(|step| {
        let path = format!("{path}{step}");
        let text = path.rsplit('.').fold("{zzzzzz: 1}".to_owned(), |value, key| match key.strip_suffix("[]") {
            _ if key.is_empty() => value,
            Some(key) => format!("{{{}: [{value}]}}", key.replace('*', "name")),
            None => format!("{{{}: {value}}}", key.replace('*', "name")),
        });
        let error = parse(&text).unwrap_err();
        let keys = error.split_once("the keys here are ")?.1.split(", ");
        Some(keys.flat_map(|key| keys_under(&format!("{path}.{key}"))).collect())
    });
    section.unwrap_or_else(|| vec![path[1..].to_owned()])
}

#[test]
fn the_manual_lists_exactly_the_keys() {
    let manual = manual();
    let mut documented: Vec<_> = documented_keys(&manual).iter().map(|(key, _)| key.trim_matches('`')).collect();
    let mut keys = keys_under("");
    documented.sort_unstable();
    keys.sort_unstable();
    assert_eq!(documented, keys);
}

#[test]
fn the_manuals_defaults_are_the_defaults() {
    let manual = manual();
    let literal =
        |cell: &'_ str| cell.strip_prefix('`')?.strip_suffix('`').filter(|v| !v.contains('`')).map(str::to_owned);
    let mut checked = 0;
    for (key, default) in documented_keys(&manual) {
        let (Some(key), Some(default)) = (literal(key), literal(default)) else { continue };
        let (given, omitted) = if let Some(key) = key.strip_prefix("interfaces[].") {
            let entry = |more: &str| format!("interfaces: [{{name: a, scheme: internal, {more}}}]");
            (entry(&format!("{key}: {default}")), entry(""))
        } else if let Some(key) = key.strip_prefix("fleet.pools[].") {
            let pool = |more: &str| {
                format!("{LAN}fleet: {{pools: [{{name: a, scheme: internal, addresses: [192.0.2.0/28], {more}}}]}}")
            };
            (pool(&format!("{key}: {default}")), pool(""))
        } else if let Some(key) = key.strip_prefix("fleet.bgp.") {
            (
                format!("{LAN}fleet: {{bgp: {{table: 9, {key}: {default}}}}}"),
                format!("{LAN}fleet: {{bgp: {{table: 9}}}}"),
            )
        } else if let Some(key) = key.strip_prefix("offline.*.") {
            (format!("{LAN}offline: {{lan: {{{key}: {default}}}}}"), format!("{LAN}offline: {{lan: {{}}}}"))
        } else {
            let nested = key.rsplit('.').fold(format!("'{default}'"), |value, key| format!("{{{key}: {value}}}"));
            (format!("{LAN}<<: {nested}"), LAN.to_owned())
        };
        assert_eq!(parse(&given), Ok(parse(&omitted).unwrap()), "{key}");
        checked += 1;
    }
    assert!(checked >= 30, "only {checked} defaults were found");
}

#[test]
fn the_manuals_examples_are_valid() {
    let manual = manual();
    let examples: Vec<_> = manual.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(examples.len() >= 2);
    for example in examples {
        parse(example).unwrap();
    }
}

#[test]
fn a_service_range_may_lie_inside_the_pods_but_not_cover_them() {
    for (services, is_sound) in [("10.42.0.0/16", false), ("10.0.0.0/8", false), ("10.42.128.0/17", true)] {
        let text = format!(
            "interfaces: [{{name: a, scheme: internal}}]\nclusterCIDRs: [10.42.0.0/16]\nserviceCIDRs: [{services}]"
        );
        assert_eq!(Config::parse(&text, Path::new("c")).is_ok(), is_sound, "{services}");
    }
}

#[test]
fn the_data_directory_follows_a_state_directory_that_is_moved() {
    let data_dir = |keys: &str| {
        Config::parse(&format!("interfaces: [{{name: a, scheme: internal}}]\n{keys}"), Path::new("/c"))
            .map(|it| it.data_dir)
            .ok()
    };
    let found = ["stateDir: /run/causeway", "stateDir: /s", "stateDir: /s\ndataDir: /d", "dataDir: /run/causeway"]
        .map(data_dir);
    assert_eq!(found, [Some("/var/lib/causeway".into()), Some("/s/data".into()), Some("/d".into()), None]);
}

#[test]
fn printable_text_keeps_its_letters_and_cannot_steer_a_terminal() {
    assert_eq!(error::printable("é\u{1b}\n\u{202e}\u{2067}\u{200f}"), r"é\u{1b}\n\u{202e}\u{2067}\u{200f}");
}

#[test]
fn a_time_that_overflows_or_lacks_a_number_is_refused() {
    assert_eq!(["18446744073709551615s1000ms", "h30m"].map(parse_time), [None; 2]);
}
