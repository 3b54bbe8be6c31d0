//! What each destination's search for a SNAT port leaves for the next.

use crate::address::mix;
use crate::conntrack::cursors::Cursors;

#[test]
fn each_destination_keeps_its_own_place_among_the_ports() {
    let cursors = Cursors::new();
    let hand = |destination| &cursors.of_ports(mix(destination)).unwrap().hand;
    hand(1).move_to(10);
    hand(2).move_to(20);
    assert_eq!([1, 2, 3].map(|destination| hand(destination).position()), [10, 20, 0]);
}
