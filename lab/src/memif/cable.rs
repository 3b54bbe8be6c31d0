//! Joins a host's kernel to a memif server, through a tap device and a thread.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use super::Memif;
use crate::Netns;

const BUFFER_LEN: usize = 2048;
const PAUSE_MILLIS: u8 = 10;

#[derive(Default)]
struct Switches {
    is_unplugged: AtomicBool,
    has_ended: AtomicBool,
}

/// It connects whenever the server is there. Its end in the host is `eth0`.
pub struct MemifCable {
    switches: Arc<Switches>,
    thread: Option<JoinHandle<()>>,
}

impl MemifCable {
    /// `address` is as for [`Memif::connect`], in the namespace of `server`.
    #[track_caller]
    pub fn new(host: &Netns, server: &Netns, address: &Path) -> Self {
        let (tap, switches) = (host.enter(make_tap), Arc::<Switches>::default());
        host.ip("link set eth0 up");
        let (shared, address) = (switches.clone(), PathBuf::from(address));
        let thread = server.enter(|| thread::spawn(move || carry(&tap, &address, &shared)));
        Self { switches, thread: Some(thread) }
    }

    /// Unplugged, it hangs up as a peer that dies does.
    pub fn set_plugged(&self, is_plugged: bool) {
        self.switches.is_unplugged.store(!is_plugged, Ordering::SeqCst);
    }
}

impl Drop for MemifCable {
    fn drop(&mut self) {
        self.switches.has_ended.store(true, Ordering::SeqCst);
        self.set_plugged(false);
        self.thread.take().map(JoinHandle::join);
    }
}

fn make_tap() -> File {
    let tap = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let tap = tap.expect("the kernel has /dev/net/tun");
    // SAFETY: the structure is all integers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..4].copy_from_slice(&b"eth0".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
    // SAFETY: the request takes that structure.
    assert_eq!(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }, 0, "cannot make a tap");
    tap
}

fn carry(mut tap: &File, address: &Path, switches: &Switches) {
    let (is_plugged, mut frame) = (|| !switches.is_unplugged.load(Ordering::SeqCst), [0; BUFFER_LEN]);
    while !switches.has_ended.load(Ordering::SeqCst) {
        thread::sleep(Duration::from_millis(PAUSE_MILLIS.into()));
        let Some(Ok(mut link)) = is_plugged().then(|| Memif::connect(address, BUFFER_LEN, false)) else { continue };
        while is_plugged() {
            let mut ready =
                [link.control.as_fd(), link.bells[1].as_fd(), tap.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            // After the handshake a server says only that it is leaving.
            if poll(&mut ready, PAUSE_MILLIS).is_ok() && ready[0].any() == Some(true) {
                break;
            }
            link.bells[1].read().ok();
            link.receive(|frame| _ = tap.write(frame));
            for _ in 0..Memif::SLOTS {
                let Ok(len) = tap.read(&mut frame) else { break };
                link.send(1, |buffer| (&mut *buffer).write(&frame[..len]).unwrap_or(0));
            }
        }
    }
}
