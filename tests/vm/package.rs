//! The package's life under real systemd, from the manual's first steps to a purge.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use causeway_lab::{Client, Linux, SILENCE, Server, Service, eventually, plan};

use crate::cluster::Cluster;
use crate::gateway::{Gateway, HOST_PORT, package};
use crate::site::{WEB, assert_alive, exercise_service, move_bulk};

const MANUAL: &str = include_str!("../../docs/getting-started.md");
/// A Service's frontend on the guest's own address, and its backend there.
const GUARDED_PORT: u16 = 8443;

fn kernel_state(gateway: &Gateway) -> String {
    gateway.sh("ip -brief link; ip route show table all type unicast | sort; nft list tables; tc qdisc; bpftool net
        ls /sys/fs/bpf; cat /proc/sys/net/ipv4/ip_local_reserved_ports")
}

fn main_pid(gateway: &Gateway) -> String {
    gateway.sh("systemctl show --value --property MainPID causeway")
}

fn follow_the_manual(cluster: &Cluster) {
    let blocks = MANUAL.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix("sh\n"));
    for block in blocks {
        eprintln!("{block}");
        if block.starts_with("ip route add") {
            assert!(cluster.lan.sh(block).contains("ok"));
        } else if let Some(install) = block.strip_prefix("scripts/package\n") {
            let folder = cluster.gateway.share().join("target/debian");
            fs::create_dir_all(&folder).unwrap();
            fs::copy(package(1), folder.join(package(1).file_name().unwrap())).unwrap();
            cluster.gateway.sh(&format!("cd /share\n{install}"));
        } else {
            cluster.gateway.sh(block);
        }
    }
    cluster.lan.default_route(plan::GATEWAY_LAN);
}

fn check_contents(gateway: &Gateway) {
    assert_eq!(gateway.sh("systemd-analyze verify --man=no causeway.service causeway-closed.service 2>&1"), "");
    gateway.sh(r#"zcat /usr/share/man/man8/dpd.8.gz | sed 's/\\-/-/g' >/tmp/page
        for option in $(dpd --help | grep -oE -- '--[a-z-]+'); do grep -qe "$option" /tmp/page; done
        ls /usr/share/man/man1/dpctl{,-explain}.1.gz
        . /usr/share/bash-completion/completions/dpctl; complete -p dpctl
        mkdir -p /tmp/services
        dpkg-deb --fsys-tarfile /share/target/debian/*.deb | tar -xO ./etc/causeway/causeway.yaml |
            sed -E 's/^# ( |[a-z][a-zA-Z]*:)/\1/; /^kubeconfig/d' >/tmp/examples.yaml
        dpd --config /tmp/examples.yaml --check"#);
}

fn restart_and_upgrade(cluster: &Cluster) {
    let gateway = &cluster.gateway;
    let mut open = WEB.ports(80).map(|to| Client::tcp(&cluster.lan).open(to));
    fs::copy(package(2), gateway.share().join("newer.deb")).unwrap();
    for command in ["systemctl restart causeway", "dpkg --install /share/newer.deb"] {
        assert_alive(&mut open);
        let old = main_pid(gateway);
        gateway.sh(command);
        assert_ne!(main_pid(gateway), old, "{command}");
    }
    let old = main_pid(gateway);
    let told = gateway.sh("systemctl reload causeway
        echo 'misspelt: true' >>/etc/causeway/causeway.yaml
        dpkg --install /share/newer.deb 2>&1
        sed -i /misspelt/d /etc/causeway/causeway.yaml");
    assert!(told.contains("the old dpd keeps running") && main_pid(gateway) == old, "{told}");
    open.iter_mut().for_each(|connection| connection.echo(1 << 20));
}

/// The unit is held back until the links have carried traffic, and the API server stays away.
fn reboot(cluster: &mut Cluster) {
    cluster.api.stop();
    let (gateway, guarded) = (&cluster.gateway, plan::GATEWAY_WAN.ports(GUARDED_PORT));
    let [office, stranger] = [plan::OFFICE, plan::STRANGER].map(|source| Client::tcp(&cluster.internet).source(source));
    let hold = "[Service]\nExecStartPre=sh -c 'until test -e /share/go; do sleep 1; done'\nTimeoutStartSec=600\n";
    gateway.write("/etc/systemd/system/causeway.service.d/held.conf", hold);
    let is_over = AtomicBool::new(false);
    let knock = |_| guarded.iter().filter(|&&to| stranger.try_open(to, SILENCE).is_ok()).count();
    thread::scope(|scope| {
        let knocking =
            scope.spawn(|| (0..4000).take_while(|_| !is_over.load(Ordering::SeqCst)).map(knock).sum::<usize>());
        gateway.reboot();
        move_bulk(&cluster.internet, "host", plan::GATEWAY_WAN.ports(HOST_PORT));
        gateway.sh(&format!("socat -u /dev/null TCP:127.0.0.1:{GUARDED_PORT},retry=30"));
        Client::assert_all_silent(&[office.clone(), stranger.clone()], guarded);
        gateway.sh("touch /share/go; systemctl start causeway");
        guarded.into_iter().for_each(|to| assert_eq!(office.ask(to).server, "host"));
        is_over.store(true, Ordering::SeqCst);
        assert_eq!(knocking.join().unwrap(), 0, "the stranger got in");
    });
    exercise_service(&cluster.lan, "a", WEB.ports(80));
    assert_eq!(gateway.sh("systemctl show --value --property NRestarts causeway"), "0\n");
    gateway.sh("rm -r /etc/systemd/system/causeway.service.d");
}

#[test]
fn it_is_installed_as_the_manual_says_and_restarted_upgraded_rebooted_and_purged() {
    let mut cluster = Cluster::new(Linux::V6_12);
    let untouched = kernel_state(&cluster.gateway);
    follow_the_manual(&cluster);
    check_contents(&cluster.gateway);

    let _backend = Server::start(&cluster.pods, "a", &plan::A.ports(plan::BACKEND_PORT));
    cluster.gateway.sh(&format!(
        "sed s/{HOST_PORT}/{GUARDED_PORT}/ /etc/systemd/system/host-server.service >/etc/systemd/system/guarded.service
        systemctl enable --now guarded"
    ));
    let guarded = Service::new("guarded", plan::cluster_ip(11)).port(GUARDED_PORT, GUARDED_PORT);
    let guarded = guarded.load_balancer([plan::GATEWAY_WAN]).backends([plan::GATEWAY_WAN]);
    cluster.api.apply(&guarded.source_ranges(plan::OFFICE.subnets()).objects());
    cluster.api.apply(&Service::new("web", WEB).backends([plan::A]).objects());
    eventually("the Services are served", || cluster.gateway.ctl("status")["services"] == 3);
    exercise_service(&cluster.lan, "a", WEB.ports(80));
    restart_and_upgrade(&cluster);
    reboot(&mut cluster);

    let gateway = &cluster.gateway;
    gateway.sh("echo 'misspelt: true' >>/etc/causeway/causeway.yaml; apt-get --yes purge causeway");
    assert_eq!(kernel_state(gateway), untouched);
    let left = gateway
        .sh("find /etc /run /usr /var/lib -xdev -name '*causeway*' -not -path '/run/systemd/*'; ls /etc/causeway");
    assert_eq!(left, "/etc/causeway\nkubeconfig\n");
    move_bulk(&cluster.internet, "host", plan::GATEWAY_WAN.ports(HOST_PORT));
}
