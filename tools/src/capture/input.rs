//! Reading integers and runs of bytes in a file's byte order.

use std::io::{self, BufRead, Read};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// The order in which `bytes` spell `magic`.
    pub fn of(bytes: [u8; 4], magic: u32) -> Option<Self> {
        [Self::Little, Self::Big].into_iter().find(|order| order.u32(bytes) == magic)
    }

    pub fn u32(self, bytes: [u8; 4]) -> u32 {
        if self == Self::Big { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
    }
}

/// A stream. Every read fails with `UnexpectedEof` if the stream ends first.
pub(super) struct Input {
    pub stream: Box<dyn BufRead>,
    pub order: ByteOrder,
}

impl Input {
    pub fn at_end(&mut self) -> io::Result<bool> {
        Ok(self.stream.fill_buf()?.is_empty())
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn little_endian<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = self.array()?;
        if self.order == ByteOrder::Big {
            bytes.reverse();
        }
        Ok(bytes)
    }

    pub fn u16(&mut self) -> io::Result<u16> {
        self.little_endian().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> io::Result<u32> {
        self.little_endian().map(u32::from_le_bytes)
    }

    pub fn i64(&mut self) -> io::Result<i64> {
        self.little_endian().map(i64::from_le_bytes)
    }

    /// A 32-bit length.
    pub fn length(&mut self) -> io::Result<usize> {
        self.u32().map(|length| length as usize)
    }

    /// Replaces `buffer`'s content with the next `length` bytes.
    pub fn fill(&mut self, buffer: &mut Vec<u8>, length: usize) -> io::Result<()> {
        buffer.resize(length, 0);
        self.stream.read_exact(buffer)
    }

    pub fn skip(&mut self, mut length: usize) -> io::Result<()> {
        while length > 0 {
            let step = self.stream.fill_buf()?.len().min(length);
            if step == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.stream.consume(step);
            length -= step;
        }
        Ok(())
    }
}
