//! Which packets a connection believes, and where they take it.

use Direction::{Forward, Reply};
use Phase::*;

use super::*;
use crate::packet::Packet;

const KIB: u32 = 1024;
const FAR_OFF: u32 = 1 << 30;
const SEQUENCES: [u32; 2] = [CLIENT_SEQ, BACKEND_SEQ];
const TAGS: [u32; 2] = [BACKEND_TAG, CLIENT_TAG];

fn signal(message: &Message) -> Signal {
    let frame = message.frame(Family::V4);
    let (packet, ip) = (Packet::from_frame(&frame).unwrap(), &frame[ETHERNET..]);
    packet.tcp(ip).map(Signal::Tcp).or(packet.sctp(ip).map(Signal::Sctp)).unwrap_or(Signal::Datagram)
}

fn up(flags: u8) -> Message {
    tcp(CLIENT, A, flags)
}

fn down(flags: u8) -> Message {
    message(A, CLIENT, Kind::Tcp { flags, seq: BACKEND_SEQ, ack: CLIENT_SEQ, options: Vec::new() })
}

fn chunk_up(chunk: Chunk) -> Message {
    sctp(CLIENT, A, chunk, if chunk == Chunk::Init { 0 } else { BACKEND_TAG })
}

fn chunk_down(chunk: Chunk) -> Message {
    sctp(A, CLIENT, chunk, CLIENT_TAG)
}

fn connection(phase: Phase, flags: Flags) -> Progress {
    Progress { meta: Meta::new(false, Protocol::Tcp, phase, flags, NOW), sequences: SEQUENCES }
}

fn association(phase: Phase, flags: Flags, sequences: [u32; 2]) -> Progress {
    Progress { meta: Meta::new(false, Protocol::Sctp, phase, flags, NOW), sequences }
}

fn after(mut progress: Progress, messages: &[Message]) -> Progress {
    messages.iter().for_each(|it| progress.observe(if it.from == CLIENT { Forward } else { Reply }, signal(it)));
    progress
}

#[test]
fn a_first_packet_is_an_attempt_a_stray_that_is_picked_up_or_neither() {
    let cases = [
        (up(SYN), true, Some(Opening)),
        (udp(CLIENT, A), true, Some(OneWay)),
        (chunk_up(Chunk::Init), true, Some(Opening)),
        (chunk_up(Chunk::Data), false, Some(Opening)),
        (up(ACK), false, Some(MidStream)),
        (up(FIN | ACK), false, Some(Closed)),
        (up(FIN), false, None),
        (up(SYN | ACK), false, None),
        (up(RST), false, None),
    ];
    for (first, is_attempt, phase) in cases {
        let signal = signal(&first);
        assert_eq!((signal.is_attempt(), signal.start(false).map(|it| it.0)), (is_attempt, phase), "{first:?}");
    }
}

#[test]
fn a_reset_is_believed_from_64_kib_before_to_80_kib_after_its_senders_number() {
    let offsets = [(64 * KIB + 1).wrapping_neg(), (64 * KIB).wrapping_neg(), 80 * KIB, 80 * KIB + 1];
    for (reset, believed) in [(up(RST), ClientReset), (down(RST), BackendReset)] {
        let phase =
            |offset| after(connection(Established, Flags::REPLIED), &[reset.clone().seq_plus(offset)]).meta.phase();
        assert_eq!(offsets.map(phase), [Established, believed, believed, Established]);
    }
}

#[test]
fn a_genuine_acknowledgement_beyond_the_window_moves_the_other_sides_number() {
    let cases = [(0, 64 * KIB, 0), (0, 64 * KIB + 1, 64 * KIB + 1), (FAR_OFF, 64 * KIB + 1, 0)];
    for (seq, ack, moved) in cases {
        let later = after(connection(Established, Flags::REPLIED), &[down(ACK).seq_plus(seq).ack_plus(ack)]);
        assert_eq!(later.sequences, [CLIENT_SEQ + moved, BACKEND_SEQ]);
    }
}

#[test]
fn a_reset_is_undone_only_by_its_senders_own_segment_on_a_connection_that_was_open() {
    let cases = [
        (ClientReset, Flags::REPLIED, up(ACK), Established),
        (ClientReset, Flags::DIRECT, up(ACK), Established),
        (BackendReset, Flags::REPLIED, down(ACK), Established),
        (ClientReset, Flags::REPLIED, down(ACK), ClientReset),
        (ClientReset, Flags::REPLIED, up(ACK).seq_plus(FAR_OFF), ClientReset),
        // Or a forged SYN, reset and ACK would prove a flow.
        (ClientReset, Flags::NONE, up(ACK), ClientReset),
    ];
    for (phase, flags, segment, expected) in cases {
        assert_eq!(after(connection(phase, flags), &[segment]).meta.phase(), expected, "{phase} {flags:?}");
    }
}

