//! A TCP listener with a thread for each connection, all of which end on drop.

use std::collections::HashMap;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use nix::sys::socket::{self, Backlog};

use crate::{Netns, wait_for};

type Connections = Arc<Mutex<HashMap<u64, Arc<TcpStream>>>>;

pub(crate) struct Acceptor {
    listener: Arc<TcpListener>,
    connections: Connections,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    #[track_caller]
    pub fn start(
        host: &Netns,
        address: SocketAddr,
        serve: impl Fn(&TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = Arc::new(bind_patiently(host, address, TcpListener::bind));
        socket::listen(&*listener, Backlog::MAXCONN).expect("a longer backlog");
        let connections = Connections::default();
        let (accepting, all, serve) = (listener.clone(), connections.clone(), Arc::new(serve));
        let thread = thread::spawn(move || {
            for (id, stream) in (0..).zip(accepting.incoming().map_while(Result::ok).map(Arc::new)) {
                all.lock().expect("no holder panics").insert(id, stream.clone());
                let (all, serve) = (all.clone(), serve.clone());
                thread::spawn(move || {
                    // The client sees any failure, and is the one to report it.
                    let _ = stream.set_nodelay(true).and_then(|()| serve(&stream));
                    all.lock().expect("no holder panics").remove(&id);
                });
            }
        });
        Self { listener, connections, thread: Some(thread) }
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().expect("a bound socket")
    }

    /// Closes the connections that are open now.
    pub fn hang_up(&self) {
        for stream in self.connections.lock().expect("no holder panics").values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        // This fails the pending accept.
        let _ = socket::shutdown(self.listener.as_raw_fd(), socket::Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
        self.hang_up();
    }
}

/// Binds inside `host`. A closed socket lives on for a moment in any child that is between fork and exec, and a new
/// IPv6 address takes a moment to become usable, so both are waited out.
#[track_caller]
pub(super) fn bind_patiently<T>(host: &Netns, address: SocketAddr, bind: impl Fn(SocketAddr) -> io::Result<T>) -> T {
    wait_for(&format!("{address} can be bound in {}", host.name()), || host.enter(|| bind(address)).ok())
}
