//! A netlink conversation: send requests, collect the replies, and turn a refusal into the kernel's own words.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_ACK_TLVS, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NlaBuffer, NlasIterator,
};
use netlink_packet_route::AddressFamily;
use netlink_sys::Socket;
use parking_lot::Mutex;

use super::error::Refusal;

const HEADER_LEN: usize = 16;
/// The size of `struct nfgenmsg`.
pub(super) const NETFILTER_HEADER_LEN: usize = 4;
const ERRNO_LEN: usize = 4;
const NLMSGERR_ATTR_MSG: u16 = 1;
/// Dumps come in 32 KiB datagrams, but one link's alternative names alone may take 64 KiB.
const DATAGRAM_CAPACITY: usize = 128 * 1024;
const DUMP_ATTEMPTS: usize = 32;

/// One message to the kernel.
pub(super) struct Request {
    kind: u16,
    flags: u16,
    body: Vec<u8>,
}

impl Request {
    pub fn new(kind: u16, flags: u16, message: &impl Emitable) -> Self {
        let mut body = vec![0; message.buffer_len()];
        message.emit(&mut body);
        Self::raw(kind, flags, body)
    }

    pub fn raw(kind: u16, flags: u16, body: Vec<u8>) -> Self {
        Self { kind, flags, body }
    }

    /// A message to one of netfilter's subsystems. `resource` is the group for nfnetlink_log, and else zero.
    pub fn netfilter(subsystem: i32, kind: i32, flags: u16, family: i32, resource: u16, attributes: &[u8]) -> Self {
        let body = [&[family as u8, 0], &resource.to_be_bytes()[..], attributes].concat();
        Self::raw((subsystem << 8 | kind) as u16, flags, body)
    }

    fn append_to(&self, datagram: &mut Vec<u8>, flags: u16, sequence: u32) {
        let (start, length) = (datagram.len(), HEADER_LEN + self.body.len());
        datagram.resize(start + length.next_multiple_of(4), 0);
        let mut message = NetlinkBuffer::new(&mut datagram[start..]);
        message.set_length(length as u32);
        message.set_message_type(self.kind);
        message.set_flags(NLM_F_REQUEST | self.flags | flags);
        message.set_sequence_number(sequence);
        message.payload_mut().copy_from_slice(&self.body);
    }
}

