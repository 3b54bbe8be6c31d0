//! Random ways to put one packet on a wire.

use std::net::IpAddr;

use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6Header};
use fastrand::Rng;

use crate::traffic::wire::octets;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION: u8 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mac {
    Own,
    Broadcast,
    Multicast,
    /// A bridge forwards none of these.
    LinkLocal,
    Other,
}

#[derive(Clone, Debug)]
pub struct Framing {
    pub mac: Mac,
    /// Each tag's type and control field, outermost first.
    pub tags: Vec<[u16; 2]>,
    /// IPv6 extension headers, or for IPv4 a word of options for each of the first ten.
    pub headers: Vec<u8>,
    /// How many of the headers every fragment repeats.
    repeated: usize,
    /// Where the rest is cut, in units of eight bytes.
    pub cuts: Vec<usize>,
    pub is_reversed: bool,
    /// Link padding that reads like the header of a harmless datagram.
    is_padded: bool,
    /// An IPv6 packet gives its length as zero, as a jumbogram does.
    pub is_jumbo: bool,
}

impl Framing {
    pub fn random(rng: &mut Rng) -> Self {
        let mut sometimes = |most: usize| if rng.u8(..5) < 2 { rng.usize(1..=most) } else { 0 };
        let (tags, short, long, cuts) = (sometimes(4), sometimes(9), sometimes(40) * sometimes(1), sometimes(3));
        let tag = |rng: &mut Rng| {
            let id = if rng.u8(..12) == 0 { 7 } else { 0 };
            [if rng.bool() { 0x8100 } else { 0x88a8 }, rng.u16(..8) << 13 | id]
        };
        let header = |rng: &mut Rng, at| match rng.u8(..24) {
            0..6 if at == 0 => HOP_BY_HOP,
            0..3 => ROUTING,
            6 => FRAGMENT,
            7 => AUTHENTICATION,
            _ => DESTINATION,
        };
        let headers: Vec<u8> = (0..short + long).map(|at| header(rng, at)).collect();
        let repeated = rng.usize(usize::from(headers.first() == Some(&HOP_BY_HOP))..=headers.len());
        let mut cuts: Vec<_> = (0..cuts).map(|_| rng.usize(1..headers.len() - repeated + 6)).collect();
        cuts.sort_unstable();
        cuts.dedup();
        Self {
            mac: [Mac::Own, Mac::Own, Mac::Own, Mac::Broadcast, Mac::Multicast, Mac::LinkLocal, Mac::Other]
                [rng.usize(..7)],
            tags: (0..tags).map(|_| tag(rng)).collect(),
            is_jumbo: headers.first() == Some(&HOP_BY_HOP) && cuts.is_empty() && rng.bool(),
            headers,
            repeated,
            cuts,
            is_reversed: rng.bool(),
            is_padded: rng.bool(),
        }
    }

    /// Whether an IPv6 packet's first fragment ends within the first `len` bytes after its extension headers, or before.
    pub fn cuts_headers(&self, len: usize) -> bool {
        self.cuts.first().is_some_and(|first| first * 8 < (self.headers.len() - self.repeated) * 8 + len)
    }

