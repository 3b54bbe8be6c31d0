//! The layouts of `bpf/maps.h`, and a map that remembers what it holds.

use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};

use ahash::HashMap;
use bytemuck::{Pod, Zeroable, bytes_of};
use causeway_dataplane::spec::{Mac, Protocol};
use ipnet::IpNet;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::SteeringError;

pub const QUEUES_PER_LINK: u32 = 256;
pub const SOCKET_LINKS: u32 = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub key: [u64; 8],
    pub buckets: u32,
    pub host_port: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    pub mac: Mac,
    pub header_length: u16,
    pub first_socket: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Frontend {
    address: [u8; 16],
    port: [u8; 2],
    protocol: u16,
    zero: u32,
}

/// What an entry of `frontends` says. Each is a bit of its value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Exclusive = 0,
    /// On an address: some of its ports are frontends. On a port: it is one.
    Shared = 1,
    NodePorts = 2,
    Local = 3,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Range {
    prefix_length: u32,
    scope: u32,
    address: [u8; 16],
}

const _: () = assert!(size_of::<Settings>() == 72 && size_of::<Link>() == 12);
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
    pub const SERVICES: u32 = 0;

    pub fn new(scope: u32, prefix: IpNet) -> Self {
        let prefix_length = u32::BITS + Ipv6Addr::BITS - u32::from(prefix.max_prefix_len() - prefix.prefix_len());
        Self { prefix_length, scope, address: mapped(prefix.network()).octets() }
    }

    /// The scope of the destinations that the egress rule at `position` leaves alone. No interface index is this large.
    pub fn exceptions_of(position: usize) -> u32 {
        1 << 31 | position as u32
    }
}

/// A BPF map with a copy of its content, so that only changes cost a system call.
pub struct Mirror<K, V> {
    map: MapHandle,
    content: HashMap<K, V>,
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> Mirror<K, V> {
    pub fn new(map: MapHandle) -> Self {
        Self { map, content: HashMap::default() }
    }

    pub fn set(&mut self, key: K, value: Option<V>) -> Result<(), SteeringError> {
        if self.content.get(&key) == value.as_ref() {
            return Ok(());
        }
        match value {
            Some(value) => self
                .map
                .update(bytes_of(&key), bytes_of(&value), MapFlags::ANY)
                .map(|()| self.content.insert(key, value)),
            None => self.map.delete(bytes_of(&key)).map(|()| self.content.remove(&key)),
        }
        .map(drop)
        .map_err(|cause| SteeringError::map(&self.map, cause))
    }

    /// Makes `wanted` the whole content, adding before it removes.
    pub fn replace(&mut self, wanted: &HashMap<K, V>) -> Result<(), SteeringError> {
        wanted.iter().try_for_each(|(&key, &value)| self.set(key, Some(value)))?;
        let stale: Vec<K> = self.content.keys().filter(|key| !wanted.contains_key(key)).copied().collect();
        stale.into_iter().try_for_each(|key| self.set(key, None))
    }
}
