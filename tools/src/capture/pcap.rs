//! Reading classic pcap (draft-ietf-opsawg-pcap).

use super::input::{ByteOrder, Input};
use super::{CaptureError, MAX_PACKET_BYTES, Record, Resolution, link, within};

pub(super) const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
pub(super) const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
/// A variant that some routers still write, with eight more bytes in each record's header.
const MAGIC_MODIFIED: u32 = 0xa1b2_cd34;

/// What the file header says.
pub(super) struct Pcap {
    pub resolution: Resolution,
    link_type: u16,
    extra_header_bytes: usize,
}

impl Pcap {
    /// Reads the header that follows `magic`.
    pub fn open(magic: [u8; 4], input: &mut Input) -> Result<Self, CaptureError> {
        let variants = [
            (MAGIC_MICROSECONDS, Resolution::Microseconds, 0),
            (MAGIC_NANOSECONDS, Resolution::Nanoseconds, 0),
            (MAGIC_MODIFIED, Resolution::Microseconds, 8),
        ];
        let (order, resolution, extra_header_bytes) = variants
            .into_iter()
            .find_map(|(number, resolution, extra)| Some((ByteOrder::of(&magic, number)?, resolution, extra)))
            .ok_or(CaptureError::UnknownFormat)?;
        input.order = order;
        let mut header = input.read(20)?;
        // The version, two unused fields and the snap length, which real files' records exceed.
        header.take(16)?;
        // The upper half describes a frame check sequence, which is past the IP length and so ignored.
        let link_type = header.u32()? as u16;
        link::check(link_type)?;
        Ok(Self { resolution, link_type, extra_header_bytes })
    }

    pub fn next(&self, input: &mut Input, data: &mut Vec<u8>) -> Result<Option<Record>, CaptureError> {
        if input.at_end()? {
            return Ok(None);
        }
        let mut header = input.read(16 + self.extra_header_bytes)?;
        let (seconds, fraction) = (header.integer(4)?, header.integer(4)?);
        let captured_length = within("a packet's captured length", header.u32()?, MAX_PACKET_BYTES)?;
        let original_length = header.u32()?;
        input.read(captured_length)?.bytes.clone_into(data);
        let nanoseconds = if self.resolution == Resolution::Microseconds { fraction * 1000 } else { fraction };
        let time_ns = Some(seconds * 1_000_000_000 + nanoseconds);
        Ok(Some(Record { link_type: self.link_type, time_ns, original_length }))
    }
}
