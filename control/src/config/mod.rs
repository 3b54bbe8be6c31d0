//! The config file: its types, with every default filled in and every cross-check passed.
//!
//! `text` and `yaml` turn a file into a tree, for manifests too. `keys`, `field` and `read` turn that into a [`Config`].

pub(crate) mod error;
mod field;
mod fleet;
mod keys;
mod pattern;
mod read;
pub(crate) mod text;
pub(crate) mod yaml;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use causeway_dataplane::spec::{Scheme, Timeouts};
use ipnet::IpNet;

pub use error::ConfigError;
pub(crate) use field::is_mistyped_range;
pub use fleet::{AnnounceConfig, BgpConfig, FleetConfig, LeaseConfig, PoolConfig, ProbeConfig};
pub use pattern::name_matches;

pub const DEFAULT_CONFIG_PATH: &str = "/etc/causeway/causeway.yaml";
pub const DEFAULT_STATE_DIR: &str = "/run/causeway";
pub const DEFAULT_DATA_DIR: &str = "/var/lib/causeway";
const MAX_FLOWS: u32 = 1 << 27;
const MAX_FILE_MEBIBYTES: u64 = 1;

/// Everything that the operator decides. Ranges have their host bits cleared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub node_name: String,
    /// It is the host name, for want of a better one.
    pub node_name_is_guessed: bool,
    /// What `kubeconfig` and `manifests` say together.
    pub api: ApiAccess,
    pub manifests: Vec<PathBuf>,
    /// If empty, the Nodes' `podCIDRs` count.
    pub cluster_cidrs: Vec<IpNet>,
    /// If empty, the cluster's ServiceCIDR objects count.
    pub service_cidrs: Vec<IpNet>,
    /// Never empty.
    pub interfaces: Vec<InterfaceConfig>,
    pub zones: Vec<ZoneConfig>,
    pub node_ports: NodePortsConfig,
    pub external_ips: ExternalIpsConfig,
    pub egress: Vec<EgressConfig>,
    pub snat: SnatConfig,
    pub conntrack: ConntrackConfig,
    pub mss_clamp: bool,
    pub routing: RoutingConfig,
    pub workers: WorkersConfig,
    pub state_dir: PathBuf,
    pub data_dir: PathBuf,
    /// `None` if turned off.
    pub healthz_bind_address: Option<SocketAddr>,
    /// `None` if turned off.
    pub metrics_bind_address: Option<SocketAddr>,
    pub log: LogConfig,
    pub probes: ProbeConfig,
    pub fleet: FleetConfig,
    pub offline: Vec<OfflineLink>,
}

/// How the API server is found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiAccess {
    /// Only manifests are read.
    None,
    InCluster,
    Kubeconfig(PathBuf),
}

/// One entry of `interfaces`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceConfig {
    /// A name, or a pattern with `*` or `?`.
    pub name: String,
    pub scheme: Scheme,
    pub internal_sources: Vec<IpNet>,
    pub snat_addresses: Vec<IpAddr>,
    pub attach: Attach,
    pub reverse_path: ReversePath,
}

impl InterfaceConfig {
    pub fn is_pattern(&self) -> bool {
        pattern::is_pattern(&self.name)
    }

    /// Whether any packet can arrive here as internal.
    pub fn has_internal_side(&self) -> bool {
        self.scheme == Scheme::Internal || !self.internal_sources.is_empty()
    }
}

/// The hook that takes an Ethernet interface's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// XDP on a NIC that it suits, else tc.
    Auto,
    /// XDP, with sockets that copy.
    Xdp,
    ZeroCopy,
    Tc,
}

/// Whether the route back to a source must leave by the interface that its packet came in on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReversePath {
    Strict,
    Loose,
}

/// One entry of `zones`. It gives at least one list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZoneConfig {
    pub name: String,
    /// Names or patterns.
    pub interfaces: Option<Vec<String>>,
    pub sources: Option<Vec<IpNet>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePortsConfig {
    pub addresses: Option<Vec<IpNet>>,
    pub source_ranges: Option<Vec<IpNet>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalIpsConfig {
    pub allow: Option<Vec<IpNet>>,
}

/// One outbound masquerade rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EgressConfig {
    pub from: Vec<IpNet>,
    /// A name or a pattern.
    pub interface: String,
    pub except: Vec<IpNet>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnatConfig {
    pub ports: RangeInclusive<u16>,
    pub always: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConntrackConfig {
    pub max_flows: u32,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutingConfig {
    /// The priorities of `ip rule`s that Service traffic may skip.
    pub ignore_rules: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkersConfig {
    /// One worker on each. If empty: one per queue, within the allowed CPUs.
    pub cores: Vec<usize>,
    pub busy_poll: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    pub format: LogFormat,
    pub level: tracing::Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// One entry of `offline`: a link as replay sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfflineLink {
    pub name: String,
    /// With their host bits.
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    pub mtu: u32,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&text::read(path, MAX_FILE_MEBIBYTES).map_err(|fault| fault.in_file(path))?, path)
    }

    /// Reads `text` as if it stood in the file `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        // Symlinks stay unresolved: a ConfigMap's target folder is replaced on every change.
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        read::config(text, absolute.parent().unwrap_or(&absolute)).map_err(|fault| fault.seen_in(text).in_file(path))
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

#[cfg(test)]
mod tests;
