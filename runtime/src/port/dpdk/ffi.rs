//! The functions of `shim.c`, and a packet buffer of DPDK's behind a safe type.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

/// The start of `struct rte_mbuf`. The shim asserts these offsets.
#[repr(C)]
pub struct RawMbuf {
    memory: *mut u8,
    _bus_address: u64,
    headroom: u16,
    _references: u16,
    segments: u16,
    _port: u16,
    _offloads: u64,
    _packet_type: u32,
    packet_len: u32,
    len: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RawDevice {
    pub port: u16,
    pub queues: u16,
    pub mac: [u8; 6],
    pub finishes_checksums: bool,
}

macro_rules! shim {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        #[cfg(feature = "dpdk")]
        unsafe extern "C" {
            $(pub fn $name($($argument: $kind),*) $(-> $result)?;)*
        }
        $(
            #[cfg(not(feature = "dpdk"))]
            pub unsafe fn $name($(_: $kind),*) $(-> $result)? {
                unreachable!("a build without DPDK opens no device")
            }
        )*
    };
}

shim! {
    fn cw_take_complaint(to: *mut u8, room: usize) -> usize;
    fn cw_start(count: c_int, arguments: *mut *mut c_char, await_workers: extern "C" fn()) -> c_int;
    fn cw_enter();
    fn cw_probe(name: *const c_char, arguments: *const c_char, device: &mut RawDevice) -> c_int;
    fn cw_pool(name: *const c_char, port: u16, count: u32, room: u16, pool: &mut *mut c_void) -> c_int;
    fn cw_configure(device: &mut RawDevice, mtu: u16, pool: *mut c_void) -> c_int;
    fn cw_close(port: u16);
    fn cw_is_up(port: u16) -> bool;
    fn cw_needs_reopening(port: u16) -> bool;
    fn cw_losses(port: u16, losses: &mut [u64; 3]);
    fn cw_receive(port: u16, queue: u16, buffers: *mut *mut RawMbuf, room: u16) -> u16;
    fn cw_send(port: u16, queue: u16, buffers: *mut *mut RawMbuf, count: u16) -> u16;
    fn cw_allocate(pool: *mut c_void) -> *mut RawMbuf;
    fn cw_free(buffer: *mut RawMbuf);
    fn cw_finish_checksum(port: u16, queue: u16, buffer: *mut RawMbuf, start: u16, offset: u16) -> bool;
}

/// A buffer that is ours to send or to free. Dropping it would lose it for good.
#[derive(Debug)]
pub struct Mbuf(NonNull<RawMbuf>);

impl Mbuf {
    /// # Safety
    /// The pointer must be null, or a buffer that nobody else has.
    #[inline(always)]
    pub(super) unsafe fn new(raw: *mut RawMbuf) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    #[inline(always)]
    pub(super) fn raw(&self) -> *mut RawMbuf {
        self.0.as_ptr()
    }

    /// The frame, unless it goes on in further buffers.
    ///
    /// # Safety
    /// No other slice of it may exist, and this one must not be used once the buffer is sent or freed.
    #[inline(always)]
    pub(super) unsafe fn bytes<'a>(&self) -> Option<&'a mut [u8]> {
        // SAFETY: the buffer is ours, and its fields describe memory that belongs to it.
        unsafe {
            let RawMbuf { memory, headroom, segments, len, .. } = *self.0.as_ref();
            (segments == 1).then(|| std::slice::from_raw_parts_mut(memory.add(headroom.into()), len.into()))
        }
    }

    /// Whether the frame lies in this buffer.
    pub(super) fn holds(&self, frame: &[u8]) -> bool {
        // SAFETY: the buffer is ours.
        let raw = unsafe { self.0.as_ref() };
        raw.memory.wrapping_add(raw.headroom.into()).cast_const() == frame.as_ptr()
    }

    /// # Safety
    /// The buffer must have room for `len` bytes.
    #[inline(always)]
    pub(super) unsafe fn set_len(&mut self, len: usize) {
        // SAFETY: the buffer is ours.
        let raw = unsafe { self.0.as_mut() };
        (raw.packet_len, raw.len) = (len as u32, len as u16);
    }

    #[inline]
    pub fn free(self) {
        // SAFETY: the buffer is ours, and this consumes its only handle.
        unsafe { cw_free(self.raw()) }
    }
}
