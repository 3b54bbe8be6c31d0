//! Real Kubernetes programs, and the objects to give them.

mod access;
mod api_server;
mod objects;
mod proxy;

pub use access::Access;
pub use api_server::{ApiServer, Role};
pub use objects::{Endpoint, Service, node};
pub use proxy::KubeProxy;
