//! Flows, ties, names and blocks that outlive their gateway.

use std::io::Write;
use std::net::TcpStream;

use causeway_lab::routers::{TABLE, await_paths, start_bird};
use causeway_lab::{
    Answer, Client, Conversation, Dpd, Dual, Family, FleetTopology as Net, SILENCE, Server, eventually, plan, wait_for,
};
use serde_json::{Value, json};

use super::on_link::{await_announcer, await_owner};
use super::{LONG_LEASE, SHORT_LEASE, await_answers, create, fleet, holder, internal, load_balancer, pool, routed};
use crate::cluster::api;
use crate::reports::await_warning;

fn announced(name: &str, lease: u32, first: u8, family: Family) -> Value {
    let pools = [pool("internal", Net::on_lan(first), Net::on_lan(first + 3))];
    Net::replicated(fleet(name, lease, json!({"pools": pools, "announce": {"interfaces": ["lan", "wan"]}})), family)
}

/// A gateway that is unfit makes `dpctl status` fail.
fn status(dpd: &Dpd) -> Value {
    let output = dpd.ctl_command().args(["status", "-o", "json"]).output().expect("dpctl runs");
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

#[track_caller]
fn await_peer(dpd: &Dpd, state: &str) {
    eventually(&format!("the peer is {state}"), || status(dpd)["replication"]["peers"][0]["state"] == state);
}

#[track_caller]
fn await_copies(dpd: &Dpd, open: &[Conversation]) {
    eventually("the peer has the flows", || {
        let flows = dpd.ctl("flows").to_string();
        open.iter().all(|it| flows.contains(&format!("\"{}\"", it.local_address())))
    });
}

/// Four conversations: TCP and UDP in both families.
fn open_all(net: &Net, to: Dual) -> (Vec<Conversation>, Vec<Answer>) {
    open_all_around(net, to, || {})
}

/// The same, with something done between each one's first and second question.
fn open_all_around(net: &Net, to: Dual, between: impl FnOnce()) -> (Vec<Conversation>, Vec<Answer>) {
    let clients = Client::both(&net.office);
    let mut open = Vec::from_iter(clients.iter().flat_map(|client| to.ports(80).map(|to| client.open(to))));
    // A UDP flow is proven once its client has spoken after a reply.
    ask_all(&mut open);
    between();
    let answers = ask_all(&mut open);
    (open, answers)
}

fn ask_all(open: &mut [Conversation]) -> Vec<Answer> {
    open.iter_mut().map(Conversation::ask).collect()
}

#[test]
fn connections_outlive_a_drain_a_reboot_and_an_announcer_that_is_cut_off() {
    const EGRESS: Dual = Net::on_wan(189);
    let net = Net::new();
    let mut config = announced("moving", SHORT_LEASE, 236, Family::V4);
    config["egress"] = json!([{"from": Net::OFFICE.subnets(), "interface": "wan", "addresses": EGRESS.both()}]);
    let (mut dpds, access) = net.start(api(), &config);
    let frontend = create(&internal(load_balancer("moving")).backends(Net::PODS));
    dpds.iter().for_each(|dpd| await_peer(dpd, "in-step"));
    let _far = Server::start(&net.internet, "far", &plan::OFFICE.ports(80));
    let follow = |gateway: usize| {
        net.inside.route(plan::OFFICE.hosts(), Net::on_lan(Net::gateway_number(gateway)));
        await_owner(&net.inside, "lan", frontend, &net.gateways[gateway]);
        await_owner(&net.outside, "wan", EGRESS, &net.gateways[gateway]);
        net.nodes.iter().for_each(|node| await_owner(node, "lan", Net::SHARED, &net.gateways[gateway]));
    };
    let first = holder("moving-announce");
    net.inside.route(plan::OFFICE.hosts(), Net::on_lan(Net::gateway_number(first)));
    for client in Client::both(&net.office) {
        frontend
            .ports(80)
            .into_iter()
            .for_each(|to| Net::POD_NAMES.iter().for_each(|pod| client.await_server(to, pod)));
    }
    let (mut idle, mut answers) = open_all(&net, frontend);
    let (outbound, far_answers) = open_all(&net, plan::OFFICE);
    assert!(answers.iter().all(|it| Net::SHARED.both().contains(&it.source.ip())));
    assert!(far_answers.iter().all(|it| EGRESS.both().contains(&it.source.ip())));
    idle.extend(outbound);
    answers.extend(far_answers);
    let mut busy = frontend.ports(80).map(|to| Client::tcp(&net.office).open(to));
    let busy_answers = ask_all(&mut busy);
    await_copies(&dpds[1 - first], &busy);

    let mut drain = dpds[first].ctl_command().args(["drain", "--wait"]).spawn().unwrap();
    let drained = wait_for("the drain is done", || {
        assert_eq!(ask_all(&mut busy), busy_answers);
        drain.try_wait().unwrap()
    });
    assert!(drained.success());
    dpds[first].stop();
    dpds[first].cleanup();
    follow(1 - first);
    assert_eq!(ask_all(&mut idle), answers);

    dpds[first].spawn();
    eventually("it has the table", || status(&dpds[first])["replication"]["synced"] == true);
    dpds[first].tell("undrain");
    let (more, more_answers) = open_all(&net, frontend);
    idle.extend(more);
    answers.extend(more_answers);
    await_copies(&dpds[first], &idle);

    access[1 - first].cut();
    ["lan", "wan"].iter().for_each(|link| _ = net.switch.ip(&format!("link set gw-{}-{link} down", 1 - first)));
    follow(first);
    assert_eq!(ask_all(&mut idle), answers);
}

#[test]
fn a_partitioned_peer_catches_up_on_flows_ties_names_and_blocks_and_keeps_its_own_rules() {
    let net = Net::new();
    let (dpds, _access) = net.start(api(), &announced("parted", LONG_LEASE, 224, Family::V6));
    let sticky = internal(load_balancer("parted")).spec("sessionAffinity", "ClientIP");
    let frontend = create(&sticky.clone().backends([Net::PODS[0]]));
    dpds.iter().for_each(|dpd| await_peer(dpd, "in-step"));
    let (leader, other) = (holder("parted-announce"), 1 - holder("parted-announce"));
    dpds[leader].tell("block 198.51.100.9");
    eventually("the block is there", || dpds[other].ctl("blocks").to_string().contains("198.51.100.9"));

    let wall = "table inet wall { chain in { type filter hook input priority 0; \
                tcp dport 10257 reject with tcp reset; tcp sport 10257 reject with tcp reset; }; }";
    net.gateways[other].nft(wall);
    await_peer(&dpds[leader], "down");
    await_warning(&dpds[leader], &["gets no flows"]);
    assert!(dpds[leader].metrics().contains(&format!("causeway_peer_in_step{{peer=\"gw-{other}\"}} 0")));
    await_answers(&net.office, frontend);
    Client::udp(&net.office).await_server(frontend.port(Family::V4, 80), "a");
    // A revision of the flows comes before the datagrams that prove their ties.
    let revise = || _ = dpds[leader].tell("block 198.51.100.10");
    let (mut open, answers) = open_all_around(&net, frontend, revise);
    dpds[leader].tell("unblock 198.51.100.9");
    dpds[other].tell("block 2001:db8:100::9");
    dpds[leader].tell(&format!("client add dev-ada {} {}", Net::OFFICE.v4, Net::OFFICE.v6));
    net.gateways[other].nft("delete table inet wall");

    dpds.iter().for_each(|dpd| await_peer(dpd, "in-step"));
    await_copies(&dpds[other], &open);
    for dpd in &dpds {
        eventually("both have the latest of each", || {
            let (blocks, names) = (dpd.ctl("blocks").to_string(), dpd.ctl("client list").to_string());
            blocks.contains("2001:db8:100::9") && !blocks.contains("198.51.100.9") && names.contains("dev-ada")
        });
    }

    // Only the ties lead to "a" now: of so many backends, a hash would hardly pick it for both families.
    let others = (100..160).map(|n| Dual::new([10, 42, 32, n], [0xfd00, 0x42, 0, 0x32], n.into()));
    api().apply(&sticky.backends(others.chain([Net::PODS[0]])).slices("main"));
    eventually("the peer has the backends", || dpds[other].ctl("services").to_string().contains("10.42.32.159"));
    dpds[leader].tell("drain --wait");
    await_owner(&net.inside, "lan", frontend, &net.gateways[other]);
    await_owner(&net.nodes[0], "lan", Net::SHARED, &net.gateways[other]);
    assert_eq!(ask_all(&mut open), answers);
    frontend.ports(80).into_iter().for_each(|to| assert_eq!(Client::tcp(&net.office).survey(to, 4), "a"));

    // To this gateway alone the LAN is the internet, so an internal Service's flows end when they come to it.
    let mut dpds = dpds;
    let mut stricter = dpds[leader].config();
    stricter["interfaces"][1]["scheme"] = json!("internet-facing");
    dpds[leader].reload(&stricter);
    let received = || status(&dpds[leader])["replication"]["flowsReceived"].as_u64().unwrap();
    let (before, (mut open, _)) = (received(), open_all(&net, frontend));
    eventually("it has them", || received() >= before + 4);
    for (address, mac) in
        frontend.both().map(|it| (it, net.gateways[leader].ip_json("link show dev lan")[0]["address"].clone()))
    {
        net.inside.ip(&format!("neigh replace {address} lladdr {} dev lan nud permanent", mac.as_str().unwrap()));
    }
    for conversation in &mut open {
        conversation.set_patience(SILENCE);
        assert!(conversation.try_ask().is_err());
    }
}

#[test]
fn a_peer_without_the_key_learns_nothing_and_changes_nothing() {
    const MEMBERS: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/keyed-members";
    let net = Net::new();
    let config = announced("keyed", LONG_LEASE, 228, Family::V4);
    let access = net.gateways.each_ref().map(|gateway| api().access(gateway));
    let [mut ours, mut stranger] = [0, 1].map(|n| Net::dpd(&net.gateways[n], n, &config, &access[n]));
    ours.start();
    let frontend = create(&internal(load_balancer("keyed")));
    await_answers(&net.office, frontend);
    let mut open = frontend.ports(80).map(|to| Client::tcp(&net.office).open(to));
    let answers = ask_all(&mut open);

    eventually("the fleet knows that it serves", || api().get(MEMBERS).to_string().contains(r#"fit\":true"#));
    stranger.write("fleet.key", "another key, of a fleet that is not this one");
    stranger.spawn();
    let refused = || status(&ours)["replication"]["refused"].as_u64().unwrap();
    eventually("the stranger is refused", || refused() > 0);
    stranger.tell(&format!("block {}", Net::OFFICE.v4));
    let before = refused();
    eventually("it is refused again", || refused() > before + 1);
    assert_eq!(status(&stranger)["replication"]["flowsReceived"], 0);
    assert_eq!(status(&stranger)["replication"]["synced"], false);
    stranger.stop();

    let before = refused();
    let port = Net::on_lan(Net::gateway_number(0)).port(Family::V4, 10257);
    let mut garbage = net.inside.enter(|| TcpStream::connect(port).unwrap());
    garbage.write_all(&[0xff; 4096]).unwrap();
    eventually("garbage is refused", || refused() > before);
    assert_eq!((ours.ctl("blocks"), ask_all(&mut open)), (json!([]), answers));
}

#[test]
fn under_bgp_a_reply_may_come_to_either_gateway_and_a_restart_withdraws_nothing() {
    let net = Net::new();
    let _birds = start_bird(&net, &net.gateways);
    let features = json!({"pools": [pool("internal", routed(60), routed(63))], "bgp": {"table": TABLE, "grace": 600}});
    let mut config = Net::replicated(fleet("active", LONG_LEASE, features), Family::V4);
    config["interfaces"][1]["snatAddresses"] = json!(routed(70).both());
    let (mut dpds, _access) = net.start(api(), &config);
    let frontend = create(&internal(load_balancer("active")));
    [frontend, routed(70)].into_iter().for_each(|address| await_paths(&net.inside, address, &[0, 1]));
    dpds.iter().for_each(|dpd| await_peer(dpd, "in-step"));
    await_answers(&net.office, frontend);

    // The router hashes requests and replies apart, so half of the handshakes are answered to the other gateway.
    let paths = frontend.ports(80).map(|to| (Client::tcp(&net.office), to));
    let mut open = Vec::from_iter(paths.iter().cycle().take(100).map(|(client, to)| client.open(*to)));
    let answers = ask_all(&mut open);
    let shares = |n: usize| status(&dpds[n])["replication"]["share"].as_u64().unwrap();
    let mut used = Vec::from_iter(answers.iter().map(|it| u64::from(it.source.port() - 1024) / 8064));
    used.sort();
    used.dedup();
    assert_eq!(used, [shares(0).min(shares(1)), shares(0).max(shares(1))]);
    dpds.iter().for_each(|dpd| await_copies(dpd, &open));

    dpds[0].kill();
    let routes = net.gateways[0].run(&format!("ip route show table {TABLE}"));
    assert!(routes.contains(&frontend.v4.to_string()), "{routes}");
    await_paths(&net.inside, frontend, &[0, 1]);
    dpds[0].start();
    assert_eq!(ask_all(&mut open), answers);

    let mut brief = dpds[0].config();
    brief["fleet"]["bgp"]["grace"] = json!(3);
    dpds[0].reload(&brief);
    dpds[1].tell("drain --wait");
    [frontend, routed(70)].into_iter().for_each(|address| await_paths(&net.inside, address, &[0]));
    assert_eq!(ask_all(&mut open), answers);
    dpds[1].tell("undrain");
    dpds[0].kill();
    [frontend, routed(70)].into_iter().for_each(|address| await_paths(&net.inside, address, &[1]));
    assert_eq!(ask_all(&mut open), answers);
}

#[test]
fn a_gateway_whose_tracked_link_is_down_gives_way() {
    let net = Net::new();
    net.gateways
        .iter()
        .for_each(|it| _ = it.ip("link add pods type veth peer name far\nlink set pods up\nlink set far up"));
    let features = json!({"announce": {"interfaces": ["lan"]}, "track": ["pods"]});
    let (dpds, _access) = net.start(api(), &Net::config(fleet("tracked", LONG_LEASE, features)));
    let leader = holder("tracked-announce");
    net.gateways[leader].ip("link set far down");
    await_announcer(&dpds[1 - leader], 1 - leader);
    assert!(status(&dpds[leader]).to_string().contains("fleet.track"));
    net.gateways[leader].ip("link set far up");
    dpds[1 - leader].tell("drain --wait");
    assert_eq!(holder("tracked-announce"), leader);
}

#[test]
fn turning_replication_on_moves_no_address() {
    let (net, mut config) = (Net::new(), announced("turning", LONG_LEASE, 244, Family::V4));
    config["fleet"].as_object_mut().unwrap().remove("replication");
    let (mut dpds, _access) = net.start(api(), &config);
    let first = holder("turning-announce");
    for n in [first, 1 - first] {
        let mut config = dpds[n].config();
        let address = Net::on_lan(Net::gateway_number(n)).port(Family::V4, 10257);
        config["fleet"]["replication"] = json!({"address": address, "keyFile": "fleet.key"});
        dpds[n].reload(&config);
    }
    dpds.iter().for_each(|dpd| await_peer(dpd, "in-step"));
    assert_eq!((holder("turning-announce"), &super::lease("turning-announce")["leaseTransitions"]), (first, &json!(0)));
}
