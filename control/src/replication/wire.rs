//! What gateways say to each other, and the connection that they say it on.
//!
//! It is TLS 1.3 with the fleet's key as its pre-shared key, and the format's version as its ALPN name. Each message is its
//! length in four bytes, big-endian, and then a `Message` in the postcard encoding. The receiver answers each with one byte.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use causeway_dataplane::spec::Protocol;
use causeway_dataplane::{HashKey, Phase, PortableFlow, PortableTie, Tidings};
use ipnet::IpNet;
use openssl::sha::{sha256, sha512};
use openssl::ssl::{AlpnError, Ssl, SslContext, SslMethod, SslStream, SslVerifyMode, SslVersion, select_next_proto};
use serde::{Deserialize, Serialize};

/// The versions that this build speaks, the newest first, each after its length.
const VERSIONS: &[u8] = b"\x0acauseway/1";
const IDENTITY: &[u8] = b"causeway\0";
const LONGEST_MESSAGE: usize = 1 << 20;
const SHORTEST_KEY: usize = 32;
/// A peer that is silent for this long has gone.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);
/// So many flows, ties or entries always fit one message.
pub(super) const MOST_ITEMS: usize = 2048;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// The first in each direction.
    Hello(Hello),
    Roster(Vec<Entry>),
    Flows(Vec<Flow>),
    /// Each tie's key, its backend's fingerprint, and its age.
    Ties(Vec<(u64, u32, Duration)>),
    /// All that the sender had when it connected has been sent.
    Whole,
    Alive,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub name: String,
    pub address: SocketAddr,
    /// Changes when the gateway has lost its flows.
    pub incarnation: u64,
}

/// The last word on a prefix's name, or on its block.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    /// When it was said, in milliseconds since 1970. The later entry counts.
    pub at: u64,
    pub prefix: IpNet,
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fact {
    Named(Option<String>),
    Unblocked,
    /// Until this time, if any.
    Blocked(Option<u64>),
}

/// What an entry is about. Of two with the same subject, the later counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Block(IpNet),
    Name(IpNet),
}

impl Entry {
    pub fn is_name(&self) -> bool {
        matches!(self.fact, Fact::Named(_))
    }

    pub fn subject(&self) -> Subject {
        if self.is_name() { Subject::Name(self.prefix) } else { Subject::Block(self.prefix) }
    }
}

/// The phase and the flags have the numbers that a stored record has.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Flow {
    protocol: Protocol,
    /// The client, the frontend, the translated client and the backend.
    ends: [SocketAddr; 4],
    neighbour: Option<SocketAddr>,
    phase: u8,
    flags: u64,
    sequences: [u32; 2],
    /// The age and the idle time, in milliseconds.
    times: [u64; 2],
    is_taken: bool,
}

impl From<Tidings> for Flow {
    fn from(Tidings { flow, is_taken }: Tidings) -> Self {
        let PortableFlow { protocol, client, frontend, translated_client, backend, neighbour, sequences, .. } = flow;
        let (ends, times) =
            ([client, frontend, translated_client, backend], [flow.age, flow.idle].map(|it| it.as_millis() as u64));
        Self {
            protocol,
            ends,
            neighbour,
            phase: flow.phase as u8,
            flags: flow.flags.into(),
            sequences,
            times,
            is_taken,
        }
    }
}

impl Flow {
    pub fn tidings(&self) -> Option<Tidings> {
        let Self {
            protocol, ends: [client, frontend, translated_client, backend], neighbour, sequences, is_taken, ..
        } = *self;
        let ([age, idle], phase, flags) =
            (self.times.map(Duration::from_millis), Phase::from_repr(self.phase)?, self.flags.into());
        let flow = PortableFlow {
            protocol,
            client,
            frontend,
            translated_client,
            backend,
            neighbour,
            phase,
            flags,
            sequences,
            age,
            idle,
        };
        Some(Tidings { flow, is_taken })
    }
}

