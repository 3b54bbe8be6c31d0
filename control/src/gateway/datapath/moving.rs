//! Moving in and out with connections open: takes them over from the kernel's NAT, and hands them back to it.

use causeway_dataplane::spec::{Protocol, Timeouts};
use causeway_dataplane::{Connection, Flags, FlowTable, Lifetimes, Phase, PortableFlow, Remains, take_over};
use causeway_runtime::{Bystanders, worker};

use super::Datapath;
use crate::kernel::{Conntrack, Kernel, KernelError, Legacy};

/// What a start has yet to learn from the kernel's conntrack.
#[derive(Default)]
pub(super) struct Moving {
    /// No programs were there before, so the kernel carries the connections of each Service until it is listed.
    pub is_first: bool,
    /// The programs' map of the connections that are not ours, if it is new and knows of none yet.
    pub empty_bystanders: Option<Bystanders>,
    pub others: OthersNat,
}

/// The rules by which the kernel goes on translating new connections that would otherwise be ours.
#[derive(Clone, Copy, Default)]
pub(in crate::gateway) struct OthersNat {
    /// They serve the host's own processes.
    pub kube_proxy: bool,
    /// They may masquerade ahead of an egress rule.
    pub any: bool,
}

impl Datapath {
    /// Whether Services that are about to be steered may have connections in the kernel.
    pub(super) fn is_moving_in(&self) -> bool {
        self.moving.is_first && Conntrack::has_entries()
    }

    /// Call it once the programs take the tables' traffic, and before new flows are admitted.
    pub(super) fn move_in(&mut self) {
        let Moving { is_first, others, .. } = self.moving;
        // At each sync kube-proxy deletes the UDP entries that lead to no endpoint, and an adopted flow of the host's has one.
        let stays = |it: &Connection| others.kube_proxy && it.protocol == Protocol::Udp && self.is_hosts(it);
        if is_first || self.moving.empty_bystanders.is_some() {
            self.take_over(|connection| is_first && !stays(connection));
        }
        self.moving.empty_bystanders.take().into_iter().for_each(Bystanders::keep);
    }

    /// Adopts what the kernel has translated since the start, when the rules for that go. Call it while our questions'
    /// table still keeps the kernel's NAT running.
    pub fn set_others_nat(&mut self, now: OthersNat) {
        let before = std::mem::replace(&mut self.moving.others, now);
        if before.kube_proxy && !now.kube_proxy || before.any && !now.any {
            self.take_over(|it| self.is_hosts(it) || it.frontend == it.backend);
        }
    }

    fn is_hosts(&self, connection: &Connection) -> bool {
        self.tables().is_local(connection.client.ip())
    }

    fn take_over(&self, is_wanted: impl Fn(&Connection) -> bool) {
        match if Conntrack::has_entries() { self.take_over_connections(is_wanted) } else { Ok(0) } {
            Ok(0) => {}
            Ok(count) => tracing::info!("took over {count} connections from the kernel's NAT"),
            Err(error) => tracing::warn!("{error}; connections that the kernel's NAT has carried may break"),
        }
    }

    fn take_over_connections(&self, is_wanted: impl Fn(&Connection) -> bool) -> Result<usize, KernelError> {
        let (conntrack, tables, table, now) = (Conntrack::open()?, self.tables(), self.flows.table(), worker::now());
        let (mut taken, mut failure) = (0, Ok(()));
        for connection in conntrack.connections()? {
            let Connection { protocol, client, frontend, translated_client, backend, .. } = connection;
            let is_own = tables.is_local(translated_client.ip());
            if let Some(remains) = is_wanted(&connection).then(|| take_over(tables, table, &connection, now)).flatten()
            {
                (taken, failure) = (taken + 1, failure.and(conntrack.release(&connection, remains)));
            // After an earlier run, what is forwarded as it is may be an egress rule's flow that has ended.
            } else if self.moving.empty_bystanders.is_some()
                && (self.moving.is_first || is_own || connection.is_translated())
                && table.find(protocol, client, frontend, now).is_none()
            {
                table.note_bystander(protocol, translated_client, backend, Some(is_own), now);
                table.note_bystander(protocol, frontend, client, None, now);
            }
        }
        failure.map(|()| taken)
    }

    /// Call it when the host gets its first NAT rules, which would take the open flows that cross netfilter for new ones.
    pub fn keep_from_kernels_nat(&self) {
        let open = open_flows(self.flows.table(), self.tables().lifetimes(), |flow| flow.flags.has(Flags::VIA_KERNEL));
        tell_conntrack(&open, |conntrack, it| conntrack.release(it, Remains::Untranslated(it.frontend)));
    }
}

/// Has the kernel's NAT carry the open flows from now on. They go on if any table of the host's has a NAT rule.
pub(in crate::gateway) fn move_out(table: &FlowTable, timeouts: &Timeouts, kernel: &Kernel) {
    let open = open_flows(table, &Lifetimes::new(timeouts), |flow| !flow.is_direct());
    if !open.is_empty() && kernel.survey_firewall(false).is_ok_and(|it| !it.has_nat()) && !Legacy::has_nat() {
        tracing::warn!("{} open flows end here, since the host has no NAT rule that would carry them on", open.len());
    }
    tell_conntrack(&open, Conntrack::hand_back);
}

fn open_flows(table: &FlowTable, lifetimes: &Lifetimes, is_wanted: impl Fn(&PortableFlow) -> bool) -> Vec<Connection> {
    let mut open = Vec::new();
    table.visit(0..usize::MAX, worker::now(), lifetimes, |flow| {
        let is_open = !matches!(flow.phase, Phase::Closed | Phase::ClientReset | Phase::BackendReset | Phase::Opening);
        open.extend(
            (is_open && !flow.flags.has(Flags::REPLICA) && flow.protocol.has_ports() && is_wanted(flow))
                .then(|| Connection::of(flow)),
        );
        false
    });
    open
}

fn tell_conntrack(open: &[Connection], tell: impl Fn(&Conntrack, &Connection) -> Result<(), KernelError>) {
    let tell_all = |conntrack: Conntrack| {
        let mut failures = open.iter().filter_map(|connection| tell(&conntrack, connection).err());
        failures.next().map_or(Ok(()), |first| Err((first, 1 + failures.count())))
    };
    if !open.is_empty()
        && let Err((error, count)) = Conntrack::open().map_err(|error| (error, open.len())).and_then(tell_all)
    {
        tracing::warn!("{error}; {count} of {} open flows may end here", open.len());
    }
}
