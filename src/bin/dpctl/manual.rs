//! Shell completions and manual pages, both made from the command line's definition.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::output::Output;

pub fn completions(shell: Shell, out: &mut Output) -> anyhow::Result<()> {
    // The generator panics on a failed write, so it never sees the pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dpctl", &mut script);
    Ok(out.write_all(&script)?)
}

pub fn pages(directory: Option<&Path>, out: &mut Output) -> anyhow::Result<()> {
    let Some(directory) = directory else { return Ok(clap_mangen::Man::new(Cli::command()).render(out)?) };
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .with_context(|| format!("cannot write manual pages into {}", directory.display()))
}
