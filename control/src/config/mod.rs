//! The config file: its types, with every default filled in and every cross-check passed.
//!
//! `text` and `yaml` turn a file into a tree, and `field` lets serde read that; manifests go the same way. A key of the
//! config is a field here, in `access` or in `fleet`, which names its `spelling` and its default. `read` adds the defaults that
//! follow from other keys, and `check` holds keys against each other.

mod access;
mod check;
mod device;
pub(crate) mod error;
pub(crate) mod field;
mod fleet;
pub(crate) mod own_links;
mod read;
mod spelling;
pub(crate) mod text;
pub(crate) mod yaml;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use causeway_dataplane::spec::{ClientLimit, Limits, Scheme, Timeouts};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer};
use serde_with::{As, DeserializeAs, Map, Same};
use smart_default::SmartDefault;
use wildmatch::WildMatch;

pub use access::{AccessConfig, ClientsConfig, ZoneConfig, parse_client_name};
pub use device::DeviceConfig;
pub use error::ConfigError;
pub use fleet::{AnnounceConfig, BgpConfig, FleetConfig, LeaseConfig, PoolConfig, ProbeConfig, ReplicationConfig};
use spelling::{
    Address, BindAddress, Collector, Device, Interface, Kubeconfig, LinkAddress, LogLevel, NodeName, Number,
    OneInterface, PortSpan, Range, Size, Timeout,
};
pub use spelling::{is_mistyped_range, parse_prefix, parse_time};

pub const DEFAULT_CONFIG_PATH: &str = "/etc/causeway/causeway.yaml";
pub const DEFAULT_STATE_DIR: &str = "/run/causeway";
pub const DEFAULT_DATA_DIR: &str = "/var/lib/causeway";
const MAX_FLOWS: u32 = 1 << 27;
const LAST_CPU: u32 = libc::CPU_SETSIZE as u32 - 1;

/// Everything that the operator decides. Ranges have their host bits cleared.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    #[serde(with = "As::<NodeName>")]
    pub node_name: String,
    /// It is the host name, for want of a better one.
    #[serde(skip)]
    pub node_name_is_guessed: bool,
    /// What `kubeconfig` and `manifests` say together.
    #[serde(rename = "kubeconfig", with = "As::<Kubeconfig>")]
    pub api: ApiAccess,
    #[serde(with = "As::<Vec<spelling::Path>>")]
    pub manifests: Vec<PathBuf>,
    /// If empty, the Nodes' `podCIDRs` count.
    #[serde(rename = "clusterCIDRs", with = "As::<Vec<Range>>")]
    pub cluster_cidrs: Vec<IpNet>,
    /// If empty, the cluster's ServiceCIDR objects count.
    #[serde(rename = "serviceCIDRs", with = "As::<Vec<Range>>")]
    pub service_cidrs: Vec<IpNet>,
    /// Never empty.
    pub interfaces: Vec<InterfaceConfig>,
    #[serde(deserialize_with = "access::clients")]
    pub clients: ClientsConfig,
    #[serde(deserialize_with = "access::zones")]
    pub zones: Vec<ZoneConfig>,
    #[serde(deserialize_with = "access::access")]
    pub access: AccessConfig,
    pub connection_log: ConnectionLogConfig,
    #[serde(with = "LimitKeys")]
    pub limits: Limits,
    pub node_ports: NodePortsConfig,
    #[serde(rename = "externalIPs")]
    pub external_ips: ExternalIpsConfig,
    pub egress: Vec<EgressConfig>,
    pub snat: SnatConfig,
    pub conntrack: ConntrackConfig,
    #[default(true)]
    pub mss_clamp: bool,
    /// The programs forward open flows.
    #[default(true)]
    pub kernel_path: bool,
    pub firewall: FirewallMode,
    pub workers: WorkersConfig,
    #[serde(with = "As::<spelling::Path>")]
    #[default(DEFAULT_STATE_DIR.into())]
    pub state_dir: PathBuf,
    #[serde(with = "As::<spelling::Path>")]
    #[default(DEFAULT_DATA_DIR.into())]
    pub data_dir: PathBuf,
    /// `None` if turned off.
    #[serde(with = "As::<BindAddress>")]
    #[default(Some(([0, 0, 0, 0], 10256).into()))]
    pub healthz_bind_address: Option<SocketAddr>,
    /// `None` if turned off.
    #[serde(with = "As::<BindAddress>")]
    #[default(Some(([127, 0, 0, 1], 10249).into()))]
    pub metrics_bind_address: Option<SocketAddr>,
    pub log: LogConfig,
    pub probes: ProbeConfig,
    pub fleet: FleetConfig,
    #[serde(deserialize_with = "offline")]
    pub offline: Vec<OfflineLink>,
}

