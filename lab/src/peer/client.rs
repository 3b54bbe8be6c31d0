//! Probes that tell an answer, a refusal and silence apart.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use crate::{Answer, Conversation, DEADLINE, Dual, Family, Netns, SILENCE, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];
}

/// What came of one try.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// A reset, or port unreachable.
    Refused,
    Silent,
    /// Any other error, such as no route to the host.
    Failed(ErrorKind),
}

impl From<io::Result<Answer>> for Outcome {
    fn from(result: io::Result<Answer>) -> Self {
        match result.map_err(|error| error.kind()) {
            Ok(answer) => Self::Answered(answer),
            Err(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => Self::Refused,
            Err(ErrorKind::TimedOut | ErrorKind::WouldBlock) => Self::Silent,
            Err(kind) => Self::Failed(kind),
        }
    }
}

impl Outcome {
    /// The name of the server that answered.
    pub fn server(&self) -> Option<&str> {
        match self {
            Self::Answered(answer) => Some(&answer.server),
            _ => None,
        }
    }
}

/// A place to call a [`Server`](crate::Server) from. Each call is a new flow, and a datagram is never sent twice.
#[derive(Clone)]
pub struct Client {
    host: Netns,
    protocol: Protocol,
    source: Option<Dual>,
    port: u16,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} from {}", self.protocol, self.host.name())?;
        self.source.map_or(Ok(()), |source| write!(f, " as {} or {}", source.v4, source.v6))
    }
}

impl Client {
    pub fn new(host: &Netns, protocol: Protocol) -> Self {
        Self { host: host.clone(), protocol, source: None, port: 0 }
    }

    pub fn tcp(host: &Netns) -> Self {
        Self::new(host, Protocol::Tcp)
    }

    pub fn udp(host: &Netns) -> Self {
        Self::new(host, Protocol::Udp)
    }

    /// A TCP and a UDP client.
    pub fn both(host: &Netns) -> [Self; 2] {
        Protocol::BOTH.map(|protocol| Self::new(host, protocol))
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Sends from one of the host's addresses.
    pub fn source(self, address: Dual) -> Self {
        Self { source: Some(address), ..self }
    }

    pub fn source_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    fn bound_socket(&self, family: Family) -> io::Result<OwnedFd> {
        let domain = if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let kind = if self.protocol == Protocol::Tcp { SockType::Stream } else { SockType::Datagram };
        let fd = self.host.enter(|| socket::socket(domain, kind, SockFlag::SOCK_CLOEXEC, None))?;
        if self.port != 0 {
            socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
        }
        if self.source.is_some() || self.port != 0 {
            let source = self.source.unwrap_or(Dual { v4: Ipv4Addr::UNSPECIFIED, v6: Ipv6Addr::UNSPECIFIED });
            socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(source.port(family, self.port)))?;
        }
        Ok(fd)
    }

    /// The kernel picks ports at random, and one that it has picked before would land in the gateway's old flow.
    fn new_udp_flow(&self, to: SocketAddr) -> io::Result<UdpSocket> {
        static USED: Mutex<BTreeSet<(SocketAddr, SocketAddr)>> = Mutex::new(BTreeSet::new());
        // A bound, for callers that use up the ports.
        let mut tries_left = if self.port == 0 { 16 } else { 1 };
        loop {
            let socket = UdpSocket::from(self.bound_socket(Family::of(to.ip()))?);
            socket.connect(to)?;
            tries_left -= 1;
            if USED.lock().expect("no holder panics").insert((socket.local_addr()?, to)) || tries_left == 0 {
                return Ok(socket);
            }
        }
    }

    /// Connects, waiting up to `patience` for that and for each later reply.
    pub fn try_open(&self, to: SocketAddr, patience: Duration) -> io::Result<Conversation> {
        let conversation = match self.protocol {
            Protocol::Tcp => {
                let stream = TcpStream::from(self.bound_socket(Family::of(to.ip()))?);
                stream.set_nodelay(true)?;
                // The send timeout bounds a blocking connect too.
                stream.set_write_timeout(Some(patience))?;
                match socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(to)) {
                    Err(nix::Error::EINPROGRESS) => return Err(ErrorKind::TimedOut.into()),
                    result => result?,
                }
                Conversation::Tcp(stream)
            }
            Protocol::Udp => Conversation::Udp(self.new_udp_flow(to)?),
        };
        conversation.set_patience(patience);
        Ok(conversation)
    }

    #[track_caller]
    pub fn open(&self, to: SocketAddr) -> Conversation {
        match self.try_open(to, DEADLINE) {
            Ok(conversation) => conversation,
            Err(error) => panic!("{self} to {to}: {error}"),
        }
    }

    /// One try.
    pub fn probe(&self, to: SocketAddr, patience: Duration) -> Outcome {
        self.try_open(to, patience).and_then(|mut conversation| conversation.try_ask()).into()
    }

    /// One try, which must be answered.
    #[track_caller]
    pub fn ask(&self, to: SocketAddr) -> Answer {
        match self.probe(to, DEADLINE) {
            Outcome::Answered(answer) => answer,
            other => panic!("{self} to {to}: expected an answer, got {other:?}"),
        }
    }

    /// The servers that answer `tries` new flows, all of which must be answered, in order and joined by commas.
    #[track_caller]
    pub fn survey(&self, to: SocketAddr, tries: usize) -> String {
        let mut servers = BTreeSet::new();
        for _ in 0..tries {
            servers.insert(self.ask(to).server);
        }
        Vec::from_iter(servers).join(",")
    }

    /// Tries until `server` answers, for a change that is still on its way.
    #[track_caller]
    pub fn await_server(&self, to: SocketAddr, server: &str) {
        eventually(&format!("{self} to {to} reaches {server}"), || self.probe(to, SILENCE).server() == Some(server));
    }

    #[track_caller]
    pub fn assert_refused(&self, to: SocketAddr) {
        assert_eq!(self.probe(to, DEADLINE), Outcome::Refused, "{self} to {to}");
    }

    /// Asserts that nothing comes back from any of the addresses, which are tried at the same time.
    #[track_caller]
    pub fn assert_silent(&self, to: impl IntoIterator<Item = SocketAddr>) {
        Self::assert_all_silent(std::slice::from_ref(self), to);
    }

    /// [`assert_silent`](Self::assert_silent) for several clients at the same time.
    #[track_caller]
    pub fn assert_all_silent(clients: &[Self], to: impl IntoIterator<Item = SocketAddr>) {
        let tries: Vec<_> = to.into_iter().flat_map(|to| clients.iter().map(move |client| (client, to))).collect();
        assert!(!tries.is_empty(), "nothing to try");
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let probes: Vec<_> =
                tries.iter().map(|&(client, to)| scope.spawn(move || client.probe(to, SILENCE))).collect();
            probes.into_iter().map(|probe| probe.join().expect("a probe does not panic")).collect()
        });
        for ((client, to), outcome) in tries.into_iter().zip(outcomes) {
            assert_eq!(outcome, Outcome::Silent, "{client} to {to}");
        }
    }

    /// Whether one echo request draws its reply.
    pub fn ping(host: &Netns, to: IpAddr, patience: Duration) -> bool {
        let arguments = ["-n", "-c", "1", "-W", &patience.as_secs_f32().to_string(), &to.to_string()];
        host.command("ping").args(arguments).output().expect("ping runs").status.success()
    }
}
