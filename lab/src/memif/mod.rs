//! The client's end of a memif link: two rings in shared memory, set up over a socket. It speaks version 2.0 of the
//! protocol, as DPDK's `drivers/net/memif/memif.h` lays it out.
#![allow(unsafe_code)]

mod cable;

use std::fs::File;
use std::io::{self, IoSlice, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

pub use self::cable::MemifCable;

const VERSION: u16 = 0x0200;
const COOKIE: u32 = 0x03e3_1f20;
const MESSAGE_LEN: usize = 128;
/// DPDK's and VPP's default.
const SLOTS: usize = 1024;
/// A ring's receiver polls, and wants no bell.
const POLLED: u16 = 1;
/// A frame has a further buffer.
const GOES_ON: u16 = 1;

#[derive(Clone, Copy)]
enum Message {
    Ack = 1,
    Hello,
    Init,
    AddRegion,
    AddRing,
    Connect,
    Connected,
}

#[repr(C)]
struct Descriptor {
    flags: u16,
    region: u16,
    len: u32,
    offset: u32,
    metadata: u32,
}

/// The client moves the head of both rings, and the server the tail.
#[repr(C, align(64))]
struct Ring {
    cookie: u32,
    flags: u16,
    head: AtomicU16,
    _first_line: [u8; 56],
    tail: AtomicU16,
    _second_line: [u8; 62],
    descriptors: [Descriptor; SLOTS],
}

/// How many frames ahead a buffer is claimed.
const LEAD: usize = 32;

/// Starts taking a cache line from the server's core, to write to it. Stores alone would wait for such lines one by one.
#[inline]
fn claim(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

const OUT: usize = 0;
const IN: usize = 1;

/// A connection to a server. Dropping it hangs up.
pub struct Memif {
    control: File,
    /// By ring. Servers poll, so only the second is ever rung.
    bells: [EventFd; 2],
    /// Both rings, and then their buffers.
    memory: *mut u8,
    buffer_len: usize,
    sent: u16,
    received: u16,
}

// SAFETY: the memory belongs to this value alone, in this process.
unsafe impl Send for Memif {}

impl Memif {
    /// How many frames a ring holds.
    pub const SLOTS: usize = SLOTS;

    /// Connects to the interface 0 of the server at `address`, with buffers of this length side by side. A name that
    /// starts with `@` is abstract, in the calling thread's network namespace. Unless it `polls`, the server rings a bell.
    pub fn connect(address: &Path, buffer_len: usize, polls: bool) -> io::Result<Self> {
        let address = match address.as_os_str().as_encoded_bytes() {
            [b'@', name @ ..] => UnixAddr::new_abstract(name),
            _ => UnixAddr::new(address),
        };
        let control = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
        socket::setsockopt(&control, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
        socket::connect(control.as_raw_fd(), &address?)?;

        let (region, len) = (File::from(memfd_create("memif", MFdFlags::MFD_CLOEXEC)?), Self::memory_len(buffer_len));
        region.set_len(len as u64)?;
        let bell = || EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        let (bells, access) = ([bell()?, bell()?], libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: with no address given, the kernel picks a range that overlaps nothing of ours.
        let memory = unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, region.as_raw_fd(), 0) };
        if memory == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let link = Self { control: control.into(), bells, memory: memory.cast(), buffer_len, sent: 0, received: 0 };
        for ring in [OUT, IN] {
            // SAFETY: the ring lies in the mapping, which nobody else has yet.
            let own = unsafe { &mut *link.ring(ring) };
            (own.cookie, own.flags) = (COOKIE, if polls { POLLED } else { 0 });
            for (slot, descriptor) in own.descriptors.iter_mut().enumerate() {
                (descriptor.len, descriptor.offset) = (buffer_len as u32, link.offset(ring, slot as u16) as u32);
            }
        }
        link.shake_hands(&region)?;
        link.head(IN).store(SLOTS as u16, Ordering::SeqCst);
        Ok(link)
    }

    fn memory_len(buffer_len: usize) -> usize {
        2 * (size_of::<Ring>() + SLOTS * buffer_len)
    }

    fn shake_hands(&self, region: &File) -> io::Result<()> {
        self.expect(Message::Hello)?;
        self.say(Message::Init, &[&VERSION.to_le_bytes()], &[])?;
        self.expect(Message::Ack)?;
        let len = Self::memory_len(self.buffer_len) as u64;
        self.say(Message::AddRegion, &[&[0; 2], &len.to_le_bytes()], &[region.as_raw_fd()])?;
        self.expect(Message::Ack)?;
        for ring in [OUT, IN] {
            let (to_server, offset) = (u16::from(ring == OUT), (ring * size_of::<Ring>()) as u32);
            let fields = [&to_server.to_le_bytes()[..], &[0; 4], &offset.to_le_bytes(), &[SLOTS.ilog2() as u8]];
            self.say(Message::AddRing, &fields, &[self.bells[ring].as_raw_fd()])?;
            self.expect(Message::Ack)?;
        }
        self.say(Message::Connect, &[b"lab"], &[])?;
        self.expect(Message::Connected)
    }

    fn say(&self, kind: Message, fields: &[&[u8]], descriptors: &[RawFd]) -> io::Result<()> {
        let mut message = [&(kind as u16).to_le_bytes()[..], &fields.concat()].concat();
        message.resize(MESSAGE_LEN, 0);
        let rights = Vec::from_iter((!descriptors.is_empty()).then_some(ControlMessage::ScmRights(descriptors)));
        let parts = [IoSlice::new(&message)];
        Ok(socket::sendmsg::<()>(self.control.as_raw_fd(), &parts, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)?)
    }

    fn expect(&self, kind: Message) -> io::Result<()> {
        let mut message = [0; MESSAGE_LEN];
        (&self.control).read_exact(&mut message)?;
        let refusal = || io::Error::other(String::from_utf8_lossy(&message[6..]).replace('\0', ""));
        message.starts_with(&(kind as u16).to_le_bytes()).then_some(()).ok_or_else(refusal)
    }

    fn ring(&self, ring: usize) -> *mut Ring {
        self.memory.cast::<Ring>().wrapping_add(ring)
    }

    fn head(&self, ring: usize) -> &AtomicU16 {
        // SAFETY: the ring lies in the mapping, and the server changes this field only atomically.
        unsafe { &(*self.ring(ring)).head }
    }

    /// Pairs with the server's release, after which it is done with the slots before.
    fn tail(&self, ring: usize) -> u16 {
        // SAFETY: as for `head`.
        unsafe { (*self.ring(ring)).tail.load(Ordering::Acquire) }
    }

    #[inline]
    fn offset(&self, ring: usize, slot: u16) -> usize {
        2 * size_of::<Ring>() + (ring * SLOTS + usize::from(slot) % SLOTS) * self.buffer_len
    }

    /// # Safety
    /// The slot must be the client's: past the tail of the way out, or before that of the way in.
    #[inline]
    unsafe fn slot(&mut self, ring: usize, slot: u16) -> (&mut Descriptor, &mut [u8]) {
        // SAFETY: both lie in the mapping, and the server leaves them alone.
        unsafe {
            let buffer = std::slice::from_raw_parts_mut(self.memory.add(self.offset(ring, slot)), self.buffer_len);
            (&mut (*self.ring(ring)).descriptors[usize::from(slot) % SLOTS], buffer)
        }
    }

    /// How many frames the server has yet to take.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.sent.wrapping_sub(self.tail(OUT)).into()
    }

    /// Sends up to `most` frames, each written by `fill`, which gives its length. Returns how many there was room for.
    #[inline]
    pub fn send(&mut self, most: usize, mut fill: impl FnMut(&mut [u8]) -> usize) -> usize {
        let count = most.min(SLOTS - self.waiting());
        for ahead in 0..count.min(LEAD) {
            claim(self.memory.wrapping_add(self.offset(OUT, self.sent.wrapping_add(ahead as u16))));
        }
        for left in (0..count).rev() {
            if left >= LEAD {
                claim(self.memory.wrapping_add(self.offset(OUT, self.sent.wrapping_add(LEAD as u16))));
            }
            // SAFETY: the ring has room, so the server is done with this slot.
            let (descriptor, buffer) = unsafe { self.slot(OUT, self.sent) };
            let len = fill(buffer) as u32;
            // A line that is not written stays in the server's cache.
            if descriptor.len != len {
                descriptor.len = len;
            }
            self.sent = self.sent.wrapping_add(1);
        }
        if count > 0 {
            // Pairs with the server's acquire, before it reads the slots.
            self.head(OUT).store(self.sent, Ordering::Release);
        }
        count
    }

    /// Shows `each` the frames that have come, and returns how many that was. One that is longer than a buffer is lost.
    #[inline]
    pub fn receive(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        let (count, mut shown, mut goes_on) = (self.tail(IN).wrapping_sub(self.received), 0, false);
        for ahead in (0..count).step_by(4) {
            // SAFETY: the descriptor lies in the mapping, and only its address is taken.
            claim(
                unsafe {
                    &raw const (*self.ring(IN)).descriptors[usize::from(self.received.wrapping_add(ahead)) % SLOTS]
                }
                .cast(),
            );
        }
        for _ in 0..count {
            // SAFETY: the server has filled this slot, and gets it back only below.
            let (descriptor, buffer) = unsafe { self.slot(IN, self.received) };
            if !std::mem::replace(&mut goes_on, descriptor.flags & GOES_ON != 0) && !goes_on {
                each(&buffer[..descriptor.len as usize]);
                shown += 1;
            }
            (descriptor.flags, descriptor.len) = (0, buffer.len() as u32);
            self.received = self.received.wrapping_add(1);
        }
        if count > 0 {
            // Pairs with the server's acquire, before it fills the slots.
            self.head(IN).store(self.received.wrapping_add(SLOTS as u16), Ordering::Release);
        }
        shown
    }
}

impl Drop for Memif {
    fn drop(&mut self) {
        // SAFETY: the range is the mapping, and every borrow of it has ended.
        unsafe { libc::munmap(self.memory.cast(), Self::memory_len(self.buffer_len)) };
    }
}