/// How the API server is found.
#[derive(Clone, Debug, PartialEq, Eq, Default)]
pub enum ApiAccess {
    /// Only manifests are read.
    None,
    #[default]
    InCluster,
    Kubeconfig(PathBuf),
}

/// Whether a new flow needs the host's netfilter to accept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FirewallMode {
    #[default]
    Consult,
    Bypass,
}

/// One entry of `interfaces`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "{name: eth0, scheme: internal}")]
pub struct InterfaceConfig {
    /// A name, or a pattern with `*` or `?`.
    #[serde(with = "As::<Interface>")]
    pub name: String,
    pub scheme: Scheme,
    #[serde(default, with = "As::<Vec<Range>>")]
    pub internal_sources: Vec<IpNet>,
    #[serde(default, with = "As::<Vec<Address>>")]
    pub snat_addresses: Vec<IpAddr>,
    #[serde(default)]
    pub attach: Attach,
    /// Given just if `attach` is `Dpdk`.
    #[serde(default, with = "As::<Option<Device>>")]
    pub device: Option<DeviceConfig>,
    #[serde(default)]
    pub reverse_path: ReversePath,
}

impl InterfaceConfig {
    pub fn is_pattern(&self) -> bool {
        is_pattern(&self.name)
    }

    /// Whether any packet can arrive here as internal.
    pub fn has_internal_side(&self) -> bool {
        self.scheme == Scheme::Internal || !self.internal_sources.is_empty()
    }
}

/// The hook that takes an Ethernet interface's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attach {
    /// XDP on a NIC that it suits, else tc.
    #[default]
    Auto,
    /// XDP, with sockets that copy.
    Xdp,
    ZeroCopy,
    Tc,
    Dpdk,
}

/// Whether the route back to a source must leave by the interface that its packet came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReversePath {
    #[default]
    Strict,
    Loose,
}

/// Where connections are logged. With neither key, they are not.
#[derive(Clone, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(default)]
pub struct ConnectionLogConfig {
    #[serde(with = "As::<Option<spelling::Path>>")]
    pub file: Option<PathBuf>,
    #[serde(with = "As::<Option<Collector>>")]
    pub ipfix: Option<SocketAddr>,
}

impl ConnectionLogConfig {
    /// The `file` that stands for standard output.
    pub const STANDARD_OUTPUT: &str = "-";

    pub fn is_on(&self) -> bool {
        self.file.is_some() || self.ipfix.is_some()
    }
}

#[derive(Deserialize)]
#[serde(remote = "Limits", default = "Limits::default", rename_all = "kebab-case")]
struct LimitKeys {
    #[serde(with = "ClientLimitKeys")]
    internet_facing: ClientLimit,
    #[serde(with = "ClientLimitKeys")]
    internal: ClientLimit,
}

