//! The numbers of links and hops, which last while others come and go, and do not run out.

use std::ops::Range;

use super::*;

/// The ids that pods' links get, on a host that has just those.
fn ids_of(pods: Range<u32>, ids: &mut LinkIds) -> Vec<LinkId> {
    let template = Host::default().link(PODS).clone();
    let links = pods.clone().map(|n| LinkSpec { index: 100 + n, name: format!("veth{n}"), ..template.clone() });
    let spec = NetworkSpec { links: links.collect(), ..NetworkSpec::default() };
    let network = Network::new(&spec, &PolicySpec::default(), &Wiring::default(), ids);
    pods.map(|n| network.link_id(100 + n)).collect()
}

#[test]
fn a_link_that_comes_back_has_its_old_id_which_no_other_took_meanwhile() {
    let mut ids = LinkIds::default();
    let before = ids_of(0..100, &mut ids);
    assert!(ids_of(100..200, &mut ids).iter().all(|id| !before.contains(id)));
    assert_eq!(ids_of(0..100, &mut ids), before);
}

#[test]
fn links_long_gone_give_up_their_ids_and_those_that_stay_keep_theirs() {
    let (mut ids, mut last) = (LinkIds::default(), None);
    for first in (0..LinkId::COUNT as u32).step_by(500) {
        let now = ids_of(first..first + 501, &mut ids);
        assert!(!now.contains(&LinkId::UNKNOWN) && last.is_none_or(|id| id == now[0]), "from veth{first} on");
        last = now.last().copied();
    }
}

#[test]
fn hops_are_numbered_afresh_only_once_most_belong_to_neighbours_that_are_gone() {
    let [Router { mut network, .. }, _] = routers(&[]);
    for (generation, is_cluttered) in [(0, false), (1, false), (2, true)] {
        let neighbour = |n: u32| neighbours(LAN, nth(DATA_CENTRE, generation * 5000 + n))[0];
        network.set_neighbours(&Vec::from_iter((0..5000).map(neighbour)));
        assert_eq!(network.is_cluttered(), is_cluttered, "generation {generation}");
    }
}

#[test]
fn hops_are_numbered_afresh_when_their_ids_run_out_however_many_neighbours_there_are() {
    let [Router { mut network, .. }, _] = routers(&[]);
    for (generation, is_cluttered) in [(0, false), (1, true)] {
        let neighbour = |n: u32| neighbours(LAN, nth(DATA_CENTRE, generation * 33_000 + n))[0];
        network.set_neighbours(&Vec::from_iter((0..33_000).map(neighbour)));
        assert_eq!(network.is_cluttered(), is_cluttered, "generation {generation}");
    }
}
