//! Builds a `Config` from a YAML tree: defaults, and the checks of one key against another.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use causeway_dataplane::spec::{Scheme, Timeouts};

use super::error::{Fault, quoted};
use super::field::{Field, Read, Section};
use super::pattern::{is_pattern, name_matches};
use super::yaml::Documents;
use super::{
    ApiAccess, Attach, Config, ConntrackConfig, DEFAULT_DATA_DIR, DEFAULT_STATE_DIR, EgressConfig, ExternalIpsConfig,
    InterfaceConfig, LogConfig, LogFormat, MAX_FLOWS, NodePortsConfig, OfflineLink, ReversePath, RoutingConfig,
    SnatConfig, WorkersConfig, ZoneConfig, fleet,
};

const AN_INTERFACE: &str = "`interfaces: [{name: eth0, scheme: internal}]`";
/// Thirty days.
const MAX_TIMEOUT: u32 = 2_592_000;

pub(super) fn config(text: &str, folder: &Path) -> Read<Config> {
    let mut documents = Documents::new(text);
    let root =
        documents.next().unwrap_or_else(|| Err(Fault::at(1, format!("the config is empty; add {AN_INTERFACE}"))))?;
    if let Some(second) = documents.next().transpose()? {
        return Err(Fault::at(second.line, "a second YAML document begins here; a config is one, so remove the `---`"));
    }
    let root = Field::root(root).section()?;
    let path = |field: &Field| field.text("a path", |text| !text.contains(char::is_control)).map(|p| folder.join(p));

    let interfaces = interfaces(&root)?;
    let manifests = root.optional("manifests", |field| field.list(path))?;
    let api = match root.optional("kubeconfig", path)? {
        Some(file) if file == folder.join("in-cluster") => ApiAccess::InCluster,
        Some(file) => ApiAccess::Kubeconfig(file),
        None if manifests.is_some() => ApiAccess::None,
        None => ApiAccess::InCluster,
    };
    let cluster_cidrs = root.list("clusterCIDRs", Field::range)?;
    let service_cidrs = root.list("serviceCIDRs", |field| match field.range()? {
        net if net.prefix_len() == 0 => Err(field.expected("the range that ClusterIPs come from, not every address")),
        net if cluster_cidrs.iter().any(|pods| net.contains(pods)) => Err(field.fault(format!(
            "the service range {net} covers a range of `clusterCIDRs`, whose pods could not be reached; correct either"
        ))),
        net => Ok(net),
    })?;
    let taken = [cluster_cidrs.as_slice(), &service_cidrs].concat();
    let (node_ports, snat, conntrack) = (root.section("nodePorts")?, root.section("snat")?, root.section("conntrack")?);
    let (healthz_bind_address, metrics_bind_address) = bind_addresses(&root)?;
    let node_name = root.optional("nodeName", |f| {
        f.text("a Node's name, with no spaces", |text| !text.contains(char::is_whitespace))
    })?;
    let node_name =
        node_name.or_else(|| Some(std::env::var("NODE_NAME").ok()?.trim().to_owned()).filter(|it| !it.is_empty()));
    let state_dir = root.or("stateDir", PathBuf::from(DEFAULT_STATE_DIR), path)?;
    let usual =
        if state_dir == Path::new(DEFAULT_STATE_DIR) { DEFAULT_DATA_DIR.into() } else { state_dir.join("data") };
    let data_dir = root.or("dataDir", usual, |field| match path(field)? {
        same if same == state_dir => Err(field.expected("another folder than `stateDir`; it may lie inside that")),
        other => Ok(other),
    })?;

    Ok(Config {
        node_name_is_guessed: node_name.is_none(),
        // The kubelet registers under the host name in lower case.
        node_name: node_name
            .unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase()),
        manifests: manifests.unwrap_or_default(),
        zones: root.named("zones")?.iter().map(|(name, body)| zone(name, body, &interfaces)).collect::<Read<_>>()?,
        node_ports: NodePortsConfig {
            addresses: node_ports.restriction("addresses", Field::range)?,
            source_ranges: node_ports.restriction("sourceRanges", Field::range)?,
        },
        external_ips: ExternalIpsConfig { allow: root.section("externalIPs")?.restriction("allow", Field::range)? },
        egress: root.list("egress", |field| egress(field, &interfaces))?,
        snat: SnatConfig {
            ports: snat.or("ports", 49152..=65535, Field::ports)?,
            always: snat.or("always", false, Field::boolean)?,
        },
        conntrack: ConntrackConfig {
            max_flows: conntrack.or("maxFlows", 1 << 20, |f| f.number(1..=MAX_FLOWS))?,
            timeouts: timeouts(&conntrack.section("timeouts")?)?,
        },
        mss_clamp: root.or("mssClamp", true, Field::boolean)?,
        routing: RoutingConfig {
            ignore_rules: root.section("routing")?.list("ignoreRules", |f| f.number(0..=u32::MAX))?,
        },
        workers: workers(&root.section("workers")?)?,
        state_dir,
        data_dir,
        healthz_bind_address,
        metrics_bind_address,
        log: log(&root.section("log")?)?,
        probes: fleet::probes(&root.section("probes")?)?,
        fleet: fleet::fleet(&root.section("fleet")?, &interfaces, &api, &taken)?,
        offline: root.named("offline")?.iter().map(|(name, body)| offline(name, body)).collect::<Read<_>>()?,
        api,
        cluster_cidrs,
        service_cidrs,
        interfaces,
    })
}

