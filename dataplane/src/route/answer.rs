//! A lookup, for those outside the dataplane who would know what the kernel does with a packet.

use std::net::SocketAddr;

use super::selector::Key;
use super::{LinkId, Network};
use crate::address::{Addr, Tuple};
use crate::spec::{NextHopSpec, Protocol};

/// A packet that is about to be routed.
#[derive(Clone, Copy, Debug)]
pub struct RouteQuestion {
    pub protocol: Protocol,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The index of the link that it comes in on; `None` for the host's own.
    pub link: Option<u32>,
    pub mark: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteAnswer {
    Local,
    Unreachable,
    /// Only the kernel can tell.
    ByKernel,
    Via(Vec<NextHopSpec>),
}

impl Network {
    pub fn answer(&self, question: &RouteQuestion) -> RouteAnswer {
        let from = question.link.map_or(LinkId::HOST, |index| self.link_id(index));
        let key = Key::new(&Tuple::new(question.protocol, question.from, question.to), from).marked(question.mark);
        let route = self.lookup(&key);
        let hops = route.hops.iter();
        let hops = hops
            .filter_map(|it| Some(NextHopSpec { link: self.link(it.link)?.index, gateway: it.gateway.map(Addr::ip) }));
        match () {
            () if route.doubt.is_some() => RouteAnswer::ByKernel,
            () if route.is_local => RouteAnswer::Local,
            () if route.hops.is_empty() => RouteAnswer::Unreachable,
            () => RouteAnswer::Via(hops.collect()),
        }
    }
}
