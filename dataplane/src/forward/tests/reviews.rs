//! Ending the open flows that the rules no longer admit, with no packet from them.

use std::cell::RefCell;

use super::grants::{grant_vpn, refusals, to_services};
use super::*;
use crate::{Names, Refuser, end_refused, end_refused_in, refusal_of};

fn clients(g: &Gateway) -> Vec<At> {
    let mut clients =
        Vec::from_iter(g.flows().iter().map(|it| At::new(g.family.narrow(it.client.ip()), it.client.port())));
    clients.sort();
    clients
}

#[test]
fn a_refused_flow_ends_once_its_refuser_is_final() {
    in_both_families(|g| {
        g.serve(service(1, &[B]));
        for (client, frontend) in [(VPN, CLUSTER_IP), (OFFICE, port(OWN_LAN, NODE_PORT + 1)), (POD, CLUSTER_IP)] {
            g.open(&udp(client, frontend));
        }
        g.edit(|web| web.access.deny = nets(&["10.8.0.0/24"]));
        g.serve(ServiceSpec { access: AccessSpec { closed: true, ..AccessSpec::default() }, ..service(1, &[B]) });

        for table in g.flow_tables() {
            let asked = RefCell::new(Vec::new());
            end_refused(g.tables(), table, 0..usize::MAX, g.now(), |Refuser { service, frontend, is_closed }| {
                asked.borrow_mut().push((is_closed, service.cloned(), frontend));
                !is_closed
            });
            asked.borrow_mut().sort();
            let refuser = |is_closed, n, at| (is_closed, Some(service_name(n)), (Protocol::Udp, g.family.socket(at)));
            assert_eq!(asked.take(), [refuser(false, 0, CLUSTER_IP), refuser(true, 1, at([0; 4], NODE_PORT + 1))]);
        }
        assert_eq!(clients(g), [POD, OFFICE]);
    });
}

#[test]
fn within_a_prefix_the_refused_and_the_renamed_lose_their_flows_but_not_to_a_closed_service() {
    in_both_families(|g| {
        let [blocked, renamed, spared] = [0, 1, 2].map(|n| nth(VPN, n));
        [blocked, renamed, spared, POD].into_iter().for_each(|client| _ = g.open(&udp(client, CLUSTER_IP)));
        g.builder.set_blocks(&nets(&["10.8.0.2/32", "10.42.0.50/32"]));
        g.edit(|web| web.access.closed = true);
        for table in g.flow_tables() {
            let has_passed_on = |address| address == g.family.ip(*renamed.ip());
            end_refused_in(g.tables(), table, 0..usize::MAX, g.now(), &nets(&["10.8.0.0/24"]), has_passed_on);
        }
        assert_eq!(clients(g), [spared, POD]);
    });
}

#[test]
fn a_client_with_no_route_is_refused_for_its_address_and_not_for_its_link() {
    in_both_families(|g| {
        let talk = g.establish(&udp(VPN, CLUSTER_IP));
        g.edit(|web| web.access.zones = Some(vec!["dc".into()]));
        assert_eq!(refusals(g), [DropReason::Zone]);
        g.configure(|host| host.network.routes.extend(routes("10.8.0.2/32", &[])));
        assert_eq!(refusals(g), []);
        g.edit(|web| web.access.zones = Some(vec!["vpn".into()]));
        g.send(&talk.down()).dropped(DropReason::NoRoute);
        g.edit(|web| web.access.deny = nets(&["10.8.0.0/24"]));
        assert_eq!(refusals(g), [DropReason::DenyRange]);
    });
}

#[test]
fn a_client_has_the_scheme_that_its_link_has_now() {
    in_both_families(|g| {
        g.open(&udp(VPN, CLUSTER_IP));
        g.configure(|host| host.interface(TUN).scheme = Scheme::InternetFacing);
        assert_eq!(refusals(g), [DropReason::InternalOnly]);
    });
}

#[test]
fn a_client_with_several_links_is_admitted_if_it_would_be_on_any() {
    in_both_families(|g| {
        g.configure(|host| host.network.routes.extend(routes("172.17.0.0/24", &[(TUN, None), (LAN, Some(NODE))])));
        g.edit(|web| web.access.zones = Some(vec!["dc".into()]));
        g.open_by(Way::In(LAN), &udp(DATA_CENTRE, CLUSTER_IP));
        assert_eq!(refusals(g), []);
    });
}

#[test]
fn a_policy_that_is_tried_inherits_no_grant() {
    in_both_families(|g| {
        grant_vpn(g, &[to_services(&["default/web"])]);
        g.open(&udp(VPN, CLUSTER_IP));
        let mut policy = g.builder.policy().clone();
        policy.zones[0].grants = Some(Vec::new());
        let tried = g.builder.trial(&policy, &Names::new());
        assert_eq!(refusal_of(&tried, &g.worker.table, &g.flows()[0], g.now()), Some(DropReason::Access));
    });
}

#[test]
fn a_block_stops_both_directions_of_a_flow_that_has_no_service() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        let talks = [g.open_by(Way::Routed(TUN, WAN), &udp(VPN, REMOTE)), g.connect(VPN, CLUSTER_IP)];
        g.builder.set_blocks(&nets(&["10.8.0.2/32"]));
        g.delete_service();
        g.builder.restamp_all();
        for talk in talks {
            g.send_by(talk.way, &talk.up()).dropped(DropReason::Blocked);
            g.send(&talk.down()).dropped(DropReason::Blocked);
        }
    });
}

#[test]
fn a_services_labels_call_for_a_review_only_under_access() {
    let g = &mut Gateway::new(Family::V4, 16);
    let old = service(0, &[A]);
    let changes = [
        service(0, &[B]),
        ServiceSpec { labels: vec![("tier".into(), "web".into())], ..old.clone() },
        ServiceSpec { access: AccessSpec { internal_only: true, ..AccessSpec::default() }, ..old.clone() },
    ];
    let apart = |g: &Gateway| changes.each_ref().map(|new| g.tables().judges_apart(&old, new));
    assert_eq!(apart(g), [false, false, true]);
    grant_vpn(g, &[]);
    assert_eq!(apart(g), [false, true, true]);
}
