//! A TFTP server answers from a port of its own choosing (RFC 1350 section 4).

use super::explaining::ask;
use super::*;

const SERVER: At = port(A, 6969);
const TRANSFER_PORT: u16 = 5555;

/// Serves TFTP on the port of the Service web, whose backend listens on another.
fn tftp(dialogue: impl Fn(&mut Gateway, Talk)) {
    in_both_families(|g| {
        g.backends(&[SERVER]);
        g.edit(|web| web.ports.iter_mut().for_each(|it| it.port = TFTP_PORT));
        let request = g.open(&udp(CLIENT, INGRESS_IP));
        dialogue(g, request);
    });
}

fn transfer(request: Talk) -> Talk {
    Talk { frontend: port(request.frontend, TRANSFER_PORT), backend: port(request.backend, TRANSFER_PORT), ..request }
}

#[test]
fn the_client_sees_the_servers_new_port_on_the_frontends_address() {
    tftp(|g, request| {
        g.wait(29);
        g.shake_hands(&transfer(request));
        g.carries(&transfer(request));
        g.edit(|web| web.access.closed = true);
        g.send(&transfer(request).up()).dropped(DropReason::ServiceClosed);
    });
}

#[test]
fn a_request_waits_half_a_minute_and_only_until_it_is_answered() {
    tftp(|g, request| {
        g.wait(31);
        g.send(&transfer(request).down()).passed();
    });
    tftp(|g, request| {
        g.relay(&request, &request.down());
        g.send(&transfer(request).down()).passed();
    });
}

#[test]
fn a_backend_on_port_69_serves_tftp_and_one_on_another_services_tftp_port_does_not() {
    tftp(|g, _| {
        g.serve(service(1, &[port(B, TFTP_PORT)]));
        g.serve(service(2, &[port(B, SERVER.port())]));
        let [request, other] = [(VPN, 1), (OFFICE, 2)].map(|(client, n)| g.open(&udp(client, nth(INGRESS_IP, n))));
        g.shake_hands(&transfer(request));
        g.send(&transfer(other).down()).passed();
    });
}

#[test]
fn no_transfer_is_opened_by_a_forged_answer_a_backend_that_has_left_or_a_question() {
    tftp(|g, request| {
        let answer = transfer(request).down();
        ask(g, Protocol::Udp, answer.from, answer.to, None);
        g.send_by(Way::In(LAN), &answer).dropped(DropReason::Spoofed);
        g.backends(&[port(B, SERVER.port())]);
        g.send(&answer).dropped(DropReason::FlowClash);
        assert_eq!(g.flows().len(), 1);
    });
}
