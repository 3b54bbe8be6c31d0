//! Attaching, replacing, repairing and removing programs, beside other people's.

use std::os::fd::AsFd;
use std::path::Path;

use causeway_control::kernel::{Kernel, KernelError, Programs};
use causeway_lab::{Netns, StubProgram};
use causeway_runtime::tcx::{Line, Side};
use nix::sched::{CloneFlags, unshare};

use crate::program::Generation;
use crate::{CAP_SYS_ADMIN, assert_mentions, in_host, without};

const U32_FILTER: &str = "protocol ip u32 match u32 0 0 classid 1:1";
const BPF_FILTER: &str = "protocol all handle 1 bpf bytecode '1,6 0 0 0'";

fn xdp_id(host: &Netns, link: &str) -> Option<u32> {
    host.ip_json(&format!("link show dev {link}"))[0]["xdp"]["prog"]["id"].as_u64().map(|id| id as u32)
}

fn tc_state(host: &Netns) -> String {
    host.sh("tc qdisc show dev lan; tc filter show dev lan ingress; tc filter show dev lan egress")
}

fn lines(link: u32) -> [Vec<u32>; 2] {
    Side::BOTH.map(|side| Line::read(link, side).unwrap().programs)
}

fn push_in(link: u32, side: Side, program: &StubProgram) {
    Line::read(link, side).unwrap().prepend(program.program().unwrap().0.as_fd()).unwrap();
}

fn classic() -> Kernel {
    Kernel::open().unwrap().without_tcx()
}

/// Leaves an XDP program on `link` that nothing names as ours. The host must have no host port.
fn attach_foreign_xdp(host: &Netns, link: &str) -> u32 {
    let theirs = StubProgram::xdp();
    Kernel::open()
        .unwrap()
        .attach(host.index(link), Programs { xdp: theirs.program(), ..Programs::default() })
        .unwrap();
    theirs.id
}

#[test]
fn each_restart_replaces_the_last_ones_programs_without_cap_sys_admin() {
    in_host(|host, kernel| {
        kernel.ensure_host_port(1).unwrap();
        let (lan, before, theirs) = (host.index("lan"), tc_state(host), StubProgram::tc());
        push_in(lan, Side::Ingress, &theirs);
        for _ in 0..3 {
            let programs = Generation::load();
            without(&[CAP_SYS_ADMIN], || {
                let kernel = Kernel::open().unwrap();
                assert!(!kernel.is_attached(lan, programs.all()).unwrap());
                kernel.attach(lan, programs.all()).unwrap();
                assert!(kernel.is_attached(lan, programs.all()).unwrap());
                let xdp = kernel.network().unwrap().details[&lan].xdp.unwrap();
                assert_eq!((xdp.id, xdp.is_native), (programs.xdp.id, true));
            });
            assert_eq!(lines(lan), [vec![programs.ingress.id, theirs.id], vec![programs.egress.id]]);
            assert_eq!(tc_state(host), before);
        }
        without(&[CAP_SYS_ADMIN], || {
            let kernel = Kernel::open().unwrap();
            assert_eq!(kernel.hooked_links().unwrap(), [lan]);
            kernel.detach(lan).unwrap();
            kernel.detach(lan).unwrap();
            assert!(kernel.hooked_links().unwrap().is_empty());
        });
        assert_eq!((xdp_id(host, "lan"), lines(lan)), (None, [vec![theirs.id], vec![]]));
    });
}

