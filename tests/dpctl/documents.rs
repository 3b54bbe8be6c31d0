//! Help, manual pages, the docs and the alert rules, held to the code.

use std::process::Command;

use causeway_control::api::{Stats, Status};
use causeway_control::http::encode_metrics;
use causeway_dataplane::DropReason;

use crate::gateway;

const MANUAL: &str = include_str!("../../docs/dpctl.md");
const METRICS: &str = include_str!("../../docs/metrics.md");
const ALERTS: &str = include_str!("../../deploy/alerts.yaml");

#[test]
fn every_command_has_an_example_a_manual_page_a_completion_and_a_place_in_the_docs() {
    let daemon = gateway::start();
    let (help, completions) = (daemon.text("--help"), daemon.text("completions bash"));
    daemon.text("man pages");
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: Vec<_> = commands.filter(|name| !["", "help"].contains(name)).collect();
    assert!(commands.len() >= 10, "{help}");
    for command in commands {
        assert!(daemon.text(&format!("{command} --help")).contains(&format!("\n  dpctl {command}")), "{command}");
        assert!(daemon.state_dir.path().join(format!("pages/dpctl-{command}.1")).exists(), "{command}");
        assert!(completions.contains(command), "{command}");
        assert!(MANUAL.contains(&format!("| `{command}")), "{command}");
    }
}

#[test]
fn docs_list_every_drop_reason_and_no_other() {
    let row = |reason: &DropReason| format!("| `{}` | {} | {} |\n", reason.name(), reason.meaning(), reason.remedy());
    let table: String = DropReason::ALL.iter().map(row).collect();
    assert!(MANUAL.contains(&format!("---|\n{table}\n")), "the table in docs/dpctl.md should be:\n{table}");
}

fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("causeway_"))
}

#[test]
fn docs_list_every_metric_and_alerts_use_only_those() {
    let exported = encode_metrics(Status::default(), Stats::default());
    for name in metric_names(&exported) {
        assert!(metric_names(METRICS).any(|listed| listed == name), "docs/metrics.md lacks {name}");
    }
    for name in metric_names(ALERTS).chain(metric_names(METRICS)) {
        assert!(metric_names(&exported).any(|known| known == name), "{name} is not exported");
    }
}

#[test]
fn alert_rules_pass_their_promtool_test() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/alerts-test.yaml");
    let output = Command::new("promtool").args(["test", "rules", tests]).output().expect("promtool");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    let cases = std::fs::read_to_string(tests).unwrap();
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            cases.contains(&format!("\"{alert}\"")) && METRICS.contains(alert),
            "{alert} is untested or undocumented"
        );
    }
}
