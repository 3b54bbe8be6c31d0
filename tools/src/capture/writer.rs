//! Writing Ethernet frames as pcap or pcapng.

use std::io::{self, Write};
use std::path::Path;

use super::Resolution;
use super::link::LINKTYPE_ETHERNET;
use super::pcap::{MAGIC_MICROSECONDS, MAGIC_NANOSECONDS};
use super::pcapng::{
    BLOCK_FRAME_BYTES, BYTE_ORDER_MAGIC, END_OF_OPTIONS, ENHANCED_PACKET, IF_TSRESOL, INTERFACE_DESCRIPTION,
    SECTION_HEADER,
};

/// The most that libpcap and Wireshark accept for Ethernet.
const SNAP_LENGTH: u32 = 262_144;
const OPT_COMMENT: u16 = 1;
const IF_NAME: u16 = 2;
const EPB_FLAGS: u16 = 2;

/// A capture file's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Has no room for annotations.
    Pcap,
    Pcapng,
}

impl Format {
    /// Classic pcap if the name ends in `.pcap`, else pcapng.
    pub fn for_path(path: &Path) -> Self {
        if path.as_os_str().as_encoded_bytes().ends_with(b".pcap") { Self::Pcap } else { Self::Pcapng }
    }
}

/// Which way a frame crossed its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In = 1,
    Out = 2,
}

/// What is known of a frame besides its bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Annotation<'a> {
    pub interface: Option<&'a str>,
    pub direction: Option<Direction>,
    pub comment: Option<&'a str>,
    /// The frame's length before it was snapped.
    pub original_length: Option<u32>,
}

/// Writes a capture that is valid after each call.
pub struct Writer<W> {
    sink: W,
    format: Format,
    resolution: Resolution,
    /// By interface id.
    interfaces: Vec<Option<String>>,
    body: Vec<u8>,
}

impl<W: Write> Writer<W> {
    /// Writes the file header.
    pub fn new(sink: W, format: Format, resolution: Resolution) -> io::Result<Self> {
        let mut writer = Self { sink, format, resolution, interfaces: Vec::new(), body: Vec::new() };
        if format == Format::Pcap {
            let magic = if resolution == Resolution::Microseconds { MAGIC_MICROSECONDS } else { MAGIC_NANOSECONDS };
            writer.words(&[magic, halves(2, 4), 0, 0, SNAP_LENGTH, LINKTYPE_ETHERNET.into()]);
            writer.end_record()?;
        } else {
            // Version 1.0, and a section of unknown length.
            writer.words(&[BYTE_ORDER_MAGIC, halves(1, 0), u32::MAX, u32::MAX]);
            writer.end_block(SECTION_HEADER)?;
            // libpcap refuses a file with no interface, even if it has no packet either.
            writer.interface_id(None)?;
        }
        Ok(writer)
    }

    /// Writes one frame; `time_ns` counts from the Unix epoch.
    pub fn write(&mut self, time_ns: u64, frame: &[u8], annotation: Annotation) -> io::Result<()> {
        let length = annotation.original_length.unwrap_or(0).max(frame.len() as u32);
        let frame = &frame[..frame.len().min(SNAP_LENGTH as usize)];
        let (ticks, per_second) = match self.resolution {
            Resolution::Microseconds => (time_ns / 1000, 1_000_000),
            Resolution::Nanoseconds => (time_ns, 1_000_000_000),
        };
        if self.format == Format::Pcap {
            let seconds = u32::try_from(ticks / per_second).unwrap_or(u32::MAX);
            self.words(&[seconds, (ticks % per_second) as u32, frame.len() as u32, length]);
            self.body.extend_from_slice(frame);
            return self.end_record();
        }
        let id = self.interface_id(annotation.interface)?;
        self.words(&[id, (ticks >> 32) as u32, ticks as u32, frame.len() as u32, length]);
        self.padded(frame);
        if let Some(comment) = annotation.comment {
            self.text_option(OPT_COMMENT, comment);
        }
        if let Some(direction) = annotation.direction {
            self.option(EPB_FLAGS, &(direction as u32).to_le_bytes());
        }
        if annotation.comment.is_some() || annotation.direction.is_some() {
            self.option(END_OF_OPTIONS, &[]);
        }
        self.end_block(ENHANCED_PACKET)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }

    fn interface_id(&mut self, name: Option<&str>) -> io::Result<u32> {
        if let Some(id) = self.interfaces.iter().position(|known| known.as_deref() == name) {
            return Ok(id as u32);
        }
        self.words(&[halves(LINKTYPE_ETHERNET, 0), SNAP_LENGTH]);
        if let Some(name) = name {
            self.text_option(IF_NAME, name);
        }
        self.option(IF_TSRESOL, &[if self.resolution == Resolution::Microseconds { 6 } else { 9 }]);
        self.option(END_OF_OPTIONS, &[]);
        self.end_block(INTERFACE_DESCRIPTION)?;
        self.interfaces.push(name.map(str::to_owned));
        Ok(self.interfaces.len() as u32 - 1)
    }

    fn words(&mut self, words: &[u32]) {
        words.iter().for_each(|word| self.body.extend_from_slice(&word.to_le_bytes()));
    }

    fn padded(&mut self, bytes: &[u8]) {
        self.body.extend_from_slice(bytes);
        self.body.resize(self.body.len().next_multiple_of(4), 0);
    }

    fn option(&mut self, code: u16, value: &[u8]) {
        self.words(&[halves(code, value.len() as u16)]);
        self.padded(value);
    }

    fn text_option(&mut self, code: u16, text: &str) {
        self.option(code, &text.as_bytes()[..text.floor_char_boundary(u16::MAX.into())]);
    }

    fn end_record(&mut self) -> io::Result<()> {
        let written = self.sink.write_all(&self.body);
        self.body.clear();
        written
    }

    fn end_block(&mut self, kind: u32) -> io::Result<()> {
        let length = (self.body.len() + BLOCK_FRAME_BYTES) as u32;
        self.sink.write_all([kind.to_le_bytes(), length.to_le_bytes()].as_flattened())?;
        self.words(&[length]);
        self.end_record()
    }
}

/// Two 16-bit fields, as one little-endian word.
fn halves(first: u16, second: u16) -> u32 {
    u32::from(first) | u32::from(second) << 16
}
