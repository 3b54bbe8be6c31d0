//! The 64 bytes that every state file starts with. They vouch for the content that follows.
//!
//! | Offset | Bytes | Content |
//! |---|---|---|
//! | 0 | 8 | `causeway` |
//! | 8 | 4 | The format's version |
//! | 12 | 4 | CRC-32C of the content |
//! | 16 | 8 | The content's length |
//! | 24 | 40 | The kernel's boot id as text, padded with zeros |
//! | 64 | | The content |
//!
//! The magic and the version keep their places in every release. Numbers are little-endian.

use bytemuck::{Pod, Zeroable, bytes_of};

const MAGIC: [u8; 8] = *b"causeway";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 8],
    version: u32,
    checksum: u32,
    length: u64,
    /// Times and interfaces mean nothing in another boot.
    boot_id: [[u8; 8]; 5],
}

const _: () = assert!(size_of::<Header>() == 64);

impl Header {
    fn new(version: u32, content: &[u8], boot_id: &str) -> Self {
        let (checksum, length) = (crc32c::crc32c(content), content.len() as u64);
        let mut header = Self { magic: MAGIC, version, checksum, length, boot_id: Zeroable::zeroed() };
        header.boot_id.as_flattened_mut().iter_mut().zip(boot_id.bytes()).for_each(|(to, from)| *to = from);
        header
    }

    pub fn seal(version: u32, content: &[u8], boot_id: &str) -> Vec<u8> {
        bytes_of(&Self::new(version, content, boot_id)).to_vec()
    }

    /// The content behind the header at the start of `file`, or why it cannot be trusted. `version` is the newest known.
    pub fn open<'a>(version: u32, file: &'a [u8], boot_id: &str) -> Result<&'a [u8], String> {
        let (header, rest) = file.split_at_checked(size_of::<Self>()).ok_or("it is truncated")?;
        let header: Self = bytemuck::pod_read_unaligned(header);
        if header.magic != MAGIC || header.version == 0 {
            return Err("it is corrupt, or not a Causeway state file".into());
        }
        if header.version > version {
            return Err(format!(
                "it is from a newer version (format {}; this dpd reads format {version})",
                header.version
            ));
        }
        let content =
            usize::try_from(header.length).ok().and_then(|length| rest.get(..length)).ok_or("it is truncated")?;
        let expected = Self::new(version, content, boot_id);
        match () {
            () if header.checksum != expected.checksum => Err("it is corrupt".into()),
            () if header.boot_id != expected.boot_id => Err("it is from another boot".into()),
            () => Ok(content),
        }
    }
}
