//! Reading pcapng (draft-ietf-opsawg-pcapng).

use super::input::{ByteOrder, Fields, Input};
use super::{CaptureError, MAX_BLOCK_BYTES, MAX_INTERFACES, MAX_PACKET_BYTES, Record, within};

/// The same in either byte order.
pub(super) const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE_DESCRIPTION: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
pub(super) const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

const END_OF_OPTIONS: u64 = 0;
const IF_TSRESOL: u64 = 9;
const IF_TSOFFSET: u64 = 14;

/// The section being read.
pub(super) struct Section {
    interfaces: Vec<Interface>,
}

struct Interface {
    link_type: u16,
    /// Zero means no limit.
    snap_length: usize,
    /// A negative power of ten, or of two if the top bit is set.
    resolution: u8,
    offset_seconds: i64,
}

impl Interface {
    fn nanoseconds(&self, ticks: u64) -> u64 {
        let scaled = u128::from(ticks) * 1_000_000_000;
        let exponent = u32::from(self.resolution & 0x7f);
        let base: u128 = if self.resolution & 0x80 == 0 { 10 } else { 2 };
        let nanoseconds = base.checked_pow(exponent).map_or(0, |per_second| scaled / per_second);
        (nanoseconds as i128 + i128::from(self.offset_seconds) * 1_000_000_000).clamp(0, u64::MAX.into()) as u64
    }
}

/// The rest of the body of a block of `length` bytes, of which `read` have been read.
fn body(input: &mut Input, length: u32, read: usize) -> Result<Fields<'_>, CaptureError> {
    // The length is given again in the last four bytes.
    let left = within("a block's length", length, MAX_BLOCK_BYTES)?.checked_sub(read + 4).filter(|left| left % 4 == 0);
    let left = left.ok_or(CaptureError::Damaged("a block has an impossible length"))?;
    let mut rest = input.read(left + 4)?;
    let body = rest.take(left)?;
    if rest.u32()? == length { Ok(body) } else { Err(CaptureError::Damaged("a block's two lengths differ")) }
}

impl Section {
    /// Reads the section header that follows its block type.
    pub fn open(input: &mut Input) -> Result<Self, CaptureError> {
        let bytes = input.read(8)?.bytes;
        let order = ByteOrder::of(&bytes[4..], BYTE_ORDER_MAGIC)
            .ok_or(CaptureError::Damaged("a section header has no byte-order mark"))?;
        let length = Fields { bytes, order }.u32()?;
        input.order = order;
        match body(input, length, 12)?.integer(2)? {
            1 => Ok(Self { interfaces: Vec::new() }),
            _ => Err(CaptureError::Damaged("a section's major version is not 1")),
        }
    }

    pub fn next(&mut self, input: &mut Input, data: &mut Vec<u8>) -> Result<Option<Record>, CaptureError> {
        while !input.at_end()? {
            let kind = input.read(4)?.u32()?;
            if kind == SECTION_HEADER {
                *self = Self::open(input)?;
                continue;
            }
            let length = input.read(4)?.u32()?;
            let body = body(input, length, 8)?;
            match kind {
                INTERFACE_DESCRIPTION => self.add_interface(body)?,
                ENHANCED_PACKET | OBSOLETE_PACKET => return self.packet(kind, body, data).map(Some),
                SIMPLE_PACKET => return self.simple_packet(body, data).map(Some),
                _ => {}
            }
        }
        Ok(None)
    }

    fn add_interface(&mut self, mut body: Fields) -> Result<(), CaptureError> {
        within("a section's number of interfaces", self.interfaces.len() as u32 + 1, MAX_INTERFACES)?;
        let (link_type, snap_length) = (body.take(4)?.integer(2)? as u16, body.u32()? as usize);
        let mut interface = Interface { link_type, snap_length, resolution: 6, offset_seconds: 0 };
        while !body.bytes.is_empty() {
            let (code, length) = (body.integer(2)?, body.integer(2)? as usize);
            let mut value = body.take(length.next_multiple_of(4))?;
            match (code, length) {
                (END_OF_OPTIONS, 0) => break,
                (IF_TSRESOL, 1) => interface.resolution = value.bytes[0],
                (IF_TSOFFSET, 8) => interface.offset_seconds = value.integer(8)? as i64,
                _ => {}
            }
        }
        self.interfaces.push(interface);
        Ok(())
    }

    fn interface(&self, id: u64) -> Result<&Interface, CaptureError> {
        self.interfaces
            .get(id as usize)
            .ok_or(CaptureError::Damaged("a packet names an interface that is not described"))
    }

    fn packet(&self, kind: u32, mut body: Fields, data: &mut Vec<u8>) -> Result<Record, CaptureError> {
        // The obsolete block counts drops in the second half of the field.
        let interface = self.interface(body.take(4)?.integer(if kind == OBSOLETE_PACKET { 2 } else { 4 })?)?;
        let ticks = body.integer(4)? << 32 | body.integer(4)?;
        let captured_length = within("a packet's captured length", body.u32()?, MAX_PACKET_BYTES)?;
        let original_length = body.u32()?;
        body.take(captured_length)?.bytes.clone_into(data);
        Ok(Record { link_type: interface.link_type, time_ns: Some(interface.nanoseconds(ticks)), original_length })
    }

    fn simple_packet(&self, mut body: Fields, data: &mut Vec<u8>) -> Result<Record, CaptureError> {
        let (interface, original_length) = (self.interface(0)?, body.u32()?);
        let snap_length = if interface.snap_length == 0 { usize::MAX } else { interface.snap_length };
        body.bytes[..body.bytes.len().min(snap_length).min(original_length as usize)].clone_into(data);
        Ok(Record { link_type: interface.link_type, time_ns: None, original_length })
    }
}
