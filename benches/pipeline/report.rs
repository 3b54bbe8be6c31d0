//! Prints each figure with its target, and keeps the rows for `--json`.

use std::path::Path;

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
    None,
}

impl Bound {
    fn judge(self, value: f64) -> String {
        let (words, bound, met) = match self {
            Self::AtMost(most) => ("at most", most, value <= most),
            Self::AtLeast(least) => ("at least", least, value >= least),
            Self::None => return String::new(),
        };
        format!("target {words} {}: {}", (bound * 100.0).round() / 100.0, if met { "met" } else { "MISSED" })
    }
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Value>,
}

impl Report {
    fn keep(&mut self, name: &str, contender: &str, value: f64, unit: &str) {
        self.rows.push(json!({"name": name, "contender": contender, "value": value, "unit": unit}));
    }

    pub fn figure(&mut self, name: &str, value: f64, unit: &str, bound: Bound) {
        println!("{name:<46} {value:>7.1} {unit}  {}", bound.judge(value));
        self.keep(name, "Causeway", value, unit);
    }

    /// Two times per packet. The bound is on the first over the second.
    pub fn ratio(&mut self, name: &str, first: (&str, f64), second: (&str, f64), bound: Bound) {
        let ratio = first.1 / second.1;
        println!(
            "{name:<46} {:>7.1} ns ({}) / {:.1} ns ({}) = {ratio:.2}  {}",
            first.1,
            first.0,
            second.1,
            second.0,
            bound.judge(ratio)
        );
        [first, second].into_iter().for_each(|(contender, nanos)| self.keep(name, contender, nanos, "ns"));
    }
}

/// One of the sizes in a process's `status` file.
pub fn status_bytes(status: &Path, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(status).ok()?;
    let kibibytes: f64 =
        status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok())?;
    Some(kibibytes * 1024.0)
}

pub fn resident_bytes() -> f64 {
    status_bytes("/proc/self/status".as_ref(), "VmRSS:").expect("/proc is mounted")
}
