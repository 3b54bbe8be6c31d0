//! Addresses in pairs, so that one test covers both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// The IPv4 and the IPv6 address of one thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dual {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Dual {
    /// The IPv6 address is the 64-bit `prefix`, zeros, and `host` as the last group.
    pub const fn new(v4: [u8; 4], prefix: [u16; 4], host: u16) -> Self {
        Self {
            v4: Ipv4Addr::new(v4[0], v4[1], v4[2], v4[3]),
            v6: Ipv6Addr::new(prefix[0], prefix[1], prefix[2], prefix[3], 0, 0, 0, host),
        }
    }

    #[track_caller]
    pub fn parse(v4: &str, v6: &str) -> Self {
        Self { v4: v4.parse().expect("an IPv4 address"), v6: v6.parse().expect("an IPv6 address") }
    }

    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::BOTH.map(|family| self.of(family))
    }

    pub fn port(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.of(family), port)
    }

    /// Both addresses with the port.
    pub fn ports(self, port: u16) -> [SocketAddr; 2] {
        Family::BOTH.map(|family| self.port(family, port))
    }

    /// The /32 and the /128.
    pub fn hosts(self) -> [String; 2] {
        [format!("{}/32", self.v4), format!("{}/128", self.v6)]
    }

    /// The /24 and the /64 that hold the addresses.
    pub fn subnets(self) -> [String; 2] {
        let v4 = Ipv4Addr::from_bits(self.v4.to_bits() & !0xff);
        let v6 = Ipv6Addr::from_bits(self.v6.to_bits() & !u128::from(u64::MAX));
        [format!("{v4}/24"), format!("{v6}/64")]
    }
}
