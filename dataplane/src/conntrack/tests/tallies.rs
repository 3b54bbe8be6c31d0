//! The packets and bytes that are counted for each flow.

use super::*;
use crate::layout::TALLY_WORDS;

fn table() -> FlowTable {
    let table = FlowTable::on_heap(2);
    let Ok(memory) = zeros(table.size().records * size_of::<[u64; TALLY_WORDS]>());
    table.set_tallies(Box::new(memory));
    table
}

#[test]
fn each_record_counts_its_own_packets_and_bytes_in_each_direction_until_it_is_cleared() {
    let table = table();
    table.keep_tallies(true);
    let tallies = table.flows().tallies;
    tallies.add(0, Direction::Forward, 60);
    tallies.add(0, Direction::Reply, 1500);
    tallies.add(1, Direction::Reply, 28);
    tallies.add(0, Direction::Forward, 40);
    assert_eq!([0, 1].map(|record| table.counts(record)), [[[2, 100], [1, 1500]], [[0, 0], [1, 28]]]);
    tallies.clear(0);
    assert_eq!([0, 1].map(|record| table.counts(record)), [[[0, 0], [0, 0]], [[0, 0], [1, 28]]]);
}

#[test]
fn nothing_is_counted_while_no_tallies_are_kept() {
    let table = table();
    for keeps in [false, true, false] {
        table.keep_tallies(keeps);
        assert_eq!(table.flows().tallies.are_kept(), keeps);
        table.flows().tallies.add(0, Direction::Forward, 60);
    }
    table.keep_tallies(true);
    assert_eq!(table.counts(0), [[1, 60], [0, 0]]);
}
