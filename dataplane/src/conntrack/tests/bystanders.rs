//! What is remembered of the connections that are not ours, and for how long.

use std::net::SocketAddr;

use super::*;
use crate::address::spread;
use crate::layout::*;

const MINUTE: u32 = 60;
const DAY: u32 = 86_400;

fn table() -> FlowTable {
    let table = FlowTable::on_heap(1);
    let Ok(memory) = zeros(BYSTANDERS * TableSize::LINE_BYTES);
    table.set_bystanders(Box::new(memory));
    table
}

/// Where the connection's packets come from, and where they go.
fn ends() -> (SocketAddr, SocketAddr) {
    (Family::V4.socket(OWN_WAN), Family::V4.socket(REMOTE))
}

fn note(table: &FlowTable, protocol: Protocol, opener: Option<bool>, now: Tick) {
    table.note_bystander(protocol, ends().0, ends().1, opener, now);
}

fn reply(protocol: Protocol) -> Tuple {
    Tuple::new(protocol, ends().1, ends().0)
}

fn is_known(table: &FlowTable, protocol: Protocol, now: Tick) -> bool {
    table.flows().answers_bystander(&reply(protocol), now)
}

/// The line that the TCP connection belongs in, and its tag.
fn home(table: &FlowTable) -> (&Line, u64) {
    let hash = table.key().hash(&reply(Protocol::Tcp).reversed());
    (&table.flows().bystanders[spread(hash, BYSTANDERS)], field(placed(hash, BYSTANDER_TAG), BYSTANDER_TAG))
}

/// A word as the programs write it at `NOW`.
fn word(tag: u64, state: u64) -> u64 {
    placed(tag, BYSTANDER_TAG) | placed(state, BYSTANDER_STATE) | placed((NOW.0 >> SEEN_SHIFT).into(), BYSTANDER_SEEN)
}

fn after(start: Tick, seconds: u32) -> Tick {
    Tick(start.0.wrapping_add(Tick::span(seconds)))
}

#[test]
fn an_answer_is_known_by_its_tuple_with_who_opened_the_connection() {
    let table = table();
    let flows = table.flows();
    let answers =
        |it: Tuple| [flows.answers_bystander(&it, NOW), flows.answers_opener(&it, NOW), flows.answers_host(&it, NOW)];
    let reply = reply(Protocol::Tcp);
    assert_eq!(answers(reply), [false; 3]);
    // Each note replaces the last.
    for (opener, expected) in
        [(Some(true), [true; 3]), (Some(false), [true, true, false]), (None, [true, false, false])]
    {
        note(&table, Protocol::Tcp, opener, NOW);
        assert_eq!(answers(reply), expected, "{opener:?}");
        for other in [reply.reversed(), Tuple { dst_port: 1, ..reply }, Tuple { protocol: Protocol::Udp, ..reply }] {
            assert_eq!(answers(other), [false; 3], "{other:?}");
        }
    }
}

#[test]
fn a_table_with_no_programs_knows_of_none() {
    let table = FlowTable::on_heap(1);
    note(&table, Protocol::Tcp, Some(true), NOW);
    assert!(!is_known(&table, Protocol::Tcp, NOW));
}

#[test]
fn a_noted_connection_lasts_five_days_and_datagrams_three_minutes_wherever_the_clock_stands() {
    let before_the_word_wraps = Tick((BYSTANDER_SEEN as u32) << SEEN_SHIFT);
    for start in [Tick(0), NOW, before_the_word_wraps, Tick(u32::MAX)] {
        for (protocol, life) in [(Protocol::Tcp, 5 * DAY), (Protocol::Udp, 3 * MINUTE)] {
            let table = table();
            note(&table, protocol, None, start);
            let known = [0, life - 10, life + 10].map(|seconds| is_known(&table, protocol, after(start, seconds)));
            assert_eq!(known, [true, true, false], "{protocol:?} from {start:?}");
        }
    }
}

#[test]
fn of_the_programs_words_only_those_of_open_connections_outlast_three_minutes() {
    let table = table();
    let (line, tag) = home(&table);
    let short = [STATE_DATAGRAMS, STATE_OPENING, STATE_CLOSING, STATE_ANSWERED, STATE_STREAM];
    for state in short.into_iter().chain([STATE_MID_STREAM, STATE_PROVEN]) {
        store(&line[LINE_WORDS - 1], word(tag, state));
        // The programs' clock may be ahead of a worker's.
        let times = [Tick(NOW.0 - (1 << SEEN_SHIFT)), NOW, after(NOW, 4 * MINUTE)];
        assert_eq!(times.map(|now| is_known(&table, Protocol::Tcp, now)), [true, true, !short.contains(&state)]);
    }
}

#[test]
fn a_note_takes_the_place_of_a_dead_word_and_never_that_of_a_live_one() {
    let table = table();
    let (line, tag) = home(&table);
    let state = |n| if n == 5 { STATE_CLOSING } else { STATE_PROVEN };
    let others: [u64; LINE_WORDS] = std::array::from_fn(|n| word(tag ^ (1 << n), state(n)));
    line.iter().zip(others).for_each(|(place, word)| store(place, word));
    for (now, replaced) in [(NOW, vec![]), (after(NOW, 4 * MINUTE), vec![5])] {
        note(&table, Protocol::Tcp, None, now);
        assert_eq!(Vec::from_iter((0..LINE_WORDS).filter(|&n| load(&line[n]) != others[n])), replaced);
        assert_eq!(is_known(&table, Protocol::Tcp, now), !replaced.is_empty());
    }
}
