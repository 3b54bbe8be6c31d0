//! Writing Ethernet frames as pcap or pcapng.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption::{IfName, IfTsResol};
use pcap_file::pcapng::blocks::interface_description::{InterfaceDescriptionBlock, InterfaceTsResolution};
use pcap_file::pcapng::blocks::opt_common::CommonOption;

use super::Resolution;

/// The most that libpcap and Wireshark accept for Ethernet.
const SNAP_LENGTH: u32 = 262_144;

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
pub enum Writer<W: Write> {
    Pcap(PcapWriter<W>),
    Pcapng(PcapNgWriter<W>, InterfaceTsResolution),
}

impl<W: Write> Writer<W> {
    /// Writes the file header.
    pub fn new(sink: W, format: Format, resolution: Resolution) -> io::Result<Self> {
        let (ts_resolution, unit) = match resolution {
            Resolution::Microseconds => (PcapTsResolution::MicroSecond, InterfaceTsResolution::MICRO),
            Resolution::Nanoseconds => (PcapTsResolution::NanoSecond, InterfaceTsResolution::NANO),
        };
        if format == Format::Pcap {
            let header = PcapHeader { snaplen: SNAP_LENGTH, ts_resolution, ..PcapHeader::default() };
            return PcapWriter::with_header(sink, header).map(Self::Pcap).map_err(io::Error::other);
        }
        let mut file = PcapNgWriter::new(sink).map_err(io::Error::other)?;
        // libpcap refuses a file with no interface, even if it has no packet either.
        interface_id(&mut file, None, unit)?;
        Ok(Self::Pcapng(file, unit))
    }

    /// Writes one frame; `time_ns` counts from the Unix epoch.
    pub fn write(&mut self, time_ns: u64, frame: &[u8], annotation: Annotation) -> io::Result<()> {
        let original_len = annotation.original_length.unwrap_or(0).max(frame.len() as u32);
        let (timestamp, data) = (Duration::from_nanos(time_ns), frame[..frame.len().min(SNAP_LENGTH as usize)].into());
        match self {
            Self::Pcap(file) => {
                let packet = PcapPacket::new(timestamp.min(Duration::from_secs(u32::MAX.into())), original_len, data);
                file.write_packet(&packet.map_err(io::Error::other)?).map(drop).map_err(io::Error::other)
            }
            Self::Pcapng(file, unit) => {
                let interface_id = interface_id(file, annotation.interface, *unit)?;
                // An option has a 16-bit length, and nothing limits the name of a manifest's Service.
                let comment = annotation.comment.map(|text| &text[..text.floor_char_boundary(u16::MAX.into())]);
                let comment = comment.map(|text| EnhancedPacketOption::Common(CommonOption::Comment(text.into())));
                let flags = annotation.direction.map(|direction| EnhancedPacketOption::Flags(direction as u32));
                let options = comment.into_iter().chain(flags).collect();
                let block = EnhancedPacketBlock { interface_id, timestamp, original_len, data, options };
                file.write_pcapng_block(block).map(drop).map_err(io::Error::other)
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Pcap(file) => file.flush().map_err(io::Error::other),
            Self::Pcapng(file, _) => file.get_mut().flush(),
        }
    }
}

/// The id of the interface of this name, which is described first if it is new.
fn interface_id(
    file: &mut PcapNgWriter<impl Write>,
    name: Option<&str>,
    unit: InterfaceTsResolution,
) -> io::Result<u32> {
    let options = name.map(|name| IfName(name.into())).into_iter().chain([IfTsResol(unit)]).collect();
    let block = InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: SNAP_LENGTH, options };
    let id = file.interfaces().iter().take_while(|known| **known != block).count();
    if id == file.interfaces().len() {
        file.write_pcapng_block(block).map_err(io::Error::other)?;
    }
    Ok(id as u32)
}
