//! The config file: its types, with every default filled in and every cross-check passed.
//!
//! `text` and `yaml` turn a file into a tree, and `field` lets serde read that; manifests go the same way. A key of the
//! config is a field here or in `fleet`, which names its `spelling` and its default. `check` holds keys against each other.

mod check;
pub(crate) mod error;
pub(crate) mod field;
mod fleet;
mod spelling;
pub(crate) mod text;
pub(crate) mod yaml;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use causeway_dataplane::spec::{Scheme, Timeouts};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer};
use serde_with::{As, DeserializeAs, Map, Same};
use smart_default::SmartDefault;
use wildmatch::WildMatch;

pub use error::ConfigError;
use error::Fault;
use field::Field;
pub use fleet::{AnnounceConfig, BgpConfig, FleetConfig, LeaseConfig, PoolConfig, ProbeConfig};
pub(crate) use spelling::is_mistyped_range;
use spelling::{
    Address, BindAddress, Interface, Kubeconfig, LinkAddress, LogLevel, NodeName, Number, OneInterface, PortSpan,
    Range, Size, Timeout, ZoneName,
};
pub use spelling::{parse_prefix, parse_time};

pub const DEFAULT_CONFIG_PATH: &str = "/etc/causeway/causeway.yaml";
pub const DEFAULT_STATE_DIR: &str = "/run/causeway";
pub const DEFAULT_DATA_DIR: &str = "/var/lib/causeway";
const MAX_FLOWS: u32 = 1 << 27;
const LAST_CPU: u32 = libc::CPU_SETSIZE as u32 - 1;
const MAX_FILE_MEBIBYTES: u64 = 1;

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
    #[serde(deserialize_with = "zones")]
    pub zones: Vec<ZoneConfig>,
    pub node_ports: NodePortsConfig,
    #[serde(rename = "externalIPs")]
    pub external_ips: ExternalIpsConfig,
    pub egress: Vec<EgressConfig>,
    pub snat: SnatConfig,
    pub conntrack: ConntrackConfig,
    #[default(true)]
    pub mss_clamp: bool,
    pub routing: RoutingConfig,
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
}

/// Whether the route back to a source must leave by the interface that its packet came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReversePath {
    #[default]
    Strict,
    Loose,
}

/// One entry of `zones`. It gives at least one list.
#[derive(Clone, Debug, PartialEq, Eq, Default, Deserialize)]
#[serde(default)]
pub struct ZoneConfig {
    #[serde(skip)]
    pub name: String,
    /// Names or patterns.
    #[serde(with = "As::<Option<Vec<Interface>>>")]
    pub interfaces: Option<Vec<String>>,
    #[serde(with = "As::<Option<Vec<Range>>>")]
    pub sources: Option<Vec<IpNet>>,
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
pub struct RoutingConfig {
    /// The priorities of `ip rule`s that Service traffic may skip.
    #[serde(with = "As::<Vec<Number<0, { u32::MAX }>>>")]
    pub ignore_rules: Vec<u32>,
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

fn zones<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<ZoneConfig>, D::Error> {
    let named: Vec<_> = Map::<ZoneName, Same>::deserialize_as(from)?;
    Ok(named.into_iter().map(|(name, zone)| ZoneConfig { name, ..zone }).collect())
}

fn offline<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<OfflineLink>, D::Error> {
    let named: Vec<_> = Map::<OneInterface, Same>::deserialize_as(from)?;
    Ok(named.into_iter().map(|(name, link)| OfflineLink { name, ..link }).collect())
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&text::read(path, MAX_FILE_MEBIBYTES).map_err(|fault| fault.in_file(path))?, path)
    }