#[derive(Deserialize)]
#[serde(remote = "ClientLimit", default = "ClientLimit::default", rename_all = "camelCase")]
struct ClientLimitKeys {
    #[serde(with = "As::<Option<Number<1, MAX_FLOWS>>>")]
    flows: Option<u32>,
    #[serde(with = "As::<Option<Number<1, { ClientLimit::MAX_RATE }>>>")]
    new_flows_per_second: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePortsConfig {
    #[serde(with = "As::<Option<Vec<Range>>>")]
    pub addresses: Option<Vec<IpNet>>,
    #[serde(with = "As::<Option<Vec<Range>>>")]
    pub source_ranges: Option<Vec<IpNet>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(default)]
pub struct ExternalIpsConfig {
    #[serde(with = "As::<Option<Vec<Range>>>")]
    pub allow: Option<Vec<IpNet>>,
}

/// One outbound masquerade rule.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(expecting = "{from: [10.42.0.0/16], interface: eth0}")]
pub struct EgressConfig {
    #[serde(with = "As::<Vec<Range>>")]
    pub from: Vec<IpNet>,
    /// A name or a pattern.
    #[serde(with = "As::<Interface>")]
    pub interface: String,
    #[serde(default, with = "As::<Vec<Range>>")]
    pub except: Vec<IpNet>,
    #[serde(default, with = "As::<Vec<Address>>")]
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault, Deserialize)]
#[serde(default)]
pub struct SnatConfig {
    #[serde(with = "As::<PortSpan>")]
    #[default(49152..=65535)]
    pub ports: RangeInclusive<u16>,
    pub always: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, SmartDefault, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConntrackConfig {
    #[serde(with = "As::<Number<1, MAX_FLOWS>>")]
    #[default(1 << 20)]
    pub max_flows: u32,
    #[serde(with = "TimeoutKeys")]
    pub timeouts: Timeouts,
}

#[derive(Deserialize)]
#[serde(remote = "Timeouts", default = "Timeouts::default", rename_all = "camelCase")]
struct TimeoutKeys {
    #[serde(with = "As::<Timeout>")]
    tcp_opening: u32,
    #[serde(with = "As::<Timeout>")]
    tcp_established: u32,
    #[serde(with = "As::<Timeout>")]
    tcp_half_closed: u32,
    #[serde(with = "As::<Timeout>")]
    tcp_closed: u32,
    #[serde(with = "As::<Timeout>")]
    tcp_reset: u32,
    #[serde(with = "As::<Timeout>")]
    udp: u32,
    #[serde(with = "As::<Timeout>")]
    udp_exchange: u32,
    #[serde(with = "As::<Timeout>")]
    udp_dns: u32,
    #[serde(with = "As::<Timeout>")]
    sctp: u32,
    #[serde(with = "As::<Timeout>")]
    icmp: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkersConfig {
    /// One worker on each. If empty: one per queue, within the allowed CPUs.
    #[serde(with = "As::<Vec<Size<0, LAST_CPU>>>")]
    pub cores: Vec<usize>,
    pub busy_poll: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, SmartDefault, Deserialize)]
#[serde(default)]
pub struct LogConfig {
    pub format: LogFormat,
    #[serde(with = "As::<LogLevel>")]
    #[default(tracing::Level::INFO)]
    pub level: tracing::Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// One entry of `offline`: a link as replay sees it.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault, Deserialize)]
#[serde(default)]
pub struct OfflineLink {
    #[serde(skip)]
    pub name: String,
    /// With their host bits.
    #[serde(with = "As::<Vec<LinkAddress>>")]
    pub addresses: Vec<IpNet>,
    #[serde(with = "As::<Vec<Range>>")]
    pub routes: Vec<IpNet>,
    #[serde(with = "As::<Number<68, 65535>>")]
    #[default(1500)]
    pub mtu: u32,
}

fn offline<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<OfflineLink>, D::Error> {
    let named: Vec<_> = Map::<OneInterface, Same>::deserialize_as(from)?;
    Ok(named.into_iter().map(|(name, link)| OfflineLink { name, ..link }).collect())
}

impl Config {
    /// The first entry that matches the link `name`. No pattern matches loopback or a link of our own.
    pub fn interface(&self, name: &str) -> Option<&InterfaceConfig> {
        find_interface(&self.interfaces, name).filter(|_| name != "lo" && !own_links::is_own_link(name))
    }

    /// The interfaces that stand for DPDK devices, each by its name.
    pub fn devices(&self) -> impl Iterator<Item = (&str, &DeviceConfig)> {
        self.interfaces.iter().filter_map(|interface| Some((interface.name.as_str(), interface.device.as_ref()?)))
    }
}

fn find_interface<'a>(listed: &'a [InterfaceConfig], name: &str) -> Option<&'a InterfaceConfig> {
    listed.iter().find(|interface| name_matches(&interface.name, name))
}

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

/// Whether `name` fits `pattern`, in which `*` stands for any run of characters and `?` for one.
pub fn name_matches(pattern: &str, name: &str) -> bool {
    WildMatch::new(pattern).matches(name)
}

#[cfg(test)]
mod tests;
