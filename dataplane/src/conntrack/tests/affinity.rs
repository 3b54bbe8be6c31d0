//! The ties of one line: which gives way, which count as proven, and which of two gateways' holds.

use super::*;
use crate::conntrack::affinity::Affinity;

/// The longest timeout that Kubernetes allows.
const DAY: u32 = Tick::span(86_400);
const PROVEN: Option<u64> = None;
/// The groups of unproven ties.
const WEB: Option<u64> = Some(0x1234_5001);
const MAIL: Option<u64> = Some(0x6789_a002);
const DNS: Option<u64> = Some(0xbcde_f003);

fn key(client: usize) -> u64 {
    0x5555_5555_0000_0abc + ((client as u64) << 12)
}

fn ago(ticks: u32) -> Tick {
    Tick(NOW.0.wrapping_sub(ticks))
}

/// Says whether a tie of the same group is reported to have given way.
fn tie(ties: Affinity<'_>, client: usize, group: Option<u64>, backend: u32, age: u32) -> bool {
    let Some(group) = group else {
        ties.confirm(key(client), backend, ago(age));
        return false;
    };
    ties.propose(key(client), group, backend, ago(age))
}

fn portable(client: usize, backend: u32, age: u32) -> PortableTie {
    PortableTie { key: key(client), fingerprint: backend, age: Tick::duration(age) }
}

fn proven(ties: Affinity<'_>) -> Vec<PortableTie> {
    ties.proven(0..usize::MAX, NOW).collect()
}

#[test]
fn in_a_full_line_a_dead_tie_gives_way_and_else_the_oldest_unproven_of_the_busiest_group() {
    // Each tie's group and age, the newcomer's group, and who is left with no tie. The newcomer is number 4.
    let cases = [
        ("proven ties stand", [(PROVEN, 30), (PROVEN, DAY), (PROVEN, 20), (PROVEN, 10)], WEB, 4),
        ("but not against a proven one", [(PROVEN, 30), (PROVEN, 40), (PROVEN, 20), (PROVEN, 10)], PROVEN, 1),
        ("a dead tie is first", [(WEB, 30), (PROVEN, DAY + 1), (WEB, 20), (WEB, 10)], WEB, 1),
        ("however long dead", [(WEB, 30), (PROVEN, 9 * DAY), (WEB, 20), (WEB, 10)], WEB, 1),
        ("an unproven one is next", [(PROVEN, 40), (PROVEN, 30), (MAIL, 10), (PROVEN, 20)], WEB, 2),
        ("the oldest of a group", [(WEB, 30), (WEB, 40), (WEB, 20), (WEB, 10)], WEB, 1),
        ("the larger group, for a third", [(WEB, 30), (MAIL, 20), (MAIL, 10), (PROVEN, 40)], DNS, 1),
        ("and for a proven tie", [(WEB, 30), (MAIL, 20), (MAIL, 10), (PROVEN, 5)], PROVEN, 1),
        ("a group that has gone quiet is spared", [(WEB, 10), (MAIL, 40), (MAIL, 30), (MAIL, 20)], WEB, 0),
        ("as is one with one newer tie", [(WEB, 30), (MAIL, 40), (MAIL, 20), (PROVEN, 10)], WEB, 0),
        ("one of the same tick is not newer", [(WEB, 30), (MAIL, 30), (MAIL, 20), (PROVEN, 10)], WEB, 0),
        ("two newer ties make it the busier", [(WEB, 30), (MAIL, 20), (MAIL, 10), (PROVEN, 40)], WEB, 1),
    ];
    for (why, held, newcomer, loser) in cases {
        let line = [Line::default()];
        let ties = Affinity::new(&line);
        for (client, (group, age)) in held.into_iter().enumerate() {
            assert!(!tie(ties, client, group, 7, age), "{why}");
        }
        let is_reported = tie(ties, 4, newcomer, 7, 0);
        let untied = Vec::from_iter((0..5).filter(|&client| ties.recall(key(client), NOW, u32::MAX).is_none()));
        let is_of_own_group = newcomer != PROVEN && held.get(loser).is_some_and(|tie| tie.0 == newcomer);
        assert_eq!((untied, is_reported), (vec![loser], is_of_own_group), "{why}");
    }
}

#[test]
fn a_new_attempt_renews_a_tie_and_leaves_it_proven_only_for_the_backend_that_was_answered() {
    for (group, backend, is_proven) in [(PROVEN, 7, true), (PROVEN, 8, false), (WEB, 7, false), (WEB, 8, false)] {
        let line = [Line::default()];
        let ties = Affinity::new(&line);
        tie(ties, 0, group, 7, 100);
        assert!(!tie(ties, 0, WEB, backend, 10), "a client does not give way to itself");
        assert_eq!([10, 9].map(|timeout| ties.recall(key(0), NOW, timeout)), [Some(backend), None]);
        assert_eq!(proven(ties), Vec::from_iter(is_proven.then(|| portable(0, backend, 10))));
    }
}

#[test]
fn only_ties_that_are_proven_and_alive_are_shared() {
    let line = [Line::default()];
    let ties = Affinity::new(&line);
    for (client, group, age) in [(0, PROVEN, DAY + 1), (1, PROVEN, DAY), (2, WEB, DAY)] {
        tie(ties, client, group, 7, age);
    }
    assert_eq!(proven(ties), [portable(1, 7, DAY)]);
}

#[test]
fn a_peers_tie_is_taken_unless_the_client_has_a_later_proven_one_or_it_is_an_echo() {
    // The group and the age of the client's tie to backend 7, and the backend of a peer's that is 20 ticks old.
    let cases = [
        (None, 8, true),
        (Some((WEB, 0)), 8, true),
        (Some((PROVEN, 19)), 8, false),
        (Some((PROVEN, 20)), 8, false),
        (Some((PROVEN, 21)), 8, true),
        // An echo may seem up to a second later than the tie that it came from.
        (Some((PROVEN, 24)), 7, false),
        (Some((PROVEN, 25)), 7, true),
    ];
    for (own, backend, is_taken) in cases {
        let line = [Line::default()];
        let (ties, peers) = (Affinity::new(&line), portable(0, backend, 20));
        own.inspect(|&(group, age)| _ = tie(ties, 0, group, 7, age));
        let expected = if is_taken { vec![peers] } else { proven(ties) };
        ties.merge(peers, NOW);
        assert_eq!(proven(ties), expected, "{own:?}, {backend}");
    }
}
