//! One open flow to a server.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use super::server::{ECHO, WHO};

/// Bytes to send. The length is prime, so data that is displaced by whole segments does not match.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let states =
        std::iter::successors(Some(1u32), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)));
    states.map(|state| state.to_be_bytes()[0]).take(65_521).collect()
});

/// What a [`Server`](crate::Server) said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub server: String,
    /// The client's address and port, as the server saw them.
    pub source: SocketAddr,
}

impl Answer {
    /// Reads a server's reply, or the body of its HTTP response.
    pub fn parse(text: &str) -> Option<Self> {
        let (server, source) = text.trim_end().split_once(' ')?;
        Some(Self { server: server.to_owned(), source: source.parse().ok()? })
    }
}

/// A connected socket.
#[derive(Debug)]
pub enum Conversation {
    Tcp(TcpStream),
    Udp(UdpSocket),
}

impl Conversation {
    pub fn local_address(&self) -> SocketAddr {
        match self {
            Self::Tcp(stream) => stream.local_addr(),
            Self::Udp(socket) => socket.local_addr(),
        }
        .expect("a connected socket")
    }

    /// Sets how long to wait for each reply.
    pub fn set_patience(&self, patience: Duration) {
        match self {
            Self::Tcp(stream) => stream.set_read_timeout(Some(patience)),
            Self::Udp(socket) => socket.set_read_timeout(Some(patience)),
        }
        .expect("a timeout above zero");
    }

    /// Asks who is there. A reply that misses the patience is taken for the reply to the next question.
    pub fn try_ask(&mut self) -> io::Result<Answer> {
        let mut buffer = [0; 256];
        let length = match self {
            Self::Udp(socket) => socket.send(WHO.as_bytes()).and_then(|_| socket.recv(&mut buffer))?,
            Self::Tcp(stream) => {
                stream.write_all(WHO.as_bytes())?;
                let mut length = 0;
                while !buffer[..length].ends_with(b"\n") {
                    match stream.read(&mut buffer[length..])? {
                        0 => return Err(ErrorKind::UnexpectedEof.into()),
                        more => length += more,
                    }
                }
                length
            }
        };
        let text = String::from_utf8_lossy(&buffer[..length]);
        text.lines().next().and_then(Answer::parse).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, text))
    }

    #[track_caller]
    pub fn ask(&mut self) -> Answer {
        match self.try_ask() {
            Ok(answer) => answer,
            Err(error) => panic!("no answer on {self:?}: {error}"),
        }
    }

    /// Sends `size` bytes, as one datagram or as a stream, and checks that the same come back. A stream ends with it.
    pub fn try_echo(&mut self, size: usize) -> io::Result<()> {
        match self {
            Self::Udp(socket) => {
                let mut buffer = vec![0; 1 << 16];
                socket.send(&PATTERN[..size])?;
                let length = socket.recv(&mut buffer)?;
                same(&buffer[..length], &PATTERN[..size])
            }
            Self::Tcp(stream) => thread::scope(|scope| {
                let sending = scope.spawn(|| send_stream(stream, size));
                let received = check_stream(stream, size);
                // This frees a sender that is stuck.
                let _ = stream.shutdown(Shutdown::Write);
                received.and(sending.join().expect("the sender does not panic"))
            }),
        }
    }

    #[track_caller]
    pub fn echo(&mut self, size: usize) {
        if let Err(error) = self.try_echo(size) {
            panic!("{size} bytes were not echoed on {self:?}: {error}");
        }
    }
}

fn blocks(size: usize) -> impl Iterator<Item = &'static [u8]> {
    (0..size).step_by(PATTERN.len()).map(move |sent| &PATTERN[..PATTERN.len().min(size - sent)])
}

fn send_stream(mut stream: &TcpStream, size: usize) -> io::Result<()> {
    stream.write_all(ECHO.as_bytes())?;
    blocks(size).try_for_each(|block| stream.write_all(block))
}

fn check_stream(mut stream: &TcpStream, size: usize) -> io::Result<()> {
    let mut buffer = vec![0; PATTERN.len()];
    blocks(size).try_for_each(|block| {
        let received = &mut buffer[..block.len()];
        stream.read_exact(received)?;
        same(received, block)
    })
}

fn same(received: &[u8], sent: &[u8]) -> io::Result<()> {
    if received == sent { Ok(()) } else { Err(io::Error::new(ErrorKind::InvalidData, "other bytes came back")) }
}
