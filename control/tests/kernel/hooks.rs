//! Attaching, replacing, repairing and removing programs, beside other people's.

use causeway_control::kernel::{Kernel, KernelError, Programs, XdpMode};
use causeway_lab::Netns;

use crate::program::{Generation, Loaded};
use crate::{CAP_SYS_ADMIN, assert_mentions, in_host, without};

const U32_FILTER: &str = "protocol ip u32 match u32 0 0 classid 1:1";
const BPF_FILTER: &str = "protocol all handle 1 bpf bytecode '1,6 0 0 0'";

fn xdp_id(host: &Netns, link: &str) -> Option<u32> {
    host.ip_json(&format!("link show dev {link}"))[0]["xdp"]["prog"]["id"].as_u64().map(|id| id as u32)
}

fn tc_state(host: &Netns) -> String {
    host.sh("tc qdisc show dev lan; tc filter show dev lan ingress; tc filter show dev lan egress")
}

/// Leaves an XDP program on `link` that no filter names.
pub fn attach_foreign_xdp(host: &Netns, link: &str) -> u32 {
    let theirs = Generation::load();
    Kernel::open().unwrap().attach(host.index(link), theirs.all()).unwrap();
    host.run(&format!("tc qdisc del dev {link} clsact"));
    theirs.xdp.id
}

#[test]
fn each_restart_replaces_the_last_ones_programs_without_cap_sys_admin() {
    in_host(|host, _| {
        let (lan, before) = (host.index("lan"), tc_state(host));
        for _ in 0..3 {
            let programs = Generation::load();
            without(&[CAP_SYS_ADMIN], || {
                let kernel = Kernel::open().unwrap();
                assert!(!kernel.is_attached(lan, programs.all()).unwrap());
                kernel.attach(lan, programs.all()).unwrap();
                assert!(kernel.is_attached(lan, programs.all()).unwrap());
                let xdp = kernel.network().unwrap().details[&lan].xdp.unwrap();
                assert_eq!((xdp.id, xdp.mode), (programs.xdp.id, XdpMode::Native));
            });
            assert_eq!(xdp_id(host, "lan"), Some(programs.xdp.id));
            let state = tc_state(host);
            assert_eq!(state.matches("direct-action").count(), 2, "{state}");
            assert_mentions(state, &[&format!("id {} ", programs.ingress.id), &format!("id {} ", programs.egress.id)]);
        }
        without(&[CAP_SYS_ADMIN], || {
            let kernel = Kernel::open().unwrap();
            assert_eq!(kernel.hooked_links().unwrap(), [lan]);
            kernel.detach(lan).unwrap();
            kernel.detach(lan).unwrap();
            assert!(kernel.hooked_links().unwrap().is_empty());
        });
        assert_eq!((xdp_id(host, "lan"), tc_state(host)), (None, before));
    });
}

#[test]
fn a_run_that_ends_between_tc_and_xdp_leaves_the_old_xdp_program_known() {
    in_host(|host, kernel| {
        let lan = host.index("lan");
        host.ip("link set lan-peer mtu 9000");
        let first = Generation::load();
        kernel.attach(lan, first.all()).unwrap();
        // The driver's refusal stops each of these just where a kill could.
        for _ in 0..2 {
            let (next, refused) = (Generation::load(), Loaded::single_buffer_xdp());
            Kernel::open().unwrap().attach(lan, Programs { xdp: refused.program(), ..next.tc() }).unwrap_err();
            assert_eq!(xdp_id(host, "lan"), Some(first.xdp.id));
        }
        let last = Generation::load();
        Kernel::open().unwrap().attach(lan, last.all()).unwrap();
        assert_eq!(xdp_id(host, "lan"), Some(last.xdp.id));
    });
}

#[test]
fn a_drivers_refusal_gives_its_message_and_leaves_nothing() {
    in_host(|host, kernel| {
        host.ip("link set lan-peer mtu 9000\nlink add br0 type bridge");
        let before = tc_state(host);
        let (programs, xdp) = (Generation::load(), Loaded::single_buffer_xdp());
        let error = kernel.attach(host.index("lan"), Programs { xdp: xdp.program(), ..programs.tc() }).unwrap_err();
        assert_mentions(error, &["\"lan\"", "Peer MTU is too large", "lower the MTU, or set `attach: tc`"]);
        assert_eq!(tc_state(host), before);

        host.run("tc qdisc add dev br0 clsact");
        let error = kernel.attach(host.index("br0"), programs.all()).unwrap_err();
        assert_mentions(error, &["\"br0\"", "does not support XDP in native mode", "attach: tc"]);
        assert!(kernel.hooked_links().unwrap().is_empty());
        assert_mentions(host.run("tc qdisc show dev br0"), &["clsact"]);
    });
}

#[test]
fn someone_elses_xdp_program_is_never_replaced_or_removed() {
    in_host(|host, kernel| {
        let (lan, theirs) = (host.index("lan"), attach_foreign_xdp(host, "lan"));
        let (programs, before) = (Generation::load(), tc_state(host));
        let error = kernel.attach(lan, programs.all()).unwrap_err();
        assert!(matches!(error, KernelError::ForeignXdp { id, .. } if id == theirs), "{error}");
        assert_eq!(tc_state(host), before);

        kernel.attach(lan, programs.tc()).unwrap();
        assert!(kernel.is_attached(lan, programs.tc()).unwrap());
        kernel.detach(lan).unwrap();
        assert_eq!(xdp_id(host, "lan"), Some(theirs));
    });
}

