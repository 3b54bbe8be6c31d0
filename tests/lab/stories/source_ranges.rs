//! Source ranges hold.

use causeway_lab::{Client, Dual, Service, Topology, plan};

use crate::manual::{self, with_and_without_firewall};
use crate::reports::await_drop;

const RECIPE: &str = "Source ranges with exceptions";
const GUEST: Dual = Dual::new([198, 51, 100, 66], [0x2001, 0xdb8, 0x100, 0], 0x66);
/// In an admitted range, but on the LAN.
const FORGED: Dual = Dual::new([192, 168, 50, 77], [0xfd00, 0x50, 0, 0], 0x77);

#[test]
fn no_frontend_and_no_forged_source_gets_round_them() {
    let net = Topology::new();
    let [backend, ..] = net.serve_backends();
    net.internet.add_address("lo", GUEST);
    net.internet.add_address("lo", FORGED);
    let slices = Service::new("shop", plan::cluster_ip(80)).backends([plan::A]).slices("main");
    let dpd = manual::start_with_example(&net.gateway, RECIPE, manual::block(RECIPE, "yaml", 1), &slices);

    let frontends =
        [plan::ingress_ip(1).ports(80), plan::ingress_ip(2).ports(80), plan::GATEWAY_WAN.ports(30080)].concat();
    let from_internet = |source| Client::both(&net.internet).map(|client| client.source(source));
    with_and_without_firewall(&net.gateway, || {
        for client in [from_internet(plan::OFFICE), Client::both(&net.lan)].concat() {
            frontends.iter().for_each(|&frontend| assert_eq!(client.ask(frontend).server, "a"));
        }
        // A forger would hear nothing even if it got through, so the backend is the witness.
        let received = backend.datagrams();
        Client::assert_all_silent(&[plan::STRANGER, GUEST, FORGED].map(from_internet).concat(), frontends.clone());
        assert_eq!(backend.datagrams(), received);
    });
    ["source-range", "deny-range", "spoofed"].into_iter().for_each(|reason| await_drop(&dpd, reason));
}
