//! Capture files, read and written as streams of Ethernet frames.
//!
//! `pcap-file` writes them, but does not read them: it takes an absurd record length for a file cut short, and refuses
//! a whole file over a comment that is not UTF-8, a clock finer than nanoseconds, or the pcap that some routers write.

mod input;
mod link;
mod pcap;
mod pcapng;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub use reader::{Packet, Reader};
pub use writer::{Annotation, Direction, Format, Writer};

/// The longest packet that is read, captured or original. BIG TCP stops at half of this.
pub const MAX_PACKET_BYTES: usize = 1 << 20;
/// The longest pcapng block that is read or skipped.
pub const MAX_BLOCK_BYTES: usize = 16 << 20;
/// The most interfaces that one pcapng section may describe.
pub const MAX_INTERFACES: usize = 1 << 16;

/// The unit of a file's timestamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    Microseconds,
    Nanoseconds,
}

/// Why a capture cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("it is empty; give a pcap or pcapng file")]
    Empty,
    #[error("it is not a pcap or pcapng file; `editcap -F pcapng` converts other capture formats")]
    UnknownFormat,
    #[error("it is compressed with {0}, and only gzip is read; pipe it through `{0} -dc` and name the capture `-`")]
    Compressed(&'static str),
    #[error("it ends within its file header; copy or capture it again")]
    CutOff,
    #[error(
        "link type {} is not supported; capture on an Ethernet, loopback or raw IP interface, or on `any`",
        link::describe(*.0)
    )]
    LinkType(u16),
    #[error("{what} is {found}, over the limit of {limit}; the file is probably damaged, and `pcapfix` may mend it")]
    Limit { what: &'static str, found: usize, limit: usize },
    #[error("it is damaged: {0}; `pcapfix` may mend it")]
    Damaged(&'static str),
    #[error("it cannot be read: {0}")]
    Io(io::Error),
}

impl From<io::Error> for CaptureError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::CutOff } else { Self::Io(error) }
    }
}

fn within(what: &'static str, found: u32, limit: usize) -> Result<usize, CaptureError> {
    let found = found as usize;
    if found > limit { Err(CaptureError::Limit { what, found, limit }) } else { Ok(found) }
}

/// What a file says about one packet, whose captured bytes are in the reader's buffer.
struct Record {
    link_type: u16,
    /// Since the Unix epoch. A pcapng simple packet has none.
    time_ns: Option<u64>,
    original_length: u32,
}
