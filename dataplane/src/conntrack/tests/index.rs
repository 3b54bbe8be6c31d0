//! The index by itself, with hashes that are chosen to share buckets and tags.

use super::*;
use crate::conntrack::index::Index;
use crate::cpu::Cpu;
use crate::layout::{BUCKET_SLOTS, HASH_TAKEN, MAX_PROBES};

const BUCKETS: u32 = 32;
const SLOTS: u32 = BUCKET_SLOTS as u32;

fn buckets() -> Vec<Line> {
    (0..BUCKETS).map(|_| Line::default()).collect()
}

/// Key number `n` of a bucket. Of any 64 in a row, no two look alike in a control word.
fn key(home: u32, n: u32) -> (u64, Slot) {
    let hash = u64::from(home) << 59 | HASH_TAKEN | u64::from(n % 64) << 25 | u64::from(n);
    (hash, Slot::new(hash, n, Direction::Forward, 0))
}

fn put(index: Index<'_>, (hash, slot): (u64, Slot)) -> bool {
    index.insert(hash, slot, index.vacancy(hash)).is_some()
}

fn remove(index: Index<'_>, (hash, slot): (u64, Slot)) {
    index.remove(hash, slot);
}

fn has(index: Index<'_>, (hash, slot): (u64, Slot)) -> bool {
    index.find_tag(hash) == Some(slot)
}

fn is_blank(buckets: &[Line]) -> bool {
    buckets.as_flattened().iter().all(|word| load(word) == 0)
}

#[test]
fn one_glance_at_its_home_finds_a_key_or_shows_that_it_is_new() {
    let buckets = buckets();
    let index = Index { buckets: &buckets };
    for (hash, slot) in (0..SLOTS).map(|n| key(3, n)) {
        assert!(!index.may_have_tag(hash) && !index.guess(3, hash).has_tag_of(hash));
        assert!(index.insert_alone(hash, slot));
        assert!(index.may_have_tag(hash) && index.vacancy(hash).is_none());
        assert_eq!((index.home(hash), index.guess(3, hash)), (3, slot));
    }
    let (hash, slot) = key(3, SLOTS);
    assert!(!index.may_have_tag(hash) && !index.insert_alone(hash, slot), "the bucket is full");
}

#[test]
fn keys_that_look_alike_in_the_control_word_are_told_apart_by_their_tags() {
    let buckets = buckets();
    let (index, [first, second, absent]) = (Index { buckets: &buckets }, [0, 64, 128].map(|n| key(3, n)));
    assert!(put(index, first) && put(index, second));
    assert!(has(index, first) && has(index, second) && !index.has_tag(absent.0));
    remove(index, second);
    assert!(has(index, first) && !index.has_tag(second.0));
}

#[test]
fn a_key_that_went_past_its_home_is_found_after_that_has_emptied() {
    for home in [3, BUCKETS - 1] {
        let buckets = buckets();
        let (index, last) = (Index { buckets: &buckets }, key(home, SLOTS));
        assert!((0..=SLOTS).all(|n| put(index, key(home, n))));
        (0..SLOTS).for_each(|n| remove(index, key(home, n)));
        assert!(has(index, last) && index.vacancy(last.0).is_none());
        remove(index, last);
        assert!(is_blank(&buckets));
    }
}

#[test]
fn a_key_whose_whole_path_is_full_is_refused_and_leaves_no_trace() {
    let buckets = buckets();
    let (index, room) = (Index { buckets: &buckets }, SLOTS * MAX_PROBES as u32);
    let keys = || (0..room).map(|n| key(BUCKETS - 4, n));
    assert!(keys().all(|key| put(index, key)) && !put(index, key(BUCKETS - 4, room)));
    assert!(keys().all(|key| has(index, key)));
    keys().for_each(|key| remove(index, key));
    assert!(is_blank(&buckets));
}

#[test]
fn a_count_of_overflows_that_reached_its_limit_is_never_lowered() {
    let buckets = buckets();
    let (index, last) = (Index { buckets: &buckets }, key(3, SLOTS));
    assert!((0..=SLOTS).all(|n| put(index, key(3, n))));
    // As if hundreds more had gone past, of which the count has lost track.
    let control = &buckets[3][BUCKET_SLOTS];
    store(control, load(control) | crate::layout::BUCKET_OVERFLOW);
    let before = load(control);
    assert!(put(index, key(3, SLOTS + 1)));
    remove(index, last);
    assert_eq!(load(control), before);
}

#[test]
fn a_receipt_holds_until_a_rival_comes() {
    let buckets = buckets();
    let (index, (hash, slot)) = (Index { buckets: &buckets }, key(3, 0));
    let vacancy = index.vacancy(hash);
    let first = index.insert(hash, slot, vacancy).unwrap();
    assert!(first.is_alone());
    let second = index.insert(hash, Slot::new(hash, 1, Direction::Forward, 0), vacancy).unwrap();
    assert_eq!((first.is_alone(), second.is_alone(), index.occupied()), (false, false, 2));
}

#[test]
fn four_homes_at_once_are_those_of_each() {
    let Some(quad) = Cpu::detect().quad() else { return };
    let buckets = buckets();
    let (index, hashes) = (Index { buckets: &buckets[..21] }, [0, 1 << 62, 1 << 63 | 77, u64::MAX]);
    assert_eq!(hashes.map(|hash| index.home(hash)), [0, 5, 10, 20]);
    assert_eq!(index.four_homes(quad.of(hashes)).words(), [0, 5, 10, 20]);
}

#[test]
fn the_words_of_a_key_make_that_key_again() {
    let key = HashKey::new([10, 20, 30, 40, 50, 60, 70, 80]);
    assert_eq!(HashKey::new(key.words()), key);
}

#[test]
fn every_bit_of_a_salt_changes_the_hash_of_an_address() {
    let hash = |salt| HashKey::fixed().hash_address(numbered(0).forward().src, salt);
    assert!((0..64).all(|bit| hash(1 << bit) != hash(0)));
}
