//! A reply to a shared SNAT address goes to the gateway whose port it has.

use super::*;
use crate::FleetSpec;

const SHARED: At = at([192, 168, 50, 100], 0);

#[test]
fn a_reply_with_no_flow_is_passed_to_its_ports_owner_on_the_link_that_it_came_by() {
    in_both_families(|g| {
        g.configure(|host| host.interface(LAN).snat_addresses = ips(&[SHARED]));
        let mut fleet = FleetSpec { share: Some(1), ..FleetSpec::default() };
        fleet.owners[0] = [B, NODE].map(|owner| g.family.ip(*owner.ip())).into();
        g.builder.set_fleet(Some(fleet));

        // The first share begins at the first unprivileged port, and the last ends with the range.
        let [theirs, nobodys] = [1024, u16::MAX].map(|number| port(SHARED, number));
        let reply = tcp(DATA_CENTRE, theirs, ACK);
        let effect = g.send(&reply);
        assert_eq!((effect.forwarded(), effect.exit()), (reply.ttl(63), Exit::Wire(LAN, mac(NODE))));
        for stray in [syn(DATA_CENTRE, theirs), tcp(DATA_CENTRE, nobodys, ACK), tcp(CLIENT, theirs, ACK)] {
            g.send(&stray).dropped(DropReason::NoFlow);
        }
    });
}