#[test]
#[allow(unsafe_code)]
fn pins_name_the_programs_where_the_host_port_is_gone_and_go_with_them() {
    let in_bpffs = |host: &Netns, _: &Kernel| {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        for (target, kind, flags) in [(c"/", c"none", libc::MS_REC | libc::MS_SLAVE), (c"/sys/fs/bpf", c"bpf", 0)] {
            // SAFETY: the strings end in NUL, and the data argument may be null.
            let status = unsafe { libc::mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, std::ptr::null()) };
            assert_eq!(status, 0);
        }
        let pins = || {
            let folders = std::fs::read_dir("/sys/fs/bpf").unwrap().flatten().filter(|it| it.path().is_dir());
            folders.map(|folder| folder.path().read_dir().unwrap().count()).collect::<Vec<_>>()
        };
        let (lan, state_dir) = (host.index("lan"), Path::new("/nonexistent/causeway"));
        for _ in 0..3 {
            let programs = Generation::load();
            without(&[CAP_SYS_ADMIN], || {
                let kernel = Kernel::open().unwrap();
                kernel.pin_programs_for(state_dir);
                kernel.attach(lan, programs.all()).unwrap();
                kernel.hooked_links().unwrap();
            });
            assert_eq!((lines(lan), pins()), ([vec![programs.ingress.id], vec![programs.egress.id]], vec![3]));
        }
        without(&[CAP_SYS_ADMIN], || Kernel::open().unwrap().cleanup(state_dir).unwrap());
        assert_eq!((xdp_id(host, "lan"), lines(lan), pins()), (None, [vec![], vec![]], vec![]));
    };
    // The mounts end with the thread.
    std::thread::spawn(move || in_host(in_bpffs)).join().unwrap();
}

#[test]
fn ours_gets_back_in_front_of_a_program_that_pushes_in() {
    in_host(|host, kernel| {
        let (lan, programs, theirs) = (host.index("lan"), Generation::load(), StubProgram::tc());
        kernel.attach(lan, programs.tc()).unwrap();
        push_in(lan, Side::Egress, &theirs);
        assert!(!kernel.is_attached(lan, programs.tc()).unwrap());
        kernel.attach(lan, programs.tc()).unwrap();
        assert_eq!(lines(lan)[1], [programs.egress.id, theirs.id]);
    });
}

#[test]
fn classic_filters_give_way_to_tcx_and_the_xdp_program_that_they_name_is_replaced() {
    in_host(|host, _| {
        let (lan, before, old, new) = (host.index("lan"), tc_state(host), Generation::load(), Generation::load());
        classic().attach(lan, old.all()).unwrap();
        assert_eq!(tc_state(host).matches("causeway:clsact direct-action").count(), 2);
        old.name_as_first_release(lan);
        let kernel = Kernel::open().unwrap();
        assert_eq!(kernel.hooked_links().unwrap(), [lan]);
        kernel.attach(lan, new.all()).unwrap();
        assert_eq!((xdp_id(host, "lan"), tc_state(host)), (Some(new.xdp.id), before));
        assert_eq!(lines(lan), [[new.ingress.id], [new.egress.id]]);
    });
}

#[test]
fn a_run_that_ends_between_tc_and_xdp_leaves_the_old_xdp_program_known() {
    in_host(|host, kernel| {
        let lan = host.index("lan");
        kernel.ensure_host_port(1).unwrap();
        host.ip("link set lan-peer mtu 9000");
        let first = Generation::load();
        kernel.attach(lan, first.all()).unwrap();
        // The driver's refusal stops each of these just where a kill could.
        for _ in 0..2 {
            let (next, refused) = (Generation::load(), StubProgram::single_buffer_xdp());
            Kernel::open().unwrap().attach(lan, Programs { xdp: refused.program(), ..next.tc() }).unwrap_err();
            assert_eq!(xdp_id(host, "lan"), Some(first.xdp.id));
        }
        let last = Generation::load();
        Kernel::open().unwrap().attach(lan, last.all()).unwrap();
        assert_eq!(xdp_id(host, "lan"), Some(last.xdp.id));
    });
}

#[test]
fn a_drivers_refusal_gives_its_message_and_leaves_the_link_to_tc() {
    in_host(|host, kernel| {
        host.ip("link set lan-peer mtu 9000\nlink add br0 type bridge");
        let (programs, xdp) = (Generation::load(), StubProgram::single_buffer_xdp());
        let error = kernel.attach(host.index("lan"), Programs { xdp: xdp.program(), ..programs.tc() }).unwrap_err();
        assert_mentions(error, &["\"lan\"", "Peer MTU is too large", "lower the MTU, or set `attach: tc`"]);
        assert!(kernel.is_attached(host.index("lan"), programs.tc()).unwrap());

        let error = kernel.attach(host.index("br0"), programs.all()).unwrap_err();
        assert_mentions(error, &["\"br0\"", "does not support XDP in native mode", "attach: tc"]);
    });
}

