//! The checks that every packet of ours must pass. XDP runs before `rp_filter`, and every ACL rests on the source.

use super::{Decider, Note, Observer, Query};
use crate::acl::Client;
use crate::conntrack::Direction;
use crate::packet::label::Hook;
use crate::route::{Arrival, Key, Route};
use crate::verdict::DropReason;

impl<O: Observer> Decider<'_, '_, O> {
    /// Says who sent the packet. It is still to be seen whether that `is_on_path`.
    #[inline]
    pub(super) fn vet(&mut self, query: &Query<'_>, direction: Direction) -> Result<Client, DropReason> {
        let (packet, arrival) = (query.packet, query.arrival);
        match () {
            () if packet.malformed => return Err(DropReason::Malformed),
            () if packet.source_routed => return Err(DropReason::SourceRoute),
            () => {}
        }
        let may_be_tunnelled = self.context.tables.network.ipsec.is_in_use || arrival.hook == Hook::Decrypted;
        let is_decrypted = may_be_tunnelled && !arrival.is_after_routing() && self.is_decrypted(query)?;
        self.context.tables.sender(packet.src, arrival.link, is_decrypted, direction)
    }

    /// The same, for a packet whose route `back` is known.
    #[inline]
    pub(super) fn vet_by(
        &mut self,
        query: &Query<'_>,
        direction: Direction,
        back: &Route<'_>,
    ) -> Result<Client, DropReason> {
        let sender = self.vet(query, direction)?;
        self.is_on_path(&sender, back).then_some(()).ok_or(DropReason::Spoofed)?;
        self.observer.note(Note::Vetted(&sender));
        Ok(sender)
    }

    /// Whether the packet came out of the tunnel that its source lies behind. If there is one, no other way will do.
    #[inline(never)]
    fn is_decrypted(&self, query: &Query<'_>) -> Result<bool, DropReason> {
        let (tables, packet, arrival) = (self.context.tables, query.packet, query.arrival);
        if arrival.hook == Hook::Decrypted && tables.network.is_tunnel(arrival.link) {
            return Ok(true);
        }
        let portless = Key { src: packet.src, protocol: packet.protocol, ..Key::towards(packet.dst) };
        let key = query.tuple.map_or(portless, |tuple| Key::new(&tuple, arrival.link));
        match tables.network.ipsec.expects(&key, tables.link_index(arrival.link).unwrap_or(0))? {
            // The kernel would refuse it too. If its policy is only too new for us, the reply would leave in the clear.
            None if arrival.hook == Hook::Decrypted && !tables.network.ipsec.has_marked => Err(DropReason::HostPolicy),
            None => Ok(false),
            Some(_) if arrival.hook == Hook::Capture => Ok(true),
            Some(expected) if query.tunnel.is_some_and(|tunnel| expected.is_none_or(|it| it == tunnel)) => Ok(true),
            Some(_) => Err(DropReason::Spoofed),
        }
    }

    /// Whether the route `back` to the sender leaves by the link that it came in on, or an IPsec policy vouches for it.
    #[inline(always)]
    pub(super) fn is_on_path(&self, sender: &Client, back: &Route<'_>) -> bool {
        let (network, id) = (&self.context.tables.network, sender.link_or_unknown());
        sender.is_host()
            || network.link(id).is_some_and(|link| back.leads_back(id, link))
            || sender.is_decrypted && !network.is_tunnel(id)
    }

    /// The arrival that a shortcut is to remember. What was decrypted under no policy of ours counts as cleartext.
    #[inline]
    pub(super) fn vetted_arrival(&self, arrival: Arrival, sender: &Client) -> Arrival {
        if arrival.hook == Hook::Decrypted && !sender.is_decrypted {
            return self.context.tables.network.arrival(Hook::Ingress, arrival.link, arrival.out_link);
        }
        arrival
    }
}
