//! The host's own ports, policies and privileges.

use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use causeway_control::kernel::{HostSocket, Kernel, check_requirements};
use causeway_dataplane::spec::Protocol;
use causeway_lab::scratch_dir;

use crate::{assert_mentions, in_host, parse, without};

const RESERVED: &str = "net/ipv4/ip_local_reserved_ports";
const CAP_NET_ADMIN: u32 = 12;

fn reserved() -> String {
    std::fs::read_to_string(format!("/proc/sys/{RESERVED}")).map(|list| list.trim().to_owned()).unwrap()
}

#[test]
fn a_changed_range_frees_only_the_ports_that_we_reserved() {
    in_host(|host, kernel| {
        let state = scratch_dir("state");
        host.sysctl(RESERVED, "80,50000");
        for (range, expected) in [(49152..=65535, "80,49152-65535"), (60000..=61000, "80,50000,60000-61000")] {
            for _ in 0..2 {
                Kernel::open().unwrap().reserve_ports(range.clone(), &[].into(), state.path()).unwrap();
                assert_eq!(reserved(), expected);
            }
        }
        assert_mentions(
            kernel.reserve_ports(1024..=65535, &[].into(), state.path()).unwrap_err(),
            &["snat.ports", "32768-60999"],
        );
        let still_in_use = (49152..=65535).collect();
        assert_mentions(
            kernel.reserve_ports(32768..=49151, &still_in_use, state.path()).unwrap_err(),
            &["32768-60999"],
        );
        kernel.cleanup(state.path()).unwrap();
        assert_eq!(reserved(), "80,50000");
    });
}

#[test]
fn a_long_list_of_reserved_ports_survives() {
    in_host(|host, kernel| {
        let (state, list) = (scratch_dir("state"), Vec::from_iter((1..3000).map(|n| (n * 2).to_string())).join(","));
        host.sysctl(RESERVED, &list);
        kernel.reserve_ports(60000..=61000, &[].into(), state.path()).unwrap();
        assert_eq!(host.run(&format!("cat /proc/sys/{RESERVED}")).trim(), format!("{list},60000-61000"));
    });
}

#[test]
fn a_record_from_another_boot_frees_nothing() {
    in_host(|host, kernel| {
        let state = scratch_dir("state");
        std::fs::write(state.path().join("reserved-ports"), "another boot\n49152-65535\n").unwrap();
        host.sysctl(RESERVED, "50000");
        kernel.cleanup(state.path()).unwrap();
        assert_eq!(reserved(), "50000");
    });
}

#[test]
fn listeners_and_used_ports_are_found_in_both_families() {
    in_host(|_, kernel| {
        let _listeners = ["127.0.0.1:22", "[::]:443", "[::1]:20000"].map(|at| TcpListener::bind(at).unwrap());
        let _bound = ["0.0.0.0:20001", "[::1]:20003"].map(|at| UdpSocket::bind(at).unwrap());
        let connected = UdpSocket::bind("127.0.0.1:20002").unwrap();
        connected.connect("127.0.0.1:20001").unwrap();
        let client = TcpStream::connect("127.0.0.1:22").unwrap();

        let socket = |protocol, at| HostSocket { address: parse::<SocketAddr>(at), protocol };
        let mut expected =
            Vec::from(["127.0.0.1:22", "0.0.0.0:443", "[::]:443", "[::1]:20000"].map(|at| socket(Protocol::Tcp, at)));
        expected.extend(["0.0.0.0:20001", "[::1]:20003"].map(|at| socket(Protocol::Udp, at)));
        expected.sort();
        assert_eq!(Vec::from_iter(kernel.host_sockets().unwrap()), expected);
        assert_eq!(kernel.ports_in_use(20000..=20002).unwrap(), [20000, 20001, 20002]);
        assert_eq!(kernel.ports_in_use(20004..=65535).unwrap(), [client.local_addr().unwrap().port()]);
    });
}

#[test]
fn ipsec_policies_are_read_in_the_kernels_order_without_those_of_xfrm_interfaces() {
    in_host(|host, kernel| {
        let tunnel = "tmpl src 192.0.2.1 dst 192.0.2.2 proto esp reqid 9 mode tunnel";
        host.ip(&format!(
            "xfrm policy add src 10.1.0.0/16 dir in {tunnel}
             xfrm policy add dst 10.2.0.0/16 dir out priority 20
             xfrm policy add dst 10.3.0.0/16 dir out if_id 7 {tunnel}
             xfrm policy add dst 10.4.0.0/16 dir out priority 20 action block
             xfrm policy add dst 10.5.0.0/16 dir out priority 10 {tunnel}
             xfrm policy add src fd00:6::/64 dir fwd action block"
        ));
        let ipsec = kernel.ipsec().unwrap();
        let found = Vec::from_iter(ipsec.by_peer().map(|(peers, policy)| format!("{peers} {:?}", policy.action)));
        let expected = [
            "10.5.0.0/16 Protect(Some(TunnelId(9)))",
            "10.2.0.0/16 Bypass",
            "10.4.0.0/16 Block",
            "fd00:6::/64 Block",
            "10.1.0.0/16 Protect(Some(TunnelId(9)))",
        ];
        assert_eq!(found, expected);
        host.ip("xfrm policy flush\nxfrm policy setdefault fwd block");
        assert_eq!(kernel.ipsec().unwrap().forwarded.len(), 2, "one block for each family");
    });
}

#[test]
fn a_missing_capability_is_named() {
    in_host(|_, _| {
        check_requirements().unwrap();
        without(&[CAP_NET_ADMIN], || {
            assert_mentions(check_requirements().unwrap_err(), &["missing CAP_NET_ADMIN;"]);
            let kernel = Kernel::open().unwrap();
            assert!(kernel.network().unwrap().link_named("lan").is_some());
            assert_mentions(kernel.ensure_host_port(1).unwrap_err(), &["veth pair", "CAP_NET_ADMIN"]);
        });
    });
}