#[test]
fn someone_elses_xdp_program_is_never_replaced_or_removed() {
    in_host(|host, kernel| {
        let (lan, theirs) = (host.index("lan"), attach_foreign_xdp(host, "lan"));
        let programs = Generation::load();
        let error = kernel.attach(lan, programs.all()).unwrap_err();
        assert!(matches!(error, KernelError::ForeignXdp { id, .. } if id == theirs), "{error}");

        kernel.attach(lan, programs.tc()).unwrap();
        assert!(kernel.is_attached(lan, programs.tc()).unwrap());
        kernel.detach(lan).unwrap();
        assert_eq!(xdp_id(host, "lan"), Some(theirs));
    });
}

#[test]
fn other_filters_stay_and_ours_takes_the_first_usable_priority() {
    in_host(|host, _| {
        host.sh(&format!(
            "tc qdisc add dev lan clsact
             tc filter add dev lan ingress prio 1 {U32_FILTER}
             tc filter add dev lan egress prio 1 {BPF_FILTER}"
        ));
        let (lan, before, programs) = (host.index("lan"), tc_state(host), Generation::load());
        classic().attach(lan, programs.tc()).unwrap();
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
fn without_tcx_ours_gets_back_in_front_of_a_filter_that_is_added_later() {
    in_host(|host, _| {
        let (lan, kernel, programs) = (host.index("lan"), classic(), Generation::load());
        kernel.attach(lan, programs.tc()).unwrap();
        host.sh(&format!("tc filter add dev lan ingress prio 1 {BPF_FILTER}"));
        assert!(!kernel.is_attached(lan, programs.tc()).unwrap());
        kernel.attach(lan, programs.tc()).unwrap();
        assert!(kernel.is_attached(lan, programs.tc()).unwrap());
        let filters = host.run("tc filter show dev lan ingress");
        assert!(filters.find("handle 0xca05").unwrap() < filters.find("handle 0x1 ").unwrap(), "{filters}");
    });
}

#[test]
fn a_qdisc_stays_if_it_was_there_or_has_gained_another_user() {
    in_host(|host, _| {
        let (kernel, programs) = (classic(), Generation::load());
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
fn without_tcx_an_ingress_qdisc_is_shared_and_kept() {
    in_host(|host, _| {
        host.sh("ip link add br0 type bridge; tc qdisc add dev br0 ingress; tc qdisc add dev lan ingress");
        let (lan, before, kernel, programs) = (host.index("lan"), tc_state(host), classic(), Generation::load());
        kernel.attach(lan, programs.tc()).unwrap();
        assert!(kernel.is_attached(lan, programs.tc()).unwrap());
        assert_mentions(host.run("tc filter show dev lan ingress"), &[&format!("id {} ", programs.ingress.id)]);
        kernel.detach(lan).unwrap();
        assert_eq!(tc_state(host), before);
        assert_mentions(kernel.attach(host.index("br0"), programs.tc()).unwrap_err(), &["ingress", "clsact"]);
    });
}

#[test]
fn without_tcx_whatever_is_removed_is_noticed_and_repaired() {
    in_host(|host, _| {
        let (lan, before, kernel, programs) = (host.index("lan"), tc_state(host), classic(), Generation::load());
        kernel.ensure_host_port(1).unwrap();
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
            assert!(classic().has_own_xdp(lan).unwrap(), "{damage}");
        }
        kernel.detach(lan).unwrap();
        assert_eq!((xdp_id(host, "lan"), tc_state(host)), (None, before));
    });
}

#[test]
fn programs_that_are_no_longer_wanted_are_removed() {
    in_host(|host, kernel| {
        let (lan, programs) = (host.index("lan"), Generation::load());
        kernel.attach(lan, programs.all()).unwrap();
        kernel.attach(lan, Programs { ingress: None, ..programs.tc() }).unwrap();
        assert_eq!((xdp_id(host, "lan"), lines(lan)), (None, [vec![], vec![programs.egress.id]]));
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
