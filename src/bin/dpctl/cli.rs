//! The command line: its commands, their examples, and the filters that several share.

use std::path::PathBuf;
use std::time::Duration;

use causeway_control::api::{Filter, parse_service_name};
use causeway_control::config::parse_time;
use causeway_dataplane::spec::{Protocol, ServiceName};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueHint};
use ipnet::IpNet;

use crate::output::Format;
use crate::roster::parse_range;
use crate::{access, capture, doctor, drain, explain, flows, replay, roster, sampling, services, stats};

/// Inspect a Causeway gateway, or replay a capture through its pipeline
#[derive(Debug, Parser)]
#[command(
    name = "dpctl",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  dpctl explain --from 10.8.0.2 --to shop/web:443    why can't I connect?
  dpctl trace --drops                                what is being dropped now?
  dpctl stats --watch                                the live view
  dpctl replay traffic.pcap                          try it with no root and no cluster

Exit status: 0 for success, 1 for a failure, 2 for a wrong call."
)]
pub struct Cli {
    /// dpd's state directory, which holds its control socket [default: /run/causeway]
    #[arg(long, global = true, value_name = "DIR", display_order = 100, value_hint = ValueHint::DirPath)]
    pub state_dir: Option<PathBuf>,
    /// How to print
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 101)]
    pub output: Format,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show whether the gateway is well, how each interface is attached, and any warnings
    #[command(after_help = "Examples:\n  dpctl status\n  dpctl status -o json | jq .ready")]
    Status,
    /// Show rates and totals by worker, interface, Service and drop reason
    #[command(
        after_help = "Examples:\n  dpctl stats\n  dpctl stats --watch\n  dpctl stats --service shop/web\n  dpctl stats --clients"
    )]
    Stats(stats::Args),
    /// List Services with their frontends, backends and warnings
    #[command(
        after_help = "Examples:\n  dpctl services\n  dpctl services -n shop\n  dpctl services shop/web\n  dpctl services 10.43.0.10"
    )]
    Services(services::Args),
    /// List or delete flows
    #[command(after_help = "\
Examples:
  dpctl flows --service shop/web
  dpctl flows --address 10.42.3.0/24 --protocol udp --delete")]
    Flows(flows::Args),
    /// Say what would happen to a new connection, and why
    #[command(after_help = "\
Examples:
  dpctl explain --from 198.51.100.7 --to 203.0.113.10:443
  dpctl explain --from 10.8.0.2 --to kube-system/kube-dns:53 --protocol udp --interface tun0
  dpctl explain --config causeway.yaml --from 10.8.0.2 --to shop/web:https")]
    Explain(explain::Args),
    /// List what a client can reach, or who can reach a Service
    #[command(after_help = "\
Examples:
  dpctl access --from ada
  dpctl access --to prod/db
  dpctl access --config causeway.yaml --from 10.8.0.6 --name dev-ben -o json
  dpctl access --config causeway.yaml --open")]
    Access(access::Args),
    /// Name the clients that come and go
    #[command(subcommand, after_help = "Examples:\n  dpctl client add ada 10.8.0.6\n  dpctl client list")]
    Client(roster::ClientCommand),
    /// Cut an address off from every Service and pod, open flows included
    #[command(after_help = "Examples:\n  dpctl block 10.8.0.6\n  dpctl block 198.51.100.0/24 --for 1h")]
    Block(roster::BlockArgs),
    /// Lift a block
    #[command(after_help = "Example:\n  dpctl unblock 10.8.0.6")]
    Unblock {
        /// An address or a range, as it was blocked
        #[arg(value_name = "ADDR[/LEN]", value_parser = roster::parse_range)]
        address: IpNet,
    },
    /// List the blocks
    #[command(after_help = "Example:\n  dpctl blocks")]
    Blocks,
    /// Print each packet's verdict as it happens
    #[command(
        after_help = "Examples:\n  dpctl trace --drops\n  dpctl trace --address 198.51.100.7 --port 443 --count 20"
    )]
    Trace(sampling::Args),
    /// Save packets before and after translation, with their verdicts as comments
    #[command(after_help = "\
Examples:
  dpctl capture --service shop/web --write web.pcapng
  dpctl capture --port 53 | tcpdump -nr -
  dpctl capture --drops | tshark -r - -T fields -e ip.src -e frame.comment")]
    Capture(capture::Args),
    /// Run a capture through the pipeline, with no root, kernel or cluster
    #[command(after_help = "\
Examples:
  dpctl replay traffic.pcap
  dpctl replay traffic.pcap --config causeway.yaml --both-ways --write out.pcapng
  dpctl replay traffic.pcap --loop 100 -o json")]
    Replay(replay::Args),
    /// Check the host, the config and the Services, and give a remedy for each finding; dpd may be down
    #[command(after_help = "Examples:\n  dpctl doctor\n  dpctl doctor --config causeway.yaml")]
    Doctor(doctor::Args),
    /// Print a config that suits this host, to start from
    #[command(after_help = "Example:\n  dpctl init > causeway.yaml")]
    Init,
    /// Turn new traffic away: fail the health checks and withdraw announcements, but go on forwarding
    #[command(after_help = "Examples:\n  dpctl drain\n  dpctl drain --wait && reboot")]
    Drain(drain::Args),
    /// End a drain
    #[command(after_help = "Example:\n  dpctl undrain")]
    Undrain,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  dpctl completions bash > /etc/bash_completion.d/dpctl")]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, or write one for each command into a directory
    #[command(hide = true)]
    Man { directory: Option<PathBuf> },
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Filters (all that are given must match)", about = None, long_about = None)]
pub struct FilterArgs {
    /// An address or range at either end, before or after translation
    #[arg(long, value_name = "ADDR[/LEN]", value_parser = parse_range)]
    address: Option<IpNet>,
    /// A port at either end, before or after translation
    #[arg(long)]
    port: Option<u16>,
    /// The transport
    #[arg(long, value_parser = protocol_parser(), ignore_case = true)]
    protocol: Option<Protocol>,
    /// The Service
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_service_name)]
    service: Option<ServiceName>,
}

impl From<FilterArgs> for Filter {
    fn from(FilterArgs { address, port, protocol, service }: FilterArgs) -> Self {
        Self { address, port, protocol, service }
    }
}

pub fn protocol_parser() -> impl TypedValueParser<Value = Protocol> {
    PossibleValuesParser::new(["tcp", "udp", "sctp", "icmp"])
        .try_map(|name| serde_json::from_value(name.to_ascii_lowercase().into()))
}

/// A time as the config writes it, or a fraction of seconds with no unit.
pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = parse_time(text).or_else(|| parse_time(&format!("{text}s")));
    time.filter(|time| (0.01..=1e9).contains(&time.as_secs_f64()))
        .ok_or("expected a time such as 0.5, 30m or 7d, of at least 0.01 seconds")
}
