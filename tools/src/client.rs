//! The blocking end of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use causeway_control::api::{
    Audience, Block, ClientStats, ExplainRequest, Explanation, NamedAddress, Reach, ReachRequest, Reply, Request,
    RosterChange, SOCKET_NAME, Service, Stats, Status, with_socket_path,
};
use causeway_dataplane::spec::ServiceName;

/// How long `dpd` may take to answer a request that has one reply.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Why there is no answer.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("dpd is not running: nothing listens on {}; start it, or name its `stateDir` with --state-dir", .0.display())]
    NotRunning(PathBuf),
    #[error("{}: permission denied; run dpctl as the user that runs dpd, usually with sudo", .0.display())]
    Denied(PathBuf),
    #[error("{}: {}; check --state-dir", .0.display(), .1)]
    Io(PathBuf, io::Error),
    #[error("dpd did not answer within {} s; look at its log", ANSWER_TIMEOUT.as_secs())]
    Silent,
    #[error("dpd stopped before it had finished its answer, or gave up on a reader that was too slow; look at its log")]
    CutOff,
    #[error("dpd's answer cannot be understood ({0}); look at its log")]
    Garbled(String),
    #[error("{0}")]
    Refused(String),
}

impl ClientError {
    /// The error for a reply of a kind that the request does not call for.
    pub fn unexpected() -> Self {
        Self::Garbled("it does not fit the request".into())
    }
}

/// Asks the daemon that owns a state directory. Each request has a connection of its own.
#[derive(Clone, Debug)]
pub struct Client {
    state_dir: PathBuf,
}

impl Client {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned() }
    }

    pub fn status(&self) -> Result<Status, ClientError> {
        let Reply::Status(status) = self.ask(&Request::Status)? else { return Err(ClientError::unexpected()) };
        Ok(*status)
    }

    pub fn stats(&self) -> Result<Stats, ClientError> {
        let Reply::Stats(stats) = self.ask(&Request::Stats)? else { return Err(ClientError::unexpected()) };
        Ok(*stats)
    }

    pub fn busiest_clients(&self, count: usize) -> Result<Vec<ClientStats>, ClientError> {
        let reply = self.ask(&Request::BusiestClients(count))?;
        let Reply::BusiestClients(clients) = reply else { return Err(ClientError::unexpected()) };
        Ok(clients)
    }

    pub fn explain(&self, request: ExplainRequest) -> Result<Explanation, ClientError> {
        let reply = self.ask(&Request::Explain(request))?;
        let Reply::Explanation(explanation) = reply else { return Err(ClientError::unexpected()) };
        Ok(explanation)
    }

    /// Returns once the change is in force.
    pub fn change(&self, change: RosterChange) -> Result<(), ClientError> {
        let Reply::Done = self.ask(&Request::Change(change))? else { return Err(ClientError::unexpected()) };
        Ok(())
    }

    pub fn names(&self) -> Result<Vec<NamedAddress>, ClientError> {
        let Reply::Names(names) = self.ask(&Request::Names)? else { return Err(ClientError::unexpected()) };
        Ok(names)
    }

    pub fn blocks(&self) -> Result<Vec<Block>, ClientError> {
        let Reply::Blocks(blocks) = self.ask(&Request::Blocks)? else { return Err(ClientError::unexpected()) };
        Ok(blocks)
    }

    pub fn reach(&self, request: ReachRequest) -> Result<Vec<Reach>, ClientError> {
        let Reply::Reach(reach) = self.ask(&Request::Reach(request))? else { return Err(ClientError::unexpected()) };
        Ok(reach)
    }

    pub fn audience(&self, name: ServiceName) -> Result<Audience, ClientError> {
        let Reply::Audience(all) = self.ask(&Request::Audience(name))? else { return Err(ClientError::unexpected()) };
        Ok(all)
    }

    /// Every Service, or the one of this name.
    pub fn services(&self, name: Option<ServiceName>) -> Result<Vec<Service>, ClientError> {
        let mut services = Vec::new();
        for reply in self.stream(&Request::Services(name))? {
            let Reply::Services(part) = reply? else { return Err(ClientError::unexpected()) };
            services.extend(part);
        }
        Ok(services)
    }

    /// Starts or ends draining, and returns the status that follows.
    pub fn drain(&self, draining: bool) -> Result<Status, ClientError> {
        let Reply::Status(status) = self.ask(&Request::Drain(draining))? else { return Err(ClientError::unexpected()) };
        Ok(*status)
    }

    /// Sends a request whose answer comes in parts, of which only samples may be long in coming.
    pub fn stream(&self, request: &Request) -> Result<Replies, ClientError> {
        self.send(request, (!matches!(request, Request::Samples(_))).then_some(ANSWER_TIMEOUT))
    }

    fn ask(&self, request: &Request) -> Result<Reply, ClientError> {
        self.send(request, Some(ANSWER_TIMEOUT))?.next().unwrap_or(Err(ClientError::CutOff))
    }

    fn send(&self, request: &Request, patience: Option<Duration>) -> Result<Replies, ClientError> {
        let connected = with_socket_path(&self.state_dir, |path| UnixStream::connect(path));
        let mut stream =
            connected.and_then(|stream| stream.set_read_timeout(patience).map(|()| stream)).map_err(|error| {
                let path = self.state_dir.join(SOCKET_NAME);
                match error.kind() {
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NotRunning(path),
                    ErrorKind::PermissionDenied => ClientError::Denied(path),
                    _ => ClientError::Io(path, error),
                }
            })?;
        // A daemon that turns us away closes first; its reason is still there to be read.
        let _ = stream.write_all(request.encode().as_bytes());
        Ok(Replies { reader: BufReader::new(stream), line: Vec::new(), finished: false })
    }
}

/// The parts of an answer. `Reply::Error` comes as an error, and `Reply::End` as the end.
#[derive(Debug)]
pub struct Replies {
    reader: BufReader<UnixStream>,
    line: Vec<u8>,
    finished: bool,
}

impl Replies {
    /// A second handle on the connection, through which another thread can shut it down to end the wait.
    pub fn connection(&self) -> io::Result<UnixStream> {
        self.reader.get_ref().try_clone()
    }

    fn read(&mut self) -> Result<Option<Reply>, ClientError> {
        self.line.clear();
        match self.reader.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(ClientError::Silent),
            Ok(_) if self.line.ends_with(b"\n") => {}
            _ => return Err(ClientError::CutOff),
        }
        match serde_json::from_slice(&self.line).map_err(|error| ClientError::Garbled(error.to_string()))? {
            Reply::End => Ok(None),
            Reply::Error(message) => Err(ClientError::Refused(message)),
            reply => Ok(Some(reply)),
        }
    }
}

impl Iterator for Replies {
    type Item = Result<Reply, ClientError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finished {
            return None;
        }
        let next = self.read().transpose();
        self.finished = !matches!(next, Some(Ok(_)));
        next
    }
}
