//! What `dpctl`, the metrics and the log tell an operator about a real gateway.

mod capture;
mod flows;
mod kubeconfigs;
mod manifests;
mod readers;
mod reasons;
mod reporting;

use causeway_lab::{Dpd, Process};
use serde_json::Value;

/// A running `dpctl trace`.
struct Trace(Process);

impl Trace {
    /// Returns once the workers are sampling for it.
    fn start(dpd: &Dpd, filters: &str) -> Self {
        let mut command = dpd.ctl_command();
        command.args(["trace", "-o", "json"]).args(filters.split_whitespace());
        let mut process = Process::spawn(command);
        process.wait_for_log("tracing");
        Self(process)
    }

    fn samples(&self) -> Vec<Value> {
        self.0.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

/// The value of one series of `/metrics`.
#[track_caller]
fn metric(dpd: &Dpd, series: &str) -> u64 {
    let value = dpd.metrics().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
    value.unwrap_or_else(|| panic!("/metrics has no {series}"))
}
