//! AF_XDP, as the kernel's `Documentation/networking/af_xdp.rst` describes it.
//!
//! A worker has one area of frames, and registers it anew with each of its sockets. So a frame goes from any socket to
//! any other with no copy, and each socket still chooses zero-copy for itself; sockets that share one registration must
//! all have the same mode, and the host port can only copy.
//!
//! `xsk-rs` cannot register memory twice, because its UMEM owns its memory. `afxdp` links an old libbpf, whose `xsk_*` symbols
//! silently replace those of other libraries.

mod ring;
mod socket;
mod traffic;

pub(crate) use socket::{Mode, Socket, SocketHandle, takes_multi_buffer};
