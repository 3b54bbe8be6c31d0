//! The objects that have changed since the last checkpoint was saved, but for slices, which refuse nobody.
//!
//! They are stored in the postcard encoding, after one byte for the format's version.
//!
//! Version 1 is a list: each object, and whether it is gone, the API server's, or from which manifest. A
//! start lays them over the checkpoint. If they cannot be written, their file is cut to no bytes, which needs no space
//! and no descriptor.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ahash::{AHashMap, AHashSet};
use serde::{Deserialize, Serialize};

use super::store::{Key, key_of};
use super::{Checkpoint, CheckpointError};
use crate::cluster::Object;

const VERSION: u8 = 1;

/// Where the object that counts under a name comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Origin {
    /// None does any more.
    Gone,
    Api,
    /// A path need not be UTF-8, so it is stored as bytes.
    File(Vec<u8>),
}

/// Each object as it is now, or as it last was.
#[derive(Clone, Debug, Default)]
pub struct Amendments(pub(super) Vec<(Object, Origin)>);

impl Amendments {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(&self.0, vec![VERSION]).expect("plain data always encodes into a vector")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, CheckpointError> {
        let body = bytes.strip_prefix(&[VERSION]).ok_or(CheckpointError::Foreign)?;
        postcard::from_bytes(body).map(Self).or(Err(CheckpointError::Corrupt))
    }

    pub(super) fn deleted_cluster_ips(&self) -> Vec<IpAddr> {
        let deleted = self.0.iter().filter_map(|amendment| match amendment {
            (Object::Service(service), Origin::Gone) if !service.ignored => Some(&service.cluster_ips),
            _ => None,
        });
        deleted.flatten().copied().collect()
    }

    pub(super) fn apply_to(&self, Checkpoint { api, files, .. }: &mut Checkpoint) {
        if self.is_empty() {
            return;
        }
        let amended: AHashSet<Key> = self.0.iter().map(|(object, _)| key_of(object)).collect();
        let stands = |object: &Object| !amended.contains(&key_of(object));
        api.retain(stands);
        let mut edited: Vec<(_, Vec<_>)> = files
            .drain(..)
            .map(|(path, objects)| (path, objects.iter().filter(|it| stands(it)).cloned().collect()))
            .collect();
        let mut places: AHashMap<PathBuf, usize> = edited.iter().map(|(path, _)| path.clone()).zip(0..).collect();
        for (object, origin) in &self.0 {
            match origin {
                Origin::Gone => {}
                Origin::Api => api.push(object.clone()),
                Origin::File(path) => {
                    let path = Path::new(OsStr::from_bytes(path));
                    let place = *places.entry(path.into()).or_insert(edited.len());
                    edited.extend((place == edited.len()).then(|| (path.into(), Vec::new())));
                    edited[place].1.push(object.clone());
                }
            }
        }
        files.extend(edited.into_iter().map(|(path, objects)| (path, objects.into())));
    }
}
