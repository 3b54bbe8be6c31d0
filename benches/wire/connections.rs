//! What an application sees: bulk TCP, connections a second and round trips, directly and through OpenVPN.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use causeway_lab::{DEADLINE, Family, Netns, OpenVpn, Service, Topology, eventually, plan};

use crate::Options;
use crate::contender::Contender;
use crate::report::{Report, can_run, quantile};
use crate::threads::Cores;

// A connection's first byte says what the server is to do with it.
const DISCARD: u8 = b'd';
const ECHO: u8 = b'e';
const CLOSE: u8 = b'c';
const STOP: u8 = b's';

const FIGURES: [(&str, &str); 5] = [
    ("bulk TCP", "Gbit/s"),
    ("connections", "per second"),
    ("round trip, median", "µs"),
    ("round trip, 99th percentile", "µs"),
    ("round trip, 99.9th percentile", "µs"),
];

fn serve(listener: &TcpListener) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 18];
    loop {
        let (mut stream, mut request) = (listener.accept()?.0, [CLOSE]);
        stream.set_nodelay(true)?;
        stream.read(&mut request).map(drop)?;
        match request[0] {
            DISCARD => while stream.read(&mut buffer)? > 0 {},
            ECHO => {
                while stream.read(&mut request)? > 0 {
                    stream.write_all(&request)?;
                }
            }
            STOP => return Ok(()),
            _ => {}
        }
    }
}

fn open(to: SocketAddr, request: u8) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&to, DEADLINE)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    stream.write_all(&[request])?;
    Ok(stream)
}

/// Does `step` again and again for `time`, and returns the seconds that each took.
fn repeat(time: Duration, mut step: impl FnMut() -> io::Result<()>) -> io::Result<Vec<f64>> {
    let (started, mut seconds) = (Instant::now(), Vec::new());
    while started.elapsed() < time {
        let before = Instant::now();
        step()?;
        seconds.push(before.elapsed().as_secs_f64());
    }
    Ok(seconds)
}

/// The values of `FIGURES`, from one client that does one thing at a time.
fn measure(to: SocketAddr, time: Duration) -> io::Result<[f64; 5]> {
    let (mut stream, block, started) = (open(to, DISCARD)?, vec![0; 1 << 18], Instant::now());
    let blocks = repeat(time, || stream.write_all(&block))?.len();
    stream.shutdown(std::net::Shutdown::Write)?;
    stream.read_to_end(&mut Vec::new())?;
    let gigabits = (blocks * block.len() * 8) as f64 / 1e9 / started.elapsed().as_secs_f64();

    let mut stream = open(to, ECHO)?;
    let mut trips = repeat(time, || stream.write_all(&[0]).and_then(|()| stream.read_exact(&mut [0])))?;
    drop(stream);
    let [median, slow, slowest] = [0.5, 0.99, 0.999].map(|share| 1e6 * quantile(&mut trips, share));

    let connections = repeat(time, || open(to, CLOSE)?.read_to_end(&mut Vec::new()).map(drop))?;
    Ok([gigabits, connections.len() as f64 / connections.iter().sum::<f64>(), median, slow, slowest])
}

fn measure_from(client: &Netns, time: Duration) -> [f64; 5] {
    let frontend = plan::cluster_ip(11).port(Family::V4, 80);
    client.enter(|| {
        eventually("the Service answers", || TcpStream::connect_timeout(&frontend, Duration::from_secs(1)).is_ok());
        measure(frontend, time).expect("the connections work")
    })
}

pub fn compare(contenders: &[Contender<'_>], cores: Cores, options: &Options, report: &mut Report) {
    let has_vpn = can_run("connections through the VPN", &["openvpn"]);
    let time = Duration::from_millis(if options.quick { 300 } else { 1000 });
    let service =
        Service::new("connections", plan::cluster_ip(11)).only(Family::V4).backends([plan::A, plan::B, plan::C]);
    let mut results: BTreeMap<_, Vec<[f64; 5]>> = BTreeMap::new();
    for &contender in contenders.iter().cycle().take(contenders.len() * options.rounds()) {
        let net = Topology::new();
        let listener = net.pods.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, plan::BACKEND_PORT)));
        let server = std::thread::spawn(move || serve(&listener?));
        let endpoint = plan::GATEWAY_WAN.v4.into();
        let vpn = has_vpn.then(|| OpenVpn::start(&net.gateway, endpoint, &net.internet, &plan::SERVICE_CIDRS[..1]));
        let _running = contender.start(&net.gateway, &service, cores.gateway);
        for (path, client) in [("direct", &net.lan)].into_iter().chain(vpn.iter().map(|_| ("VPN", &net.internet))) {
            results.entry((path, contender.name())).or_default().push(measure_from(client, time));
        }
        net.pods.enter(|| open(plan::A.port(Family::V4, plan::BACKEND_PORT), STOP)).expect("the server listens");
        server.join().expect("the server does not panic").expect("the server's connections work");
    }
    for path in ["direct", "VPN"] {
        for (at, (name, unit)) in FIGURES.into_iter().enumerate() {
            for ((_, contender), rounds) in results.iter().filter(|((of, _), _)| *of == path) {
                let mut values: Vec<_> = rounds.iter().map(|round| round[at]).collect();
                report.figure(&format!("{path}: {name}"), contender, quantile(&mut values, 0.5), unit);
            }
        }
    }
}
