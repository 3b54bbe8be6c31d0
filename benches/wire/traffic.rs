//! Makes the packets, and loads the programs of `traffic.c`, which address and count them.

use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use causeway_lab::{Netns, output_of, scratch_dir};
use etherparse::PacketBuilder;
use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder, ProgramMut, Xdp, XdpFlags};
use nix::sys::socket::{setsockopt, sockopt};

const BURST: usize = 64;
/// With the headers, and the frame check sequence that a wire adds, this makes 64 bytes.
const PAYLOAD_BYTES: usize = 18;
const WORD_BYTES: usize = 64;

static COMPILED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (dir, root) = (scratch_dir("traffic"), env!("CARGO_MANIFEST_DIR"));
    let object = dir.path().join("traffic.o");
    let mut clang = Command::new(std::env::var("CLANG").unwrap_or_else(|_| "clang".into()));
    clang.args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Werror", "-c", "-o"]).arg(&object);
    clang.arg(format!("-idirafter/usr/include/{}-linux-gnu", std::env::consts::ARCH));
    output_of(clang.arg(format!("-I{root}/runtime/bpf")).arg(format!("{root}/benches/wire/traffic.c")));
    std::fs::read(object).expect("clang wrote its output")
});

#[derive(Clone, Copy)]
pub enum Word {
    Model,
    GatewayLink,
    Port,
    FirstFlow,
    Flows,
    Sent,
    Delivered,
}

/// Which clients the packets come from.
#[derive(Clone, Copy)]
pub enum Flows {
    /// At random from the first so many.
    Known(u64),
    /// Each of `count` once.
    New { first: u64, count: u64 },
}

pub struct Traffic(Object);

impl Traffic {
    pub fn load() -> Self {
        Self(ObjectBuilder::default().open_memory(&COMPILED).and_then(|open| open.load()).expect("the programs load"))
    }

    fn program(&self, name: &str) -> ProgramMut<'_> {
        self.0.progs_mut().find(|program| program.name() == name).expect("traffic.c has the program")
    }

    pub fn attach(&self, name: &str, host: &Netns, interface: &str) {
        let (program, link) = (self.program(name), host.index(interface) as i32);
        if let Err(error) = host.enter(|| Xdp::new(program.as_fd()).attach(link, XdpFlags::DRV_MODE)) {
            panic!("cannot attach XDP to {interface}: {error}; its driver must have native XDP");
        }
    }

    fn write(&self, word: Word, bytes: &[u8]) {
        let mut line = [0; WORD_BYTES];
        line[..bytes.len()].copy_from_slice(bytes);
        let state = self.0.maps().next().expect("traffic.c has a map");
        state.update(&(word as u32).to_ne_bytes(), &line, MapFlags::ANY).expect("the word exists");
    }

    pub fn set(&self, word: Word, value: u64) {
        self.write(word, &value.to_ne_bytes());
    }

    pub fn get(&self, word: Word) -> u64 {
        let state = self.0.maps().next().expect("traffic.c has a map");
        let line = state.lookup(&(word as u32).to_ne_bytes(), MapFlags::ANY).ok().flatten().expect("the word exists");
        u64::from_ne_bytes(*line.first_chunk().expect("a whole line"))
    }

    pub fn aim(&self, next_hop: [u8; 6], to: SocketAddrV4) {
        let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], next_hop).ipv4([0; 4], to.ip().octets(), 64);
        let (headers, mut frame) = (headers.udp(4000, to.port()), Vec::new());
        headers.write(&mut frame, &[0; PAYLOAD_BYTES]).expect("a small datagram");
        self.write(Word::Model, &frame);
    }

    /// Sends `rate` packets a second from this thread, for `time` at most. Returns their count, and the time taken.
    pub fn send(&self, socket: &UdpSocket, flows: Flows, rate: f64, time: Duration) -> (u64, Duration) {
        let (first, known, count) = match flows {
            Flows::Known(flows) => (0, flows, usize::MAX),
            Flows::New { first, count } => (first, 0, count as usize),
        };
        self.set(Word::FirstFlow, first);
        self.set(Word::Flows, known);
        self.set(Word::Sent, 0);
        // The kernel cuts one large datagram into a burst, which is the cheapest way to make packets.
        setsockopt(socket, sockopt::UdpGsoSegment, &(PAYLOAD_BYTES as i32)).expect("the kernel has UDP GSO");
        let (started, pause) = (Instant::now(), Duration::from_secs_f64(BURST as f64 / rate));
        let mut due = started;
        for _ in 0..count.div_ceil(BURST) {
            let now = std::iter::repeat_with(Instant::now).find(|&now| now >= due).expect("time goes on");
            if now - started >= time {
                break;
            }
            // Time that was lost is not made up for by a flood.
            due = if now - due > 3 * pause { now } else { due } + pause;
            socket.send(&[0; BURST * PAYLOAD_BYTES]).expect("the generator's link is up");
        }
        (self.get(Word::Sent), started.elapsed())
    }
}
