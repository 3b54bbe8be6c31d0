//! Packets as bytes: the only place that knows where a field is.
//!
//! `parse` reads any IP packet, `plain` is its fixed-offset twin for the common case, `rewrite` changes packets in
//! place, `answer`, `question` and `fragment` make new ones, and `label` is what the host port carries in place of MACs.

pub(crate) mod answer;
pub(crate) mod checksum;
pub(crate) mod fragment;
mod inspect;
pub(crate) mod label;
mod offsets;
mod parse;
pub(crate) mod plain;
pub(crate) mod plain_quad;
pub(crate) mod question;
pub(crate) mod rewrite;
#[cfg(test)]
mod tests;

pub use inspect::{Summary, inspect, readdress};
pub use offsets::ETHERNET_LEN;
pub(crate) use parse::{Body, Fragment, Packet, Sctp, Tcp};
