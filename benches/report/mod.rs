//! A benchmark's figures: printed as they come, and kept for `--json`.

use std::path::Path;
use std::process::ExitCode;

use serde_json::{Value, json};

pub const OURS: &str = "causeway";
pub const KUBE_PROXY: &str = "kube-proxy";

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Value>,
    has_missed: bool,
}

impl Report {
    pub fn figure(&mut self, name: &str, contender: &str, value: f64, unit: &str) {
        println!("{}", self.row(name, contender, value, unit));
    }

    /// A figure of ours that has a target.
    pub fn judge(&mut self, name: &str, value: f64, unit: &str, target: Target) {
        let (side, bound, is_met) = match target {
            Target::AtLeast(bound) => ("least", bound, value >= bound),
            Target::AtMost(bound) => ("most", bound, value <= bound),
        };
        self.has_missed |= !is_met;
        let verdict = if is_met { "met" } else { "MISSED" };
        println!("{:<102} target: at {side} {bound}, {verdict}", self.row(name, OURS, value, unit));
    }

    fn row(&mut self, name: &str, contender: &str, value: f64, unit: &str) -> String {
        self.rows.push(json!({"name": name, "contender": contender, "value": value, "unit": unit}));
        let decimals = if value >= 100.0 { 0 } else { 2 };
        format!("{name:<68} {contender:<11} {value:>9.decimals$} {unit}")
    }

    /// For a benchmark whose targets are promises, so that a miss is a failure.
    pub fn exit_code(&self) -> ExitCode {
        if self.has_missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }

    pub fn save(&self, file: Option<&Path>) {
        if let Some(file) = file
            && let Err(error) = std::fs::write(file, format!("{:#}\n", json!(self.rows)))
        {
            eprintln!("cannot write {}: {error}", file.display());
            std::process::exit(1);
        }
    }
}

/// Whether the programs are all on `PATH`. If not, says what is skipped for want of them.
pub fn can_run(part: &str, programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let missing = programs.iter().find(|name| !std::env::split_paths(&path).any(|folder| folder.join(name).is_file()));
    missing.inspect(|name| println!("SKIPPED {part}: {name} is not on PATH")).is_none()
}

/// The value that this share of the samples does not exceed.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}
