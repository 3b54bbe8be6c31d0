//! What the planner costs at 10,000 Services with 150,000 endpoints: `cargo bench -p causeway-control`.

use std::path::Path;
use std::time::Instant;

use causeway_control::cluster::{Kind, Object, Update, manifests};
use causeway_control::config::Config;
use causeway_control::plan::{Checkpoint, Planner};
use serde_json::json;

const SERVICES: u32 = 10_000;
const ENDPOINTS_EACH: u32 = 15;

/// A Service and its slice, whose endpoints begin at `first`.
fn objects(n: u32, first: u32) -> Vec<Object> {
    let address = |base: u32, offset: u32| std::net::Ipv4Addr::from_bits(base + offset);
    let endpoints = (first..first + ENDPOINTS_EACH)
        .map(|host| json!({"addresses": [address(0x0a80_0000, host)], "nodeName": format!("node-{}", host % 1000)}));
    let objects = json!([
        {"kind": "Service", "metadata": {"name": format!("service-{n}")},
         "spec": {"clusterIP": address(0x0a2b_0001, n), "ports": [{"name": "http", "port": 80}]}},
        {"kind": "EndpointSlice",
         "metadata": {"name": format!("slice-{n}"), "labels": {"kubernetes.io/service-name": format!("service-{n}")}},
         "ports": [{"name": "http", "port": 8080}], "endpoints": endpoints.collect::<Vec<_>>()},
    ]);
    manifests::parse(&objects.to_string(), Path::new("generated")).expect("valid objects")
}

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    println!("{what:<36} {:>9.2} ms", start.elapsed().as_secs_f64() * 1e3);
    result
}

fn resident_mebibytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("procfs");
    let line = status.lines().find(|line| line.starts_with("RssAnon")).expect("a resident size");
    line.split_whitespace().find_map(|word| word.parse::<u64>().ok()).expect("kibibytes") / 1024
}

fn main() {
    let config = Config::parse("interfaces: [{name: lan, scheme: internal}]", Path::new("c.yaml")).expect("a config");
    let all: Vec<_> = (0..SERVICES).flat_map(|n| objects(n, n * ENDPOINTS_EACH)).collect();
    let mut planner = Planner::new(&config);
    let planned = timed("first plan", || {
        for kind in Kind::ALL {
            planner.apply(Update::Listed(kind, all.iter().filter(|object| object.kind() == kind).cloned().collect()));
        }
        planner.take_changes()
    });
    assert_eq!(planned.len(), SERVICES as usize);
    println!("{:<36} {:>9} MiB", "resident, with the specs", resident_mebibytes());

    let slices: Vec<_> = (0..1000).map(|n| objects(n, n * ENDPOINTS_EACH + 1).remove(1)).collect();
    timed("1,000 endpoint changes, one by one", || {
        for slice in slices {
            planner.apply(Update::Put(slice, None));
            assert_eq!(planner.take_changes().len(), 1);
        }
    });

    let checkpoint = timed("checkpoint", || planner.checkpoint());
    let encoded = timed("encode", || checkpoint.encode());
    let mut restored = timed("restore", || {
        Planner::restore(&config, Checkpoint::decode(&encoded).expect("a sound checkpoint"), Some(Default::default()))
    });
    assert_eq!(timed("plan after a restore", || restored.take_changes()).len(), SERVICES as usize);
}
