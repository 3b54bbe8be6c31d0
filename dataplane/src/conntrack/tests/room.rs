//! Who gets a record from a table that is full, and whether that can be foretold.

use super::*;

/// Flow number `n` of a client.
fn flow_of(client: u32, n: u32, frontend: At) -> Flow {
    let flow = flow(Family::V4, client, 100 * client + n);
    let ends = [port(nth(REMOTE, client), 1024 + n as u16), frontend].map(|end| Family::V4.socket(end));
    Flow { tuples: [Tuple::new(Protocol::Tcp, ends[0], ends[1]), *flow.reply()], ..flow }
}

fn has_room(table: &FlowTable, flow: &Flow) -> bool {
    table.flows().has_room(flow.forward(), flow.meta, NOW, &lifetimes())
}

/// Adds a flow if there is room, and checks that this was foretold.
#[track_caller]
fn fits(table: &FlowTable, flow: &Flow) -> bool {
    let foretold = has_room(table, flow);
    assert_eq!(add(table, flow), if foretold { Ok(()) } else { Err(Conflict::NoRoom) });
    foretold
}

#[test]
fn the_reserves_go_to_other_clients_and_then_other_frontends_each_time_that_the_table_fills() {
    // Each reserve has two records.
    let table = FlowTable::on_heap(64);
    let taken = |client, frontend| (0..99).take_while(|&n| fits(&table, &flow_of(client, n, frontend))).count();
    for _ in 0..2 {
        assert!(fits(&table, &flow_of(0, 0, INGRESS_IP)));
        assert_eq!(taken(1, INGRESS_IP), 63);
        // The first reserve is for any other client, and the last not for those of the frontend that holds most.
        assert!(fits(&table, &flow_of(2, 0, EXTERNAL_IP)));
        assert_eq!([3, 4].map(|client| taken(client, INGRESS_IP)), [1, 0]);
        assert_eq!([5, 6, 7].map(|client| taken(client, EXTERNAL_IP)), [1, 1, 0]);
        table.visit(0..usize::MAX, NOW, &lifetimes(), |_| true);
        table.sweep(0..usize::MAX, Tick(NOW.0 + Tick::span(30 * 86_400)), &lifetimes(), &[]);
        assert_eq!(audit(&table), []);
    }
}

#[test]
fn only_an_unproven_flow_is_said_to_have_given_way() {
    for (phase, is_told) in [(Phase::Opening, true), (Phase::Closed, false)] {
        let (table, old, new) = (FlowTable::on_heap(1), in_phase(numbered(0), phase), numbered(1));
        add(&table, &old).unwrap();
        let mut told = None;
        let record = table.flows().claim(new.forward(), new.meta, NOW, &lifetimes(), |tuple| told = Some(*tuple));
        assert_eq!((record, table.evicted(), told), (Some(0), 1, is_told.then_some(*old.forward())));
    }
}

#[test]
fn asking_for_room_ends_no_flow_and_does_not_change_which_is_next() {
    let (table, old) =
        (FlowTable::on_heap(4), [0, 1, 2, 3].map(|n| in_phase(flow_of(n, 0, INGRESS_IP), Phase::Opening)));
    old.iter().for_each(|flow| add(&table, flow).unwrap());
    let new = flow_of(4, 0, INGRESS_IP);
    assert!(fits(&table, &new));
    assert_eq!(audit(&table), sorted([new, old[1], old[2], old[3]]));
}

#[test]
fn a_full_table_has_room_for_the_successor_of_one_of_its_flows() {
    let table = FlowTable::on_heap(1);
    add(&table, &flow(Family::V4, 0, 0)).unwrap();
    assert_eq!([0, 1].map(|client| has_room(&table, &flow(Family::V4, client, 1))), [true, false]);
}

#[test]
fn a_table_that_takes_no_ipv6_is_full_only_for_that() {
    for takes_ipv6 in [false, true] {
        let table = FlowTable::on_heap(2);
        table.set_takes_ipv6(takes_ipv6);
        assert_eq!([Family::V4, Family::V6].map(|family| fits(&table, &flow(family, 0, 0))), [true, takes_ipv6]);
    }
}
