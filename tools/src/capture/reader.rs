//! Telling a capture's form by its content, and handing out its packets one at a time.

use std::io::{BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use super::input::{ByteOrder, Input};
use super::pcap::Pcap;
use super::pcapng::{SECTION_HEADER, Section};
use super::{CaptureError, MAX_PACKET_BYTES, Resolution, link, within};

const BUFFER_BYTES: usize = 1 << 16;

/// One captured packet.
#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// Since the Unix epoch. A packet with no timestamp has that of the one before it.
    pub time_ns: u64,
    /// An Ethernet frame with no VLAN tag; empty if the packet ends within its link header.
    pub frame: &'a [u8],
    /// How many zeros at the end of `frame` stand for bytes that the capture left out.
    pub padding: usize,
}

enum Form {
    Pcap(Pcap),
    Pcapng(Section),
}

/// Reads pcap or pcapng, gzipped or not, in memory that does not grow with the file.
pub struct Reader {
    input: Input,
    form: Form,
    data: Vec<u8>,
    frame: Vec<u8>,
    time_ns: u64,
    cut_off: bool,
}

impl Reader {
    /// Reads the file header.
    pub fn new(source: impl Read + 'static) -> Result<Self, CaptureError> {
        let stream = Box::new(BufReader::with_capacity(BUFFER_BYTES, source));
        let mut input = Input { stream, order: ByteOrder::Little, buffer: Vec::new() };
        let mut magic = read_magic(&mut input.stream)?;
        if let [0x1f, 0x8b, ..] = magic {
            let inflated = MultiGzDecoder::new(Cursor::new(magic).chain(input.stream));
            input.stream = Box::new(BufReader::with_capacity(BUFFER_BYTES, inflated));
            magic = read_magic(&mut input.stream)?;
        }
        let form = match magic {
            [0x28, 0xb5, 0x2f, 0xfd] => return Err(CaptureError::Compressed("zstd")),
            [0xfd, b'7', b'z', b'X'] => return Err(CaptureError::Compressed("xz")),
            [b'B', b'Z', b'h', _] => return Err(CaptureError::Compressed("bzip2")),
            [0x04, 0x22, 0x4d, 0x18] => return Err(CaptureError::Compressed("lz4")),
            _ if magic == SECTION_HEADER.to_le_bytes() => Form::Pcapng(Section::open(&mut input)?),
            _ => Form::Pcap(Pcap::open(magic, &mut input)?),
        };
        Ok(Self { input, form, data: Vec::new(), frame: Vec::new(), time_ns: 0, cut_off: false })
    }

    /// The coarsest unit that is sure to keep every timestamp.
    pub fn resolution(&self) -> Resolution {
        match &self.form {
            Form::Pcap(pcap) => pcap.resolution,
            Form::Pcapng(_) => Resolution::Nanoseconds,
        }
    }

    /// The next whole packet.
    pub fn next_packet(&mut self) -> Result<Option<Packet<'_>>, CaptureError> {
        let record = match &mut self.form {
            Form::Pcap(pcap) => pcap.next(&mut self.input, &mut self.data),
            Form::Pcapng(section) => section.next(&mut self.input, &mut self.data),
        };
        self.cut_off |= matches!(record, Err(CaptureError::CutOff));
        if self.cut_off {
            return Ok(None);
        }
        let Some(record) = record? else { return Ok(None) };
        let original_length = within("a packet's original length", record.original_length, MAX_PACKET_BYTES)?;
        link::to_ethernet(record.link_type, &self.data, &mut self.frame)?;
        let padding = if self.frame.is_empty() { 0 } else { original_length.saturating_sub(self.data.len()) };
        self.frame.resize(self.frame.len() + padding, 0);
        self.time_ns = record.time_ns.unwrap_or(self.time_ns);
        Ok(Some(Packet { time_ns: self.time_ns, frame: &self.frame, padding }))
    }

    /// Whether the file ended in the middle of a record, which was left out.
    pub fn was_cut_off(&self) -> bool {
        self.cut_off
    }
}

fn read_magic(stream: &mut dyn BufRead) -> Result<[u8; 4], CaptureError> {
    let mut magic = Vec::new();
    stream.take(4).read_to_end(&mut magic)?;
    if magic.is_empty() { Err(CaptureError::Empty) } else { magic.try_into().or(Err(CaptureError::UnknownFormat)) }
}
