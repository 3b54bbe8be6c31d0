//! Many open flows that keep moving data, with new ones arriving, each of which notices any harm done to it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::server::{ECHO, WHO};
use crate::wait::wait_up_to;
use crate::{Answer, Client, Conversation, DEADLINE};

/// Every flow gets a turn this often.
const ROUND: Duration = Duration::from_millis(250);
/// A round is spread over this many bursts.
const BURSTS: usize = 50;
const ARRIVAL_PAUSE: Duration = Duration::from_millis(10);
/// Beyond this many, the oldest newcomer leaves.
const NEWCOMERS: usize = 64;
const BLOCK: usize = 600;
/// TCP backs off while its packets are dropped, and a busy machine stretches that.
const PATIENCE: Duration = DEADLINE.saturating_mul(3);

/// Flows to [`Server`](crate::Server)s. Loss only delays them; a reset, another server or source, or other bytes are harm.
pub struct Crowd {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    members: Mutex<Vec<Member>>,
    newcomers: Mutex<VecDeque<Member>>,
    arrivals: AtomicUsize,
    harm: Mutex<Vec<String>>,
    is_over: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

struct Member {
    name: String,
    conversation: Conversation,
    identity: Option<Answer>,
    block: Vec<u8>,
    /// What has come so far of the reply that TCP waits for.
    partial: Option<Vec<u8>>,
    exchanges: u64,
}

impl Crowd {
    /// Opens `size` flows, taking the paths in turn, and returns once all carry data.
    #[track_caller]
    pub fn gather(paths: Vec<(Client, SocketAddr)>, size: usize) -> Self {
        allow_many_descriptors();
        let shared = Arc::new(Shared::default());
        for (client, to) in paths.iter().cycle().take(size) {
            lock(&shared.members).push(Member::new(client, *to, client.open(*to)));
        }
        let (moving, arriving) = (shared.clone(), shared.clone());
        let threads = vec![thread::spawn(move || moving.keep_moving()), thread::spawn(move || arriving.admit(&paths))];
        let crowd = Self { shared, threads };
        crowd.assert_unharmed();
        crowd
    }

    /// Waits until every flow has moved data that it sent after this call, and a new one has arrived.
    #[track_caller]
    pub fn assert_unharmed(&self) {
        let counts = || lock(&self.shared.members).iter().map(|member| member.exchanges).collect::<Vec<_>>();
        let (before, arrivals, start) = (counts(), self.arrivals(), Instant::now());
        wait_up_to(2 * PATIENCE, "the crowd moves", || {
            let harm = lock(&self.shared.harm).clone();
            assert!(harm.is_empty(), "{} flows were harmed, such as {:#?}", harm.len(), &harm[..harm.len().min(8)]);
            // The first reply may have been on its way already.
            let lags = |(member, before): (&Member, &u64)| (member.exchanges < before + 2).then(|| member.name.clone());
            let stuck: Vec<_> = lock(&self.shared.members).iter().zip(&before).filter_map(lags).collect();
            let some = &stuck[..stuck.len().min(8)];
            assert!(start.elapsed() < PATIENCE, "{} flows are stuck, such as {some:#?}", stuck.len());
            (stuck.is_empty() && self.arrivals() > arrivals).then_some(())
        });
    }

    /// How many new flows have been answered.
    pub fn arrivals(&self) -> usize {
        self.shared.arrivals.load(SeqCst)
    }

    /// Who answers each of the first flows, and whom that server sees, in the order of the paths.
    pub fn answers(&self) -> Vec<Answer> {
        lock(&self.shared.members).iter().filter_map(|member| member.identity.clone()).collect()
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.shared.is_over.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn keep_moving(&self) {
        for burst in (0..BURSTS).cycle().take_while(|_| !self.is_over.load(SeqCst)) {
            lock(&self.members).iter_mut().skip(burst).step_by(BURSTS).for_each(|member| self.give_turn(member));
            for member in lock(&self.newcomers).iter_mut().skip(burst).step_by(BURSTS) {
                let was_known = member.identity.is_some();
                self.give_turn(member);
                self.arrivals.fetch_add(usize::from(!was_known && member.identity.is_some()), SeqCst);
            }
            thread::sleep(ROUND / BURSTS as u32);
        }
    }

    fn give_turn(&self, member: &mut Member) {
        if let Err(error) = member.take_turn() {
            lock(&self.harm).push(format!("{}: {error}", member.name));
        }
    }

    fn admit(&self, paths: &[(Client, SocketAddr)]) {
        for (client, to) in paths.iter().cycle().take_while(|_| !self.is_over.load(SeqCst)) {
            thread::sleep(ARRIVAL_PAUSE);
            if lock(&self.newcomers).len() >= NEWCOMERS {
                let mut newcomers = lock(&self.newcomers);
                let Some(served) = newcomers.iter().position(|member| member.exchanges > 0) else { continue };
                newcomers.remove(served);
            }
            match client.try_open(*to, ROUND) {
                Ok(conversation) => lock(&self.newcomers).push_back(Member::new(client, *to, conversation)),
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => lock(&self.harm).push(format!("new {client} to {to}: {error}")),
            }
        }
    }
}

impl Member {
    fn new(client: &Client, to: SocketAddr, conversation: Conversation) -> Self {
        match &conversation {
            Conversation::Tcp(stream) => stream.set_nonblocking(true),
            Conversation::Udp(socket) => socket.set_nonblocking(true),
        }
        .expect("an open socket");
        // The name fills the block, so another flow's bytes do not pass for this one's.
        let name = format!("{client} at {} to {to}", conversation.local_address());
        let block = name.bytes().cycle().take(BLOCK).collect();
        Self { name, conversation, identity: None, block, partial: None, exchanges: 0 }
    }

    /// Checks what has come, and sends more.
    fn take_turn(&mut self) -> io::Result<()> {
        let mut buffer = [0; 2 * BLOCK];
        loop {
            let received = match &mut self.conversation {
                Conversation::Tcp(stream) => stream.read(&mut buffer),
                Conversation::Udp(socket) => socket.recv(&mut buffer),
            };
            match received {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.receive(&buffer[..length])?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        match &mut self.conversation {
            Conversation::Udp(socket) => {
                let asks = self.exchanges.is_multiple_of(2);
                socket.send(if asks { WHO.as_bytes() } else { &self.block }).map(drop)
            }
            Conversation::Tcp(_) if self.partial.is_some() => Ok(()),
            Conversation::Tcp(stream) => {
                self.partial = Some(Vec::new());
                match self.exchanges {
                    0 => stream.write_all([WHO, ECHO].concat().as_bytes()),
                    _ => stream.write_all(&self.block),
                }
            }
        }
    }

    fn receive(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut reply = self.partial.take().unwrap_or_default();
        reply.extend(bytes);
        let is_whole = reply.len() >= BLOCK || reply.ends_with(b"\n");
        if !is_whole && matches!(self.conversation, Conversation::Tcp(_)) {
            self.partial = Some(reply);
            return Ok(());
        }
        self.exchanges += 1;
        if reply == self.block {
            return Ok(());
        }
        let answer =
            Answer::parse(&String::from_utf8_lossy(&reply)).ok_or(io::Error::other("other bytes came back"))?;
        match self.identity.replace(answer.clone()) {
            Some(first) if first != answer => Err(io::Error::other(format!("moved from {first:?} to {answer:?}"))),
            _ => Ok(()),
        }
    }
}

/// The usual soft limit of 1,024 is too low for both ends of a crowd.
fn allow_many_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a pointer to `limit`, which outlives them.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 14));
        libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
    }
}
