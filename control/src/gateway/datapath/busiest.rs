//! Finds the clients with the most flows, in memory that does not grow with the number of clients.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use causeway_dataplane::{Flags, FlowTable, PortableFlow, Tables};
use ipnet::IpNet;

use super::frequent::{Frequent, TRACKED};
use super::streams::visit_in_steps;
use crate::api::{Call, ClientStats, Reply};

const RECENT: Duration = Duration::from_secs(10);

fn client_of(flow: &PortableFlow) -> Option<IpNet> {
    let address: IpAddr = flow.client.ip();
    let is_counted = !flow.phase.is_over() || flow.age < RECENT;
    let is_network = address.is_ipv6() && !flow.flags.has(Flags::CLIENT_INTERNAL);
    is_counted.then(|| if is_network { IpNet::new_assert(address, 64).trunc() } else { address.into() })
}

/// A first walk finds the candidates, and a second counts them exactly.
pub(super) fn send(count: usize, table: Arc<FlowTable>, tables: Arc<Tables>, call: Call) {
    tokio::task::spawn_local(async move {
        let mut candidates = Frequent::new();
        let nominate = |flow: &PortableFlow| client_of(flow).into_iter().for_each(|client| candidates.add(client));
        visit_in_steps(&table, &tables, &call, nominate).await;

        let name = |client: IpNet| tables.name_of(client.addr()).map(ToString::to_string);
        let none = |client| ClientStats { client, client_name: name(client), flows: 0, unproven: 0, recent: 0 };
        let mut clients = HashMap::from_iter(candidates.into_counts().map(|(client, _)| (client, none(client))));
        let tally = |flow: &PortableFlow| {
            if let Some(client) = client_of(flow).filter(|it| clients.len() < TRACKED || clients.contains_key(it)) {
                let stats = clients.entry(client).or_insert_with(|| none(client));
                stats.flows += u64::from(!flow.phase.is_over());
                stats.unproven += u64::from(flow.phase.is_unproven());
                stats.recent += u64::from(flow.age < RECENT);
            }
        };
        visit_in_steps(&table, &tables, &call, tally).await;

        let mut clients = Vec::from_iter(clients.into_values().filter(|it| it.flows + it.recent > 0));
        clients.sort_by_key(|it| (Reverse(it.flows.max(it.recent)), it.client));
        clients.truncate(count);
        call.answer(Reply::BusiestClients(clients));
    });
}
