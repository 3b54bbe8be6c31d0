//! Where Kubernetes objects come from: an API server, manifests, or both.
//!
//! `wire` reads objects into the slim types of `object`, keeping the keys that `annotations` names. `watch` follows
//! the API through `client`, and `manifests` reads files; [`Sources`] runs both and sends what they find as
//! [`Update`]s. Warnings go back through `events`.

pub(crate) mod annotations;
mod client;
mod events;
mod file_watch;
pub mod manifests;
mod object;
mod sources;
pub(crate) mod watch;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use causeway_dataplane::spec::ServiceName;

pub(crate) use client::escaped;
pub use client::{Api, ApiError, check_access, try_access};
pub use events::{Events, Warning};
pub use file_watch::FileWatcher;
pub(crate) use file_watch::UNFINISHED;
pub use object::{Endpoint, Hints, Kind, NameId, Node, Object, Port, Service, ServiceCidr, ServiceType, Slice};
pub use sources::{ApiStatus, Sources, SourcesStatus};
pub(crate) use wire::parse_address;

/// News from a source.
#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Every object of one kind that the API server has.
    Listed(Kind, Vec<Object>),
    /// The API server will not list this optional kind just now. What is known of it stands.
    Unavailable(Kind),
    /// A slice may come with the time of the change of a pod or a Service that it follows from.
    Put(Object, Option<SystemTime>),
    Deleted(Kind, Arc<ServiceName>),
    /// Every manifest, in order. Of two objects with one name, the later wins.
    Manifests(Vec<Manifest>),
}

/// What one file holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    pub path: PathBuf,
    /// `None` if the file or folder cannot be read, so that its last good content stands.
    pub objects: Option<Arc<[Object]>>,
}
