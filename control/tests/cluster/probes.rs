//! Probes of backends on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use causeway_control::fleet::Prober;
use causeway_control::plan::{Probe, ProbeKind};
use causeway_lab::{Netns, SILENCE, wait_for};
use tokio::sync::mpsc;

use crate::gateway::{Runtime, config};

fn prober(runtime: &Runtime, settings: &str, probes: Vec<Probe>) -> (Prober, mpsc::Receiver<(Probe, Option<String>)>) {
    let (sender, verdicts) = mpsc::channel(16);
    let mut prober = Prober::new(config(&format!("probes: {settings}")).probes, sender);
    runtime.enter(|| prober.set_probes(probes));
    (prober, verdicts)
}

/// A starved machine may fail a probe that should pass, so other verdicts may come first.
#[track_caller]
fn expect(verdicts: &mut mpsc::Receiver<(Probe, Option<String>)>, passes: bool) {
    wait_for(&format!("the verdict is {passes}"), || {
        verdicts.try_recv().ok().filter(|verdict| verdict.1.is_none() == passes)
    });
}

#[test]
fn a_tcp_backend_leaves_and_returns() {
    let host = Netns::new("probed");
    let runtime = Runtime::start_in(&host);
    let address: SocketAddr = "[::1]:8080".parse().unwrap();
    let (_prober, mut verdicts) = prober(&runtime, "{interval: 50ms}", vec![Probe { address, kind: ProbeKind::Tcp }]);
    expect(&mut verdicts, false);
    let listener = host.enter(|| TcpListener::bind(address)).unwrap();
    expect(&mut verdicts, true);
    drop(listener);
    expect(&mut verdicts, false);
}

#[test]
fn an_http_backend_is_judged_by_its_status() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let probe = Probe { address: listener.local_addr().unwrap(), kind: ProbeKind::Http("/readyz?x=1".into()) };
    let answer = Arc::new(Mutex::new(""));
    let current = answer.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok);
            if lines.next().as_deref() == Some("GET /readyz?x=1 HTTP/1.1") {
                let _ = stream.write_all(current.lock().unwrap().as_bytes());
            }
            // Holds the connection until the prober lets go.
            lines.for_each(drop);
        }
    });
    let runtime = Runtime::start();
    let (_prober, mut verdicts) = prober(&runtime, "{interval: 100ms, rise: 1, fall: 2}", vec![probe]);
    for (text, passes) in [
        ("HTTP/1.1 200 OK\r\n\r\n", true),
        ("HTTP/1.1 503 Unavailable\r\n\r\n", false),
        ("HTTP/1.0 302 Found\r\n\r\n", true),
        ("SSH-2.0-server 200\r\n", false),
        ("HTTP/1.1 204\r\n\r\n", true),
        ("", false),
    ] {
        *answer.lock().unwrap() = text;
        expect(&mut verdicts, passes);
    }
}

#[test]
fn no_more_probes_run_at_once_than_allowed_and_removed_ones_stop() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let probes = (0..400).map(|n| Probe { address, kind: ProbeKind::Http(format!("/{n}").into()) }).collect();
    let runtime = Runtime::start();
    // About thirty come due every second, and none that starts ends before the test does.
    let (mut prober, _verdicts) = prober(&runtime, "{interval: 15s, timeout: 15s, concurrency: 2}", probes);
    let accept = || listener.accept().ok().map(|(stream, _)| stream);
    let held: [TcpStream; 2] = [(); 2].map(|()| wait_for("a probe arrives", accept));
    thread::sleep(SILENCE * 4);
    assert!(accept().is_none(), "a third probe ran");

    runtime.enter(|| prober.set_probes(Vec::new()));
    for stream in held {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
        std::io::copy(&mut &stream, &mut std::io::sink()).expect("the probe hangs up");
    }
}

#[test]
fn backends_that_have_timed_out_get_only_half_of_the_slots() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let probes = (0..4).map(|n| Probe { address, kind: ProbeKind::Http(format!("/{n}").into()) }).collect();
    let runtime = Runtime::start();
    let (_prober, _verdicts) = prober(&runtime, "{interval: 200ms, timeout: 200ms, concurrency: 2}", probes);
    let is_open = |mut stream: &TcpStream| {
        stream.set_nonblocking(true).unwrap();
        std::io::copy(&mut stream, &mut std::io::sink()).is_err()
    };
    // By the sixteenth, each has timed out once. From then on one starts only when the last has hung up.
    let mut later = listener.incoming().flatten().take(16).collect::<Vec<_>>().split_off(15);
    for stream in listener.incoming().flatten().take(4) {
        assert!(!later.iter().any(is_open));
        later = vec![stream];
    }
}