/// A socket of one netlink family.
pub(super) struct Netlink {
    socket: Socket,
    /// The last sequence number used. Holding it keeps two callers from reading each other's replies.
    sequence: Mutex<u32>,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        // Without this the kernel ignores the filters in a dump request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self { socket, sequence: Mutex::new(0) })
    }

    pub fn change(&self, request: Request) -> Result<(), Refusal> {
        self.change_together(&[request])
    }

    /// Makes a few changes in one system call, so that a kill cannot come between them.
    pub fn change_together(&self, requests: &[Request]) -> Result<(), Refusal> {
        self.converse(requests, NLM_F_ACK, &mut |_| ()).map(drop)
    }

    /// Makes changes to a netfilter subsystem, all or none.
    pub fn transact(&self, subsystem: u16, changes: Vec<Request>) -> Result<(), Refusal> {
        let bound = |kind: i32| Request::raw(kind as u16, 0, [[0; 2], subsystem.to_be_bytes()].concat());
        let mut requests = vec![bound(libc::NFNL_MSG_BATCH_BEGIN)];
        requests.extend(changes);
        // Answers come in order, so the first is either this one or a refusal.
        requests.last_mut().into_iter().for_each(|last| last.flags |= NLM_F_ACK);
        requests.push(bound(libc::NFNL_MSG_BATCH_END));
        self.converse(&requests, 0, &mut |_| ()).map(drop)
    }

    /// Asks for one object.
    pub fn get<T>(&self, request: Request, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T, Refusal> {
        let mut found = None;
        self.converse(&[request], NLM_F_ACK, &mut |payload| found = parse(payload))?;
        found.ok_or_else(|| io::Error::other("the kernel's reply could not be read").into())
    }

    /// Lists the objects that `parse` accepts, starting over if they change in mid-list.
    pub fn dump<T>(&self, request: Request, parse: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Refusal> {
        let requests = [request];
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            if self.converse(&requests, NLM_F_DUMP, &mut |payload| found.extend(parse(payload)))? {
                return Ok(found);
            }
        }
        Err(io::Error::other("the list kept changing while it was read").into())
    }

    /// Shows `each` the objects as they come, for a caller that learns by events of those that change meanwhile.
    pub fn stream(&self, request: Request, mut each: impl FnMut(&[u8])) -> Result<(), Refusal> {
        self.converse(&[request], NLM_F_DUMP, &mut each).map(drop)
    }

    /// Reads to the end of every request's replies, and says whether they were consistent.
    fn converse(&self, requests: &[Request], flags: u16, reply: &mut dyn FnMut(&[u8])) -> Result<bool, Refusal> {
        let mut sequence = self.sequence.lock();
        *sequence = sequence.wrapping_add(1);
        let mut datagram = Vec::with_capacity(DATAGRAM_CAPACITY);
        for request in requests {
            request.append_to(&mut datagram, flags, *sequence);
        }
        self.socket.send(&datagram, 0)?;

        // With no `flags`, the requests are a netfilter batch, and its first answer decides. Any further answers stay
        // queued, and the next call skips them by their sequence number.
        let (mut unanswered, mut consistent, mut refused) = (if flags == 0 { 1 } else { requests.len() }, true, None);
        while unanswered > 0 {
            datagram.clear();
            match self.socket.recv(&mut datagram, libc::MSG_TRUNC) {
                Ok(length) if length > datagram.len() => {
                    return Err(io::Error::from_raw_os_error(libc::EMSGSIZE).into());
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error.into()),
            }
            for message in messages(&datagram).filter(|message| message.sequence_number() == *sequence) {
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    unanswered = unanswered.saturating_sub(1);
                    refused = refused.or_else(|| refusal(&message));
                } else {
                    reply(message.payload());
                }
            }
        }
        refused.map_or(Ok(consistent), Err)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Netlink {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// The error in a closing message, if it holds one.
fn refusal(message: &NetlinkBuffer<&[u8]>) -> Option<Refusal> {
    let payload = message.payload();
    let errno = -i32::from_ne_bytes(*payload.first_chunk()?);
    if errno <= 0 {
        return None;
    }
    // An acknowledgement quotes the request's header; the end of a dump does not.
    let quoted = if message.message_type() == NLMSG_ERROR { HEADER_LEN } else { 0 };
    let explanation = payload.get(ERRNO_LEN + quoted..).filter(|_| message.flags() & NLM_F_ACK_TLVS != 0);
    let message = explanation.and_then(|bytes| attribute(bytes, NLMSGERR_ATTR_MSG)).map(text);
    Some(Refusal { cause: io::Error::from_raw_os_error(errno), message })
}

/// The messages in a datagram.
pub(super) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        if datagram.is_empty() {
            return None;
        }
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The attributes in `bytes`, unparsed, so that one which a newer kernel has changed spoils no other.
pub(super) fn attributes(bytes: &[u8]) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(bytes).map_while(Result::ok)
}

/// The value of the first attribute of a kind.
pub(super) fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = attributes(bytes).find(|attribute| attribute.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(netlink_packet_core::NLA_HEADER_SIZE..length)
}

/// One attribute, with its padding.
pub(super) fn put(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// One that holds others.
pub(super) fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    put(kind | netlink_packet_core::NLA_F_NESTED, &attributes.concat())
}

pub(super) fn big_endian(value: &[u8]) -> Option<u32> {
    value.first_chunk().copied().map(u32::from_be_bytes)
}

pub(super) fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub(super) fn number(value: &[u8]) -> Option<u32> {
    value.first_chunk().copied().map(u32::from_ne_bytes)
}

pub(super) fn address(value: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(value).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from)).ok()
}

pub(super) const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

pub(super) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