impl Message {
    pub fn of_ties(ties: &[PortableTie]) -> Self {
        Self::Ties(ties.iter().map(|tie| (tie.key, tie.fingerprint, tie.age)).collect())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).expect("plain data always encodes into a vector");
        let length = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        bytes
    }

    /// A message that is too long or makes no sense is `InvalidData`.
    pub fn read(stream: &mut impl Read) -> io::Result<Self> {
        let (mut length, invalid) = ([0; 4], |why: String| io::Error::new(io::ErrorKind::InvalidData, why));
        // TLS has its own errors for a record that is forged or replayed.
        let mut fill = |to: &mut [u8]| {
            stream
                .read_exact(to)
                .map_err(|it| if it.kind() == io::ErrorKind::Other { invalid(it.to_string()) } else { it })
        };
        fill(&mut length)?;
        let length = Some(u32::from_be_bytes(length) as usize).filter(|&it| it <= LONGEST_MESSAGE);
        let mut bytes = vec![0; length.ok_or_else(|| invalid("a message is too long".into()))?];
        fill(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|error| invalid(format!("a message makes no sense: {error}")))
    }
}

/// The fleet's secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Vec<u8>);

impl Key {
    /// White space around it is no part of it.
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut bytes));
        let cause = match read {
            Ok(_) if bytes.trim_ascii().len() >= SHORTEST_KEY => return Ok(Self(bytes.trim_ascii().into())),
            Ok(_) => format!("it has fewer than {SHORTEST_KEY} bytes"),
            Err(error) => error.to_string(),
        };
        Err(format!("{}: {cause}; give every gateway one key, made with `openssl rand -hex 32`", path.display()))
    }

    pub fn for_ties(&self) -> HashKey {
        let digest = sha512(&[b"causeway ties ", &self.0[..]].concat());
        HashKey::new(std::array::from_fn(|n| u64::from_le_bytes(digest.as_chunks().0[n])))
    }

    /// It has no certificate, so only a holder of the key can finish a call to it.
    pub(super) fn context(&self) -> io::Result<SslContext> {
        let (mut context, secret) = (SslContext::builder(SslMethod::tls())?, sha256(&self.0));
        context.set_min_proto_version(Some(SslVersion::TLS1_3))?;
        context.set_ciphersuites("TLS_AES_128_GCM_SHA256")?;
        context.set_num_tickets(0)?;
        context.set_alpn_protos(VERSIONS)?;
        context
            .set_alpn_select_callback(|_, offered| select_next_proto(VERSIONS, offered).ok_or(AlpnError::ALERT_FATAL));
        context.set_psk_server_callback(move |_, _, mut key| Ok(key.write(&secret).unwrap_or(0)));
        context.set_psk_client_callback(move |_, _, mut identity, mut key| {
            Ok(identity.write(IDENTITY).and(key.write(&secret)).unwrap_or(0))
        });
        Ok(context.build())
    }
}

pub(super) type Stream = SslStream<TcpStream>;

/// Shakes hands, as the end that has called or the other, and exchanges greetings.
pub(super) fn secure(
    context: &SslContext,
    socket: TcpStream,
    is_caller: bool,
    own: &Hello,
) -> io::Result<(Stream, Hello)> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_nodelay(true)?;
    let mut ssl = Ssl::new(context)?;
    // No certificate is trusted, so a caller accepts nothing but the key.
    ssl.set_verify(if is_caller { SslVerifyMode::PEER } else { SslVerifyMode::NONE });
    let mut stream = SslStream::new(ssl, socket)?;
    let failed =
        |error| io::Error::other(format!("the handshake failed, as it does with another key or version ({error})"));
    if is_caller { stream.connect() } else { stream.accept() }.map_err(failed)?;
    stream.write_all(&Message::Hello(own.clone()).encode())?;
    match Message::read(&mut stream)? {
        Message::Hello(hello) => Ok((stream, hello)),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it did not begin with a greeting")),
    }
}