#[test]
fn other_filters_stay_and_ours_takes_the_first_usable_priority() {
    in_host(|host, kernel| {
        host.sh(&format!(
            "tc qdisc add dev lan clsact
             tc filter add dev lan ingress prio 1 {U32_FILTER}
             tc filter add dev lan egress prio 1 {BPF_FILTER}"
        ));
        let (lan, before, programs) = (host.index("lan"), tc_state(host), Generation::load());
        kernel.attach(lan, programs.tc()).unwrap();
        assert_mentions(
            host.run("tc filter show dev lan ingress"),
            &["pref 2 bpf chain 0 handle 0xca05", "pref 1 u32"],
        );
        let egress = host.run("tc filter show dev lan egress");
        assert!(egress.find("pref 1 bpf chain 0 handle 0xca05").unwrap() < egress.find("handle 0x1 ").unwrap());
        Kernel::open().unwrap().detach(lan).unwrap();
        assert_eq!(tc_state(host), before);
    });
}

#[test]
fn a_qdisc_stays_if_it_was_there_or_has_gained_another_user() {
    in_host(|host, kernel| {
        let programs = Generation::load();
        host.run("tc qdisc add dev wan clsact");
        for link in ["lan", "wan"] {
            kernel.attach(host.index(link), programs.tc()).unwrap();
        }
        host.sh(&format!("tc filter add dev lan ingress prio 1 {BPF_FILTER}"));
        for link in ["lan", "wan"] {
            kernel.detach(host.index(link)).unwrap();
        }
        assert_mentions(tc_state(host), &["clsact", "handle 0x1 "]);
        assert!(!tc_state(host).contains("causeway"));
        assert_mentions(host.run("tc qdisc show dev wan"), &["clsact"]);
    });
}

#[test]
fn an_ingress_qdisc_is_refused_and_kept() {
    in_host(|host, kernel| {
        host.run("tc qdisc add dev lan ingress");
        let before = tc_state(host);
        assert_mentions(
            kernel.attach(host.index("lan"), Generation::load().all()).unwrap_err(),
            &["ingress", "clsact"],
        );
        assert_eq!((xdp_id(host, "lan"), tc_state(host)), (None, before));
    });
}

#[test]
fn whatever_is_removed_is_noticed_and_repaired() {
    in_host(|host, kernel| {
        let (lan, before, programs) = (host.index("lan"), tc_state(host), Generation::load());
        kernel.attach(lan, programs.all()).unwrap();
        for damage in [
            "tc filter del dev lan ingress",
            "tc filter del dev lan ingress; tc filter del dev lan egress",
            "ip link set lan xdpdrv off",
            "tc qdisc del dev lan clsact",
        ] {
            host.sh(damage);
            assert!(!kernel.is_attached(lan, programs.all()).unwrap(), "{damage}");
            kernel.attach(lan, programs.all()).unwrap();
            assert!(kernel.is_attached(lan, programs.all()).unwrap(), "{damage}");
            assert!(Kernel::open().unwrap().has_own_xdp(lan).unwrap(), "{damage}");
        }
        host.sh("tc filter del dev lan ingress; tc filter del dev lan egress");
        kernel.detach(lan).unwrap();
        assert_eq!((xdp_id(host, "lan"), tc_state(host)), (None, before));
    });
}

#[test]
fn a_program_is_known_by_another_links_filters_when_its_own_are_gone() {
    in_host(|host, kernel| {
        let (links, old, new) = ([host.index("lan"), host.index("wan")], Generation::load(), Generation::load());
        links.iter().for_each(|&link| kernel.attach(link, old.all()).unwrap());
        host.run("tc qdisc del dev lan clsact");
        let restarted = Kernel::open().unwrap();
        assert_eq!(restarted.hooked_links().unwrap(), links);
        restarted.attach(links[0], new.all()).unwrap();
        assert_eq!(xdp_id(host, "lan"), Some(new.xdp.id));
    });
}

#[test]
fn programs_that_are_no_longer_wanted_are_removed() {
    in_host(|host, kernel| {
        let (lan, programs) = (host.index("lan"), Generation::load());
        kernel.attach(lan, programs.all()).unwrap();
        let egress_only = Programs { ingress: None, ..programs.tc() };
        assert!(!kernel.is_attached(lan, egress_only).unwrap());
        Kernel::open().unwrap().attach(lan, egress_only).unwrap();
        assert_eq!((xdp_id(host, "lan"), host.run("tc filter show dev lan ingress").trim()), (None, ""));
        assert!(kernel.is_attached(lan, egress_only).unwrap());
    });
}

#[test]
fn a_link_that_vanished_is_told_from_a_failure() {
    in_host(|host, kernel| {
        let (lan, programs) = (host.index("lan"), Generation::load());
        kernel.attach(lan, programs.all()).unwrap();
        host.ip("link del lan");
        assert!(!kernel.is_attached(lan, programs.all()).unwrap());
        assert!(kernel.attach(lan, programs.all()).unwrap_err().is_link_gone());
        assert!(kernel.rx_queues(lan).unwrap_err().is_link_gone());
        kernel.detach(lan).unwrap();
    });
}
