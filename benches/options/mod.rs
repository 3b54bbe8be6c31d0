//! The options of the benchmarks that compare with VPP.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Common {
    /// A build or an installation of VPP that has the cnat and memif plugins: the folder that holds bin/vpp
    #[arg(long)]
    pub vpp: Option<PathBuf>,
    /// A tenth of the flows, for checking the benchmark itself
    #[arg(long)]
    pub quick: bool,
    /// Also write the figures to this file
    #[arg(long)]
    pub json: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}
