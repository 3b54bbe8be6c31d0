//! Brings the owners up, in the order that gets open flows moving soonest and leaves nothing behind on failure.
//!
//! The last run's programs stay attached. They carry what they can, and send the rest of our traffic to the host port,
//! where with no socket it is dropped. A start makes use of that:
//!
//! 1. `resume` indexes the stored flows, plans only the Services that could refuse one, and serves the host port. Those
//!    that need a worker move again. Then it loads the new programs, and plans all Services.
//! 2. `attach` compiles them, replaces the old programs, and gives each queue its socket. New flows are admitted, and
//!    every shortcut is renewed.

use std::sync::Arc;
use std::thread;

use causeway_runtime::state::StateDir;

use super::catalogue::{Catalogue, Stored};
use super::datapath::{self, Datapath, Resuming};
use super::error::{GatewayError, joined};
use super::fleet::Peers;
use super::host::Host;
use super::notices::Notices;
use super::roster::Roster;
use crate::config::Config;

pub(super) fn start(
    config: &Config,
    state: &Arc<StateDir>,
    host: &mut Host,
    notices: &Notices,
) -> Result<(Datapath, Catalogue, Roster, Peers), GatewayError> {
    let (mut datapath, mut catalogue, mut roster) = resume(config, state, host, notices)?;
    let peers = Peers::read(config, state, catalogue.data_dir(), &mut datapath, notices);
    let is_first = !host.has_inherited();
    if let Err(error) = attach(config, &mut datapath, host, &mut catalogue, &mut roster) {
        // What an earlier run attached stays, so that its flows wait for a start that works.
        if is_first {
            host.kernel().cleanup(state.path()).ok();
        }
        return Err(error);
    }
    tracing::info!(
        "forwarding with {} workers on {} interfaces; {} flows taken over",
        datapath.worker_count(),
        host.policy().interfaces.len(),
        datapath.flows_restored()
    );
    Ok((datapath, catalogue, roster, peers))
}

/// The first half of a start. It changes nothing in the kernel, unless an earlier run has left programs there.
///
/// Those programs still send our traffic to the host port, where it is dropped. So open flows move again as soon as
/// they are indexed, the few Services that may refuse them are planned, and the workers serve that port.
fn resume(
    config: &Config,
    state: &Arc<StateDir>,
    host: &mut Host,
    notices: &Notices,
) -> Result<(Datapath, Catalogue, Roster), GatewayError> {
    let (cores, facts) = (datapath::choose_cores(config, host.widest_nic()), host.facts().clone());
    host.find_last_run(cores.len() as u32)?;
    thread::scope(|scope| {
        let reading = scope.spawn(|| Stored::read(config, state, facts));
        let mut resuming = Resuming::start(scope, config, state, &cores, notices)?;
        let (mut stored, planner, services) = joined(reading.join());
        let roster = Roster::read(config, state, || stored.data_dir(), notices);
        resuming.set_roster(roster.names(), roster.blocked());
        resuming.set_services(services, !stored.has_services() && host.has_inherited());
        host.take_over_host_port(&planner, &mut resuming)?;
        resuming.await_flows()?;
        // Without the amendments, any Service may have come to refuse its open flows.
        if host.has_predecessor() && stored.has_amendments() {
            host.open_host_port(&mut resuming)?;
            tracing::debug!("open flows are moving");
        }
        let restoring = scope.spawn(|| stored.restore(config));
        let datapath = resuming.load_programs(config, state)?;
        Ok((datapath, Catalogue::start(config, joined(restoring.join()), notices), roster))
    })
}

/// The second half of a start. The last run's programs go on steering until the new ones have learned every frontend.
fn attach(
    config: &Config,
    datapath: &mut Datapath,
    host: &mut Host,
    catalogue: &mut Catalogue,
    roster: &mut Roster,
) -> Result<(), GatewayError> {
    host.prepare(&catalogue.planner().host().listened, datapath)?;
    catalogue.set_host(host.facts());
    let (mut services, _) = catalogue.take_changes();
    // Planned among all the others, a Service may lose what it had among the few.
    let unplanned = datapath.builder().services().filter(|service| catalogue.planner().spec(&service.name).is_none());
    services.extend(unplanned.map(|service| (service.name.clone(), None)));
    // The host's entries come first, in case the steering maps are full.
    host.compile(catalogue.planner(), datapath);
    let is_first = !host.has_inherited();
    let are_lost = !catalogue.is_restored() && host.has_inherited();
    if are_lost && host.has_predecessor() {
        datapath.inherit_frontends(host.host_port());
    }
    // The new programs take some fragments unseen, so the tables must know every frontend first.
    datapath.set_first_services(services, are_lost);
    datapath.set_connection_log(&config.connection_log);
    roster.set_config(config, datapath);
    roster.expire(datapath, || catalogue.data_dir());
    let _handover = host.replace_programs(datapath)?;
    datapath.admit_new_flows(is_first);
    host.reconcile(catalogue.planner(), datapath);
    catalogue.set_host(host.facts());
    // The last run's programs are on no link now, and this lets go of them.
    host.kernel().hooked_links().ok();
    Ok(())
}
