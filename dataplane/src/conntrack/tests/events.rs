//! How the table tells that its reader of events is behind.

use super::*;

#[test]
fn events_pile_up_once_more_than_half_of_their_room_is_taken() {
    let table = FlowTable::on_heap(16);
    let events = table.events(8);
    for n in 1..=10 {
        table.flows().report(Change::Changed, || Some(numbered(n as u32)));
        assert_eq!((events.backlog(), table.has_events_piling_up()), (n.min(8), n > 4));
    }
    (0..4).for_each(|_| _ = events.take(NOW));
    assert_eq!((events.backlog(), table.has_events_piling_up()), (4, false));
}
