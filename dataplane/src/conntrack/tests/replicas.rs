//! Two tables that tell each other of their flows.

use std::ops::Range;

use super::*;

struct Gateway {
    table: FlowTable,
    replicator: Replicator,
    now: Tick,
}

impl Gateway {
    fn with(flows: impl IntoIterator<Item = Flow>) -> Self {
        let table = FlowTable::on_heap(256);
        let replicator = Replicator::new(&table);
        flows.into_iter().for_each(|flow| add(&table, &flow).unwrap());
        Self { table, replicator, now: NOW }
    }

    fn news_of(&mut self, survey: Range<usize>) -> Vec<Tidings> {
        let mut news = Vec::new();
        self.replicator.gather(&self.table, survey, self.now, &lifetimes(), |it| news.push(it));
        news
    }

    /// Gives, for each flow that there was to tell of, whether it was told as taken.
    fn tell(&mut self, peer: &mut Self, origin: u32) -> Vec<bool> {
        let news = self.news_of(0..usize::MAX);
        news.iter().for_each(|it| peer.replicator.merge(&peer.table, it, origin, peer.now, &lifetimes()).unwrap());
        news.iter().map(|it| it.is_taken).collect()
    }

    /// Takes in a flow as some other gateway has it.
    fn hear(&mut self, flow: &Flow, is_taken: bool) -> Result<(), NotAdopted> {
        let tidings = Tidings { flow: PortableFlow::new(flow, self.now), is_taken };
        self.replicator.merge(&self.table, &tidings, 1, self.now, &lifetimes())
    }

    fn copy_of(&self, flow: &Flow) -> Option<Flow> {
        holder(&self.table, flow.forward())
    }

    fn carries(&self, flow: &Flow) -> bool {
        !self.copy_of(flow).unwrap().meta.has(Flags::REPLICA)
    }

    /// Does what a packet does that leaves the flow in `phase`.
    fn move_to(&self, flow: &Flow, phase: Phase) {
        let own = self.copy_of(flow).unwrap();
        let meta = own.meta.without(Flags::REPLICA).with_phase(phase).seen_at(self.now);
        assert!(self.table.flows().advance(&own, Progress { meta, sequences: own.sequences }));
    }

    /// The same in the programs, which mark nothing.
    fn move_silently_to(&self, flow: &Flow, phase: Phase) {
        let own = self.copy_of(flow).unwrap();
        assert!(self.table.flows().record(own.id).unwrap().replace_meta(own.meta, own.meta.with_phase(phase)));
    }
}

/// A gateway that carries the flow, and one that has been told of it.
fn pair(flow: Flow) -> (Gateway, Gateway) {
    let (mut own, mut peer) = (Gateway::with([flow]), Gateway::with([]));
    assert_eq!(own.tell(&mut peer, 1), [false]);
    (own, peer)
}

fn wait(gateways: [&mut Gateway; 2], seconds: u32) {
    gateways.into_iter().for_each(|it| it.now.0 += Tick::span(seconds));
}

#[test]
fn a_proven_flow_is_told_once_and_never_echoed_and_its_end_follows() {
    let [first, second, opening] = [numbered(0), numbered(1), in_phase(numbered(2), Phase::Opening)];
    let (mut own, mut peer) = (Gateway::with([first, second, opening]), Gateway::with([]));
    assert_eq!([own.tell(&mut peer, 1), own.tell(&mut peer, 1), peer.tell(&mut own, 1)].map(|it| it.len()), [2, 0, 0]);
    for flow in [first, second] {
        let copy = peer.copy_of(&flow).unwrap();
        assert_eq!((copy.tuples, copy.meta.has(Flags::REPLICA)), (flow.tuples, true));
    }
    assert_eq!(peer.copy_of(&opening), None);

    own.move_to(&first, Phase::Closed);
    assert_eq!(own.tell(&mut peer, 1), [false]);
    assert_eq!([first, second].map(|flow| peer.copy_of(&flow).is_some()), [false, true]);
}

#[test]
fn a_close_of_which_each_gateway_sees_half_ends_the_flow_on_both() {
    let flow = numbered(0);
    let (mut own, mut peer) = pair(flow);
    own.move_to(&flow, Phase::ClientClosed);
    peer.move_to(&flow, Phase::BackendClosed);
    own.tell(&mut peer, 1);
    peer.tell(&mut own, 1);
    assert_eq!([own, peer].map(|it| it.copy_of(&flow).unwrap().meta.phase()), [Phase::Closed; 2]);
}