pub(super) fn is_object_name(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || c == '-' || c == '.')
}

pub(super) fn scheme(section: &Section) -> Read<Scheme> {
    section
        .required("scheme", "`scheme: internal` or `scheme: internet-facing`")?
        .choice(&[("internal", Scheme::Internal), ("internet-facing", Scheme::InternetFacing)])
}

fn interface_name(field: &Field) -> Read<String> {
    field.text("an interface's name of up to 15 bytes, or a pattern with `*` or `?`", |text| {
        text.replace('*', "").len() <= 15
            && !text.contains(|c: char| c.is_whitespace() || c.is_control() || "/:,[]".contains(c))
    })
}

fn interfaces(root: &Section) -> Read<Vec<InterfaceConfig>> {
    let mut listed = Vec::new();
    root.required("interfaces", AN_INTERFACE)?
        .filled_list(|field| interface(field, &listed).map(|interface| listed.push(interface)))?;
    Ok(listed)
}

fn interface(field: &Field, earlier: &[InterfaceConfig]) -> Read<InterfaceConfig> {
    let section = field.section()?;
    let name_field = section.required("name", "one such as `name: eth0`")?;
    let name = interface_name(&name_field)?;
    if name == "lo" {
        return Err(name_field.fault("interface \"lo\" cannot be listed, as the host is always served; remove it"));
    }
    let hides = |other: &&InterfaceConfig| {
        other.name == name || (name_matches(&other.name, &name) && !(name.contains('*') && other.name.contains('?')))
    };
    if let Some(other) = earlier.iter().find(hides) {
        let (name, other) = (quoted(&name), quoted(&other.name));
        return Err(name_field.fault(format!(
            "interface {name} is already matched by {other}, and the first match wins; remove it, or list it first"
        )));
    }
    let scheme = scheme(&section)?;
    let internal_sources = section.list("internalSources", |field| match scheme {
        Scheme::InternetFacing => field.range(),
        Scheme::Internal => Err(field.fault(format!(
            "interface {} is internal for every source, so `internalSources` would narrow nothing; \
             remove it, or write `scheme: internet-facing`",
            quoted(&name)
        ))),
    })?;
    let hooks = [("auto", Attach::Auto), ("xdp", Attach::Xdp), ("zero-copy", Attach::ZeroCopy), ("tc", Attach::Tc)];
    let paths = [("strict", ReversePath::Strict), ("loose", ReversePath::Loose)];
    Ok(InterfaceConfig {
        name,
        scheme,
        internal_sources,
        snat_addresses: section.list("snatAddresses", Field::address)?,
        attach: section.or("attach", Attach::Auto, |f| f.choice(&hooks))?,
        reverse_path: section.or("reversePath", ReversePath::Strict, |f| f.choice(&paths))?,
    })
}

/// A name or pattern by which `owner` refers to entries of `interfaces`.
pub(super) fn listed_interface(field: &Field, owner: &str, listed: &[InterfaceConfig]) -> Read<String> {
    let name = interface_name(field)?;
    if listed.iter().any(|other| name_matches(&other.name, &name) || name_matches(&name, &other.name)) {
        return Ok(name);
    }
    let names = listed.iter().map(|interface| interface.name.as_str()).collect::<Vec<_>>().join(", ");
    let name = quoted(&name);
    Err(field.fault(format!(
        "{owner} names interface {name}, which is not in `interfaces` ({names}); correct the name, or list it there"
    )))
}

