//! Load-balancer addresses, as the gateway that hands them out changes.

use std::collections::HashSet;

use causeway_lab::{FleetTopology as Net, eventually};
use serde_json::json;

use super::{
    SHORT_LEASE, address_of, await_address, await_event, create, fleet, holder, internal, load_balancer, pool, routed,
};
use crate::cluster::api;

#[test]
fn no_address_is_given_twice_across_leaders_and_each_comes_back() {
    let net = Net::new();
    let pools = [pool("internal", routed(40), routed(47)), pool("internet-facing", routed(50), routed(51))];
    let (mut dpds, access) = net.start(api(), &Net::config(fleet("pooled", SHORT_LEASE, json!({"pools": pools}))));
    let foreign = internal(load_balancer("somebody-else"));
    api().apply(&foreign.objects());
    let services = [(); 9].map(|()| internal(load_balancer("pooled")));
    let first = [create(&services[0]), create(&services[1])];

    // One leader dies amid new Services. The next loses the API server, and later returns with its old view.
    let leader = holder("pooled-pools");
    api().apply(&services[2].objects());
    dpds[leader].kill();
    api().apply(&services[3].objects());
    await_address(&services[3]);
    dpds[leader].start();
    access[1 - leader].cut();
    services[4..6].iter().for_each(|service| _ = create(service));
    access[1 - leader].restore();
    dpds[leader].stop();
    services[6..8].iter().for_each(|service| _ = create(service));
    let given: Vec<_> = services[..8].iter().map(await_address).collect();
    assert_eq!(given[..2], first);
    assert_eq!(HashSet::<_>::from_iter(given.iter().copied()), (40..=47).map(routed).collect());

    api().apply(&services[8].objects());
    await_event(&services[8], "PoolEmpty");
    api().delete(&services[0].objects());
    assert_eq!(await_address(&services[8]), first[0]);

    let wanted = format!("{}, {}", routed(51).v4, routed(51).v6);
    assert_eq!(create(&load_balancer("pooled").annotate("causeway/addresses", &wanted)), routed(51));
    api().apply(&[services[1].clone().annotate("causeway/scheme", "internet-facing").object()]);
    eventually("the Service moves to the other pool", || address_of(&services[1]) == Some(routed(50)));

    let waiting = load_balancer("pooled");
    api().apply(&waiting.objects());
    await_event(&waiting, "PoolEmpty");
    let mut larger = dpds[1 - leader].config();
    larger["fleet"]["pools"][1] = pool("internet-facing", routed(50), routed(52));
    dpds[1 - leader].reload(&larger);
    assert_eq!(await_address(&waiting), routed(52));
    assert_eq!(address_of(&foreign), None);
}
