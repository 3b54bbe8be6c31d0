//! The stored form of the last good objects.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `CWAYSVCS` |
//! | 4 | the format's version, little-endian |
//! | 4 | the CRC-32C of the rest, little-endian |
//! | the rest | in the postcard encoding: the `Memory` (from version 3), the restricted objects (from version 2), and everything |
//!
//! | Part | From version | Holds |
//! |---|---|---|
//! | Memory | 3 | The Nodes' `podCIDRs`, the host's listeners, who has each frontend on its addresses, and deleted ClusterIPs |
//! | Restricted | 2 | As the next, with only what a start needs to check open flows: Nodes, ServiceCIDRs, and the Services that have access rules or node ports |
//! | Everything | 1 | Three lists: the API server's objects, each manifest file with its objects, and the probes that fail |

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

use causeway_dataplane::spec::AccessSpec;

use super::Probe;
use super::memory::Memory;
use super::settings::Settings;
use super::store::File;
use crate::cluster::Object;

const MAGIC: &[u8; 8] = b"CWAYSVCS";
const VERSION: u32 = 3;
const HEADER_BYTES: usize = 16;

/// A path need not be UTF-8, so it is stored as bytes.
type Body = (Vec<Object>, Vec<(Vec<u8>, Arc<[Object]>)>, Vec<Probe>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CheckpointError {
    #[error("it is not a file of stored Services")]
    Foreign,
    #[error("it has format version {0}, and this dpd reads up to version {VERSION}")]
    Version(u32),
    #[error("it is truncated or corrupt")]
    Corrupt,
}

/// What a planner knows of its sources. Plans are not stored: they follow from this and the config of the day.
#[derive(Default)]
pub struct Checkpoint {
    pub(super) api: Vec<Object>,
    pub(super) files: Vec<File>,
    pub(super) failing: Vec<Probe>,
    pub(super) memory: Memory,
}

impl Checkpoint {
    /// The bytes that `decode` takes.
    pub fn encode(self) -> Vec<u8> {
        let header = [MAGIC.as_slice(), &VERSION.to_le_bytes(), &[0; 4]].concat();
        let memory = self.memory.clone();
        let bodies = [self.restricted(), self].map(|Self { api, files, failing, .. }| -> Body {
            let files = files.into_iter().map(|(path, objects)| (path.as_os_str().as_bytes().to_vec(), objects));
            (api, files.collect(), failing)
        });
        let mut bytes =
            postcard::to_extend(&(memory, bodies), header).expect("plain data always encodes into a vector");
        let checksum = crc32c::crc32c(&bytes[HEADER_BYTES..]);
        bytes[HEADER_BYTES - 4..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, CheckpointError> {
        let (version, memory, body) = Self::checked(bytes)?;
        let (first, rest) = Self::take(body)?;
        Ok(Self { memory, ..if version == 1 { first } else { Self::take(rest)?.0 } })
    }

    /// Just enough to tell whether an open flow is still admitted, and far less to read and to plan: no backends, and no
    /// Service that admits whoever it once did.
    pub(crate) fn decode_restricted(bytes: &[u8]) -> Result<Self, CheckpointError> {
        let (version, memory, body) = Self::checked(bytes)?;
        let (first, _) = Self::take(body)?;
        Ok(Self { memory, ..if version == 1 { first.restricted() } else { first } })
    }

    /// The version, the memory, and what follows that.
    fn checked(bytes: &[u8]) -> Result<(u32, Memory, &[u8]), CheckpointError> {
        let (magic, rest) = bytes.split_first_chunk().ok_or(CheckpointError::Corrupt)?;
        if magic != MAGIC {
            return Err(CheckpointError::Foreign);
        }
        let (version, rest) = rest.split_first_chunk().ok_or(CheckpointError::Corrupt)?;
        let version = u32::from_le_bytes(*version);
        if !(1..=VERSION).contains(&version) {
            return Err(CheckpointError::Version(version));
        }
        let (checksum, body) = rest.split_first_chunk().ok_or(CheckpointError::Corrupt)?;
        if u32::from_le_bytes(*checksum) != crc32c::crc32c(body) {
            return Err(CheckpointError::Corrupt);
        }
        let (memory, rest) = match version {
            1 | 2 => (Memory::default(), body),
            _ => postcard::take_from_bytes(body).or(Err(CheckpointError::Corrupt))?,
        };
        Ok((version, memory, rest))
    }

    fn take(bytes: &[u8]) -> Result<(Self, &[u8]), CheckpointError> {
        let ((api, files, failing), rest): (Body, _) =
            postcard::take_from_bytes(bytes).or(Err(CheckpointError::Corrupt))?;
        let files = files.into_iter().map(|(path, objects)| (OsString::from_vec(path).into(), objects));
        Ok((Self { api, files: files.collect(), failing, ..Self::default() }, rest))
    }

    fn restricted(&self) -> Self {
        let chosen =
            |objects: &[Object]| objects.iter().filter(|object| may_refuse(object)).cloned().collect::<Vec<_>>();
        let files = self.files.iter().map(|(path, objects)| (path.clone(), chosen(objects).into()));
        Self { api: chosen(&self.api), files: files.collect(), ..Self::default() }
    }
}

/// Whether the object may have a part in refusing a flow that is already open.
fn may_refuse(object: &Object) -> bool {
    match object {
        Object::Service(service) => {
            service.ports.iter().any(|port| port.node_port.is_some())
                || Settings::of(service).access != AccessSpec::default()
        }
        Object::Slice(_) => false,
        Object::Node(_) | Object::ServiceCidr(_) => true,
    }
}
