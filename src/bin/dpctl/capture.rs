//! `dpctl capture`.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use causeway_control::api::Sample;
use causeway_tools::capture::{Annotation, Direction, Format, Resolution, Writer};
use causeway_tools::client::Client;

use crate::WrongCall;
use crate::output::{Output, note};
use crate::sampling::{self, Sampling};
use crate::units::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to write pcapng; a name that ends in .pcap gets classic pcap, which has no comments
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    write: PathBuf,
    /// Keep this much of each frame
    #[arg(short, long, value_name = "BYTES", default_value_t = 65_535, value_parser = clap::value_parser!(u32).range(14..))]
    snap_length: u32,
    #[command(flatten)]
    sampling: sampling::Args,
}

pub fn run(args: Args, client: &Client, out: &mut Output) -> anyhow::Result<()> {
    refuse_terminal(&args.write, out)?;
    let sampling = Sampling::start(args.sampling, args.snap_length, client)?;
    let mut writer = create(&args.write, Resolution::Nanoseconds)?;
    let tally = sampling.run("capturing; Ctrl-C stops", |samples, _| {
        samples.iter().try_for_each(|sample| write(sample, args.snap_length, &mut writer))?;
        writer.flush()
    })?;
    if out.is_json && !is_standard_stream(&args.write) {
        out.json(&tally)?;
    } else {
        note(format_args!("{} captured, {} lost", counted(tally.packets, "packet"), counted(tally.lost, "sample")));
    }
    Ok(())
}

fn write(sample: &Sample, snap_length: u32, writer: &mut Writer<impl Write>) -> io::Result<()> {
    let service = sample.service.as_ref().map(|name| format!(", {name}")).unwrap_or_default();
    let sides = [
        ("before", Direction::In, Some(&sample.interface), &sample.before, sample.length),
        ("after", Direction::Out, sample.out_interface.as_ref(), &sample.after, sample.out_length),
    ];
    for (side, direction, interface, frame, length) in sides.into_iter().filter(|(.., frame, _)| !frame.is_empty()) {
        let annotation = Annotation {
            interface: interface.map(String::as_str),
            direction: Some(direction),
            comment: Some(&format!("{side}: {}{service}", sample.outcome)),
            original_length: Some(length),
        };
        writer.write(sample.time_ns, &frame[..frame.len().min(snap_length as usize)], annotation)?;
    }
    Ok(())
}

pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn refuse_terminal(path: &Path, out: &Output) -> anyhow::Result<()> {
    if is_standard_stream(path) && out.is_terminal {
        bail!(WrongCall("a capture is not for the terminal; add --write FILE, or pipe it into `tcpdump -nr -`".into()));
    }
    Ok(())
}

/// Starts a capture at `path`, or on standard output.
pub fn create(path: &Path, resolution: Resolution) -> anyhow::Result<Writer<Box<dyn Write>>> {
    let sink: Box<dyn Write> = if is_standard_stream(path) {
        Box::new(BufWriter::new(io::stdout()))
    } else {
        Box::new(BufWriter::new(open_private(path).with_context(|| format!("cannot write {}", path.display()))?))
    };
    Ok(Writer::new(sink, Format::for_path(path), resolution)?)
}

/// A capture holds people's traffic. A file that cannot be made private keeps its content, and a device its mode.
fn open_private(path: &Path) -> anyhow::Result<File> {
    const PRIVATE: u32 = 0o600;
    let file = File::options().write(true).create(true).truncate(false).mode(PRIVATE).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        if metadata.permissions().mode() & 0o077 != 0 {
            let made_private = file.set_permissions(Permissions::from_mode(PRIVATE));
            made_private.context("others can read it; name another file, or redirect `--write -`")?;
        }
        file.set_len(0)?;
    }
    Ok(file)
}
