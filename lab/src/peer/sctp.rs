//! Just enough SCTP (RFC 9260) to open an association through a [`RawSocket`](crate::RawSocket), since many kernels
//! have no SCTP sockets.

pub const PROTOCOL: u8 = 132;
pub const INIT: u8 = 1;
pub const INIT_ACK: u8 = 2;

const CHECKSUM: std::ops::Range<usize> = 8..12;

/// A packet with one INIT or INIT ACK chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source_port: u16,
    pub destination_port: u16,
    pub chunk: u8,
}

impl Packet {
    pub fn to_bytes(self) -> Vec<u8> {
        let (caller_tag, answerer_tag) = (0x1111_1111u32, 0x2222_2222u32);
        let (verification_tag, own_tag) = if self.chunk == INIT { (0, caller_tag) } else { (caller_tag, answerer_tag) };
        let (window, one_stream_each_way, first_tsn) = (65_536u32, [0, 1, 0, 1], 1u32);
        let mut bytes = [
            &self.source_port.to_be_bytes()[..],
            &self.destination_port.to_be_bytes(),
            &verification_tag.to_be_bytes(),
            &[0; 4],
            &[self.chunk, 0, 0, 20],
            &own_tag.to_be_bytes(),
            &window.to_be_bytes(),
            &one_stream_each_way,
            &first_tsn.to_be_bytes(),
        ]
        .concat();
        let checksum = crc32c(&bytes);
        bytes[CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// `None` unless the bytes, checksum included, are just what [`to_bytes`](Self::to_bytes) would give.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let &[s0, s1, d0, d1, .., chunk] = bytes.first_chunk::<13>()?;
        let packet =
            Self { source_port: u16::from_be_bytes([s0, s1]), destination_port: u16::from_be_bytes([d0, d1]), chunk };
        (packet.to_bytes() == bytes).then_some(packet)
    }
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
