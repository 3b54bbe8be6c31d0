//! The connections that the kernel's NAT has carried so far become flows.

use super::*;
use crate::layout::MASQUERADE_MARK;
use crate::{Connection, Flags, Remains, take_over};

const MASQUERADED: At = port(OWN_WAN, 50_000);
const TRANSLATED: At = port(OWN_PODS, 50_000);

/// A connection that has been answered, by its client, frontend, translated client and backend.
fn connection(g: &Gateway, ends: [At; 4]) -> Connection {
    let [client, frontend, translated_client, backend] = ends.map(|end| g.family.socket(end));
    let protocol = Protocol::Tcp;
    Connection { protocol, client, frontend, translated_client, backend, is_replied: true, mark: 0, tags: [0; 2] }
}

fn take(g: &Gateway, connection: &Connection) -> Option<Remains> {
    g.flow_tables().map(|table| take_over(g.tables(), table, connection, g.now()))[0]
}

/// Requires that the connection is taken over and goes on, with the client's packets coming by `way`.
#[track_caller]
fn goes_on(g: &mut Gateway, way: Way, ends @ [client, frontend, source, backend]: [At; 4]) -> Remains {
    let remains = take(g, &connection(g, ends)).unwrap();
    g.carries(&Talk { protocol: Protocol::Tcp, way, client, frontend, source, backend });
    remains
}

#[test]
fn a_services_connection_goes_on_and_the_kernel_keeps_what_it_still_sees() {
    in_both_families(|g| {
        let (on_host, other) = (port(OWN_LAN, 6443), |client| port(client, 5000));
        let cases = [
            (Way::In(WAN), [CLIENT, INGRESS_IP, TRANSLATED, A], Remains::Nothing),
            (Way::In(LAN), [OFFICE, INGRESS_IP, OFFICE, A], Remains::Nothing),
            (Way::In(PODS), [POD, CLUSTER_IP, POD, A], Remains::BridgedReplies),
            (Way::In(PODS), [other(POD), CLUSTER_IP, other(OWN_PODS), A], Remains::Nothing),
            (Way::In(TUN), [VPN, CLUSTER_IP, VPN, on_host], Remains::Untranslated(g.family.socket(on_host))),
            (
                Way::Host(HOST_PORT),
                [OWN_LAN, CLUSTER_IP, OWN_PODS, A],
                Remains::Untranslated(g.family.socket(CLUSTER_IP)),
            ),
        ];
        for (way, ends, remains) in cases {
            assert_eq!(goes_on(g, way, ends), remains, "{ends:?}");
        }
    });
}

#[test]
fn a_masqueraded_connection_is_taken_only_where_an_egress_rule_would_have_made_it() {
    in_both_families(|g| {
        g.configure(|host| _ = host.masquerade());
        let others = [
            [OFFICE, REMOTE, MASQUERADED, REMOTE],
            [OWN_PODS, REMOTE, MASQUERADED, REMOTE],
            [POD, REMOTE, port(POD, 5000), REMOTE],
            [POD, port(REMOTE, 80), MASQUERADED, REMOTE],
            [CLIENT, EXTERNAL_IP, CLIENT, EXTERNAL_IP],
        ];
        for ends in others {
            assert_eq!(take(g, &connection(g, ends)), None, "{ends:?}");
        }
        let remains = goes_on(g, Way::Routed(PODS, WAN), [POD, REMOTE, MASQUERADED, REMOTE]);
        assert_eq!(remains, Remains::Untranslated(g.family.socket(REMOTE)));
    });
}

#[test]
fn a_flow_that_is_taken_over_knows_where_its_ends_are() {
    let (inside, routed) = (Flags::CLIENT_INTERNAL, Flags::VIA_KERNEL);
    let cases = [
        ([CLIENT, INGRESS_IP, TRANSLATED, A], Flags::REPLY_INTERNAL),
        ([VPN, CLUSTER_IP, MASQUERADED, REMOTE], inside | Flags::DECRYPTED),
        ([VPN, REMOTE, MASQUERADED, REMOTE], inside | routed | Flags::EGRESS),
        ([OWN_LAN, CLUSTER_IP, MASQUERADED, REMOTE], inside | routed | Flags::FROM_HOST),
    ];
    for (ends, flags) in cases {
        let g = &mut Gateway::new(Family::V4, 16);
        g.configure(|host| {
            host.masquerade();
            host.protect(VPN);
        });
        let connection = connection(g, ends);
        take(g, &connection).unwrap();
        assert_eq!((g.flows()[0].flags, Connection::of(&g.flows()[0])), (flags | Flags::REPLIED, connection));
    }
}

#[test]
fn a_connection_keeps_the_route_of_kube_proxys_mark_whether_or_not_conntrack_has_that() {
    for mark in [0, MASQUERADE_MARK] {
        in_both_families(|g| {
            g.configure(Host::route_by_mark);
            take(g, &Connection { mark, ..connection(g, [VPN, INGRESS_IP, port(OWN_LAN, 50_000), A]) }).unwrap();
            assert_eq!(g.send(&tcp(VPN, INGRESS_IP, ACK)).exit(), Exit::Wire(LAN, mac(NODE)));
        });
    }
}