fn zone(name: &Field, body: &Field, listed: &[InterfaceConfig]) -> Read<ZoneConfig> {
    let is_plain = |text: &str| !text.contains(|c: char| c == ',' || c.is_whitespace() || c.is_control());
    let zone = name.text("a zone's name with no comma or space", is_plain)?;
    let owner = format!("zone {}", quoted(&zone));
    let section = body.section()?;
    let interfaces = section.restriction("interfaces", |field| listed_interface(field, &owner, listed))?;
    let sources = section.restriction("sources", Field::range)?;
    if interfaces.is_none() && sources.is_none() {
        return Err(
            name.fault(format!("{owner} gives no list, so it would hold everybody; add `interfaces` or `sources`"))
        );
    }
    Ok(ZoneConfig { name: zone, interfaces, sources })
}

fn egress(field: &Field, listed: &[InterfaceConfig]) -> Read<EgressConfig> {
    let section = field.section()?;
    let from = section.required("from", "the sources to translate, such as `from: [10.42.0.0/16]`")?;
    let from = from.filled_list(Field::range)?;
    let interface = section.required("interface", "the one that traffic leaves by, such as `interface: eth0`")?;
    Ok(EgressConfig {
        interface: listed_interface(&interface, "an egress rule", listed)?,
        except: section.list("except", Field::range)?,
        addresses: section.list("addresses", Field::address)?,
        from,
    })
}

fn timeouts(section: &Section) -> Read<Timeouts> {
    let default = Timeouts::default();
    let read = |key, default| section.or(key, default, |field| field.seconds(1..=MAX_TIMEOUT));
    Ok(Timeouts {
        tcp_opening: read("tcpOpening", default.tcp_opening)?,
        tcp_established: read("tcpEstablished", default.tcp_established)?,
        tcp_half_closed: read("tcpHalfClosed", default.tcp_half_closed)?,
        tcp_closed: read("tcpClosed", default.tcp_closed)?,
        tcp_reset: read("tcpReset", default.tcp_reset)?,
        udp: read("udp", default.udp)?,
        udp_exchange: read("udpExchange", default.udp_exchange)?,
        udp_dns: read("udpDns", default.udp_dns)?,
        sctp: read("sctp", default.sctp)?,
        icmp: read("icmp", default.icmp)?,
    })
}

fn workers(section: &Section) -> Read<WorkersConfig> {
    let mut cores = Vec::new();
    section.list("cores", |field| {
        let core = field.number(0..=libc::CPU_SETSIZE as u32 - 1)? as usize;
        if cores.contains(&core) {
            return Err(field.fault(format!("`workers.cores` names CPU {core} twice; each worker needs its own")));
        }
        cores.push(core);
        Ok(())
    })?;
    Ok(WorkersConfig { cores, busy_poll: section.or("busyPoll", false, Field::boolean)? })
}

fn bind_addresses(root: &Section) -> Read<(Option<SocketAddr>, Option<SocketAddr>)> {
    let healthz = root.or("healthzBindAddress", Some(([0, 0, 0, 0], 10256).into()), Field::bind_address)?;
    let metrics = root.or("metricsBindAddress", Some(([127, 0, 0, 1], 10249).into()), Field::bind_address)?;
    if let (Some(a), Some(b)) = (healthz, metrics)
        && a.port() == b.port()
        && a.port() != 0
        && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
        && let Some(field) = root.get("metricsBindAddress").or(root.get("healthzBindAddress"))
    {
        let port = a.port();
        return Err(field.fault(format!("`healthzBindAddress` and `metricsBindAddress` share port {port}; change one")));
    }
    Ok((healthz, metrics))
}

fn log(section: &Section) -> Read<LogConfig> {
    use tracing::Level;
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let levels = [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    Ok(LogConfig {
        format: section.or("format", LogFormat::Text, |field| field.choice(&formats))?,
        level: section.or("level", Level::INFO, |field| field.choice(&levels))?,
    })
}

fn offline(name: &Field, body: &Field) -> Read<OfflineLink> {
    let link = interface_name(name)?;
    if is_pattern(&link) {
        return Err(name.expected("the name of one interface that the pattern stands for"));
    }
    let section = body.section()?;
    Ok(OfflineLink {
        name: link,
        addresses: section.list("addresses", Field::address_on_link)?,
        routes: section.list("routes", Field::range)?,
        mtu: section.or("mtu", 1500, |field| field.number(68..=65535))?,
    })
}