#[test]
fn only_the_copies_that_their_origin_has_forgotten_are_purged() {
    let flows = [0, 1, 2].map(numbered);
    let mut peer = Gateway::with([flows[0]]);
    [1, 2].into_iter().for_each(|n| _ = Gateway::with([flows[n]]).tell(&mut peer, n as u32));
    peer.replicator.purge(&peer.table, 0..peer.table.size().records, |origin| origin == 1);
    assert_eq!(flows.map(|flow| peer.copy_of(&flow).is_some()), [true, false, true]);
}

#[test]
fn the_whole_table_is_its_proven_flows_with_the_origins_of_those_that_are_still_copies() {
    let [own, copy, taken, opening] = [numbered(0), numbered(1), numbered(2), in_phase(numbered(3), Phase::Opening)];
    let mut gateway = Gateway::with([own, opening]);
    Gateway::with([copy, taken]).tell(&mut gateway, 7);
    gateway.move_to(&taken, Phase::Established);
    let all = gateway.replicator.all(&gateway.table, 0..usize::MAX, NOW);
    assert_eq!(
        Vec::from_iter(all.iter().map(|(it, origin)| (it.flow.client, it.is_taken, *origin))),
        [(own, 0), (copy, 7), (taken, 0)].map(|(flow, origin)| (flow.forward().source(), false, origin))
    );
}

#[test]
fn what_a_worker_changes_is_told_without_waiting_for_the_survey() {
    let mut gateway = Gateway::with((0..140).map(numbered));
    let changed = [0, 5, 63, 64, 130].map(numbered);
    changed.iter().for_each(|flow| gateway.move_to(flow, Phase::ClientClosed));
    let told = Vec::from_iter(gateway.news_of(0..0).iter().map(|it| it.flow.client));
    assert_eq!(told, changed.map(|flow| flow.forward().source()));
    assert_eq!(gateway.news_of(0..usize::MAX).len(), 135);
}

#[test]
fn a_new_flow_is_watched_for_a_second_or_until_the_programs_prove_it() {
    for (age, is_watched) in [(0, true), (Tick::span(1), true), (Tick::span(1) + 1, false)] {
        let flow = Flow { created: Tick(NOW.0 - age), ..in_phase(numbered(0), Phase::Opening) };
        let mut gateway = Gateway::with([flow]);
        gateway.table.flows().note_change(gateway.copy_of(&flow).unwrap().id);
        assert_eq!(gateway.news_of(0..0), []);
        gateway.move_silently_to(&flow, Phase::Established);
        assert_eq!(gateway.news_of(0..0).len(), usize::from(is_watched), "{age} ticks old");
        gateway.move_silently_to(&flow, Phase::ClientClosed);
        assert_eq!([0..0, 0..usize::MAX].map(|survey| gateway.news_of(survey).len()), [0, 1]);
    }
}

#[test]
fn a_flow_in_use_is_told_again_after_a_quarter_of_its_timeout_and_an_idle_one_never() {
    let (busy, idle, hour) = (numbered(0), numbered(1), 3600);
    let (mut own, mut peer) = (Gateway::with([busy, idle]), Gateway::with([]));
    own.tell(&mut peer, 1);
    for (seconds, told) in [(6 * hour - 60, 0), (120, 1), (6 * hour - 60, 0), (120, 1)] {
        wait([&mut own, &mut peer], seconds);
        own.move_to(&busy, Phase::Established);
        assert_eq!(own.tell(&mut peer, 1).len(), told);
    }
    let idle_for = |flow| peer.copy_of(&flow).unwrap().meta.idle(peer.now).cast_unsigned();
    assert_eq!([busy, idle].map(idle_for), [0, peer.now.since(NOW)]);
}

#[test]
fn the_next_flow_in_a_record_is_told_although_its_phase_is_the_same() {
    let (mut own, mut peer) = pair(numbered(0));
    let old = own.copy_of(&numbered(0)).unwrap();
    own.table.flows().remove(&old, Ending::Expired);
    assert_eq!(added(&own.table, &numbered(1)).id, old.id);
    assert_eq!(own.tell(&mut peer, 1), [false]);
}

