//! Answers the peers' calls, each on a thread of its own, and takes in what they tell.

use std::io::{self, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use causeway_dataplane::{NotAdopted, PortableTie};
use causeway_runtime::worker;
use tokio::sync::oneshot;

use super::shared::{Peer, Shared, count};
use super::wire::{self, Flow, Hello, Message, Stream};

/// The callers that have yet to show the key: from one address, and from all.
const STRANGERS: (usize, usize) = (4, 64);
const STEP: usize = 1 << 14;

/// `meet` gives the peer that has greeted us.
pub(super) fn listen(shared: &Arc<Shared>, listener: &TcpListener, meet: fn(&Arc<Shared>, &Hello) -> Arc<Peer>) {
    let (mut strangers, mut calls) = (Vec::<Weak<IpAddr>>::new(), 1..);
    while !shared.is_stopped.load(Ordering::SeqCst) {
        let Ok((socket, from)) = listener.accept() else {
            thread::sleep(Duration::from_millis(10));
            continue;
        };
        strangers.retain(|it| it.strong_count() > 0);
        let alike = strangers.iter().filter(|it| it.upgrade().is_some_and(|it| *it == from.ip())).count();
        if alike >= STRANGERS.0 || strangers.len() >= STRANGERS.1 {
            count(&shared.counts.refused, 1);
            continue;
        }
        let (stranger, shared, call) = (Arc::new(from.ip()), shared.clone(), calls.next().unwrap_or(u32::MAX));
        strangers.push(Arc::downgrade(&stranger));
        let answer = move || {
            let greeted = greet(&shared, socket);
            drop(stranger);
            let Ok((mut stream, hello)) = greeted else { return count(&shared.counts.refused, 1) };
            let peer = meet(&shared, &hello);
            peer.state.lock().call = Some(call);
            let outcome = hear(&shared, &mut stream, &peer, (call, hello.incarnation));
            count(&shared.counts.refused, outcome.is_err_and(|it| it.kind() == io::ErrorKind::InvalidData).into());
            peer.state.lock().call.take_if(|it| *it == call);
        };
        thread::Builder::new().name("peer-in".into()).spawn(answer).ok();
    }
}

fn greet(shared: &Shared, socket: TcpStream) -> io::Result<(Stream, Hello)> {
    let (stream, hello) = wire::secure(&shared.tls, socket, false, &shared.own)?;
    if hello.name == shared.own.name { Err(io::ErrorKind::InvalidData.into()) } else { Ok((stream, hello)) }
}

fn hear(shared: &Shared, stream: &mut Stream, peer: &Peer, (call, incarnation): (u32, u64)) -> io::Result<()> {
    shared.origins.lock().insert(call, incarnation);
    loop {
        let message = Message::read(stream)?;
        if shared.is_stopped.load(Ordering::SeqCst) || peer.state.lock().call != Some(call) {
            return Ok(());
        }
        match message {
            Message::Hello(_) => return Err(io::ErrorKind::InvalidData.into()),
            Message::Roster(entries) => {
                let (done, is_done) = oneshot::channel();
                shared.hearsay.blocking_send((entries, done)).map_err(io::Error::other)?;
                is_done.blocking_recv().map_err(io::Error::other)?;
            }
            Message::Flows(flows) => merge(shared, &flows, call),
            Message::Ties(ties) => {
                let (_unpaused, now) = (shared.replicator.lock(), worker::now());
                ties.into_iter().for_each(|(key, fingerprint, age)| {
                    shared.table.merge_tie(PortableTie { key, fingerprint, age }, now)
                });
            }
            Message::Whole => {
                forget_earlier(shared, call, incarnation);
                peer.state.lock().has_given = true;
            }
            Message::Alive => {}
        }
        stream.write_all(&[0])?;
    }
}

fn merge(shared: &Shared, flows: &[Flow], origin: u32) {
    let (mut replicator, tables, now) = (shared.replicator.lock(), shared.tables.load(), worker::now());
    let mut merge = |flow: &Flow| {
        let tidings = flow.tidings().filter(|it| tables.can_move(&it.flow)).ok_or(NotAdopted::Unsound)?;
        replicator.merge(&shared.table, &tidings, origin, now, tables.lifetimes())
    };
    count(&shared.counts.unadopted, flows.iter().filter(|flow| merge(flow).is_err()).count());
    count(&shared.counts.received, flows.len());
}

/// What the peer told of in an earlier call, and has left out of its whole table, has ended meanwhile.
fn forget_earlier(shared: &Shared, call: u32, incarnation: u64) {
    let earlier =
        Vec::from_iter(shared.origins.lock().extract_if(..call, |_, it| *it == incarnation).map(|(call, _)| call));
    for start in (0..shared.table.size().records).step_by(STEP).filter(|_| !earlier.is_empty()) {
        shared.replicator.lock().purge(&shared.table, start..start + STEP, |origin| earlier.contains(&origin));
    }
}
