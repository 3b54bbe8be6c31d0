//! The counts of clients that share a line, and the memory that all of them take.

use std::sync::atomic::AtomicU32;

use super::*;
use crate::conntrack::clients::Clients;
use crate::spec::{ClientLimit, Limits};

const ONE_FLOW: ClientLimit = ClientLimit { flows: Some(1), new_flows_per_second: None };
const ONE_A_SECOND: ClientLimit = ClientLimit { flows: None, new_flows_per_second: Some(1) };

fn in_one_line(test: impl FnOnce(Clients<'_>)) {
    test(Clients { lines: &[Line::default()], charged: &<[AtomicU32; 8]>::default() });
}

/// Opens a flow in the record that has the client's number, and says whether it is counted.
fn open(clients: Clients<'_>, client: u32, limit: ClientLimit, now: Tick) -> bool {
    let charge = clients.admit(client.into(), limit, now).ok().expect("the client is within its limit");
    charge.map(|charge| clients.charge(client, charge)).is_some()
}

fn refused(clients: Clients<'_>, limit: ClientLimit, now: Tick) -> Vec<u32> {
    (1..=5).filter(|&client| clients.admit(client.into(), limit, now).is_err()).collect()
}

#[test]
fn a_client_that_finds_its_line_full_goes_uncounted_until_another_has_no_flows() {
    in_one_line(|clients| {
        assert_eq!([1, 2, 3, 4, 5].map(|client| open(clients, client, ONE_FLOW, NOW)), [true, true, true, true, false]);
        assert_eq!(refused(clients, ONE_FLOW, NOW), [1, 2, 3, 4]);
        clients.discharge(3);
        assert!(open(clients, 5, ONE_FLOW, NOW));
        assert_eq!(refused(clients, ONE_FLOW, NOW), [1, 2, 4, 5]);
    });
}

#[test]
fn of_clients_with_no_flows_the_one_that_has_been_quiet_longest_is_forgotten() {
    for quiet in 1..=4 {
        in_one_line(|clients| {
            for client in 1..=4 {
                open(clients, client, ONE_A_SECOND, Tick(NOW.0 - u32::from(client == quiet)));
                clients.discharge(client);
            }
            assert_eq!(refused(clients, ONE_A_SECOND, NOW), [1, 2, 3, 4]);
            open(clients, 5, ONE_A_SECOND, NOW);
            assert_eq!(refused(clients, ONE_A_SECOND, NOW), Vec::from_iter((1..=5).filter(|&client| client != quiet)));
        });
    }
}

#[test]
fn limits_take_two_entries_of_two_words_for_each_record_and_only_once() {
    let (table, limits) = (FlowTable::on_heap(64), Limits { internal: ONE_FLOW, ..Limits::default() });
    let taken = [Limits::default(), limits, limits].map(|limits| {
        let mut taken = 0;
        let Ok(()) = table.count_clients(&limits, |bytes| zeros(bytes).inspect(|_| taken = bytes));
        taken
    });
    assert_eq!(taken, [0, table.size().records * 2 * size_of::<[u64; 2]>(), 0]);
}
