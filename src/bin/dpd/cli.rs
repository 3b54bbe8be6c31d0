//! `dpd`'s command line.

use std::path::PathBuf;

use causeway_control::config::DEFAULT_CONFIG_PATH;
use clap::Parser;

const EXAMPLES: &str = "\
Examples:
  dpd --config causeway.yaml --check     Validate a config before using it
  dpd --config causeway.yaml             Run in the foreground
  dpd --config causeway.yaml --cleanup   Take Causeway off this machine's interfaces

SIGHUP, or a change to the file, reloads the config. SIGTERM exits and leaves the state for the next start; until then
open connections go on, new ones to Services are dropped, and all other traffic flows as before.";

/// The Causeway daemon: a Kubernetes service gateway on AF_XDP
#[derive(Debug, Parser)]
#[command(name = "dpd", version, after_help = EXAMPLES)]
pub struct Cli {
    /// The config file
    #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG_PATH)]
    pub config: PathBuf,
    /// Validate the config, the manifests and the kubeconfig, and touch nothing
    #[arg(long, conflicts_with = "cleanup")]
    pub check: bool,
    /// With --check: fail only where a reload would, and not for a broken manifest or kubeconfig
    #[arg(long, requires = "check")]
    pub skip_manifests: bool,
    /// Remove what dpd put into the kernel and into the state directory
    #[arg(long)]
    pub cleanup: bool,
    /// For a boot: drop what goes to the last frontends until dpd starts
    #[arg(long, conflicts_with_all = ["check", "cleanup"])]
    pub close: bool,
}
