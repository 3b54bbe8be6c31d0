//! `dpctl flows`. Flows are printed as they arrive, so a million need no more memory than one message.

use std::io::{self, Write};

use anyhow::bail;
use causeway_control::api::{Filter, Flow, FlowQuery, Reply, Request};
use causeway_tools::client::{Client, ClientError};
use serde_json::json;

use crate::WrongCall;
use crate::cli::FilterArgs;
use crate::output::{BOLD, Output, PLAIN, note};
use crate::units::{age, counted, list};

const HEADINGS: [&str; 10] =
    ["PROTO", "CLIENT", "FRONTEND", "SNAT", "BACKEND", "STATE", "AGE", "IDLE", "SERVICE", "PATH"];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// End the flows instead of listing them; this breaks their connections
    #[arg(long)]
    delete: bool,
    /// With --delete and no filter: end every flow
    #[arg(long, requires = "delete")]
    all: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

pub fn run(args: Args, client: &Client, out: &mut Output) -> anyhow::Result<()> {
    let filter = Filter::from(args.filter);
    if args.delete && !args.all && filter == Filter::default() {
        bail!(WrongCall("--delete with no filter would break every connection; add a filter, or --all".into()));
    }
    let mut count = 0;
    let mut columns = Columns::default();
    for reply in client.stream(&Request::Flows(FlowQuery { filter, delete: args.delete }))? {
        let Reply::Flows(flows) = reply? else { bail!(ClientError::unexpected()) };
        // Deleting prints nothing until it is done, so that a closed pipe cannot stop it halfway.
        match (args.delete, out.is_json) {
            (true, _) => {}
            (false, true) => write_elements(&flows, count, out)?,
            (false, false) => columns.print(&flows, count == 0, out)?,
        }
        count += flows.len();
    }
    match (args.delete, out.is_json) {
        (true, true) => out.json(&json!({"deleted": count}))?,
        (true, false) => out.line(format!("Deleted {}.", counted(count as u64, "flow")))?,
        (false, true) => out.write_all(if count == 0 { b"[]\n" } else { b"\n]\n" })?,
        (false, false) if count == 0 => note("no flows"),
        (false, false) => {}
    }
    Ok(())
}

/// Continues a JSON array that has `written` elements so far.
fn write_elements(flows: &[Flow], written: usize, out: &mut Output) -> io::Result<()> {
    for (index, flow) in flows.iter().enumerate() {
        out.write_all(if written + index == 0 { b"[\n" } else { b",\n" })?;
        serde_json::to_writer(&mut *out, flow)?;
    }
    Ok(())
}

/// Column widths that fit every row so far.
#[derive(Default)]
struct Columns([usize; HEADINGS.len()]);

impl Columns {
    fn print(&mut self, flows: &[Flow], with_headings: bool, out: &mut Output) -> io::Result<()> {
        let headings = (with_headings && !flows.is_empty()).then(|| (BOLD, HEADINGS.map(String::from)));
        let rows: Vec<_> = headings.into_iter().chain(flows.iter().map(|flow| (PLAIN, row(flow)))).collect();
        for (_, row) in &rows {
            self.0.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.len().max(*width));
        }
        rows.iter().try_for_each(|(style, row)| {
            let cells: Vec<_> = row.iter().zip(self.0).map(|(cell, width)| format!("{cell:width$}")).collect();
            out.parts(&[(*style, cells.join("  ").trim_end())])
        })
    }
}

fn row(flow: &Flow) -> [String; HEADINGS.len()] {
    [
        flow.protocol.to_string(),
        flow.client.to_string(),
        flow.frontend.to_string(),
        list((flow.source != flow.client).then_some(flow.source)),
        list((flow.backend != flow.frontend).then_some(flow.backend)),
        flow.state.clone(),
        age(flow.age_seconds),
        age(flow.idle_seconds),
        list(&flow.service),
        flow.path.to_string(),
    ]
}
