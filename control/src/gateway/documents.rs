//! Reads and writes the JSON files of the state and data directories.

use causeway_runtime::state::{Document, StateDir, StateError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::notices::{Notices, Topic};

/// A file that cannot be trusted is set aside, with a notice.
pub(super) fn read<T: DeserializeOwned>(dir: &StateDir, document: Document, notices: &Notices) -> Option<T> {
    let decode =
        |bytes: Vec<u8>| serde_json::from_slice(&bytes).map_err(|error| dir.reject(document, error.to_string()));
    let found = dir.read(document).and_then(|found| found.map(decode).transpose());
    found.map_err(|rejected| notices.add(Topic::SetAside, rejected)).ok()?
}

/// With no content, the file is deleted.
pub(super) fn write(dir: &StateDir, document: Document, content: Option<&impl Serialize>) -> Result<(), StateError> {
    let Some(content) = content else { return dir.delete(document) };
    dir.write(document, &serde_json::to_vec(content).expect("plain data always encodes"))
}