#[test]
fn a_flow_whose_packets_move_becomes_a_copy_where_it_was() {
    let flow = numbered(2);
    let (mut own, mut peer) = pair(flow);
    set_shortcuts(&own.table, &own.copy_of(&flow).unwrap(), [shortcut(1); 2]);
    peer.move_to(&flow, Phase::Established);
    assert_eq!([peer.tell(&mut own, 2), own.tell(&mut peer, 1)], [vec![true], vec![]]);
    let copy = own.copy_of(&flow).unwrap();
    assert_eq!([own.carries(&flow), peer.carries(&flow)], [false, true]);
    assert_eq!((shortcuts_of(&own.table, &copy), copy.sequences), ([Shortcut::NONE; 2], [0; 2]));

    peer.move_to(&flow, Phase::ClientClosed);
    assert_eq!((peer.tell(&mut own, 2), own.carries(&flow)), (vec![false], false));
}

#[test]
fn a_flow_that_two_gateways_take_within_ten_seconds_stays_with_both() {
    for (seconds, is_shared) in [(0, true), (10, true), (11, false)] {
        let flow = numbered(0);
        let (mut own, mut peer) = pair(flow);
        wait([&mut own, &mut peer], 100);
        peer.move_to(&flow, Phase::Established);
        peer.tell(&mut own, 2);
        set_shortcuts(&peer.table, &peer.copy_of(&flow).unwrap(), [shortcut(1); 2]);

        wait([&mut own, &mut peer], seconds);
        own.move_to(&flow, Phase::Established);
        assert_eq!([own.tell(&mut peer, 1), peer.tell(&mut own, 2)], [vec![true], vec![]]);
        let has_shortcuts = shortcuts_of(&peer.table, &peer.copy_of(&flow).unwrap()) == [shortcut(1); 2];
        assert_eq!([own.carries(&flow), peer.carries(&flow), has_shortcuts], [true, is_shared, is_shared]);
    }
}

#[test]
fn a_flow_that_was_just_taken_is_told_as_taken_although_its_last_carrier_speaks_first() {
    let flow = numbered(0);
    let (mut own, mut peer) = pair(flow);
    peer.move_to(&flow, Phase::Established);
    peer.hear(&flow, false).unwrap();
    assert_eq!(peer.tell(&mut own, 2), [true]);
}

#[test]
fn a_reset_is_withdrawn_only_by_the_gateway_that_reported_it() {
    for (origin, expected) in [(1, Phase::Established), (2, Phase::ClientReset)] {
        let flow = in_phase(numbered(2), Phase::Established);
        let (mut near, mut far) = pair(flow);
        far.move_to(&flow, Phase::Established);
        far.tell(&mut near, 3);
        near.move_to(&flow, Phase::ClientReset);
        near.tell(&mut far, 1);
        near.move_to(&flow, Phase::Established);
        near.tell(&mut far, origin);
        far.tell(&mut near, 3);
        assert_eq!([&near, &far].map(|it| it.copy_of(&flow).unwrap().meta.phase()), [expected; 2]);
    }
}

#[test]
fn a_flow_that_both_gateways_carry_joins_what_each_has_seen() {
    use Phase::*;
    let cases = [
        (MidStream, Established, Established),
        (Established, ClientClosed, ClientClosed),
        (ClientClosed, Established, ClientClosed),
        (BackendClosed, Established, BackendClosed),
        (BackendClosed, ClientClosed, Closed),
        (ClientClosed, BackendReset, BackendReset),
        (Closed, Established, Closed),
        (Deleted, ClientClosed, Deleted),
    ];
    for (own, told, joined) in cases {
        let flow = numbered(2);
        let mut gateway = Gateway::with([in_phase(flow, own)]);
        gateway.hear(&Flow { sequences: [7, 8], ..in_phase(flow, told) }, false).unwrap();
        assert!(gateway.carries(&flow));
        assert_eq!(audit(&gateway.table), [in_phase(flow, joined)], "{own} and {told}");
        let news = Vec::from_iter(gateway.news_of(0..usize::MAX).iter().map(|it| (it.flow.phase, it.is_taken)));
        assert_eq!(news, Vec::from_iter((joined != told).then_some((joined, false))), "{own} and {told}");
    }
}

#[test]
fn a_flow_has_been_idle_since_the_last_packet_at_either_gateway() {
    let idle_for = |ticks: u32| Flow { meta: numbered(0).meta.seen_at(Tick(NOW.0 - ticks)), ..numbered(0) };
    for (own, told) in [(100, 300), (300, 100)] {
        let mut gateway = Gateway::with([idle_for(own)]);
        gateway.hear(&idle_for(told), false).unwrap();
        assert_eq!(audit(&gateway.table), [idle_for(100)]);
    }
}

