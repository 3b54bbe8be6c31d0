//! A small HTTP/1 server that slow or silent clients cannot hold up.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::{StatusCode, header};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

/// Past this many connections in a pool of one listener the oldest is closed, so idle ones never keep a probe out.
pub(super) const MAX_CONNECTIONS: usize = 64;
/// The whole life of a connection, which carries one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 16 * 1024;
/// The pause after a failed `accept`, which would otherwise fail again at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) type Response = http::Response<Full<Bytes>>;

/// Why an address cannot be listened on.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; {}", remedy(.cause))]
pub struct ListenError {
    pub address: SocketAddr,
    pub cause: io::Error,
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "stop what holds the port (kube-proxy?) or choose another",
        _ if cause.raw_os_error() == Some(libc::EMFILE) => "raise dpd's hard limit on open files",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "choose an address that this host has",
    }
}

/// The open connections of one or more listeners, oldest first.
#[derive(Clone)]
pub(super) struct Pool {
    capacity: usize,
    by_age: Arc<Mutex<VecDeque<AbortHandle>>>,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, by_age: Arc::default() }
    }

    pub fn for_one_listener() -> Self {
        Self::new(MAX_CONNECTIONS)
    }

    /// Closes the oldest connection if there is no room for this one.
    fn admit(&self, connection: AbortHandle) {
        let mut by_age = self.by_age.lock();
        by_age.retain(|connection| !connection.is_finished());
        by_age.push_back(connection);
        if by_age.len() > self.capacity
            && let Some(oldest) = by_age.pop_front()
        {
            oldest.abort();
        }
    }
}

/// A listening TCP socket.
#[derive(Debug)]
pub struct Listener(TcpListener);

impl Listener {
    /// Listens on `address`; `[::]` takes both families. Needs a tokio runtime.
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        let listen = || {
            let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
            if address.is_ipv6() {
                setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
            }
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(1024)
        };
        listen().map(Self).map_err(|cause| ListenError { address, cause })
    }

    /// The address in use, which tells the port when port 0 was asked for.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Answers each request with what `respond` makes of its sender and its path.
    pub(super) async fn serve<F>(self, pool: Pool, respond: impl Fn(IpAddr, String) -> F + Clone + Send + 'static)
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let mut connections = JoinSet::new();
        loop {
            let Ok((stream, peer)) = self.0.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            let respond = respond.clone();
            let service = service_fn(move |request| {
                let response = respond(peer.ip().to_canonical(), request.uri().path().to_owned());
                async { Ok::<_, Infallible>(response.await) }
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .title_case_headers(true)
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            pool.admit(connections.spawn(timeout(CONNECTION_TIMEOUT, connection)));
            // A burst of connections must not push out those that have not yet had their turn.
            tokio::task::yield_now().await;
        }
    }
}

pub(super) fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, header::HeaderValue::from_static("nosniff"));
    response
}

/// 200 or 503, with a JSON body.
pub(super) fn verdict(good: bool, body: &serde_json::Value) -> Response {
    let status = if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    response(status, "application/json", format!("{body}\n"))
}

/// Only the status code of `full`.
pub(super) fn without_body(full: &Response) -> Response {
    let mut response = Response::default();
    *response.status_mut() = full.status();
    response
}

pub(super) fn not_found(paths: &str) -> Response {
    response(StatusCode::NOT_FOUND, "text/plain", format!("this port serves {paths}\n"))
}
