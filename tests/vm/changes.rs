//! What happens to a NIC while it is served.

use causeway_lab::{Client, Linux, Model, Service, eventually, plan};
use serde_json::json;

use crate::site::{Neighbour, Site, WEB, assert_alive, move_bulk};

/// Makes the change under open connections, and moves data afterwards.
#[track_caller]
fn survives(what: &str, client: &Neighbour, change: impl FnOnce()) {
    eprintln!("{what}");
    let mut open = client.connections();
    change();
    client.exercise();
    assert_alive(&mut open);
}

fn nics_change(linux: Linux) {
    let site = Site::new(linux, Model::Virtio, &[("cloud", Model::VirtioMultiqueue), ("metal", Model::Igb)]);
    let (gateway, cloud, metal) = (&site.gateway, &site.clients[0], &site.clients[1]);
    site.configure(None);
    gateway.restart();
    for (client, attachment) in [(cloud, "tc"), (metal, "xdp-copy")] {
        let name = client.name;
        let served = || gateway.await_attachment(name, attachment, "");
        served();
        survives("the cable is pulled", client, || {
            [false, true].into_iter().for_each(|on| gateway.set_carrier(name, on))
        });
        survives("the link flaps", client, || {
            _ = gateway.sh(&format!("ip link set {name} down; ip link set {name} up"))
        });
        survives("the NIC is replaced", client, || gateway.replace_nic(name));
        served();
        // The kernel lets no queue go that has an AF_XDP socket.
        let counts: &[u32] = if attachment == "tc" { &[1, 4] } else { &[4] };
        for count in counts {
            survives("its queues change", client, || _ = gateway.sh(&format!("ethtool -L {name} combined {count}")));
        }
    }
    eventually("the new queues have sockets", || gateway.interface("metal")["queues"] == 4);
    for mtu in [1280, 4000, 9000, 1500] {
        survives(&format!("the MTU becomes {mtu}"), cloud, || site.set_mtu(cloud, mtu));
        WEB.ports(80).into_iter().for_each(|to| Client::udp(&cloud.host).open(to).echo(mtu as usize - 48));
    }

    eprintln!("the address becomes a /32");
    let own = cloud.gateway.v4;
    gateway.sh(&format!(
        "systemctl stop systemd-networkd.socket systemd-networkd
        ip -4 address flush dev cloud; ip address add {own}/32 dev cloud
        ip route add 192.168.100.2 dev cloud; ip route add 192.168.100.0/24 via 192.168.100.2"
    ));
    let objects = Service::new("web", WEB).node_port(30080).backends([plan::A]).objects();
    gateway.write(
        "/etc/causeway/services.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    );
    move_bulk(&cloud.host, "a", cloud.gateway.ports(30080));
    cloud.exercise();

    survives("Calico removes every XDP program", metal, || {
        gateway.sh("for link in metal causeway1; do ip link set $link xdpdrv off; done");
        gateway.await_attachment("metal", "tc", "remove");
    });
    survives("it loses queues", metal, || {
        _ = gateway.sh("until ethtool -L metal combined 1; do ((++n < 20)); sleep 1; done")
    });
    survives("the MTU becomes 9000", metal, || site.set_mtu(metal, 9000));
    assert_eq!(gateway.ctl("status")["warnings"], json!([]));
}

#[test]
fn on_linux_6_1() {
    nics_change(Linux::V6_1);
}

#[test]
fn on_the_newest_linux() {
    nics_change(Linux::Newest);
}