#[test]
fn a_flow_that_ends_as_it_moves_is_reported_as_over_by_its_last_carrier() {
    for (phase, ending) in [(Phase::ClientReset, Ending::Closed), (Phase::Deleted, Ending::Deleted(None))] {
        let mut gateway = Gateway::with([numbered(0)]);
        gateway.table.events(8);
        gateway.hear(&in_phase(numbered(0), phase), true).unwrap();
        assert_eq!(gateway.table.events(8).take(NOW).map(|it| it.change), Some(Change::Over(ending)));
    }
}

#[test]
fn a_copy_of_a_deleted_flow_stays_so_that_no_gateway_picks_the_connection_up() {
    let (mut own, mut peer) = pair(numbered(0));
    own.move_to(&numbered(0), Phase::Deleted);
    own.tell(&mut peer, 1);
    assert_eq!(peer.copy_of(&numbered(0)).map(|it| it.meta.phase()), Some(Phase::Deleted));
}

#[test]
fn a_copy_has_its_flows_numbers_unless_it_is_an_open_tcp_connection() {
    let flow = Flow { sequences: [7, 8], ..numbered(0) };
    let cases = [
        (Protocol::Tcp, Phase::Established, [0, 0]),
        (Protocol::Tcp, Phase::ClientClosed, [7, 8]),
        (Protocol::Sctp, Phase::Established, [7, 8]),
    ];
    for (protocol, phase, sequences) in cases {
        let flow = in_protocol(flow, protocol, phase);
        assert_eq!(pair(flow).1.copy_of(&flow).unwrap().sequences, sequences, "{protocol} {phase}");
    }
}

#[test]
fn no_copy_is_made_of_a_flow_that_is_unproven_over_or_expired() {
    let (mut gateway, flow) = (Gateway::with([]), numbered(0));
    let expired = Flow { meta: flow.meta.seen_at(NOW.minus(Duration::from_secs(2 * 86_400))), ..flow };
    for flow in [in_phase(flow, Phase::Accepted), in_phase(flow, Phase::Closed), expired] {
        assert_eq!((gateway.hear(&flow, false), gateway.table.len()), (Ok(()), 0));
    }
}

#[test]
fn a_told_flow_takes_a_tuple_only_from_one_that_is_over_picked_up_or_over_a_second_older() {
    let (told, second) = (Flow { created: Tick(500), ..flow(Family::V4, 0, 0) }, Tick::span(1));
    let cases = [
        (Phase::Established, 0, false),
        (Phase::Opening, 0, false),
        (Phase::Established, second, false),
        (Phase::Established, second + 1, true),
        (Phase::Established, 100, true),
        (Phase::MidStream, 0, true),
        (Phase::Closed, 0, true),
    ];
    for (phase, older, yields) in cases {
        for rival in [flow(Family::V4, 0, 1), flow(Family::V4, 1, 0)] {
            let rival = Flow { created: Tick(500 - older), ..in_phase(rival, phase) };
            let mut gateway = Gateway::with([rival]);
            let outcome =
                (gateway.hear(&told, false), Vec::from_iter(audit(&gateway.table).iter().map(|it| it.tuples)));
            let expected =
                if yields { (Ok(()), vec![told.tuples]) } else { (Err(NotAdopted::Taken), vec![rival.tuples]) };
            assert_eq!(outcome, expected, "{phase}, {older} ticks older");
        }
    }
}

#[test]
fn a_later_connection_with_the_same_tuples_replaces_the_earlier() {
    let mut gateway = Gateway::with([in_phase(numbered(0), Phase::Closed)]);
    gateway.hear(&Flow { created: NOW, ..numbered(0) }, false).unwrap();
    let copy = gateway.copy_of(&numbered(0)).unwrap();
    assert_eq!((copy.meta.phase(), copy.created, gateway.table.len()), (Phase::Established, NOW, 1));
}

#[test]
fn a_tie_keeps_its_backend_and_age_on_a_peers_clock() {
    let tie = PortableTie { key: 5 << 12, fingerprint: 9, age: Tick::duration(40) };
    for now in [NOW, Tick(3)] {
        let table = FlowTable::on_heap(1);
        table.merge_tie(tie, now);
        assert_eq!(Vec::from_iter(table.ties(0..table.size().affinity, now)), [tie]);
    }
}
