//! A guest among the lab's hosts, and the traffic that every case must carry.

use std::net::SocketAddr;

use causeway_lab::{Client, Conversation, Dual, Guest, Linux, Model, Netns, Nic, Server, Service, eventually, plan};
use serde_json::{Value, json};

use crate::gateway::{Gateway, HOST_PORT};

pub const WEB: Dual = plan::cluster_ip(10);
/// Several full windows, so that offloads, rings and fill rings all go round.
const BULK: usize = 4 << 20;

/// A client, alone on a NIC of the guest.
pub struct Neighbour {
    pub name: &'static str,
    pub host: Netns,
    /// The guest's addresses on that NIC.
    pub gateway: Dual,
}

/// A gateway with the package installed and not started. Its Service [`WEB`] has a backend behind the NIC `pods`.
pub struct Site {
    pub gateway: Gateway,
    pub clients: Vec<Neighbour>,
    pods: Netns,
    _backend: Server,
}

/// Gives a NIC's peer its addresses, and routes everything to the guest.
pub fn wire(host: &Netns, own: Dual, gateway: Dual) {
    host.add_address("eth0", own);
    host.default_route(gateway);
}

impl Site {
    pub fn new(linux: Linux, pods_model: Model, nics: &[(&'static str, Model)]) -> Self {
        let address = |n: u8, last: u8| Dual::new([192, 168, 100 + n, last], [0xfd00, 0x100, n.into(), 0], last.into());
        let neighbour = |(n, &(name, _))| Neighbour { name, host: Netns::new(name), gateway: address(n, 1) };
        let (pods, clients) = (Netns::new("pods"), Vec::from_iter((0..).zip(nics).map(neighbour)));
        let nic = |(client, &(name, model)): (&Neighbour, _)| Nic::new(name, model, &client.host, client.gateway);
        let nics = clients.iter().zip(nics).map(nic).chain([Nic::new("pods", pods_model, &pods, plan::GATEWAY_PODS)]);
        let gateway = Gateway::new(Guest::boot(linux, nics.collect(), &[]));
        (0..).zip(&clients).for_each(|(n, client)| wire(&client.host, address(n, 2), client.gateway));
        wire(&pods, plan::A, plan::GATEWAY_PODS);
        gateway.install(&Service::new("web", WEB).backends([plan::A]).objects());
        Self { _backend: Server::start(&pods, "a", &plan::A.ports(plan::BACKEND_PORT)), gateway, clients, pods }
    }

    /// On the whole way from the client to the backend.
    pub fn set_mtu(&self, client: &Neighbour, mtu: u32) {
        self.gateway.sh(&format!("ip link set {} mtu {mtu}; ip link set pods mtu {mtu}", client.name));
        [&client.host, &self.pods].into_iter().for_each(|host| _ = host.ip(&format!("link set eth0 mtu {mtu}")));
        eventually("dpd knows the MTU", || self.gateway.interface("pods")["mtu"] == mtu);
    }

    /// Lists every NIC as internal, with this `attach` or with none.
    pub fn configure(&self, attach: Option<&str>) {
        let entry = |name| match attach {
            Some(attach) => json!({"name": name, "scheme": "internal", "attach": attach}),
            None => json!({"name": name, "scheme": "internal"}),
        };
        self.gateway.configure(self.clients.iter().map(|it| it.name).chain(["pods"]).map(entry).collect::<Value>());
    }
}

/// Moves bulk data both ways to a TCP server, once that answers.
#[track_caller]
pub fn move_bulk(client: &Netns, server: &str, to: impl IntoIterator<Item = SocketAddr>) {
    for to in to {
        await_server(client, server, to);
        Client::tcp(client).open(to).echo(BULK);
    }
}

/// An emulated guest may take longer to answer than the lab's usual probes wait.
#[track_caller]
pub fn await_server(client: &Netns, server: &str, to: SocketAddr) {
    let answers = || Client::tcp(client).probe(to, std::time::Duration::from_secs(3)).server() == Some(server);
    eventually(&format!("{} reaches {server} at {to}", client.name()), answers);
}

/// Bulk TCP, and datagrams from one byte to several fragments, to a lab server's frontends.
#[track_caller]
pub fn exercise_service(client: &Netns, server: &str, frontends: [SocketAddr; 2]) {
    move_bulk(client, server, frontends);
    for to in frontends {
        // On a narrow path the first long datagram is lost, and teaches its sender the MTU.
        let (mut lesson, mut flow) = (Client::udp(client).open(to), Client::udp(client).open(to));
        if let Conversation::Udp(socket) = &lesson {
            socket.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
        }
        lesson.try_echo(4000).ok();
        [1, 1100, 1200, 4000, 20_000].into_iter().for_each(|size| flow.echo(size));
    }
}

impl Neighbour {
    /// Moves data through the Service and to the guest itself.
    #[track_caller]
    pub fn exercise(&self) {
        eprintln!("traffic by {}", self.name);
        exercise_service(&self.host, "a", WEB.ports(80));
        move_bulk(&self.host, "host", self.gateway.ports(HOST_PORT));
    }

    /// Connections through the Service and to the guest itself, for [`assert_alive`].
    #[track_caller]
    pub fn connections(&self) -> Vec<Conversation> {
        let ends = [WEB.ports(80), self.gateway.ports(HOST_PORT)].concat();
        let mut open = Vec::from_iter(ends.into_iter().map(|to| Client::tcp(&self.host).open(to)));
        assert_alive(&mut open);
        open
    }
}

#[track_caller]
pub fn assert_alive(open: &mut [Conversation]) {
    open.iter_mut().for_each(|connection| drop(connection.ask()));
}
