//! Reading pcapng (draft-ietf-opsawg-pcapng).

use super::input::{ByteOrder, Input};
use super::{CaptureError, MAX_BLOCK_BYTES, MAX_INTERFACES, MAX_PACKET_BYTES, Record, within};

/// The same in either byte order.
pub(super) const SECTION_HEADER: u32 = 0x0a0d_0d0a;
pub(super) const INTERFACE_DESCRIPTION: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
pub(super) const ENHANCED_PACKET: u32 = 6;
pub(super) const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

pub(super) const END_OF_OPTIONS: u16 = 0;
pub(super) const IF_TSRESOL: u16 = 9;
const IF_TSOFFSET: u16 = 14;

/// A block's type, and its length at either end.
pub(super) const BLOCK_FRAME_BYTES: usize = 12;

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

/// A block's length, and how much of its body is still unread.
struct Block {
    length: usize,
    left: usize,
}

impl Block {
    fn new(length: usize) -> Result<Self, CaptureError> {
        within("a block's length", length, MAX_BLOCK_BYTES)?;
        let left = length.checked_sub(BLOCK_FRAME_BYTES).filter(|left| left % 4 == 0);
        Ok(Self { length, left: left.ok_or(CaptureError::Damaged("a block has an impossible length"))? })
    }

    /// Accounts for `bytes` that the caller goes on to read.
    fn claim(&mut self, bytes: usize) -> Result<(), CaptureError> {
        self.left = self.left.checked_sub(bytes).ok_or(CaptureError::Damaged("a block is shorter than its content"))?;
        Ok(())
    }

    fn finish(self, input: &mut Input) -> Result<(), CaptureError> {
        input.skip(self.left)?;
        if input.length()? == self.length { Ok(()) } else { Err(CaptureError::Damaged("a block's two lengths differ")) }
    }
}

impl Section {
    /// Reads the section header that follows its block type.
    pub fn open(input: &mut Input) -> Result<Self, CaptureError> {
        let length = input.array()?;
        input.order = ByteOrder::of(input.array()?, BYTE_ORDER_MAGIC)
            .ok_or(CaptureError::Damaged("a section header has no byte-order mark"))?;
        let mut block = Block::new(input.order.u32(length) as usize)?;
        block.claim(6)?;
        if input.u16()? != 1 {
            return Err(CaptureError::Damaged("a section's major version is not 1"));
        }
        block.finish(input)?;
        Ok(Self { interfaces: Vec::new() })
    }

    pub fn next(&mut self, input: &mut Input, data: &mut Vec<u8>) -> Result<Option<Record>, CaptureError> {
        while !input.at_end()? {
            let kind = input.u32()?;
            if kind == SECTION_HEADER {
                *self = Self::open(input)?;
                continue;
            }
            let mut block = Block::new(input.length()?)?;
            let record = match kind {
                INTERFACE_DESCRIPTION => self.add_interface(input, &mut block).map(|()| None)?,
                ENHANCED_PACKET | OBSOLETE_PACKET => Some(self.packet(kind, input, &mut block, data)?),
                SIMPLE_PACKET => Some(self.simple_packet(input, &mut block, data)?),
                _ => None,
            };
            block.finish(input)?;
            if record.is_some() {
                return Ok(record);
            }
        }
        Ok(None)
    }

    fn add_interface(&mut self, input: &mut Input, block: &mut Block) -> Result<(), CaptureError> {
        within("a section's number of interfaces", self.interfaces.len() + 1, MAX_INTERFACES)?;
        block.claim(8)?;
        let (link_type, _reserved, snap_length) = (input.u16()?, input.u16()?, input.length()?);
        let mut interface = Interface { link_type, snap_length, resolution: 6, offset_seconds: 0 };
        while block.left > 0 {
            block.claim(4)?;
            let (code, length) = (input.u16()?, usize::from(input.u16()?));
            block.claim(length.next_multiple_of(4))?;
            match (code, length) {
                (END_OF_OPTIONS, 0) => break,
                (IF_TSRESOL, 1) => interface.resolution = input.array::<4>()?[0],
                (IF_TSOFFSET, 8) => interface.offset_seconds = input.i64()?,
                _ => input.skip(length.next_multiple_of(4))?,
            }
        }
        self.interfaces.push(interface);
        Ok(())
    }

    fn interface(&self, id: u32) -> Result<&Interface, CaptureError> {
        self.interfaces
            .get(id as usize)
            .ok_or(CaptureError::Damaged("a packet names an interface that is not described"))
    }

    fn packet(
        &self,
        kind: u32,
        input: &mut Input,
        block: &mut Block,
        data: &mut Vec<u8>,
    ) -> Result<Record, CaptureError> {
        block.claim(20)?;
        let id = if kind == OBSOLETE_PACKET {
            let (id, _drops) = (input.u16()?, input.u16()?);
            id.into()
        } else {
            input.u32()?
        };
        let interface = self.interface(id)?;
        let ticks = u64::from(input.u32()?) << 32 | u64::from(input.u32()?);
        let captured_length = within("a packet's captured length", input.length()?, MAX_PACKET_BYTES)?;
        let original_length = input.length()?;
        block.claim(captured_length)?;
        input.fill(data, captured_length)?;
        Ok(Record { link_type: interface.link_type, time_ns: Some(interface.nanoseconds(ticks)), original_length })
    }

    fn simple_packet(&self, input: &mut Input, block: &mut Block, data: &mut Vec<u8>) -> Result<Record, CaptureError> {
        let interface = self.interface(0)?;
        block.claim(4)?;
        let original_length = within("a packet's original length", input.length()?, MAX_PACKET_BYTES)?;
        let snap_length = if interface.snap_length == 0 { usize::MAX } else { interface.snap_length };
        let captured_length = original_length.min(snap_length).min(block.left);
        block.claim(captured_length)?;
        input.fill(data, captured_length)?;
        Ok(Record { link_type: interface.link_type, time_ns: None, original_length })
    }
}
