//! The examples in docs/recipes.md, so that the tests run what readers copy.

use causeway_lab::{Dpd, Netns};
use serde_json::Value;

const RECIPES: &str = include_str!("../../docs/recipes.md");

/// The `n`th code block in a language, between a heading and the next.
#[track_caller]
pub fn block(heading: &str, language: &str, n: usize) -> &'static str {
    let (_, rest) = RECIPES.split_once(&format!("## {heading}\n")).expect("the recipes have this heading");
    let section = rest.split("\n##").next().unwrap();
    let mut blocks = section.split("```").skip(1).step_by(2);
    let found = blocks.by_ref().filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).nth(n);
    found.expect("the recipe has this block")
}

/// A gateway with a recipe's config, not yet started. `source` is the line that says where Services come from.
pub fn gateway(host: &Netns, heading: &str, source: &str) -> Dpd {
    Dpd::from_yaml(host, &format!("{}{source}\nconntrack: {{maxFlows: 16384}}\n", block(heading, "yaml", 0)))
}

/// A ready gateway with a recipe's config, serving the objects.
#[track_caller]
pub fn start(host: &Netns, heading: &str, objects: &[Value]) -> Dpd {
    start_with_example(host, heading, "", objects)
}

/// [`start`], with a manifest from the manual as well.
#[track_caller]
pub fn start_with_example(host: &Netns, heading: &str, example: &str, objects: &[Value]) -> Dpd {
    let mut dpd = gateway(host, heading, "manifests: [services/]");
    dpd.write("services/example.yaml", &format!("# From the manual.\n{example}"));
    dpd.set_manifests(objects);
    dpd.start();
    dpd
}

/// Runs the checks on an open host, and again behind the manual's default-drop firewall, with strict `rp_filter`.
pub fn with_and_without_firewall(host: &Netns, checks: impl Fn()) {
    host.sysctl("net/ipv4/conf/all/rp_filter", "1");
    checks();
    eprintln!("now behind the firewall");
    host.nft(block("The host's firewall", "nft", 0));
    checks();
}
