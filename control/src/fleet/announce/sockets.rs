//! The packet sockets that solicitations arrive on, and the multicast memberships that let them arrive.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use causeway_runtime::set_option;
use nix::sys::socket::{AddressFamily, LinkAddr, SockFlag, SockType, recvfrom, socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Announcement;
use super::frames::solicited_node;
use crate::kernel::register;

/// Room for a solicitation with any options in use.
const FRAME_CAPACITY: usize = 1536;
/// One socket's memberships must fit `net.core.optmem_max`, which may be as little as 20 KiB.
const GROUPS_PER_SOCKET: usize = 128;

/// One socket for ARP and one for NDP, each on all links.
pub(super) struct Wire {
    arp: AsyncFd<OwnedFd>,
    ndp: AsyncFd<OwnedFd>,
}

impl Wire {
    pub fn open() -> io::Result<Self> {
        let (arp, ndp) = (packet_socket()?, packet_socket()?);
        keep_only_solicitations(&ndp)?;
        let listen = |socket: OwnedFd, protocol| {
            let address = link_address(0, protocol);
            // SAFETY: `address` is a whole `sockaddr_ll` that outlives the call.
            nix::errno::Errno::result(unsafe {
                libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
            })?;
            register(socket, Interest::READABLE)
        };
        Ok(Self { arp: listen(arp, libc::ETH_P_ARP as u16)?, ndp: listen(ndp, libc::ETH_P_IPV6 as u16)? })
    }

    /// The next frame that was meant for this host, and the link that it came by.
    pub async fn receive(&self) -> (u32, Vec<u8>) {
        tokio::select! {
            received = receive(&self.arp) => received,
            received = receive(&self.ndp) => received,
        }
    }

    /// A frame that cannot be sent is lost, as it might be on the wire: neighbours ask again.
    pub fn send(&self, link: u32, frame: &[u8]) {
        // With no protocol given, the kernel reads it from the frame.
        let to = link_address(link, 0);
        let (socket, length) = (self.arp.as_raw_fd(), size_of_val(&to) as u32);
        // SAFETY: `frame` and `to` outlive the call, and their own lengths are given.
        if unsafe { libc::sendto(socket, frame.as_ptr().cast(), frame.len(), 0, (&raw const to).cast(), length) } < 0 {
            tracing::debug!("cannot send ARP or NDP on interface {link}: {}", io::Error::last_os_error());
        }
    }
}

async fn receive(socket: &AsyncFd<OwnedFd>) -> (u32, Vec<u8>) {
    let mut frame = vec![0; FRAME_CAPACITY];
    loop {
        // A flood of frames must not keep the thread from its other tasks.
        tokio::task::yield_now().await;
        let read = |socket: &OwnedFd| Ok(recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut frame)?);
        // Frames of a VLAN that the host is not on count as another host's.
        if let Ok((length, Some(from))) = socket.async_io(Interest::READABLE, read).await
            && from.pkttype() != libc::PACKET_OTHERHOST
        {
            frame.truncate(length);
            return (from.ifindex() as u32, frame);
        }
    }
}

/// One link's memberships, which last as long as the sockets that hold them.
#[derive(Default)]
pub(super) struct Groups {
    joined: BTreeSet<Ipv6Addr>,
    members: Vec<UdpSocket>,
    all_multicast: Option<OwnedFd>,
}

impl Groups {
    /// Joins through the kernel, whose MLD reports tell snooping switches to send the solicitations here.
    pub fn follow(&mut self, announcement: &Announcement) -> io::Result<()> {
        // A prefix has too many groups to join, so the NIC is told to pass all of them.
        if !announcement.prefixes.iter().any(|prefix| prefix.addr().is_ipv6()) {
            self.all_multicast = None;
        } else if self.all_multicast.is_none() {
            self.all_multicast = Some(pass_all_multicast(announcement.link)?);
        }

        let group =
            |address: &IpAddr| if let IpAddr::V6(address) = *address { Some(solicited_node(address)) } else { None };
        let wanted: BTreeSet<Ipv6Addr> = announcement.addresses.iter().filter_map(group).collect();
        if wanted != self.joined {
            let join = |groups: &[&Ipv6Addr]| {
                let member =
                    UdpSocket::from(socket(AddressFamily::Inet6, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?);
                groups.iter().try_for_each(|group| member.join_multicast_v6(group, announcement.link)).map(|()| member)
            };
            // The old sockets close only after the new ones have joined, so a group that stays is never left.
            self.members = Vec::from_iter(&wanted).chunks(GROUPS_PER_SOCKET).map(join).collect::<io::Result<_>>()?;
            self.joined = wanted;
        }
        Ok(())
    }
}

/// It receives nothing until it is bound to a protocol.
fn packet_socket() -> io::Result<OwnedFd> {
    Ok(socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?)
}

fn link_address(link: u32, protocol: u16) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: link as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

/// Without this, every IPv6 packet that the host receives would be copied to us.
fn keep_only_solicitations(socket: &OwnedFd) -> io::Result<()> {
    const NEXT_HEADER_OFFSET: u32 = 14 + 6;
    const ICMP_TYPE_OFFSET: u32 = 14 + 40;
    const NEIGHBOUR_SOLICITATION: u32 = 135;
    let step = |code: u32, k, skip_if_not| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k };
    let (load_byte, equals) = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_JEQ);
    let mut steps = [
        step(load_byte, NEXT_HEADER_OFFSET, 0),
        step(equals, libc::IPPROTO_ICMPV6 as u32, 3),
        step(load_byte, ICMP_TYPE_OFFSET, 0),
        step(equals, NEIGHBOUR_SOLICITATION, 1),
        step(libc::BPF_RET, FRAME_CAPACITY as u32, 0),
        step(libc::BPF_RET, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program)
}

fn pass_all_multicast(link: u32) -> io::Result<OwnedFd> {
    let socket = packet_socket()?;
    let mr_type = libc::PACKET_MR_ALLMULTI as u16;
    let request = libc::packet_mreq { mr_ifindex: link as i32, mr_type, mr_alen: 0, mr_address: [0; 8] };
    set_option(socket.as_fd(), libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, request).map(|()| socket)
}
