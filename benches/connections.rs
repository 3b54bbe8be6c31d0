//! Short connections to one backend through one SNAT address, for several times as many as there are SNAT ports.
//!
//! `cargo bench --bench connections [-- --quick]`, as root. The clients, the backend and `dpd` share the machine.

#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "report/mod.rs"]
mod report;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use causeway_lab::{Dpd, Family, Service, Topology, plan, wait_for};
use nix::sys::socket::{self, Backlog};

use crate::report::{OURS, Report, Target};

const TARGET: f64 = 5000.0;
const SNAT_PORTS: usize = 16384;
/// Connections under way at once. One that meets the backend's TIME-WAIT on a reused port takes a few milliseconds more,
/// so with few the benchmark would measure that wait and not the rate.
const CLIENTS: usize = 128;
/// Less than TCP waits before it sends a SYN again.
const STALL: Duration = Duration::from_millis(900);
const PATIENCE: Duration = Duration::from_secs(10);

/// Who closes first, and so is left holding the ports in TIME-WAIT.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Closer {
    Client,
    Backend,
}

fn await_close(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

fn serve(mut stream: TcpStream, closer: Closer) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.read_exact(&mut [0])?;
    stream.write_all(b"!")?;
    if closer == Closer::Client { await_close(&stream) } else { Ok(()) }
}

fn call(frontend: SocketAddr, closer: Closer) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&frontend, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])?;
    if closer == Closer::Backend { await_close(&stream) } else { Ok(()) }
}

fn measure(report: &mut Report, family: Family, closer: Closer, wraps: usize) {
    let net = Topology::new();
    // The one client stands for many, so its own ports must not be what runs out.
    net.internet.sysctl("net/ipv4/tcp_max_tw_buckets", "0");
    let web = Service::new("web", plan::cluster_ip(10)).load_balancer([plan::ingress_ip(1)]).backends([plan::A]);
    let mut config = Topology::config();
    config["conntrack"]["maxFlows"] = (1 << 20).into();
    let dpd = Dpd::with_manifests(&net.gateway, config, &web.objects());
    let (frontend, backend) = (plan::ingress_ip(1).port(family, 80), plan::A.port(family, plan::BACKEND_PORT));
    let listener = wait_for("the backend listens", || net.pods.enter(|| TcpListener::bind(backend)).ok());
    socket::listen(&listener, Backlog::MAXCONN).expect("a longer backlog");

    let (failed, stalled) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let client = || {
        for _ in 0..SNAT_PORTS / CLIENTS {
            let start = Instant::now();
            if call(frontend, closer).is_err() {
                failed.fetch_add(1, Ordering::SeqCst);
                return;
            }
            stalled.fetch_add((start.elapsed() > STALL).into(), Ordering::SeqCst);
        }
    };
    let wrap = |_| {
        let start = Instant::now();
        net.internet.enter(|| thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(client)))));
        SNAT_PORTS as f64 / start.elapsed().as_secs_f64()
    };
    let rates: Vec<f64> = thread::scope(|scope| {
        for _ in 0..CLIENTS {
            // The client counts any failure.
            scope.spawn(|| listener.incoming().map_while(Result::ok).for_each(|stream| drop(serve(stream, closer))));
        }
        let rates = (0..wraps).map(wrap).collect();
        socket::shutdown(listener.as_raw_fd(), socket::Shutdown::Both).expect("the listener is open");
        rates
    });

    let case = |what| format!("{}, {closer:?} closes first: {what}", family.name());
    report.figure(&case("the fastest run"), OURS, rates.iter().copied().fold(0.0, f64::max), "a second");
    let slowest = rates.iter().copied().fold(f64::INFINITY, f64::min);
    report.judge(&case("the slowest run"), slowest, "a second", Target::AtLeast(TARGET));
    report.figure(&case("stalled"), OURS, stalled.into_inner() as f64, "connections");
    report.judge(&case("failed"), failed.into_inner() as f64, "connections", Target::AtMost(0.0));
    println!("drops: {}", dpd.ctl("stats")["drops"]);
}

fn main() -> ExitCode {
    let is_quick = std::env::args().any(|argument| argument == "--quick");
    let (families, wraps) = if is_quick { (&[Family::V4][..], 2) } else { (&Family::BOTH[..], 5) };
    println!("Connections in {wraps} runs through all {SNAT_PORTS} SNAT ports:");
    let mut report = Report::default();
    for &family in families {
        for closer in [Closer::Client, Closer::Backend] {
            measure(&mut report, family, closer, wraps);
        }
    }
    report.exit_code()
}
