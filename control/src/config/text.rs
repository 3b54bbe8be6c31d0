//! Reads a text file of bounded size, in the encodings that editors and shells save.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::Fault;

pub(crate) fn read(path: &Path, max_mebibytes: u64) -> Result<String, Fault> {
    let limit = max_mebibytes << 20;
    let too_large =
        || Fault::anywhere(format!("the file is larger than the limit of {max_mebibytes} MiB; shorten or split it"));
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    if size > limit {
        return Err(too_large());
    }
    // A pipe or a device reports no size, so the read is bounded too.
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    decode(bytes)
}

pub(crate) fn unreadable(error: io::Error) -> Fault {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => "create it, or correct the path",
        io::ErrorKind::PermissionDenied => "let this user read it",
        io::ErrorKind::IsADirectory => "name a file",
        _ => "check the path",
    };
    Fault::anywhere(format!("cannot be read: {error}; {remedy}"))
}

fn decode(bytes: Vec<u8>) -> Result<String, Fault> {
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            Fault::at(line_after(before), "the text is not UTF-8; save the file as UTF-8")
        })?,
    };
    // A YAML scanner takes NUL for the end of its input, which would lose the rest in silence.
    match text.find('\0') {
        Some(at) => Err(Fault::at(
            line_after(&text.as_bytes()[..at]),
            "the text holds a NUL byte, so it is damaged or not UTF-8; save the file as UTF-8",
        )),
        None => Ok(text),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Fault> {
    let (pairs, rest) = bytes.as_chunks();
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<String, _>>()
        .ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| Fault::anywhere("the text is damaged UTF-16; save the file as UTF-8"))
}

/// The number of the line on which `before` ends.
pub(crate) fn line_after(before: &[u8]) -> u32 {
    before.iter().filter(|&&byte| byte == b'\n').count() as u32 + 1
}
