//! What happens to open flows when their Service changes.

use std::io::ErrorKind;

use causeway_lab::{Client, Conversation, Endpoint, SILENCE, Server, Service, eventually, plan};

use super::gateway::Case;
use crate::cluster::{port, service};

against_both!(
    tcp_stays_with_its_backend_even_once_the_service_is_deleted,
    udp_stays_while_its_backend_serves_and_then_moves,
    udp_moves_when_its_backends_port_changes,
    one_way_udp_moves_although_its_packets_keep_it_fresh,
    a_refused_udp_flow_reaches_the_first_backend_to_appear,
);

fn tcp_stays_with_its_backend_even_once_the_service_is_deleted(case: &Case) {
    let web = service();
    case.apply(&[&web]);
    let mut open = web.cluster_ip().ports(80).map(|frontend| Client::tcp(&case.net.lan).open(frontend));
    let first = open.each_mut().map(Conversation::ask);
    case.apply(&[&web.clone().backends([plan::B])]);
    assert_eq!(open.each_mut().map(Conversation::ask), first);
    case.delete(&web.objects());
    assert_eq!(open.each_mut().map(Conversation::ask), first);
}

/// A flow to backend "a" in each family. Two exchanges make each a stream, which outlasts a single question.
pub fn open_udp_streams(case: &Case, service: &Service) -> [Conversation; 2] {
    case.apply(&[service]);
    service.cluster_ip().ports(80).map(|frontend| {
        let mut flow = Client::udp(&case.net.lan).open(frontend);
        assert_eq!([flow.ask().server, flow.ask().server], ["a"; 2]);
        flow
    })
}

#[track_caller]
fn await_move(flows: [Conversation; 2], server: &str) {
    for mut flow in flows {
        flow.set_patience(SILENCE);
        eventually("the flow has moved", || flow.try_ask().is_ok_and(|answer| answer.server == server));
    }
}

fn udp_stays_while_its_backend_serves_and_then_moves(case: &Case) {
    let dns = service();
    let mut open = open_udp_streams(case, &dns);
    let first = open.each_mut().map(Conversation::ask);
    case.apply(&[&dns.clone().backends([Endpoint::from(plan::A).terminating(), plan::B.into()])]);
    assert_eq!(open.each_mut().map(Conversation::ask), first);
    case.apply(&[&dns.backends([Endpoint::from(plan::A).unready(), plan::B.into()])]);
    await_move(open, "b");
}

fn udp_moves_when_its_backends_port_changes(case: &Case) {
    let (dns, new_port) = (service(), port());
    let _server = Server::start(&case.net.pods, "moved", &plan::A.ports(new_port));
    let open = open_udp_streams(case, &dns);
    case.apply(&[&dns.port(80, new_port)]);
    await_move(open, "moved");
}

fn one_way_udp_moves_although_its_packets_keep_it_fresh(case: &Case) {
    let sink_port = port();
    let syslog = service().port(80, sink_port);
    case.apply(&[&syslog]);
    let open = syslog.cluster_ip().ports(80).map(|frontend| Client::udp(&case.net.lan).open(frontend));
    let sockets = open.map(|flow| match flow {
        Conversation::Udp(socket) => socket,
        Conversation::Tcp(_) => unreachable!(),
    });
    for backend in [plan::A, plan::B] {
        let sinks =
            backend.ports(sink_port).map(|sink| case.net.pods.enter(|| std::net::UdpSocket::bind(sink)).unwrap());
        case.apply(&[&syslog.clone().backends([backend])]);
        for (socket, sink) in sockets.iter().zip(&sinks) {
            sink.set_nonblocking(true).unwrap();
            eventually("the stream reaches the present backend", || {
                // The previous sink has closed, so the socket may hold an error from it.
                let _ = socket.send(b"line");
                sink.recv(&mut [0; 16]).is_ok()
            });
        }
    }
}

fn a_refused_udp_flow_reaches_the_first_backend_to_appear(case: &Case) {
    let dns = service();
    case.apply(&[&dns.clone().backends([Endpoint::from(plan::A).unready()])]);
    let mut open = dns.cluster_ip().ports(80).map(|frontend| Client::udp(&case.net.lan).open(frontend));
    for flow in &mut open {
        assert_eq!(flow.try_ask().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    case.apply(&[&dns]);
    assert_eq!(open.map(|mut flow| flow.ask().server), ["a"; 2]);
}
