//! `dpctl replay`.

use std::fs::{self, File, Metadata};
use std::io;
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use causeway_control::cluster::manifests;
use causeway_control::config::{ApiAccess, Config};
use causeway_tools::capture::Reader;
use causeway_tools::replay::{Gateway, Options, ReplayError, Summary, replay};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::capture::{create, is_standard_stream, refuse_terminal};
use crate::output::{Output, PLAIN, note};
use crate::units::{bytes, counted, exact, percent, percentiles, share};
use crate::{WrongCall, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// pcap or pcapng, gzipped or not; - for standard input
    capture: PathBuf,
    /// Take Services from this config's `manifests` and the network from its `offline` [default: make up a Service
    /// for each destination]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Turn each packet from a frontend into what the chosen backend would have sent [default: on with no config]
    #[arg(long)]
    both_ways: bool,
    /// Save what leaves: classic pcap if the name ends in .pcap, else pcapng; - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Hold the capture in memory and run it this many times over one flow table, with the clock stopped
    #[arg(long = "loop", value_name = "N", default_value = "1")]
    passes: NonZeroU32,
}

/// Reads a config for an offline command, and shows its warnings.
pub fn load_gateway(config: &Path) -> anyhow::Result<Gateway> {
    gateway_of(&Config::load(config)?)
}

fn gateway_of(config: &Config) -> anyhow::Result<Gateway> {
    let gateway = Gateway::from_config(config)?;
    gateway.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    Ok(gateway)
}

pub fn run(args: &Args, out: &mut Output) -> anyhow::Result<()> {
    let name =
        if is_standard_stream(&args.capture) { "standard input".into() } else { args.capture.display().to_string() };
    let file = open(&args.capture).with_context(|| format!("cannot read {name}"))?;
    let metadata = file.metadata()?;
    let config = args.config.as_deref().map(Config::load).transpose()?;
    if let Some(path) = &args.write {
        refuse_terminal(path, out)?;
        refuse_inputs(path, &metadata, args.config.as_deref().zip(config.as_ref()))?;
    }
    let gateway = config.as_ref().map_or_else(|| Ok(Gateway::made_up()), gateway_of)?;

    let bar = progress_bar(metadata.is_file().then_some(metadata.len()));
    let mut reader = Reader::new(bar.wrap_read(file)).context(name.clone())?;
    let mut sink = args.write.as_deref().map(|path| create(path, reader.resolution())).transpose()?;
    let options = Options { both_ways: args.both_ways, passes: args.passes };
    let replayed = replay(gateway, &mut reader, options, sink.as_mut(), |pass| {
        if pass == 2 {
            bar.set_style(style("pass {pos} of {len} {wide_bar}"));
            bar.set_length(args.passes.get().into());
        }
        bar.set_position(pass.into());
    });
    bar.finish_and_clear();
    let summary = replayed.map_err(|error| match (error, &args.write) {
        (ReplayError::Write(error), Some(path)) => anyhow!(error).context(format!("cannot write {}", path.display())),
        (error @ ReplayError::Read { .. }, _) => anyhow!(error).context(name.clone()),
        (error, _) => error.into(),
    })?;

    if reader.was_cut_off() {
        let whole = counted(summary.packets / u64::from(args.passes.get()), "whole packet");
        note(format_args!("warning: {name} is cut off in the middle of a record; replayed its {whole}"));
    }
    if args.write.as_deref().is_some_and(is_standard_stream) {
        out.move_to_standard_error();
    }
    if out.is_json { out.json(&summary) } else { show(&summary, args.passes.get(), out) }.map_err(Into::into)
}

/// Fails if `target` is the capture, the config or a file that the config names, under whatever name.
fn refuse_inputs(target: &Path, capture: &Metadata, config: Option<(&Path, &Config)>) -> anyhow::Result<()> {
    let Some(old) = fs::metadata(target).ok().filter(|old| old.is_file() && !is_standard_stream(target)) else {
        return Ok(());
    };
    let mut inputs = vec![("the capture", Ok(capture.clone()))];
    if let Some((path, config)) = config {
        inputs.push(("the config", path.metadata()));
        inputs.extend(manifests::files(&config.manifests).map(|path| ("a manifest", path.metadata())));
        if let ApiAccess::Kubeconfig(path) = &config.api {
            inputs.push(("the kubeconfig", path.metadata()));
        }
    }
    let is_target = |input: &Metadata| (input.dev(), input.ino()) == (old.dev(), old.ino());
    match inputs.iter().find(|(_, input)| input.as_ref().is_ok_and(is_target)) {
        Some((what, _)) => {
            bail!(WrongCall(format!("--write {} would destroy {what}; name another file", target.display())))
        }
        None => Ok(()),
    }
}

fn open(path: &Path) -> io::Result<File> {
    if is_standard_stream(path) { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are fixed")
}

/// Drawn on standard error, and only if that is a terminal.
fn progress_bar(length: Option<u64>) -> ProgressBar {
    let bar = match length {
        Some(length) => {
            ProgressBar::new(length).with_style(style("{decimal_bytes} of {decimal_total_bytes} {wide_bar} {eta}"))
        }
        None => ProgressBar::no_length().with_style(style("{decimal_bytes} read")),
    };
    bar.with_finish(ProgressFinish::AndClear)
}

fn show(summary: &Summary, passes: u32, out: &mut Output) -> io::Result<()> {
    let over = if passes > 1 { format!(" in {} passes", exact(passes.into())) } else { String::new() };
    let (packets, flows) = (counted(summary.packets, "packet"), counted(summary.flows_created, "flow"));
    out.field("Replayed", PLAIN, format!("{packets} ({}){over}, making {flows}", bytes(summary.bytes)))?;
    let speed = |ns: f64| {
        let bits_per_packet = 8.0 * summary.bytes as f64 / summary.packets as f64;
        format!("{:.2} Mpps, {:.2} Gbit/s, {ns:.1} ns a packet", 1000.0 / ns, bits_per_packet / ns)
    };
    if summary.batch_time.count > 0 {
        out.field("First pass", PLAIN, speed(summary.first_pass_ns_per_packet))?;
        summary.ns_per_packet.map_or(Ok(()), |ns| out.field("After that", PLAIN, speed(ns)))?;
        out.field("Batch time", PLAIN, percentiles(&summary.batch_time))?;
    }
    let verdicts = [
        ("forwarded", summary.forwarded),
        ("passed", summary.passed),
        ("answered", summary.answered),
        ("dropped", summary.dropped),
    ];
    let drops = summary.drops.iter().map(|(reason, count)| (format!("  {reason}"), *count));
    let rows = verdicts.into_iter().map(|(verdict, count)| (verdict.to_owned(), count)).chain(drops);
    let rows = rows.map(|(name, count)| [name, exact(count), percent(share(count, summary.packets))]);
    table::print_section(out, ["VERDICT", ">PACKETS", ">SHARE"], rows)
}
