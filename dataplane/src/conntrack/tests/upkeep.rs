//! What the control thread does to a table: looking flows up, ending them, and revising their shortcuts.

use super::*;

#[test]
fn a_flow_is_found_by_its_record_or_by_either_direction() {
    let table = FlowTable::on_heap(2);
    assert!(table.is_empty());
    let flow = added(&table, &numbered(1));
    let find = |tuple: Tuple| table.find(tuple.protocol, tuple.source(), tuple.destination(), NOW);
    let found = [table.get(flow.id, NOW), find(*flow.forward()), find(*flow.reply())];
    assert_eq!(found, [Some(PortableFlow::new(&flow, NOW)); 3]);
    assert_eq!([table.get(flow.id + 1, NOW), find(flow.forward().reversed())], [None; 2]);
    assert!(!table.is_empty());
}

#[test]
fn each_flow_that_gives_way_is_counted() {
    let table = FlowTable::on_heap(1);
    let evicted_after = |n| {
        add(&table, &in_phase(numbered(n), Phase::Closed)).unwrap();
        table.evicted()
    };
    assert_eq!([0, 1, 2].map(evicted_after), [0, 1, 2]);
}

#[test]
fn a_rule_about_one_client_ends_only_that_clients_flows() {
    for family in Family::BOTH {
        let (table, flows) = (FlowTable::on_heap(4), [0, 1, 16].map(|n| flow(family, n, n)));
        flows.iter().for_each(|flow| add(&table, flow).unwrap());
        table.end_each(0..usize::MAX, NOW, &lifetimes(), |client| client == flows[0].forward().src, |_| Some(None));
        let phases = flows.map(|flow| holder(&table, flow.forward()).unwrap().meta.phase());
        assert_eq!(phases, [Phase::Deleted, Phase::Deleted, Phase::Established]);
    }
}

#[test]
fn a_sweep_clears_the_shortcuts_whose_stamp_has_changed() {
    let table = FlowTable::on_heap(1);
    let flow = added(&table, &numbered(0));
    set_shortcuts(&table, &flow, [1, 2].map(shortcut));
    table.sweep(0..usize::MAX, NOW, &lifetimes(), &[2]);
    assert_eq!(shortcuts_of(&table, &flow), [Shortcut::NONE, shortcut(2)]);
}

#[test]
fn renewal_replaces_or_clears_the_shortcuts_that_are_due_and_no_others() {
    let (old, new) = ([1, 2].map(shortcut), shortcut(3));
    let cases = [
        ([true, false], Some(new), [new, old[1]]),
        ([false, true], None, [old[0], Shortcut::NONE]),
        ([false, false], None, old),
    ];
    for (due, renewed, expected) in cases {
        let table = FlowTable::on_heap(1);
        let flow = added(&table, &numbered(0));
        set_shortcuts(&table, &flow, old);
        let renew = |shown: &Flow, _, shortcuts| {
            assert_eq!((*shown, shortcuts), (flow, old));
            renewed
        };
        table.flows().renew(0..usize::MAX, |_| due, renew);
        assert_eq!(shortcuts_of(&table, &flow), expected);
    }
}