    /// `macs` are the receiver's and the sender's. `segment` starts with its transport header, and has 64 bytes or more.
    pub fn frames(&self, macs: [[u8; 6]; 2], ends: [IpAddr; 2], protocol: u8, id: u16, segment: &[u8]) -> Vec<Vec<u8>> {
        let to = match self.mac {
            Mac::Own => macs[0],
            Mac::Broadcast => [0xff; 6],
            Mac::Multicast if ends[1].is_ipv4() => [1, 0, 0x5e, 0, 0, 1],
            Mac::Multicast => [0x33, 0x33, 0, 0, 0, 1],
            Mac::LinkLocal => [1, 0x80, 0xc2, 0, 0, 0x0e],
            Mac::Other => [2, 0, 0, 0, 0, 9],
        };
        let types = self.tags.concat().into_iter().chain([if ends[1].is_ipv4() { 0x0800 } else { 0x86dd }]);
        let link: Vec<u8> = [to, macs[1]].concat().into_iter().chain(types.flat_map(u16::to_be_bytes)).collect();
        let padding = if self.is_padded { [17, 0, 1, 4, 0, 0, 0, 0, 0, 9, 0, 9].repeat(2) } else { Vec::new() };
        let packets = if ends[1].is_ipv4() { Self::ipv4 } else { Self::ipv6 }(self, ends, protocol, id, segment);
        let mut frames: Vec<_> = packets.iter().map(|packet| [&link[..], packet, &padding].concat()).collect();
        if self.is_reversed {
            frames.reverse();
        }
        frames
    }

    /// Each piece's offset in units of eight bytes, whether more follow, and its bytes.
    fn pieces<'a>(&self, data: &'a [u8]) -> Vec<(u16, bool, &'a [u8])> {
        let cuts = self.cuts.iter().map(|cut| cut * 8).filter(|&cut| cut < data.len());
        let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([data.len()]).collect();
        bounds.windows(2).map(|it| (it[0] as u16 / 8, it[1] < data.len(), &data[it[0]..it[1]])).collect()
    }

    fn ipv4(&self, ends: [IpAddr; 2], protocol: u8, id: u16, segment: &[u8]) -> Vec<Vec<u8>> {
        let [from, to] = ends.map(|end| octets(end).try_into().unwrap());
        let packet = |(offset, more, data): (u16, bool, &[u8])| {
            let mut header = Ipv4Header::new(0, 64, IpNumber(protocol), from, to).unwrap();
            header.options = vec![1; 4 * self.headers.len().min(10)][..].try_into().unwrap();
            (header.identification, header.dont_fragment, header.more_fragments) = (id, false, more);
            header.fragment_offset = IpFragOffset::try_new(offset).unwrap();
            header.set_payload_len(data.len()).unwrap();
            header.header_checksum = header.calc_header_checksum();
            [&header.to_bytes(), data].concat()
        };
        self.pieces(segment).into_iter().map(packet).collect()
    }

    fn ipv6(&self, ends: [IpAddr; 2], protocol: u8, id: u16, segment: &[u8]) -> Vec<Vec<u8>> {
        /// The number of the first header, and the bytes of all.
        fn chain(headers: &[u8], last: u8) -> (u8, Vec<u8>) {
            headers.iter().rfold((last, Vec::new()), |(next, rest), &kind| {
                let body = if matches!(kind, HOP_BY_HOP | DESTINATION) { [1, 4, 0, 0, 0, 0] } else { [0; 6] };
                (kind, [&[next, 0][..], &body, &rest].concat())
            })
        }
        let [source, destination] = ends.map(|end| octets(end).try_into().unwrap());
        let (inner, data) = chain(&self.headers[self.repeated..], protocol);
        let data = [&data, segment].concat();
        let packet = |(offset, more, data): (u16, bool, &[u8])| {
            let place = (offset << 3 | u16::from(more)).to_be_bytes();
            let fragment = [&[inner, 0][..], &place, &u32::from(id).to_be_bytes()].concat();
            let (next, fragment) = if self.cuts.is_empty() { (inner, Vec::new()) } else { (FRAGMENT, fragment) };
            let (first, repeated) = chain(&self.headers[..self.repeated], next);
            let payload = [&repeated[..], &fragment, data].concat();
            let (next_header, payload_length) = (IpNumber(first), if self.is_jumbo { 0 } else { payload.len() as u16 });
            let header =
                Ipv6Header { source, destination, next_header, payload_length, hop_limit: 64, ..Default::default() };
            [&header.to_bytes()[..], &payload].concat()
        };
        self.pieces(&data).into_iter().map(packet).collect()
    }
}
