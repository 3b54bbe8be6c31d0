//! Finds out whether an ingress IP in one of the host's subnets is some neighbour's, by asking for its MAC.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use causeway_dataplane::spec::FrontendKind;

use super::Gateway;

/// The kernel gives up on a neighbour after three seconds.
const PATIENCE_SECONDS: u32 = 4;
const ASK_AGAIN_SECONDS: u32 = 10;

/// For how many seconds nobody has answered for each address. One that has been answered for stays its neighbour's,
/// so that a reboot or a failover there draws no resets from us.
#[derive(Default)]
pub(super) struct Vacancies(BTreeMap<IpAddr, Option<u32>>);

impl Gateway {
    /// Call it once a second, before the planner is told about the host.
    pub(super) fn look_for_vacancies(&mut self) {
        let frontends = self.builder.services().flat_map(|service| &service.ports).flat_map(|port| &port.frontends);
        let ingress = frontends.filter(|it| it.kind == FrontendKind::IngressIp).map(|it| it.address.ip());
        let addresses: BTreeSet<IpAddr> = ingress.filter(|&address| self.facts.is_in_subnet(address)).collect();
        let answered: BTreeSet<IpAddr> = self.network.spec.neighbours.iter().map(|known| known.address).collect();
        let Vacancies(silences) = &mut self.vacancies;
        silences.retain(|address, _| addresses.contains(address));
        for address in addresses {
            let silence = silences.entry(address).or_insert(Some(0));
            if let Some(seconds) = silence.take().filter(|_| !answered.contains(&address)) {
                let links = self.builder.tables().links_towards(address).filter(|_| seconds % ASK_AGAIN_SECONDS == 0);
                let is_asked = links.map(|link| self.kernel.resolve(link, address)).all(|asked| asked.is_ok());
                *silence = Some(seconds + u32::from(is_asked));
            }
        }
        let vacant = silences.iter().filter(|(_, silence)| **silence > Some(PATIENCE_SECONDS));
        self.facts.vacant = vacant.map(|(&address, _)| address).collect();
    }
}
