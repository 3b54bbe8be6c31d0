//! Who gives way in a ring of places, and who may have those that are kept back.
//!
//! A ring is written with a letter for each place. All flows but those of `#` are unproven.
//!
//! | Letter | Holder |
//! |---|---|
//! | `w`, `m` | an outsider who has no other place, at the web or the mail frontend |
//! | `i` | an internal client who has no other place, at the web frontend |
//! | `A` | always the same outsider, at the web frontend |
//! | `#`, `_` | a proven flow, and a spent one |

use super::*;

/// A place, as `Found` has it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Got {
    Due(u32),
    LastResort(u32),
    Nothing,
}

use Got::*;

/// The holder of the place with this letter and position.
fn party(letter: char, position: u32) -> Party {
    let client = if letter == 'A' { CLIENT } else { nth(REMOTE, position) };
    let frontend = port(INGRESS_IP, if letter == 'm' { 25 } else { 80 });
    let tuple = Tuple::new(Protocol::Udp, Family::V4.socket(client), Family::V4.socket(frontend));
    Party::new(&HashKey::fixed(), &tuple, Flags::CLIENT_INTERNAL.when(letter == 'i'))
}

fn newcomer(letter: char) -> Party {
    party(letter, 10_000)
}

fn idle(phase: Phase, ticks: u32) -> Meta {
    Meta::new(false, Protocol::Udp, phase, Flags::NONE, Tick(NOW.0 - ticks))
}

struct Ring {
    places: Vec<(char, Meta)>,
    /// How many offers have been asked for.
    asked: Cell<u32>,
}

fn ring(letters: &str) -> Ring {
    Ring { places: letters.chars().map(|letter| (letter, idle(Phase::OneWay, 0))).collect(), asked: Cell::new(0) }
}

/// A ring with so many of each letter in a row.
fn runs(runs: &[(&str, usize)]) -> Ring {
    ring(&String::from_iter(runs.iter().map(|(letter, count)| letter.repeat(*count))))
}

impl Places for Ring {
    type Place = u32;
    const CHOICE: u32 = 3;

    fn len(&self) -> u32 {
        self.places.len() as u32
    }

    fn offer(&self, position: u32) -> Offer<u32> {
        self.asked.set(self.asked.get() + 1);
        match self.places[position as usize] {
            ('#', _) => Offer::Nothing,
            ('_', _) => Offer::Spent(position),
            (letter, meta) => Offer::Unproven(position, party(letter, position), meta),
        }
    }

    fn holder(&self, position: u32) -> Option<Party> {
        let (letter, _) = self.places[position as usize];
        (letter != '_').then(|| party(letter, position))
    }
}

impl Ring {
    fn search(&self, hand: &Hand, letter: char) -> Got {
        match hand.search(self, newcomer(letter), NOW) {
            Some(Found::Due(position)) => Due(position),
            Some(Found::LastResort(position)) => LastResort(position),
            None => Nothing,
        }
    }

    /// Whether a search asks more than the 64 places that it may look at itself.
    fn takes_census(&self, hand: &Hand, now: Tick) -> bool {
        self.asked.set(0);
        hand.search(self, newcomer('w'), now);
        self.asked.get() > 64
    }
}

#[test]
fn the_scheme_then_the_frontend_then_the_client_that_holds_most_gives_way() {
    let cases = [
        ("the outsiders", runs(&[("i", 15), ("w", 17)]), Due(15)),
        ("the internal clients", runs(&[("w", 15), ("i", 17)]), Due(15)),
        ("the web frontend", runs(&[("m", 15), ("w", 17)]), Due(15)),
        ("the mail frontend", runs(&[("w", 15), ("m", 17)]), Due(15)),
        ("a frontend is weighed within its scheme", ring("wwwiiiiimmmm"), Due(8)),
        ("a client with a quarter stands out", ring("wwwAwwwA"), Due(3)),
        ("one with less does not", ring("wwwAwwwAw"), Due(0)),
        ("a client is weighed within its frontend", ring("mmmmmmmwwwAwwwA"), Due(10)),
        ("and spared if another frontend holds more", ring("AAAmmmm"), Due(3)),
        ("proven flows do not count", ring("######wmm"), Due(7)),
        ("a spent flow goes before any other", ring("AA_A"), Due(2)),
        ("a proven one never goes", ring("####"), Nothing),
        ("there may be no places", ring(""), Nothing),
    ];
    for (why, ring, expected) in cases {
        assert_eq!(ring.search(&Hand::default(), 'w'), expected, "{why}");
    }
}

