//! Reading a file record by record, and a record's integers in the file's byte order.

use std::io::BufRead;

use super::CaptureError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// The order in which `bytes` spell `magic`.
    pub fn of(bytes: &[u8], magic: u32) -> Option<Self> {
        [Self::Little, Self::Big].into_iter().find(|&order| Fields { bytes, order }.u32().ok() == Some(magic))
    }
}

pub(super) struct Input {
    pub stream: Box<dyn BufRead>,
    pub order: ByteOrder,
    pub buffer: Vec<u8>,
}

impl Input {
    pub fn at_end(&mut self) -> Result<bool, CaptureError> {
        Ok(self.stream.fill_buf()?.is_empty())
    }

    /// The next `length` bytes, or `CaptureError::CutOff` if the stream ends first.
    pub fn read(&mut self, length: usize) -> Result<Fields<'_>, CaptureError> {
        self.buffer.resize(length, 0);
        self.stream.read_exact(&mut self.buffer)?;
        Ok(Fields { bytes: &self.buffer, order: self.order })
    }
}

/// What is left of a record.
pub(super) struct Fields<'a> {
    pub bytes: &'a [u8],
    pub order: ByteOrder,
}

impl Fields<'_> {
    pub fn take(&mut self, length: usize) -> Result<Self, CaptureError> {
        let bytes =
            self.bytes.split_off(..length).ok_or(CaptureError::Damaged("a block is shorter than its content"))?;
        Ok(Self { bytes, order: self.order })
    }

    /// An unsigned integer of `length` bytes, eight at most.
    pub fn integer(&mut self, length: usize) -> Result<u64, CaptureError> {
        let (bytes, append) = (self.take(length)?.bytes.iter(), |high: u64, &low: &u8| high << 8 | u64::from(low));
        Ok(if self.order == ByteOrder::Big { bytes.fold(0, append) } else { bytes.rfold(0, append) })
    }

    pub fn u32(&mut self) -> Result<u32, CaptureError> {
        self.integer(4).map(|word| word as u32)
    }
}