    /// Reads `text` as if it stood in the file `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        // Symlinks stay unresolved: a ConfigMap's target folder is replaced on every change.
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self::read(text, absolute.parent().unwrap_or(&absolute)).map_err(|fault| fault.seen_in(text).in_file(path))
    }

    fn read(text: &str, folder: &Path) -> Result<Self, Fault> {
        let mut documents = yaml::Documents::new(text);
        let empty = || Err(Fault::at(1, format!("the config is empty; add {}", check::AN_INTERFACE)));
        let root = documents.next().unwrap_or_else(empty)?;
        if let Some(second) = documents.next().transpose()? {
            let message = "a second YAML document begins here; a config is one, so remove the `---`";
            return Err(Fault::at(second.line, message));
        }
        let root = Field::config(&root);
        let mut config = Self::deserialize(root.clone())?;
        config.complete(folder, |key| root.get(key).is_some());
        check::all(&config, &root).map(|()| config)
    }

    /// Starts relative paths at `folder`, and fills in the defaults that follow from other keys or from the host.
    fn complete(&mut self, folder: &Path, is_given: impl Fn(&str) -> bool) {
        let kubeconfig = if let ApiAccess::Kubeconfig(path) = &mut self.api { Some(path) } else { None };
        for path in self.manifests.iter_mut().chain([&mut self.state_dir, &mut self.data_dir]).chain(kubeconfig) {
            *path = folder.join(&path);
        }
        if is_given("manifests") && !is_given("kubeconfig") {
            self.api = ApiAccess::None;
        }
        if !is_given("dataDir") && self.state_dir != Path::new(DEFAULT_STATE_DIR) {
            self.data_dir = self.state_dir.join("data");
        }
        if !is_given("probes.timeout") {
            self.probes.timeout = self.probes.timeout.min(self.probes.interval);
        }
        if !is_given("nodeName") {
            self.node_name = std::env::var("NODE_NAME").unwrap_or_default().trim().to_owned();
        }
        self.node_name_is_guessed = self.node_name.is_empty();
        if self.node_name_is_guessed {
            // The kubelet registers under the host name in lower case.
            self.node_name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
        }
    }

    /// The first entry that matches the link `name`. No pattern matches loopback or the host port.
    pub fn interface(&self, name: &str) -> Option<&InterfaceConfig> {
        find_interface(&self.interfaces, name).filter(|_| !matches!(name, "lo" | "causeway0" | "causeway1"))
    }

    /// The keys that differ from `running` and that a reload cannot change.
    pub fn keys_needing_restart(&self, running: &Self) -> Vec<&'static str> {
        [
            ("nodeName", self.node_name != running.node_name),
            ("kubeconfig", self.api != running.api),
            ("conntrack.maxFlows", self.conntrack.max_flows != running.conntrack.max_flows),
            ("workers", self.workers != running.workers),
            ("stateDir", self.state_dir != running.state_dir),
            ("dataDir", self.data_dir != running.data_dir && self.state_dir == running.state_dir),
            ("healthzBindAddress", self.healthz_bind_address != running.healthz_bind_address),
            ("metricsBindAddress", self.metrics_bind_address != running.metrics_bind_address),
            ("log", self.log != running.log),
        ]
        .into_iter()
        .filter_map(|(key, differs)| differs.then_some(key))
        .collect()
    }

    /// What is in force after a reload: this config, but for the keys that need a restart.
    pub fn reloaded_over(self, running: &Self) -> Self {
        // The API server that is to take over from the manifests is not asked until a restart.
        let awaits_api = running.api == ApiAccess::None && self.api != ApiAccess::None;
        Self {
            manifests: if awaits_api { running.manifests.clone() } else { self.manifests },
            node_name: running.node_name.clone(),
            node_name_is_guessed: running.node_name_is_guessed,
            api: running.api.clone(),
            conntrack: ConntrackConfig { max_flows: running.conntrack.max_flows, ..self.conntrack },
            workers: running.workers.clone(),
            state_dir: running.state_dir.clone(),
            data_dir: running.data_dir.clone(),
            healthz_bind_address: running.healthz_bind_address,
            metrics_bind_address: running.metrics_bind_address,
            log: running.log,
            ..self
        }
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
