//! What dpd's hooks cost bulk TCP that is not a Service's: like networks with and without them, in turn.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use causeway_lab::{DEADLINE, Dpd, Family, Netns, Service, Topology, plan};
use nix::time::ClockId;
use serde_json::json;

use crate::Options;
use crate::report::{OURS, Report, Target, quantile};
use crate::threads::{self, Cores};

/// The transfers are short and many, so that a busy moment of the machine's falls on every setup alike.
const ROUNDS: usize = 240;
const TRANSFER: Duration = Duration::from_millis(30);
const BLOCK_BYTES: usize = 1 << 18;
const TARGET: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
enum Setup {
    NoDpd,
    /// The same again. How far its ratio is from 1 shows the noise.
    Control,
    Default,
    /// With a rule on the forwarded traffic's way out, for other sources.
    Egress,
}

impl Setup {
    const ALL: [Self; 4] = [Self::NoDpd, Self::Control, Self::Default, Self::Egress];

    fn start(self, gateway: &Netns) -> Option<Dpd> {
        let mut config = json!({
            "clusterCIDRs": plan::CLUSTER_CIDRS,
            "serviceCIDRs": plan::SERVICE_CIDRS,
            "interfaces": [
                {"name": "wan", "scheme": "internet-facing"},
                {"name": "lan", "scheme": "internal"},
                {"name": "pods", "scheme": "internal"},
            ],
        });
        match self {
            Self::NoDpd | Self::Control => return None,
            Self::Default => {}
            Self::Egress => config["egress"] = json!([{"from": plan::CLUSTER_CIDRS, "interface": "wan"}]),
        }
        // A node port makes the hooks look at what comes to the host's own addresses.
        let service = Service::new("web", plan::cluster_ip(10)).node_port(30080).backends([plan::A]);
        Some(Dpd::with_manifests(gateway, config, &service.objects())).inspect(assert_hooked)
    }
}

#[derive(Debug)]
struct Sample {
    gigabits_per_second: f64,
    gigabits_per_cpu_second: f64,
}

fn median(samples: &[Sample], figure: fn(&Sample) -> f64) -> f64 {
    quantile(&mut samples.iter().map(figure).collect::<Vec<_>>(), 0.5)
}

/// On veth the kernel forwards a packet, and runs the hooks, on the thread that sent it.
fn thread_cpu_time() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn send(mut stream: TcpStream) -> io::Result<Duration> {
    let (block, started) = (vec![0; BLOCK_BYTES], Instant::now());
    while started.elapsed() < TRANSFER {
        stream.write_all(&block)?;
    }
    thread_cpu_time()
}

/// Returns the bytes too.
fn receive(mut stream: TcpStream) -> io::Result<(usize, Duration)> {
    let (mut block, mut bytes) = (vec![0; BLOCK_BYTES], 0);
    loop {
        match stream.read(&mut block)? {
            0 => return Ok((bytes, thread_cpu_time()?)),
            more => bytes += more,
        }
    }
}

fn transfer(client: &Netns, listener: &TcpListener, cores: Cores) -> io::Result<Sample> {
    let sending = client.enter(|| TcpStream::connect_timeout(&listener.local_addr()?, DEADLINE))?;
    let (receiving, _) = listener.accept()?;
    sending.set_write_timeout(Some(DEADLINE))?;
    receiving.set_read_timeout(Some(DEADLINE))?;
    let started = Instant::now();
    let (sent, received) = std::thread::scope(|scope| {
        let sender = scope.spawn(|| threads::on_core(cores.traffic, || send(sending)));
        let received = threads::on_core(cores.gateway, || receive(receiving));
        (sender.join().expect("the sender does not panic"), received)
    });
    let (elapsed, (bytes, receiver_cpu)) = (started.elapsed(), received?);
    let gigabits = (bytes * 8) as f64 / 1e9;
    Ok(Sample {
        gigabits_per_second: gigabits / elapsed.as_secs_f64(),
        gigabits_per_cpu_second: gigabits / (sent? + receiver_cpu).as_secs_f64(),
    })
}

/// A ratio says nothing unless the hooks were there.
fn assert_hooked(dpd: &Dpd) {
    let status = dpd.ctl("status");
    for name in ["wan", "lan"] {
        let interface = status["interfaces"].as_array().into_iter().flatten().find(|it| it["name"] == name);
        let attachment = interface.and_then(|interface| interface["attachment"].as_str());
        assert!(attachment.is_some_and(|how| how == "tc" || how.starts_with("xdp")), "{name} has no hook: {status}");
    }
}

/// Sends from `lan` to `to` in each setup's network in turn, and returns the samples by `Setup`.
fn measure(nets: &[Topology; 4], to: SocketAddr, cores: Cores, options: &Options) -> [Vec<Sample>; 4] {
    let listeners = nets.each_ref().map(|net| {
        let receiver = if plan::INTERNET.both().contains(&to.ip()) { &net.internet } else { &net.gateway };
        receiver.enter(|| TcpListener::bind(to)).expect("the address is the receiver's")
    });
    let mut samples: [Vec<Sample>; 4] = Default::default();
    for round in 0..if options.quick { 4 } else { ROUNDS } {
        // Each setup goes first as often as the others.
        for setup in Setup::ALL.into_iter().cycle().skip(round).take(Setup::ALL.len()) {
            let at = setup as usize;
            let sample = transfer(&nets[at].lan, &listeners[at], cores).expect("the transfer works");
            if options.verbose {
                println!("to {to}, {setup:?}: {sample:.2?}");
            }
            samples[at].push(sample);
        }
    }
    samples
}

pub fn compare(cores: Cores, options: &Options, report: &mut Report) {
    let nets = Setup::ALL.map(|_| Topology::new());
    let _running = Setup::ALL.map(|setup| setup.start(&nets[setup as usize].gateway));
    for (path, receiver) in [("forwarded", plan::INTERNET), ("to the host", plan::GATEWAY_LAN)] {
        for family in Family::BOTH {
            let samples = measure(&nets, receiver.port(family, 5001), cores, options);
            let rate = |setup: Setup| median(&samples[setup as usize], |sample| sample.gigabits_per_second);
            let per_cpu = |setup: Setup| median(&samples[setup as usize], |sample| sample.gigabits_per_cpu_second);
            let (name, unit) = (format!("not ours, {path}, {}", family.name()), "times no dpd");
            report.figure(&name, "no dpd", rate(Setup::NoDpd), "Gbit/s");
            report.figure(&format!("{name}, control"), "no dpd", rate(Setup::Control) / rate(Setup::NoDpd), unit);
            for (setup, suffix) in [(Setup::Default, ""), (Setup::Egress, ", with an egress rule")] {
                let name = format!("{name}{suffix}");
                report.judge(&name, rate(setup) / rate(Setup::NoDpd), unit, Target::AtLeast(TARGET));
                report.figure(&format!("{name}, per CPU second"), OURS, per_cpu(setup) / per_cpu(Setup::NoDpd), unit);
            }
        }
    }
}
