//! Runs tests inside guests: `links` and `ipsec`, which need what many kernels lack, and some of the lab's own.

use std::path::{Path, PathBuf};
use std::process::Command;

use causeway_lab::{Guest, Linux, built_program, output_of};
use serde_json::Value;

/// Those whose outcome depends most on the kernel, but for the few that need an API server or a program that guests lack.
const LAB_TESTS: &str = "boot:: cni:: forwarding:: host_network:: host_traffic:: kernel_path:: traffic::datagrams:: traffic::icmp:: traffic::path_mtu:: \
    --skip an_endpoint_change --skip the_hosts_firewall --skip cross_openvpn --skip cross_wireguard \
    --skip each_shape --skip moving:: --skip a_flood_at --skip a_refusal_is_explained --skip rule_sets:: \
    --skip fifty_kills --skip of_a_tunnel_and --skip a_capture_has";

fn lab_tests() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    let messages = output_of(cargo.args("test --workspace --test lab --no-run --message-format json".split(' ')));
    let mut messages = messages.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    messages.rfind(|message| message["target"]["name"] == "lab").unwrap()["executable"].as_str().unwrap().into()
}

fn run_inside(linux: Linux, tests: &Path, arguments: &str) {
    let build = built_program("dpd").parent().unwrap().to_owned();
    let guest = Guest::boot(linux, Vec::new(), &[(&build, "/build")]);
    let tests = Path::new("/build").join(tests.strip_prefix(&build).unwrap());
    let names = guest.sh(&format!("{} --list --format terse {arguments}", tests.display()));
    let names = Vec::from_iter(names.lines().filter_map(|line| line.strip_suffix(": test")));
    assert!(!names.is_empty());
    let run = |name: &&str| {
        guest.try_sh(&format!("ulimit -n 65536; {} --include-ignored --exact {name}", tests.display())).err()
    };
    let failures = Vec::from_iter(names.iter().filter_map(run));
    assert!(failures.is_empty(), "{} of {} failed:\n{}", failures.len(), names.len(), failures.concat());
}

fn links(linux: Linux) {
    run_inside(linux, &std::env::current_exe().unwrap(), "--ignored ipsec:: links::");
}

#[test]
fn devices_on_linux_6_1() {
    links(Linux::V6_1);
}

#[test]
fn devices_on_linux_6_12() {
    links(Linux::V6_12);
}

#[test]
fn devices_on_the_newest_linux() {
    links(Linux::Newest);
}

#[test]
fn the_lab_on_linux_6_1() {
    run_inside(Linux::V6_1, &lab_tests(), LAB_TESTS);
}

#[test]
fn the_lab_on_linux_6_12() {
    run_inside(Linux::V6_12, &lab_tests(), LAB_TESTS);
}

#[test]
fn the_lab_on_the_newest_linux() {
    run_inside(Linux::Newest, &lab_tests(), LAB_TESTS);
}
