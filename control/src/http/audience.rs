//! Who is told more than a status code.

use std::collections::BTreeSet;
use std::net::IpAddr;

use causeway_dataplane::Tables;
use causeway_dataplane::spec::ServiceName;

/// What tells an insider from an outsider. By default only loopback is inside.
#[derive(Clone, Default)]
pub struct Audience {
    pub tables: Option<Tables>,
    /// The Services whose weight an outsider may read, since their load balancer is one.
    pub public: BTreeSet<ServiceName>,
}

impl Audience {
    /// A TCP peer has answered what was routed to its address, so that route says where it is.
    pub(super) fn is_insider(&self, peer: IpAddr) -> bool {
        peer.is_loopback() || self.tables.as_ref().is_some_and(|tables| tables.is_inside(peer))
    }
}
