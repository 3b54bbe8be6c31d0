//! What adding and changing a flow shows to others: the programs, and the reader of events.

use super::*;
use crate::address::spread;
use crate::layout::{BUCKET_SLOTS, BYSTANDERS, REPLIER_LINES, SLOT_AFTER_ROUTING, SLOT_BEFORE_ROUTING, TALLY_WORDS};

/// A flow whose backend sees the client's own address.
fn keeping_source(flow: Flow) -> Flow {
    let reply = Tuple { dst: flow.forward().src, dst_port: flow.forward().src_port, ..*flow.reply() };
    Flow { tuples: [*flow.forward(), reply], ..flow }
}

fn untranslated(flow: Flow) -> Flow {
    Flow { tuples: [*flow.forward(), flow.forward().reversed()], ..flow }
}

fn memory(words: usize) -> Box<dyn Memory> {
    let Ok(memory) = zeros(8 * words);
    Box::new(memory)
}

#[test]
fn the_forward_slot_tells_the_programs_on_which_side_of_routing_a_flow_is_ours() {
    for plain in [0, 1].map(numbered) {
        let cases = [
            (plain, 0),
            (flagged(plain, Flags::VIA_KERNEL), SLOT_AFTER_ROUTING),
            (flagged(untranslated(plain), Flags::DIRECT), SLOT_BEFORE_ROUTING),
            (flagged(plain, Flags::DIRECT), 0),
            (untranslated(plain), 0),
        ];
        for (flow, routing) in cases {
            let table = FlowTable::on_heap(1);
            let id = added(&table, &flow).id;
            for ((direction, tuple), routing) in keys(&flow).zip([routing, 0]) {
                let hash = table.key().hash(&tuple);
                assert_eq!(table.flows().index.find_tag(hash), Some(Slot::new(hash, id, direction, routing)));
            }
        }
    }
}

#[test]
fn a_flow_goes_to_a_pod_if_it_is_direct_and_changes_neither_end() {
    let plain = numbered(0);
    let other_neighbour = Tuple { dst: plain.reply().dst, ..plain.forward().reversed() };
    let cases = [
        (flagged(untranslated(plain), Flags::DIRECT), true),
        (untranslated(plain), false),
        (flagged(keeping_source(plain), Flags::DIRECT), false),
        (flagged(Flow { tuples: [*plain.forward(), other_neighbour], ..plain }, Flags::DIRECT), false),
    ];
    for (flow, is_to_pod) in cases {
        assert_eq!([flow.is_to_pod(), PortableFlow::new(&flow, NOW).is_to_pod()], [is_to_pod; 2], "{flow:?}");
    }
    let is_egress = |flags| PortableFlow::new(&flagged(plain, flags), NOW).is_egress();
    assert_eq!([Flags::EGRESS, Flags::DIRECT].map(is_egress), [true, false]);
}

#[test]
fn only_a_backend_that_answers_a_client_by_its_own_address_is_marked_where_the_programs_look() {
    for plain in [0, 1].map(numbered) {
        let backend = plain.reply().src;
        let cases =
            [(keeping_source(plain), true), (plain, false), (flagged(keeping_source(plain), Flags::DIRECT), false)];
        for (flow, is_marked) in cases {
            let table = FlowTable::on_heap(1);
            add(&table, &flow).unwrap();
            let flows = table.flows();
            assert_eq!([backend, plain.forward().src].map(|it| flows.may_be_replier(it)), [is_marked, false]);

            let tuple = Tuple { src: backend, dst: backend, src_port: 0, dst_port: 0, protocol: Protocol::Udp };
            let bit = spread(table.key().hash(&tuple), REPLIER_LINES * 512);
            assert_eq!(load(&flows.direct_repliers[bit / 64]), u64::from(is_marked) << (bit % 64));
        }
    }
}

#[test]
fn a_tuple_that_shares_its_tag_with_another_flows_is_neither_mistaken_for_that_nor_lost_at_a_start() {
    let (table, [other, flow]) = (FlowTable::on_heap(2), [0, 2].map(numbered));
    let (id, hash) = (added(&table, &other).id, table.key().hash(flow.forward()));
    let collide =
        |table: &FlowTable| _ = table.flows().index.insert(hash, Slot::new(hash, id, Direction::Forward, 0), None);
    collide(&table);
    assert_eq!(holder(&table, flow.forward()), None);
    assert_eq!(essence(added(&table, &flow)), flow);

    let table = reopen(table);
    collide(&table);
    assert_eq!(table.recover(), Recovery { adopted: 2, ..Recovery::default() });
    assert_eq!(holder(&table, flow.forward()).map(essence), Some(flow));
}

