//! A record's shortcuts, and what a start makes of a record that it finds.

use super::*;
use crate::layout::{META_PHASE, META_PROTOCOL, META_STEADY, RECORD_META, STAMP_EPOCH, placed};

/// A shortcut that names this bank, or with zero none.
fn of_epoch(epoch: u64) -> Shortcut {
    shortcut(placed(epoch, STAMP_EPOCH) as u16 | 1)
}

#[test]
fn a_flow_is_born_with_its_shortcuts() {
    let (table, new, shortcuts) = (FlowTable::on_heap(1), numbered(0), [1, 2].map(shortcut));
    let flows = table.flows();
    flows.insert(flows.take_any().unwrap(), new.meta, &flows.keys(&new.tuples), [0; 2], NOW, shortcuts).unwrap();
    assert_eq!(shortcuts_of(&table, &new), shortcuts);
}

#[test]
fn a_shortcut_that_names_a_bank_gives_way_only_to_another_that_does() {
    let table = FlowTable::on_heap(1);
    let flow = added(&table, &numbered(0));
    for (offered, kept) in [(0, 0), (1, 1), (0, 1), (3, 3)] {
        set_shortcuts(&table, &flow, [of_epoch(offered); 2]);
        assert_eq!(shortcuts_of(&table, &flow), [of_epoch(kept); 2]);
    }
}

#[test]
fn a_late_shortcut_reaches_its_flow_in_any_phase_and_never_the_records_next_tenant() {
    let table = FlowTable::on_heap(1);
    let old = added(&table, &numbered(0));
    let closed = in_phase(old, Phase::Closed);
    assert!(table.flows().advance(&old, closed.progress()));
    set_shortcuts(&table, &old, [shortcut(1); 2]);
    assert_eq!(shortcuts_of(&table, &old), [shortcut(1); 2]);

    assert!(table.flows().remove(&closed, Ending::Expired));
    let new = added(&table, &numbered(0));
    set_shortcuts(&table, &new, [shortcut(2); 2]);
    set_shortcuts(&table, &old, [shortcut(3); 2]);
    assert_eq!(shortcuts_of(&table, &new), [shortcut(2); 2]);
}

#[test]
fn a_start_keeps_only_the_shortcuts_whose_bank_is_open() {
    let table = FlowTable::on_heap(2);
    let flows = [0, 1].map(|n| added(&table, &numbered(n)));
    set_shortcuts(&table, &flows[0], [0, 2].map(of_epoch));
    set_shortcuts(&table, &flows[1], [2, 1].map(of_epoch));
    let table = reopen(table);
    table.check_stored([false, false, true, false]);
    let (kept, none) = (of_epoch(2), Shortcut::NONE);
    assert_eq!(flows.map(|flow| shortcuts_of(&table, &flow)), [[none, kept], [kept, none]]);
}

#[test]
fn a_start_finds_every_flow_of_a_full_table_of_any_size() {
    for size in [1, 7, 8, 9, 15, 17] {
        let table = FlowTable::on_heap(size as usize);
        (0..size).for_each(|n| add(&table, &numbered(n)).unwrap());
        let table = reopen(table);
        table.recover();
        assert_eq!(audit(&table), sorted((0..size).map(numbered)));
    }
}

#[test]
fn a_start_frees_and_counts_a_record_whose_first_word_no_build_has_written() {
    let harms: [fn(u64) -> u64; 3] = [|it| it | META_PHASE, |it| it | META_PROTOCOL, |it| it & !META_STEADY];
    for harm in harms {
        let table = FlowTable::on_heap(2);
        let [harmed, _] = [0, 1].map(|n| added(&table, &numbered(n)));
        store(&table.flows().records[harmed.id as usize][RECORD_META], harm(harmed.meta.0));
        let table = reopen(table);
        assert_eq!(table.recover(), Recovery { adopted: 1, corrupt: 1, ..Recovery::default() });
        assert_eq!(audit(&table), [numbered(1)]);
    }
}

#[test]
fn a_start_without_the_wide_memory_keeps_no_ipv6_flow() {
    let table = FlowTable::on_heap(2);
    (0..2).for_each(|n| add(&table, &numbered(n)).unwrap());
    let table = reopen(table);
    table.set_takes_ipv6(false);
    assert_eq!((table.recover().adopted, audit(&table)), (1, vec![numbered(0)]));
}
