//! The generator's frames: made ahead, each with its flow's number and room for the time at which it is sent.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use crate::workload::ip_headers;

const LINE: usize = 64;
/// A number and a time, each beside its complement, so that a new time leaves the checksum as it is.
const MARKS: usize = 16;

/// A packet's source and destination.
pub type Ends = (SocketAddr, SocketAddr);

/// The lengths of frames, without the four bytes of their check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sizes {
    /// 64 bytes on the wire, or 82 in IPv6.
    Least,
    /// Seven of 64 bytes, four of 594 and one of 1,518.
    Imix,
}

impl Sizes {
    fn of(self, n: usize) -> usize {
        if self == Self::Imix { [60, 590, 60, 60, 590, 60, 1514, 60, 590, 60, 60, 590][n % 12] } else { 60 }
    }

    /// The whole cache lines that the longest takes.
    pub fn room(self, is_v6: bool) -> usize {
        (0..12).map(|n| self.of(n)).fold(headers_len(is_v6) + MARKS, usize::max).next_multiple_of(LINE)
    }
}

fn headers_len(is_v6: bool) -> usize {
    if is_v6 { 62 } else { 42 }
}

fn mark(value: u32) -> [u8; 8] {
    (u64::from(value) << 32 | u64::from(!value)).to_be_bytes()
}

/// Frames that are sent over and over.
#[derive(Default)]
pub struct Tape {
    lines: Vec<[u8; LINE]>,
    lens: Vec<u16>,
    /// The next frame, and its first line.
    next: (usize, usize),
    marks_at: usize,
}

impl Tape {
    pub fn new(sizes: Sizes, packets: impl Iterator<Item = (u32, Ends)>) -> Self {
        let (mut tape, mut payload, mut frame) = (Self::default(), [0; 1500], Vec::new());
        for (n, (flow, (source, destination))) in packets.enumerate() {
            tape.marks_at = headers_len(source.is_ipv6());
            payload[..8].copy_from_slice(&mark(flow));
            payload[8..MARKS].copy_from_slice(&mark(0));
            let headers = ip_headers(source.ip(), destination.ip()).udp(source.port(), destination.port());
            frame.clear();
            let payload = &payload[..sizes.of(n).saturating_sub(tape.marks_at).max(MARKS)];
            headers.write(&mut frame, payload).expect("a short payload");
            tape.lens.push(frame.len() as u16);
            frame.resize(frame.len().next_multiple_of(LINE), 0);
            tape.lines.extend_from_slice(frame.as_chunks().0);
        }
        tape
    }

    /// Writes the next frame, with this time if one is given, and returns its length.
    #[inline]
    pub fn play(&mut self, to: &mut [u8], nanos: Option<u32>) -> usize {
        let (frame, line) = self.next;
        let (len, mut end) = (usize::from(self.lens[frame]), line);
        for (to, from) in to.as_chunks_mut().0.iter_mut().zip(&self.lines[line..]).take(len.div_ceil(LINE)) {
            (*to, end) = (std::hint::black_box(*from), end + 1);
        }
        if let Some(nanos) = nanos {
            to[self.marks_at + 8..][..8].copy_from_slice(&mark(nanos));
        }
        self.next = if frame + 1 == self.lens.len() { (0, 0) } else { (frame + 1, end) };
        len
    }
}

/// A frame that has come back.
pub struct Arrived {
    pub flow: u32,
    pub sent_at_nanos: u32,
    pub ends: Ends,
}

impl Arrived {
    /// Gives `None` for what is not UDP, such as a host's own neighbour discovery, and an error for a wrong checksum.
    pub fn read(frame: &[u8]) -> Result<Option<Self>> {
        let packet = SlicedPacket::from_ethernet(frame)?;
        let Some(TransportSlice::Udp(udp)) = &packet.transport else { return Ok(None) };
        let (header, payload) = (udp.to_header(), udp.payload());
        let (source, destination, checksum) = match &packet.net {
            Some(NetSlice::Ipv4(ip)) => {
                let ip = ip.header().to_header();
                ensure!(ip.header_checksum == ip.calc_header_checksum(), "a wrong IP checksum in {frame:02x?}");
                (ip.source.into(), ip.destination.into(), header.calc_checksum_ipv4(&ip, payload)?)
            }
            Some(NetSlice::Ipv6(ip)) => {
                let ip = ip.header().to_header();
                (ip.source_addr().into(), ip.destination_addr().into(), header.calc_checksum_ipv6(&ip, payload)?)
            }
            _ => return Ok(None),
        };
        // VPP may write the one number that has two forms as zero.
        ensure!(header.checksum % 0xffff == checksum % 0xffff, "a wrong UDP checksum in {frame:02x?}");
        let number = |at: usize| payload.get(at..).and_then(<[u8]>::first_chunk).map(|it| u32::from_be_bytes(*it));
        let (flow, sent_at_nanos) = number(0).zip(number(8)).context("a frame has been cut short")?;
        let ends = (SocketAddr::new(source, header.source_port), SocketAddr::new(destination, header.destination_port));
        Ok(Some(Self { flow, sent_at_nanos, ends }))
    }
}