#[test]
fn clients_with_one_flow_each_give_way_in_turn() {
    let (ring, hand) = (ring("ww#ww"), Hand::default());
    assert_eq!([(); 5].map(|()| ring.search(&hand, 'w')), [0, 1, 3, 4, 0].map(Due));
    // A hand may be shared with a longer ring.
    hand.move_to(13);
    assert_eq!(ring.search(&hand, 'w'), Due(3));
}

#[test]
fn a_copy_of_a_hand_finds_what_the_hand_would_and_leaves_it_where_it_is() {
    let (ring, hand) = (ring("wwww"), Hand::default());
    hand.move_to(2);
    assert_eq!([ring.search(&hand.copy(), 'w'), ring.search(&hand, 'w')], [Due(2); 2]);
}

#[test]
fn of_the_next_few_a_finished_exchange_gives_way_and_else_the_longest_idle() {
    use Phase::{Exchange, OneWay};
    let cases = [
        ([(OneWay, 5), (OneWay, 9), (OneWay, 7), (OneWay, 0)], 1),
        ([(OneWay, 5), (OneWay, 7), (OneWay, 9), (Exchange, 99)], 2),
        ([(OneWay, 99), (Exchange, 0), (OneWay, 99), (OneWay, 0)], 1),
        ([(Exchange, 5), (OneWay, 99), (Exchange, 9), (OneWay, 0)], 2),
    ];
    for (flows, expected) in cases {
        let ring = Ring { places: flows.map(|(phase, ticks)| ('w', idle(phase, ticks))).into(), ..ring("") };
        assert_eq!(ring.search(&Hand::default(), 'w'), Due(expected), "{flows:?}");
    }
}

#[test]
fn where_the_hand_meets_none_of_the_blamed_only_one_who_is_no_more_to_blame_gets_a_place() {
    let ring = runs(&[("i", 32), ("m", 32), ("w", 192)]);
    for (letter, first) in [('w', Nothing), ('m', LastResort(32)), ('i', LastResort(32))] {
        let hand = Hand::default();
        assert_eq!(ring.search(&hand, letter), first, "{letter}");
        assert_eq!(hand.position(), 64, "the hand does not look at those places again");
        assert_eq!(ring.search(&hand, letter), Due(64), "{letter}");
    }
}

#[test]
fn a_census_serves_for_a_sixteenth_of_the_ring_and_only_within_its_tick() {
    let (ring, hand) = (runs(&[("w", 128)]), Hand::default());
    assert_eq!(Vec::from_iter((0..20).filter(|_| ring.takes_census(&hand, NOW))), [0, 9, 18]);
    assert_eq!([1, 1, 2].map(|later| ring.takes_census(&hand, Tick(NOW.0 + later))), [true, false, true]);
}

#[test]
fn a_census_is_dropped_once_only_others_than_the_blamed_are_found() {
    for (letter, is_dropped) in [("w", false), ("#", false), ("m", true)] {
        let (hand, later) = (Hand::default(), runs(&[(letter, 128)]));
        assert!(runs(&[("w", 128)]).takes_census(&hand, NOW));
        assert_eq!([(); 2].map(|()| later.takes_census(&hand, NOW)), [false, is_dropped], "{letter}");
    }
}

#[test]
fn a_reserve_is_for_clients_that_hold_little_and_the_last_for_frontends_that_do() {
    // Who has the ordinary places and the reserve, who asks, and whether it may have the first reserve and the last.
    let cases = [
        ([("A", 3), ("m", 29)], [("A", 0), ("_", 32)], 'A', [true, true]),
        ([("A", 4), ("m", 28)], [("A", 0), ("_", 32)], 'A', [false, false]),
        ([("A", 0), ("m", 32)], [("A", 10), ("_", 22)], 'A', [true, true]),
        ([("A", 0), ("m", 32)], [("A", 11), ("_", 21)], 'A', [false, false]),
        ([("w", 15), ("m", 17)], [("w", 31), ("_", 1)], 'A', [true, true]),
        ([("w", 16), ("m", 16)], [("w", 0), ("_", 32)], 'A', [true, false]),
        ([("w", 16), ("A", 16)], [("w", 0), ("_", 32)], 'm', [true, true]),
        ([("w", 16), ("A", 16)], [("w", 0), ("_", 32)], 'i', [true, true]),
    ];
    for (ordinary, reserve, letter, expected) in cases {
        let may_have = |is_last| newcomer(letter).may_have(&runs(&reserve), is_last, &runs(&ordinary));
        assert_eq!([false, true].map(may_have), expected, "{letter} with {ordinary:?} and {reserve:?}");
    }
}
