//! Finds out whether an ingress IP in one of the host's subnets is some neighbour's, by asking for its MAC.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use causeway_dataplane::TablesBuilder;
use causeway_dataplane::spec::FrontendKind;

use crate::kernel::{HostNetwork, Kernel};
use crate::plan::HostFacts;

/// The kernel gives up on a neighbour after three seconds.
const PATIENCE_SECONDS: u32 = 4;
const ASK_AGAIN_SECONDS: u32 = 10;

/// For how many seconds nobody has answered for each address. One that has been answered for stays its neighbour's,
/// so that a reboot or a failover there draws no resets from us.
#[derive(Default)]
pub(super) struct Vacancies(BTreeMap<IpAddr, Option<u32>>);

impl Vacancies {
    /// Gives the addresses for which nobody has answered. Call it once a second.
    pub fn follow(
        &mut self,
        kernel: &Kernel,
        network: &HostNetwork,
        facts: &HostFacts,
        builder: &TablesBuilder,
    ) -> BTreeSet<IpAddr> {
        let frontends = builder.services().flat_map(|service| service.frontends()).map(|(_, frontend)| frontend);
        let ingress = frontends.filter(|it| it.kind == FrontendKind::IngressIp).map(|it| it.address.ip());
        let addresses: BTreeSet<IpAddr> = ingress.filter(|&address| facts.is_in_subnet(address)).collect();
        let answered: BTreeSet<IpAddr> = network.spec.neighbours.iter().map(|known| known.address).collect();
        let Self(silences) = self;
        silences.retain(|address, _| addresses.contains(address));
        for address in addresses {
            let silence = silences.entry(address).or_insert(Some(0));
            if let Some(seconds) = silence.take().filter(|_| !answered.contains(&address)) {
                let links = builder.tables().links_towards(address).filter(|_| seconds % ASK_AGAIN_SECONDS == 0);
                let is_asked = links.map(|link| kernel.resolve(link, address)).all(|asked| asked.is_ok());
                *silence = Some(seconds + u32::from(is_asked));
            }
        }
        let vacant = silences.iter().filter(|(_, silence)| **silence > Some(PATIENCE_SECONDS));
        vacant.map(|(&address, _)| address).collect()
    }
}
