//! Random packets for property tests: valid ones, damaged ones, and noise.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

pub fn any_family() -> BoxedStrategy<Family> {
    select(&Family::BOTH[..]).boxed()
}

pub fn any_address() -> BoxedStrategy<At> {
    let port = prop_oneof![any::<u16>(), select(&[0, 0xffff][..])];
    (1..0xe000_0000u32, port).prop_map(|(ip, port)| At::new(ip.into(), port)).boxed()
}

pub fn any_extras() -> BoxedStrategy<Extras> {
    prop_oneof![8 => Just(Extras::None), 1 => Just(Extras::Harmless)].boxed()
}

/// A valid packet of any protocol that flows are kept for.
pub fn any_message() -> BoxedStrategy<Message> {
    let flags = prop_oneof![Just(ACK), any::<u8>()];
    let options = (0..11usize).prop_flat_map(|words| vec(prop_oneof![0..5u8, any::<u8>()], 4 * words));
    let kind = prop_oneof![
        3 => (flags, any::<[u32; 2]>(), options).prop_map(|(flags, [seq, ack], options)| Kind::Tcp { flags, seq, ack, options }),
        3 => Just(Kind::Udp),
        1 => any::<u32>().prop_map(|tag| Kind::Sctp { tag, chunk: Chunk::Data }),
        1 => select(vec![Kind::Ping, Kind::Pong]),
    ];
    let fields = (any_address(), any_address(), kind, vec(any::<u8>(), 0..40), any::<[u8; 2]>(), any_extras());
    fields
        .prop_map(|(from, to, kind, data, [ttl, tos], extras)| {
            let (from, to) = ends(&kind, from, to);
            Message { data, ttl, tos, extras, ..message(from, to, kind) }
        })
        .boxed()
}

/// The addresses, without the port that an echo does not have.
pub fn ends(kind: &Kind, from: At, to: At) -> (At, At) {
    (if *kind == Kind::Pong { port(from, 0) } else { from }, if *kind == Kind::Ping { port(to, 0) } else { to })
}

/// Changes to a frame, most of them in its headers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Damage {
    bytes: Vec<(usize, u8)>,
    /// Bytes to add, or to cut off.
    growth: isize,
}

impl Damage {
    pub fn apply(&self, mut frame: Vec<u8>) -> Vec<u8> {
        for &(at, value) in &self.bytes {
            let len = frame.len();
            frame[at % len] = value;
        }
        frame.resize(frame.len().saturating_add_signed(self.growth), 0xa5);
        frame
    }
}

/// Bytes that mean something as a length, a version, a protocol or an option.
fn telling_byte() -> BoxedStrategy<u8> {
    let telling = [0, 1, 2, 3, 4, 6, 8, 17, 20, 0x20, 43, 44, 58, 60, 0x44, 0x45, 0x46, 0x4f, 0x60, 131, 132, 0xff];
    prop_oneof![any::<u8>(), select(telling.to_vec())].boxed()
}

pub fn any_damage() -> BoxedStrategy<Damage> {
    let at = prop_oneof![12..26usize, 12..130usize];
    (vec((at, telling_byte()), 0..4), prop_oneof![4 => Just(0), 1 => -70..20isize])
        .prop_map(|(bytes, growth)| Damage { bytes, growth })
        .boxed()
}

/// A damaged packet, or arbitrary bytes that may begin like one.
pub fn any_frame() -> BoxedStrategy<Vec<u8>> {
    let sound = || (any_family(), any_message()).prop_map(|(family, message)| message.frame(family));
    prop_oneof![
        4 => (sound(), any_damage()).prop_map(|(frame, damage)| damage.apply(frame)),
        1 => (sound(), 0..60usize, vec(telling_byte(), 0..120))
            .prop_map(|(frame, kept, noise)| frame.into_iter().take(kept).chain(noise).collect()),
    ]
    .boxed()
}