#[test]
fn a_handshake_whose_answer_went_another_way_is_proven_by_the_backends_next_segment() {
    let opening = connection(Opening, Flags::NONE);
    assert_eq!(after(opening, &[up(ACK)]).meta.phase(), MidStream);
    assert_eq!(after(opening, &[up(ACK), down(ACK)]).meta.phase(), Established);
}

#[test]
fn only_a_bare_syn_starts_an_unanswered_connection_over() {
    for before in [Opening, MidStream].map(|phase| connection(phase, Flags::NONE)) {
        let anew = Progress { sequences: [CLIENT_SEQ + FAR_OFF, BACKEND_SEQ], ..connection(Opening, Flags::NONE) };
        assert_eq!([SYN, SYN | ACK].map(|flags| after(before, &[up(flags).seq_plus(FAR_OFF)])), [anew, before]);
    }
}

#[test]
fn an_answer_is_anothers_if_it_accepts_an_unknown_syn_on_a_flow_that_is_over() {
    let cases = [
        (Closed, down(SYN | ACK).ack_plus(FAR_OFF), true),
        (Established, down(SYN | ACK).ack_plus(FAR_OFF), false),
        (Closed, down(SYN | ACK), false),
        (Closed, down(SYN).ack_plus(FAR_OFF), false),
        (Closed, down(ACK).ack_plus(FAR_OFF), false),
    ];
    for (phase, reply, expected) in cases {
        assert_eq!(connection(phase, Flags::REPLIED).is_anothers_answer(signal(&reply)), expected, "{phase} {reply:?}");
    }
}

#[test]
fn a_connection_that_was_taken_over_learns_both_numbers_from_either_sides_first_segment() {
    let known = connection(Established, Flags::REPLIED);
    let taken = Progress { sequences: [0; 2], ..known };
    assert_eq!([up(ACK), down(ACK), up(RST)].map(|first| after(taken, &[first])), [known, known, taken]);
    assert!(taken.lacks_sequences() && !association(Established, Flags::REPLIED, [0; 2]).lacks_sequences());
}

#[test]
fn an_association_is_proven_by_its_handshake_or_under_direct_return_by_the_client_going_on() {
    let (init, accept, echo) = (chunk_up(Chunk::Init), chunk_down(Chunk::InitAck), chunk_up(Chunk::CookieEcho));
    let cases = [
        (Flags::NONE, vec![init.clone(), echo.clone()], Opening, [0, 0]),
        (Flags::NONE, vec![accept.clone(), init.clone()], Accepted, [0, CLIENT_TAG]),
        (Flags::NONE, vec![accept, echo.clone()], Established, TAGS),
        (Flags::DIRECT, vec![init], Opening, [0, 0]),
        (Flags::DIRECT, vec![echo], Established, [BACKEND_TAG, 0]),
    ];
    for (flags, chunks, phase, tags) in cases {
        assert_eq!(after(association(Opening, flags, [0; 2]), &chunks), association(phase, flags, tags), "{chunks:?}");
    }
}

#[test]
fn an_abort_needs_a_tag_that_has_been_seen() {
    for (phase, flags, tag, tags) in [
        (Established, Flags::DIRECT, BACKEND_TAG, [BACKEND_TAG, 0]),
        (Accepted, Flags::NONE, CLIENT_TAG, [0, CLIENT_TAG]),
    ] {
        let aborted = |tag| after(association(phase, flags, tags), &[sctp(CLIENT, A, Chunk::Abort, tag)]).meta.phase();
        assert_eq!([aborted(0), aborted(tag)], [phase, Closed]);
    }
}

#[test]
fn an_init_on_an_open_association_is_noted_until_that_shows_itself_alive() {
    let init = || chunk_up(Chunk::Init);
    let cases = [
        (Flags::NONE, vec![chunk_up(Chunk::Data)], false),
        (Flags::NONE, vec![init()], true),
        (Flags::NONE, vec![init(), chunk_up(Chunk::Data)], true),
        (Flags::NONE, vec![init(), chunk_down(Chunk::Data)], false),
        // No reply passes, so the client's word must do.
        (Flags::DIRECT, vec![init()], true),
        (Flags::DIRECT, vec![init(), chunk_up(Chunk::Data)], false),
    ];
    for (flags, chunks, is_noted) in cases {
        let expected = association(Established, flags | Flags::SYN_AGAIN.when(is_noted), TAGS);
        assert_eq!(after(association(Established, flags, TAGS), &chunks), expected, "{chunks:?}");
    }
}
