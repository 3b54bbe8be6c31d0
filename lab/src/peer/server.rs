//! A backend that says who it is and whom it sees, or echoes.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use nix::sys::socket::{self, SockaddrStorage};

use super::acceptor::{Acceptor, bind_patiently};
use crate::Netns;

/// The request that is answered with the server's name and the source that it sees.
pub(super) const WHO: &str = "who\n";
/// The request after which a TCP connection only echoes.
pub(super) const ECHO: &str = "echo\n";

/// A TCP and UDP server for a [`Client`](crate::Client). It answers an HTTP GET too, and echoes other datagrams.
pub struct Server {
    _acceptors: Vec<Acceptor>,
    sockets: Vec<(Arc<UdpSocket>, JoinHandle<()>)>,
    seen: Arc<Seen>,
}

#[derive(Default)]
struct Seen {
    connections: AtomicUsize,
    datagrams: AtomicUsize,
}

impl Server {
    /// Listens on each address. Name them singly: a wildcard socket may answer UDP from the wrong one.
    #[track_caller]
    pub fn start(host: &Netns, name: &str, addresses: &[SocketAddr]) -> Self {
        let seen = Arc::new(Seen::default());
        let (mut acceptors, mut sockets) = (Vec::new(), Vec::new());
        for &address in addresses {
            let (own_name, counts) = (name.to_owned(), seen.clone());
            acceptors.push(Acceptor::start(host, address, move |stream| {
                counts.connections.fetch_add(1, Ordering::SeqCst);
                serve_stream(&own_name, stream)
            }));
            let socket = Arc::new(bind_patiently(host, address, UdpSocket::bind));
            // Room for bursts while the thread waits for a core.
            socket::setsockopt(&*socket, socket::sockopt::RcvBufForce, &(8 << 20)).expect("a larger buffer");
            let (own_name, counts, serving) = (name.to_owned(), seen.clone(), socket.clone());
            sockets.push((socket, thread::spawn(move || serve_datagrams(&own_name, &serving, &counts))));
        }
        Self { _acceptors: acceptors, sockets, seen }
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.seen.connections.load(Ordering::SeqCst)
    }

    /// How many datagrams it has received.
    pub fn datagrams(&self) -> usize {
        self.seen.datagrams.load(Ordering::SeqCst)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for (socket, thread) in self.sockets.drain(..) {
            // This reports ENOTCONN, yet wakes the reader with a message from nobody.
            let _ = socket::shutdown(socket.as_raw_fd(), socket::Shutdown::Read);
            let _ = thread.join();
        }
    }
}

fn serve_stream(name: &str, mut stream: &TcpStream) -> io::Result<()> {
    let identity = format!("{name} {}\n", stream.peer_addr()?);
    let mut reader = BufReader::with_capacity(1 << 16, stream);
    let mut line = String::new();
    while reader.read_line(&mut line)? > 0 {
        match line.as_str() {
            WHO => stream.write_all(identity.as_bytes())?,
            ECHO => loop {
                let data = reader.fill_buf()?;
                let length = data.len();
                if length == 0 {
                    return Ok(());
                }
                stream.write_all(data)?;
                reader.consume(length);
            },
            "\r\n" => return stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{identity}").as_bytes()),
            _http_header => {}
        }
        line.clear();
    }
    Ok(())
}

fn serve_datagrams(name: &str, socket: &UdpSocket, seen: &Seen) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((length, Some(from))) = socket::recvfrom::<SockaddrStorage>(socket.as_raw_fd(), &mut buffer) {
        let Some(from) = super::raw::socket_address(&from) else { return };
        seen.datagrams.fetch_add(1, Ordering::SeqCst);
        let _ = match &buffer[..length] {
            request if request == WHO.as_bytes() => socket.send_to(format!("{name} {from}\n").as_bytes(), from),
            other => socket.send_to(other, from),
        };
    }
}
