//! Draws the times per packet and the rates in a folder of benchmark figures as bar charts: `cargo bench --bench charts -- DIR`.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

const WIDTH: f64 = 760.0;
const LABELS: f64 = 90.0;
const BAR: f64 = 18.0;
/// Each one's benchmark, the peer that it needs, the unit of its rows, and its title.
const CHARTS: [(&str, &str, &str, &str); 3] = [
    ("end-to-end", "VPP", "Mpps", "Between two memif ports: millions of packets a second on one core"),
    ("pipeline", "VPP", "ns", "The pipeline: nanoseconds per packet, less is better"),
    ("wire", "kube-proxy", "ns", "CPU time on veth: nanoseconds per packet, less is better"),
];

#[derive(Deserialize)]
struct Row {
    name: String,
    contender: String,
    value: f64,
    unit: String,
}

fn main() -> Result<()> {
    let Some(dir) = std::env::args().skip(1).find(|argument| argument != "--bench") else {
        println!("SKIPPED: the charts; give the folder that scripts/bench wrote");
        return Ok(());
    };
    for (part, peer, unit, title) in CHARTS {
        let Ok(figures) = std::fs::read(Path::new(&dir).join(part).with_extension("json")) else { continue };
        let rows: Vec<Row> =
            serde_json::from_slice::<Vec<Row>>(&figures)?.into_iter().filter(|row| row.unit == unit).collect();
        let has_peer = |group: &&[Row]| group.iter().any(|row| row.contender == peer);
        let groups: Vec<&[Row]> = rows.chunk_by(|a, b| a.name == b.name).filter(has_peer).collect();
        if groups.is_empty() {
            println!("SKIPPED: the chart of {part}, which ran without {peer}");
            continue;
        }
        let path = Path::new(&dir).join(part).with_extension("svg");
        std::fs::write(&path, draw(title, &groups)?)?;
        println!("drew {}", path.display());
    }
    Ok(())
}

/// A heading for each group and a bar for each row, all on one scale.
fn draw(title: &str, groups: &[&[Row]]) -> Result<String> {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let longest = groups.iter().flat_map(|group| *group).map(|row| row.value).fold(0.0, f64::max);
    let (mut body, mut y) = (String::new(), 24.0);
    writeln!(body, r#"<text x="10" y="{y}" font-size="16" font-weight="bold">{}</text>"#, escape(title))?;
    for group in groups {
        y += 1.6 * BAR;
        writeln!(body, r#"<text x="10" y="{y:.0}" font-weight="bold">{}</text>"#, escape(&group[0].name))?;
        for row in *group {
            y += BAR;
            let (length, top) = (row.value / longest * (WIDTH - LABELS - 60.0), y - 12.0);
            let decimals = usize::from(row.unit != "ns");
            let colour = if row.contender == "causeway" { "#1a7f5a" } else { "#9aa3ad" };
            writeln!(body, r#"<text x="10" y="{y:.0}">{}</text>"#, escape(&row.contender))?;
            writeln!(body, r#"<rect x="{LABELS}" y="{top:.0}" width="{length:.1}" height="14" fill="{colour}"/>"#)?;
            writeln!(body, r#"<text x="{:.0}" y="{y:.0}">{:.decimals$}</text>"#, LABELS + length + 6.0, row.value)?;
        }
    }
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{:.0}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
        y + BAR
    ))
}
