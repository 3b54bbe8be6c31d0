//! The daemon's end of the control socket.
//!
//! A client waits in the lobby until it has sent its request and there is a seat for that kind of request. Only a
//! seated client costs the memory of an answer, and no kind can take the seats of another.
//!
//! `dpd` answers 64 `flows`, 4 each of `services`, `stats`, `access` and the lists, and 16 of each other request at a
//! time, so no command shuts out one of another kind. Further ones wait, up to 128. A command that leaves its answer
//! unread for half a second, such as one piped into a pager, is cut off only if another of its kind is waiting.

use std::collections::VecDeque;
use std::mem::{Discriminant, discriminant};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use ahash::AHashMap;
use nix::sys::stat::{Mode, fchmod};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Reply, Request, SOCKET_NAME, with_socket_path};

/// One may hold a config.
const MAX_REQUEST_BYTES: u64 = 4 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Clients with no seat. One more turns away the one that came first.
const LOBBY: usize = 128;
/// A client that has read nothing for this long gives up its seat to one that waits.
const STALL: Duration = Duration::from_millis(500);
/// Messages that may wait for a slow client.
const REPLY_QUEUE: usize = 1;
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
            socket.listen(LOBBY as u32)
        });
        match listener {
            Ok(listener) => Ok(Self { listener, path }),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(BindError::InUse(path)),
            Err(error) => Err(BindError::Io(path, error)),
        }
    }

    /// Hands each client's request to `calls`, until the future is dropped.
    pub async fn run(self, calls: mpsc::Sender<Call>) {
        let (mut clients, hall) = (JoinSet::new(), Arc::new(Hall::default()));
        let mut lobby = VecDeque::<oneshot::Sender<()>>::new();
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            while clients.try_join_next().is_some() {}
            lobby.retain(|place| !place.is_closed());
            if lobby.len() == LOBBY {
                lobby.pop_front();
            }
            let (place, turned_away) = oneshot::channel();
            lobby.push_back(place);
            clients.spawn(converse(stream, turned_away, hall.clone(), calls.clone()));
            // A burst of connections must not push a client out before its request has been read.
            tokio::task::yield_now().await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The seats of each kind of request.
#[derive(Default)]
struct Hall(parking_lot::Mutex<AHashMap<Discriminant<Request>, Arc<Seats>>>);

struct Seats {
    free: Arc<Semaphore>,
    /// Each client that waits holds a clone.
    waiting: Arc<()>,
}

impl Hall {
    fn seats(&self, request: &Request) -> Arc<Seats> {
        let count = match request {
            // These answers are made whole before they are sent, and grow with the cluster.
            Request::Services(_) | Request::Stats | Request::BusiestClients(_) => 4,
            Request::Names | Request::Blocks | Request::Reach(_) | Request::Audience(_) | Request::Trial(_) => 4,
            Request::Flows(_) => 64,
            _ => 16,
        };
        let new = || Arc::new(Seats { free: Arc::new(Semaphore::new(count)), waiting: Arc::default() });
        let mut kinds = self.0.lock();
        kinds.entry(discriminant(request)).or_insert_with(new).clone()
    }
}

impl Seats {
    async fn take(&self) -> io::Result<OwnedSemaphorePermit> {
        let _waiting = self.waiting.clone();
        self.free.clone().acquire_owned().await.map_err(io::Error::other)
    }

    fn are_wanted(&self) -> bool {
        Arc::strong_count(&self.waiting) > 1
    }
}

async fn converse(
    stream: UnixStream,
    turned_away: oneshot::Receiver<()>,
    hall: Arc<Hall>,
    calls: mpsc::Sender<Call>,
) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader.take(MAX_REQUEST_BYTES));
    // A client says nothing after its request, so a further read ends when it leaves.
    let enter = async {
        let mut line = Vec::new();
        timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await??;
        let request = parse(&line).map_err(io::Error::other)?;
        let seats = hall.seats(&request);
        let seat = tokio::select! {
            biased;
            seat = seats.take() => seat?,
            _ = reader.read_u8() => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        io::Result::Ok((request, seats, seat))
    };
    let entered = tokio::select! {
        biased;
        entered = enter => entered,
        _ = turned_away => Err(io::Error::other(format!("{LOBBY} clients are waiting for dpd; end some dpctl commands"))),
    };
    let (request, seats, _seat) = match entered {
        Ok(entered) => entered,
        Err(error) => return writer.write_all(&encode(&Reply::Error(error.to_string()))).await,
    };
    let (call, replies) = Call::new(request);
    if calls.send(call).await.is_err() {
        return Ok(());
    }
    tokio::select! {
        written = relay(replies, &mut writer, &seats) => written,
        _ = reader.read_u8() => Ok(()),
    }
}

fn parse(line: &[u8]) -> Result<Request, String> {
    if line.len() as u64 >= MAX_REQUEST_BYTES {
        return Err(format!("the request is longer than {MAX_REQUEST_BYTES} bytes"));
    }
    Request::decode(line)
}

async fn relay(mut replies: mpsc::Receiver<Reply>, writer: &mut OwnedWriteHalf, seats: &Seats) -> io::Result<()> {
    while let Some(line) = replies.recv().await.map(|reply| encode(&reply)) {
        write(&line, writer, seats).await?;
    }
    write(&encode(&Reply::End), writer, seats).await
}

async fn write(mut line: &[u8], writer: &mut OwnedWriteHalf, seats: &Seats) -> io::Result<()> {
    while !line.is_empty() {
        match timeout(STALL, writer.write(line)).await {
            Ok(written) => line = &line[written?..],
            Err(stalled) if seats.are_wanted() => {
                tracing::info!("a dpctl command that does not read its answer makes way for another");
                return Err(stalled.into());
            }
            Err(_) => {}
        }
    }
    Ok(())
}

fn encode(reply: &Reply) -> Vec<u8> {
    let mut line = serde_json::to_vec(reply).expect("replies have only strings for keys");
    line.push(b'\n');
    line
}
