//! A relay from one host's loopback to the API server, so that many networks can share one server.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::peer::Acceptor;
use crate::{ApiServer, Netns, Role};

/// One host's way to the API server. TLS runs from end to end.
pub struct Access {
    acceptor: Acceptor,
    open: Arc<AtomicBool>,
    kubeconfigs: [PathBuf; 2],
}

impl Access {
    pub(super) fn open(api: &ApiServer, from: &Netns) -> Self {
        let open = Arc::new(AtomicBool::new(true));
        let (api_host, is_open) = (api.host().clone(), open.clone());
        let acceptor = Acceptor::start(from, (Ipv4Addr::LOCALHOST, 0).into(), move |client| {
            if is_open.load(Ordering::SeqCst) {
                let server = api_host.enter(|| TcpStream::connect((Ipv4Addr::LOCALHOST, ApiServer::PORT)))?;
                server.set_nodelay(true)?;
                thread::scope(|scope| {
                    scope.spawn(|| pour(client, &server));
                    pour(&server, client);
                });
            }
            Ok(())
        });
        let kubeconfigs = [Role::Admin, Role::NodeProxier].map(|role| api.kubeconfig(acceptor.address(), role));
        Self { acceptor, open, kubeconfigs }
    }

    pub fn address(&self) -> SocketAddr {
        self.acceptor.address()
    }

    pub fn kubeconfig(&self, role: Role) -> &Path {
        &self.kubeconfigs[role as usize]
    }

    /// Closes this host's connections, and each new one, while the server goes on serving others.
    pub fn cut(&self) {
        self.open.store(false, Ordering::SeqCst);
        self.acceptor.hang_up();
    }

    pub fn restore(&self) {
        self.open.store(true, Ordering::SeqCst);
    }
}

fn pour(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}
