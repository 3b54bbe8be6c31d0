//! Reads a text file of bounded size, in the encodings that editors and shells save.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::error::Fault;

pub(crate) fn read(path: &Path, max_mebibytes: u64) -> Result<String, Fault> {
    let limit = max_mebibytes << 20;
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    // A pipe or a device reports no size, so the read is bounded too.
    if file.metadata().map_err(unreadable)?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > limit
    {
        let message = format!("the file is larger than the limit of {max_mebibytes} MiB; shorten or split it");
        return Err(Fault::anywhere(message));
    }
    // A byte-order mark picks the encoding, and is dropped.
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    // A YAML scanner takes NUL for the end of its input, which would lose the rest in silence.
    let Some(at) = text.find(|c| c == '\0' || is_damaged && c == char::REPLACEMENT_CHARACTER) else {
        return Ok(text.into_owned());
    };
    let cause = if is_damaged { "is not" } else { "holds a NUL byte, so it is damaged or not" };
    Err(Fault::at(line_after(&text[..at]), format!("the text {cause} {}; save the file as UTF-8", encoding.name())))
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

/// The number of the line on which `before` ends.
pub(crate) fn line_after(before: &str) -> u32 {
    before.matches('\n').count() as u32 + 1
}
