//! Opens a device with a queue for each worker, and closes it when the last of them lets go.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use causeway_dataplane::spec::Mac;

use super::DpdkError;
use super::ffi::{self, RawDevice};
use super::library::{self, c_string, check};
use super::queue::Queue;
use super::stand_in::StandIn;
use crate::port::frames::FRAMING;
use crate::port::{LONGEST_POLLED, Port, SocketDrops};

/// For each worker: enough for its receive ring, its cache, a batch, and the send rings of `MOST_DEVICES`.
const BUFFERS: u32 = 8191;
/// Some drivers take no smaller buffer, and others use only whole KiB of one.
const LEAST_ROOM: u32 = 2048;

/// What a device is opened for. A change of any of it takes a new opening.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    /// The name of its tap device.
    pub interface: String,
    /// A PCI address or a virtual device's name, and any options after commas.
    pub arguments: String,
    pub is_pci: bool,
    pub is_memif: bool,
    /// Some device of the gateway is a PCI one. All have the same kind of memory, which the first decides.
    pub wants_huge_pages: bool,
    pub mtu: u32,
}

/// A port of DPDK's, which is closed on drop.
struct Probed(RawDevice);

impl Drop for Probed {
    fn drop(&mut self) {
        // SAFETY: the port was probed, and no queue of it is left.
        unsafe { ffi::cw_close(self.0.port) }
    }
}

/// An open device. Its queues share it.
pub(crate) struct Device {
    probed: Probed,
    pub(super) pool: *mut c_void,
    /// The bytes that each buffer of the pool holds.
    pub(super) room: usize,
    /// One for each queue.
    pub(super) stand_ins: Vec<StandIn>,
    /// The tap's MAC, in the low bytes. Frames for any other are the kernel's.
    pub(super) mac: AtomicU64,
    /// Frames that were longer than a buffer.
    pub(super) oversized: AtomicU64,
    /// Frames of the kernel's that found the send ring full.
    pub(super) unsent: AtomicU64,
}

// SAFETY: DPDK's pools are made to be used by any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and a queue of the port is used only through its own `Queue`.
unsafe impl Sync for Device {}

impl Device {
    /// Gives the device, and a port for each of the workers on `cores` that it has a queue for.
    pub fn open(spec: &DeviceSpec, cores: &[usize]) -> Result<(Arc<Self>, Vec<impl Port + use<>>), DpdkError> {
        let (DeviceSpec { interface, arguments, mtu, .. }, workers) = (spec, cores.len());
        let room = (mtu + FRAMING).next_multiple_of(1024).max(LEAST_ROOM);
        if room as usize > LONGEST_POLLED {
            return Err(DpdkError::Configure { mtu: *mtu, cause: "no buffer is that large".into() });
        }
        library::ensure_started(spec.is_pci, spec.wants_huge_pages, cores)?;
        let (name, arguments) = (c_string(arguments.split(',').next().unwrap_or_default()), c_string(arguments));
        let mut raw = RawDevice { queues: workers as u16, ..RawDevice::default() };
        // SAFETY: DPDK has been started, and the strings outlive the call.
        check(|| unsafe { ffi::cw_probe(name.as_ptr(), arguments.as_ptr(), &mut raw) }).map_err(DpdkError::Probe)?;
        let (mut probed, mut pool) = (Probed(raw), std::ptr::null_mut());

        // Memif devices keep no buffer in a ring, so they share a pool, and the cache holds fewer buffers.
        let (owner, count) = (if spec.is_memif { "*" } else { interface }, BUFFERS * workers as u32);
        let name = c_string(&format!("{owner}/{room}"));
        // SAFETY: the port has been probed, and the string outlives the call.
        check(|| unsafe { ffi::cw_pool(name.as_ptr(), raw.port, count, room as u16, &mut pool) })
            .map_err(|_| DpdkError::Buffers { mebibytes: (count as usize * room as usize).div_ceil(1 << 20) })?;
        // SAFETY: the port has been probed, and the pool is never freed.
        check(|| unsafe { ffi::cw_configure(&mut probed.0, *mtu as u16, pool) })
            .map_err(|cause| DpdkError::Configure { mtu: *mtu, cause })?;

        let RawDevice { port, queues, finishes_checksums, .. } = probed.0;
        let stand_ins = (0..queues).map(|_| StandIn::open(interface, finishes_checksums)).collect::<Result<_, _>>()?;
        let (mac, oversized, unsent) = Default::default();
        let device = Arc::new(Self { probed, pool, room: room as usize, stand_ins, mac, oversized, unsent });
        let ports = (0..queues).map(|queue| Queue::new(device.clone(), port, queue)).collect();
        Ok((device, ports))
    }

    pub fn queues(&self) -> u32 {
        self.probed.0.queues.into()
    }

    /// The MAC that the device came with.
    pub fn own_mac(&self) -> Mac {
        self.probed.0.mac
    }

    pub fn set_mac(&self, [a, b, c, d, e, f]: Mac) {
        self.mac.store(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), Ordering::SeqCst);
    }

    /// Gives the tap a carrier if the device has a link, and says whether it has.
    pub fn follow_link(&self) -> bool {
        // SAFETY: the port is open.
        let is_up = unsafe { ffi::cw_is_up(self.probed.0.port) };
        // This fails only if the tap has been deleted, which the kernel announces.
        self.stand_ins.first().map(|stand_in| stand_in.set_carrier(is_up));
        is_up
    }

    /// Whether the device has been reset from outside, after which it works only if it is opened anew.
    pub fn needs_reopening(&self) -> bool {
        // SAFETY: the port is open.
        unsafe { ffi::cw_needs_reopening(self.probed.0.port) }
    }

    pub fn drops(&self) -> SocketDrops {
        let mut losses = [0; 3];
        // SAFETY: the port is open.
        unsafe { ffi::cw_losses(self.probed.0.port, &mut losses) };
        let [ring_full, no_frame, faulty] = losses;
        let ring_full = ring_full + self.unsent.load(Ordering::SeqCst);
        SocketDrops { ring_full, no_frame, invalid: faulty + self.oversized.load(Ordering::SeqCst) }
    }
}
