//! `dpctl doctor`, and `dpctl init`, whose config the doctor falls back on.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::bail;
use causeway_control::config::{Config, DEFAULT_CONFIG_PATH};
use causeway_tools::client::Client;
use causeway_tools::doctor::{self, Check, CheckStatus};
use causeway_tools::init::suggest;
use serde_json::json;

use crate::output::{BAD, BOLD, DOUBTFUL, GOOD, Output, PLAIN};
use crate::units::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The config to check [default: that of the running dpd, else /etc/causeway/causeway.yaml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// `state_dir` overrides the config's.
pub fn run(args: Args, state_dir: Option<PathBuf>, client: &Client, out: &mut Output) -> anyhow::Result<()> {
    let default = || Some(PathBuf::from(DEFAULT_CONFIG_PATH)).filter(|path| path.exists());
    let path = args.config.or_else(|| client.status().ok().map(|status| status.config_path.into())).or_else(default);
    let (finding, config) = find_config(path.as_deref());
    let mut checks = vec![finding];
    if let Some(mut config) = config {
        config.state_dir = state_dir.unwrap_or(config.state_dir);
        checks.extend(doctor::run(&config));
    }

    let failures = checks.iter().filter(|check| check.status == CheckStatus::Failure).count();
    if out.is_json {
        out.json(&json!({"ok": failures == 0, "checks": checks}))?;
    } else {
        show(&checks, out)?;
    }
    if failures > 0 {
        bail!("{} failed", counted(failures as u64, "check"));
    }
    Ok(())
}

/// The config to examine the host with, and the finding about it.
fn find_config(path: Option<&Path>) -> (Check, Option<Config>) {
    let finding = |status, detail, remedy: Option<&str>| Check {
        name: "config".into(),
        status,
        detail,
        remedy: remedy.map(Into::into),
    };
    match path.map(|path| (path, Config::load(path))) {
        Some((path, Ok(config))) => (finding(CheckStatus::Ok, path.display().to_string(), None), Some(config)),
        Some((_, Err(error))) => (
            finding(CheckStatus::Failure, error.to_string(), Some("correct the file, or name another with --config")),
            None,
        ),
        None => {
            let suggested = suggest().ok().and_then(|text| Config::parse(&text, Path::new(DEFAULT_CONFIG_PATH)).ok());
            let detail =
                format!("{DEFAULT_CONFIG_PATH} does not exist, so any other check assumes what `dpctl init` suggests");
            (
                finding(
                    CheckStatus::Failure,
                    detail,
                    Some("name the config with --config, or start one with `dpctl init`"),
                ),
                suggested,
            )
        }
    }
}

fn show(checks: &[Check], out: &mut Output) -> std::io::Result<()> {
    for check in checks {
        let (style, status) = match check.status {
            CheckStatus::Ok => (GOOD, "ok"),
            CheckStatus::Note => (PLAIN, "note"),
            CheckStatus::Warning => (DOUBTFUL, "warning"),
            CheckStatus::Failure => (BAD, "failure"),
        };
        out.parts(&[(style, &format!("{status:<9}")), (BOLD, &check.name), (PLAIN, ": "), (PLAIN, &check.detail)])?;
        check.remedy.iter().try_for_each(|remedy| out.line(format_args!("{:9}remedy: {remedy}", "")))?;
    }
    Ok(())
}

pub fn init(out: &mut Output) -> anyhow::Result<()> {
    let config = suggest()?;
    Ok(if out.is_json { out.json(&json!({"config": config})) } else { out.write_all(config.as_bytes()) }?)
}
