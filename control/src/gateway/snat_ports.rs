//! Keeps the host's sockets off `snat.ports`, and off the ports that flows still have from an earlier range.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use causeway_runtime::worker;

use super::Gateway;
use crate::kernel::KernelError;

/// Each search reads the whole flow table.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(10);

/// The ports outside `snat.ports` that flows are using.
#[derive(Default)]
pub(super) struct LeftoverPorts {
    ports: BTreeSet<u16>,
    search_at: Option<Instant>,
}

impl LeftoverPorts {
    /// All of a range that is being left count, until its flows have been searched.
    pub fn add(&mut self, ports: impl IntoIterator<Item = u16>) {
        self.ports.extend(ports);
        self.search_at = Some(Instant::now());
    }
}

impl Gateway {
    pub(super) fn reserve_ports(&self, range: RangeInclusive<u16>) -> Result<(), KernelError> {
        self.kernel.reserve_ports(range, &self.leftover_ports.ports, self.state.path())
    }

    /// Says whether a search was due. The tables that the workers have must hold today's range.
    pub(super) fn find_leftover_ports(&mut self) -> bool {
        let now = Instant::now();
        if self.leftover_ports.search_at.is_none_or(|at| now < at) {
            return false;
        }
        let mut ports = BTreeSet::new();
        self.flows.table().visit(0..usize::MAX, worker::now(), self.builder.tables(), |flow| {
            let port = flow.translated_client.port();
            let is_leftover = flow.translated_client.ip() != flow.client.ip() || port != flow.client.port();
            ports.extend((is_leftover && !self.config.snat.ports.contains(&port)).then_some(port));
            false
        });
        self.leftover_ports = LeftoverPorts { search_at: (!ports.is_empty()).then_some(now + BETWEEN_SEARCHES), ports };
        true
    }
}
