//! What a host's kernel holds, and programs that are somebody else's.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use causeway_lab::{Netns, Process, output_of};
use causeway_runtime::tcx::{Line, Side};

/// Links, addresses, routes, rules, fixed neighbours, programs, firewall and sysctls, a line for each.
pub struct Snapshot(BTreeSet<String>);

impl Snapshot {
    pub fn of(host: &Netns) -> Self {
        let script = r#"
            ip -details -oneline link; ip -oneline address
            for family in -4 -6; do ip $family route show table all; ip $family rule; done
            ip neighbour show nud permanent; ip neighbour | grep -E 'managed|extern_learn' || true
            tc qdisc show
            for link in $(ls /sys/class/net); do
                tc filter show dev "$link" ingress; tc filter show dev "$link" egress
                ethtool --show-features "$link" | sed "s/^/$link /"
            done
            nft list ruleset
            grep -rs '' /proc/sys/net | grep -v -e _count: -e fastopen_key: || true
        "#;
        let links = host.sh("ls /sys/class/net");
        let links = links.lines().filter(|_| causeway_runtime::features::has_tcx());
        let tcx = links.map(|link| format!("{link} tcx {:?}", tcx_lines(host, link).map(|line| line.programs)));
        Self(host.sh(script).lines().map(str::to_owned).chain(tcx).collect())
    }

    #[track_caller]
    pub fn assert_unchanged(&self, host: &Netns) {
        let now = Self::of(host);
        let (lost, gained): (Vec<_>, Vec<_>) =
            (self.0.difference(&now.0).collect(), now.0.difference(&self.0).collect());
        assert!(lost.is_empty() && gained.is_empty(), "lost {lost:#?}\ngained {gained:#?}");
    }
}

pub fn tcx_lines(host: &Netns, interface: &str) -> [Line; 2] {
    let index = host.index(interface);
    host.enter(|| Side::BOTH.map(|side| Line::read(index, side).unwrap()))
}

/// Takes the first program off each of the interface's tcx hooks that has one.
pub fn remove_tcx_programs(host: &Netns, interface: &str) {
    for line in tcx_lines(host, interface).into_iter().filter(|line| !line.programs.is_empty()) {
        // A running gateway may be putting the other one back, which changes nothing here.
        host.enter(|| line.remove(0)).unwrap();
    }
}

/// Compiles a program of the given type that always returns `verdict`.
fn constant_program(host: &Netns, section: &str, verdict: i32) -> PathBuf {
    let (source, object) = (host.run_dir().join("foreign.c"), host.run_dir().join(format!("foreign-{section}.o")));
    let text = format!("__attribute__((section(\"{section}\"))) int foreign(void *context) {{ return {verdict}; }}\n");
    std::fs::write(&source, text).unwrap();
    output_of(Command::new("clang").args(["-target", "bpf", "-O2", "-c", "-o"]).arg(&object).arg(&source));
    object
}

/// Attaches an XDP program that passes everything, as a CNI might, and returns its id.
pub fn attach_foreign_xdp(host: &Netns, interface: &str) -> u64 {
    const XDP_PASS: i32 = 2;
    let object = constant_program(host, "xdp", XDP_PASS);
    host.run(&format!("ip link set dev {interface} xdpdrv object {} section xdp", object.display()));
    xdp_program(host, interface).expect("the program is attached")
}

pub fn xdp_program(host: &Netns, interface: &str) -> Option<u64> {
    host.ip_json(&format!("link show dev {interface}"))[0]["xdp"]["prog"]["id"].as_u64()
}

/// Attaches tc programs that accept everything, so that no later filter runs, at the priority given.
pub fn attach_foreign_tc(host: &Netns, interface: &str, priority: u16) {
    const TC_ACT_OK: i32 = 0;
    let object = constant_program(host, "tc", TC_ACT_OK);
    host.run(&format!("tc qdisc replace dev {interface} clsact"));
    for hook in ["ingress", "egress"] {
        let program = format!("bpf direct-action object-file {} section tc", object.display());
        host.run(&format!("tc filter add dev {interface} {hook} priority {priority} handle 1 {program}"));
    }
}

/// How many of the programs from [`attach_foreign_tc`] are on the interface.
pub fn foreign_tc_programs(host: &Netns, interface: &str) -> usize {
    let filters = host.sh(&format!("tc filter show dev {interface} ingress; tc filter show dev {interface} egress"));
    filters.matches("foreign-tc.o").count()
}

/// Makes a gateway unfit until the process ends: it has a firewall to ask, and somebody else has its log group.
pub fn make_unfit(host: &Netns) -> Process {
    let mut squatter = host.spawn("tcpdump -n -i nflog:51712");
    squatter.wait_for_log("listening on");
    host.nft("table inet guard { chain it { type filter hook forward priority 0; ip saddr 192.0.0.8 drop; }; }");
    squatter
}
