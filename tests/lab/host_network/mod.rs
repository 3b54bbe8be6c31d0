//! A translated packet goes where the kernel would have sent it, and what is not ours is untouched.

mod churn;
mod firewall;
mod moving;
mod nat;
mod own_sockets;
mod routes;
mod rule_sets;

use std::time::Duration;

use causeway_lab::{Client, Dpd, Dual, Netns, Server, Tap, Topology, Veth, plan};

use crate::traffic::wire::octets;

/// Another link between the gateway and a host of its own, such as a tunnel's.
struct Side {
    host: Netns,
    far: Dual,
}

impl Side {
    fn new(net: &Topology, name: &str, n: u8) -> Self {
        let [near, far] = [1, 2].map(|last| Dual::new([172, 29, n, last], [0xfd00, 0x29, 0, n.into()], last.into()));
        let host = Netns::new(name);
        Veth::default().connect((&net.gateway, name, near), (&host, "eth0", far));
        host.default_route(near);
        Self { host, far }
    }

    /// Gives the host an address that the gateway has no route for.
    fn serve(&self, name: &str, address: Dual) -> Server {
        self.host.add_address("lo", address);
        Server::start(&self.host, name, &address.ports(plan::BACKEND_PORT))
    }
}

/// Runs `ip` commands in both families. Each `{n}` stands for that one of the addresses, and `ALL` for any.
#[track_caller]
fn in_both_families(host: &Netns, commands: &str, addresses: &[Dual]) {
    for (n, (flag, all)) in [("-4", "0.0.0.0/0"), ("-6", "::/0")].into_iter().enumerate() {
        let fill =
            |text: String, (at, it): (usize, &Dual)| text.replace(&format!("{{{at}}}"), &it.both()[n].to_string());
        let commands = addresses.iter().enumerate().fold(commands.replace("ALL", all), fill);
        commands.lines().for_each(|command| drop(host.run(&format!("ip {flag} {command}"))));
    }
}

#[track_caller]
fn assert_reaches(clients: [Client; 2], frontend: Dual, server: &str) {
    for (client, to) in clients.iter().flat_map(|client| frontend.ports(80).map(|to| (client, to))) {
        client.await_server(to, server);
        client.open(to).echo(1300);
    }
}

/// Asserts that no frame which the tap has seen bears the address.
#[track_caller]
fn assert_unseen(tap: &Tap, address: Dual) {
    let bears =
        |frame: &[u8]| address.both().map(octets).iter().any(|it| frame.windows(it.len()).any(|part| part == it));
    assert_eq!(tap.find(Duration::ZERO, |frame| bears(frame).then(|| frame.to_vec())), None);
}

/// What `dpctl explain` says at one of its steps.
#[track_caller]
fn explained(dpd: &Dpd, question: &str, step: &str) -> String {
    let told = dpd.ctl(&format!("explain {question}"));
    let found = told["steps"].as_array().unwrap().iter().find(|it| it["step"] == step);
    found.unwrap_or_else(|| panic!("no step {step} in {told:#}")).to_string()
}
