//! The daemon's end of the control socket.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nix::sys::stat::{Mode, fchmod};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Reply, Request, SOCKET_NAME, with_socket_path};

const MAX_REQUEST_BYTES: u64 = 64 * 1024;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CLIENTS: usize = 128;
/// Messages that may wait for a slow client.
const REPLY_QUEUE: usize = 4;
/// The pause after a failed `accept`, which would otherwise fail again at once while descriptors are short.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A request, and the way back to whoever made it. Dropping `replies` ends the answer.
#[derive(Debug)]
pub struct Call {
    pub request: Request,
    /// Has room for at least one message, so `try_send` serves a single answer. A stream must wait for room in a task
    /// of its own, or count what it leaves out. It closes when the client leaves.
    pub replies: mpsc::Sender<Reply>,
}

impl Call {
    /// A call, and where its replies arrive.
    pub fn new(request: Request) -> (Self, mpsc::Receiver<Reply>) {
        let (replies, receiver) = mpsc::channel(REPLY_QUEUE);
        (Self { request, replies }, receiver)
    }

    /// Sends the only reply. A client that has left needs none.
    pub fn answer(self, reply: Reply) {
        let _ = self.replies.try_send(reply);
    }
}

/// Why the control socket could not be made.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("{}: another dpd is running; stop it, or give this one its own `stateDir`", .0.display())]
    InUse(PathBuf),
    #[error("{}: cannot listen: {}; check that `stateDir` is a writable directory", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

/// The listening socket. Its file is removed when it is dropped.
#[derive(Debug)]
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    /// Listens in `state_dir`, in place of any socket that a dead daemon left. Needs a tokio runtime.
    pub fn bind(state_dir: &Path) -> Result<Self, BindError> {
        let path = state_dir.join(SOCKET_NAME);
        let listener = with_socket_path(state_dir, |path| {
            match std::os::unix::net::UnixStream::connect(path) {
                Ok(_) => return Err(io::ErrorKind::AddrInUse.into()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
                Err(_) => {}
            }
            let socket = UnixSocket::new_stream()?;
            // Linux gives the file the socket's own mode, so there is no moment at which others may connect.
            fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
            socket.bind(path)?;
            socket.listen(MAX_CLIENTS as u32)
        });
        match listener {
            Ok(listener) => Ok(Self { listener, path }),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(BindError::InUse(path)),
            Err(error) => Err(BindError::Io(path, error)),
        }
    }

    /// Hands each client's request to `calls`, until the future is dropped.
    pub async fn run(self, calls: mpsc::Sender<Call>) {
        let mut clients = JoinSet::new();
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            while clients.try_join_next().is_some() {}
            if clients.len() < MAX_CLIENTS {
                clients.spawn(converse(stream, calls.clone()));
            } else {
                let refusal = format!("dpd already serves {MAX_CLIENTS} clients; end some dpctl commands");
                // An empty socket has room for one line, and tokio's own write would wait to be told so.
                let _ = nix::unistd::write(&stream, &encode(&Reply::Error(refusal)));
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn converse(stream: UnixStream, calls: mpsc::Sender<Call>) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader.take(MAX_REQUEST_BYTES));
    let mut line = Vec::new();
    timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await??;
    let request = match parse(&line) {
        Ok(request) => request,
        Err(message) => return writer.write_all(&encode(&Reply::Error(message))).await,
    };
    let (call, replies) = Call::new(request);
    if calls.send(call).await.is_err() {
        return Ok(());
    }
    // A client says nothing after its request, so the read ends when it leaves, even if there is nothing to write.
    tokio::select! {
        written = relay(replies, &mut writer) => written,
        _ = reader.read_u8() => Ok(()),
    }
}

fn parse(line: &[u8]) -> Result<Request, String> {
    if line.len() as u64 >= MAX_REQUEST_BYTES {
        return Err(format!("the request is longer than {MAX_REQUEST_BYTES} bytes"));
    }
    serde_json::from_slice(line).map_err(|error| {
        let version = env!("CARGO_PKG_VERSION");
        format!("dpd {version} does not understand the request ({error}); use the dpctl of the same version")
    })
}

async fn relay(mut replies: mpsc::Receiver<Reply>, writer: &mut OwnedWriteHalf) -> io::Result<()> {
    while let Some(reply) = replies.recv().await {
        writer.write_all(&encode(&reply)).await?;
    }
    writer.write_all(&encode(&Reply::End)).await
}

fn encode(reply: &Reply) -> Vec<u8> {
    let mut line = serde_json::to_vec(reply).expect("replies have only strings for keys");
    line.push(b'\n');
    line
}