#[test]
fn a_flow_for_which_the_index_has_room_in_only_one_direction_is_not_added() {
    for direction in Direction::BOTH {
        let (table, flow) = (FlowTable::on_heap(1024), numbered(0));
        let (index, hash) = (table.flows().index, table.key().hash(&flow.tuples[direction as usize]));
        let filler = Slot::new(!hash | crate::layout::HASH_TAKEN, 1, direction, 0);
        let filled = (0..).take_while(|_| index.insert(hash, filler, None).is_some()).count();
        assert_eq!(filled, BUCKET_SLOTS * crate::layout::MAX_PROBES);
        assert_eq!((add(&table, &flow), index.occupied(), table.len()), (Err(Conflict::NoRoom), filled, 0));
    }
}

#[test]
fn each_event_has_the_flows_record_and_shows_it_as_the_change_left_it() {
    let table = FlowTable::on_heap(2);
    add(&table, &numbered(1)).unwrap();
    let (events, flow) = (table.events(8), numbered(0));
    let closed = Flow { sequences: [7, 8], ..in_phase(flow, Phase::Closed) };
    let stored = || holder(&table, flow.reply()).unwrap();

    table.adopt(&PortableFlow::new(&flow, NOW), NOW).unwrap();
    let progress = Progress { meta: stored().meta.with_phase(Phase::Closed), sequences: closed.sequences };
    assert!(table.flows().advance(&stored(), progress));
    table.flows().supersede(&stored());
    let expected = [
        (Change::Adopted, flow),
        (Change::Over(Ending::Closed), closed),
        (Change::Changed, flagged(closed, Flags::SUPERSEDED)),
    ];
    assert_eq!(
        Vec::from_iter(std::iter::from_fn(|| events.take(NOW)).map(|it| (it.change, it.record, it.flow))),
        expected.map(|(change, flow)| (change, 1, PortableFlow::new(&flow, NOW)))
    );
}

#[test]
fn a_flow_is_reported_as_it_becomes_a_copy_and_not_when_that_ends() {
    let table = FlowTable::on_heap(1);
    let (own, events) = (added(&table, &numbered(0)), table.events(8));
    let copy = flagged(own, Flags::REPLICA);
    assert!(table.flows().advance(&own, copy.progress()) && table.flows().remove(&copy, Ending::Expired));
    assert_eq!([(); 2].map(|()| events.take(NOW).map(|it| it.change)), [Some(Change::Changed), None]);
}

#[test]
fn events_pile_up_beyond_half_their_room_and_cease_when_stopped() {
    let table = FlowTable::on_heap(8);
    let events = table.events(4);
    let piles_up_after = |n| {
        table.adopt(&PortableFlow::new(&numbered(n), NOW), NOW).unwrap();
        table.has_events_piling_up()
    };
    assert_eq!([0, 1, 2].map(piles_up_after), [false, false, true]);
    table.stop_events();
    assert_eq!((piles_up_after(3), events.backlog()), (false, 3));
}

#[test]
fn packets_are_counted_only_while_tallies_are_kept() {
    let table = FlowTable::on_heap(1);
    table.set_tallies(memory(TALLY_WORDS));
    for (keeps, bytes) in [(false, 1), (true, 20), (false, 300), (true, 4000)] {
        table.keep_tallies(keeps);
        table.flows().tallies.add(0, Direction::Reply, bytes);
    }
    assert_eq!(table.counts(0), [[0, 0], [2, 4020]]);
}

#[test]
fn bystanders_are_known_once_the_table_has_their_memory() {
    let (table, leaving) = (FlowTable::on_heap(1), *numbered(0).forward());
    let is_known = || {
        table.note_bystander(leaving.protocol, leaving.source(), leaving.destination(), None, NOW);
        table.flows().answers_bystander(&leaving.reversed(), NOW)
    };
    assert!(!is_known());
    table.set_bystanders(memory(BYSTANDERS * crate::layout::LINE_WORDS));
    assert!(is_known());
}
