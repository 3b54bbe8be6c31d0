//! The layouts of `bpf/maps.h`, and a map that remembers what it holds.

use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};

use ahash::HashMap;
use bytemuck::{Pod, Zeroable, bytes_of};
use causeway_dataplane::layout::*;
use causeway_dataplane::spec::{Mac, Protocol};
use ipnet::IpNet;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::SteeringError;

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub key: [u64; 8],
    pub buckets: u32,
    pub host_port: u32,
    pub has_egress_rules: u32,
    pub has_tunnels: u32,
    pub run: u32,
    pub stripes: u32,
    pub clock_offset: i64,
    pub tftp_ports: [u16; TFTP_PORTS],
    pub wants_closes: u16,
    pub keeps_tallies: u16,
    pub restricts: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    pub mac: Mac,
    pub header_length: u8,
    pub flags: u8,
    pub first_socket: u32,
    pub owner: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Frontend {
    address: [u8; 16],
    port: [u8; 2],
    protocol: u16,
    zero: u32,
}

/// What an entry of `frontends` says. Each is the number of a bit of its value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum FrontendFlag {
    Exclusive = ADDRESS_EXCLUSIVE.ilog2(),
    Shared = ADDRESS_SHARED.ilog2(),
    NodePorts = ADDRESS_NODE_PORTS.ilog2(),
    Local = ADDRESS_LOCAL.ilog2(),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Range {
    prefix_length: u32,
    scope: u32,
    address: [u8; 16],
}

const _: () = assert!(size_of::<Settings>() == 112 && size_of::<Link>() == 16);
const _: () = assert!(size_of::<Frontend>() == 24 && size_of::<Range>() == 24);

fn mapped(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped(),
        IpAddr::V6(v6) => v6,
    }
}

impl Frontend {
    pub fn address(address: IpAddr) -> Self {
        Self { address: mapped(address).octets(), ..Self::zeroed() }
    }

    pub fn port(address: IpAddr, port: u16, protocol: Protocol) -> Self {
        Self { port: port.to_be_bytes(), protocol: protocol.number(address.is_ipv6()).into(), ..Self::address(address) }
    }
}

impl Range {
    /// The scope of the ranges that are not the egress rules'.
    pub const DESTINATIONS: u32 = 0;

    pub fn new(scope: u32, prefix: IpNet) -> Self {
        let prefix_length = u32::BITS + Ipv6Addr::BITS - u32::from(prefix.max_prefix_len() - prefix.prefix_len());
        Self { prefix_length, scope, address: mapped(prefix.network()).octets() }
    }

    /// The scope of the destinations that the egress rule at `position` leaves alone. No interface index is this large.
    pub fn exceptions_of(position: usize) -> u32 {
        1 << 31 | position as u32
    }
}

/// A BPF map with a copy of its content, so that only changes cost a system call. A change that fails is kept.
pub struct CachedMap<K, V> {
    map: MapHandle,
    content: HashMap<K, V>,
    unwritten: HashMap<K, Option<V>>,
    /// Why the last write failed.
    failure: Option<SteeringError>,
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> CachedMap<K, V> {
    pub fn new(map: MapHandle) -> Self {
        Self { map, content: HashMap::default(), unwritten: HashMap::default(), failure: None }
    }

    /// Says whether the map now has the value.
    pub fn set(&mut self, key: K, value: Option<V>) -> bool {
        self.unwritten.remove(&key);
        if self.content.get(&key) == value.as_ref() {
            return true;
        }
        let written = match value {
            Some(value) => (self.map.update(bytes_of(&key), bytes_of(&value), MapFlags::ANY))
                .map(|()| self.content.insert(key, value)),
            None => self.map.delete(bytes_of(&key)).map(|()| self.content.remove(&key)),
        };
        let Err(cause) = written else { return true };
        self.unwritten.insert(key, value);
        self.failure = Some(SteeringError::map(&self.map, cause));
        false
    }

    /// Makes `wanted` the whole content, adding before it removes.
    pub fn replace(&mut self, wanted: &HashMap<K, V>) {
        self.unwritten.clear();
        wanted.iter().for_each(|(&key, &value)| _ = self.set(key, Some(value)));
        let stale: Vec<K> = self.content.keys().filter(|key| !wanted.contains_key(key)).copied().collect();
        stale.into_iter().for_each(|key| _ = self.set(key, None));
    }

    /// Tries the changes that failed, and says how many still do, and why.
    pub fn retry(&mut self) -> Option<(usize, &SteeringError)> {
        // Only a new key needs room, and once one finds none the others would not either.
        let (adding, others): (Vec<_>, Vec<_>) = self
            .unwritten
            .iter()
            .map(|(&key, &value)| (key, value))
            .partition(|(key, _)| !self.content.contains_key(key));
        others.into_iter().for_each(|(key, value)| _ = self.set(key, value));
        _ = adding.into_iter().all(|(key, value)| self.set(key, value));
        self.failure.as_ref().filter(|_| !self.unwritten.is_empty()).map(|failure| (self.unwritten.len(), failure))
    }
}
