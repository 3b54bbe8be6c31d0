//! Carries the requests of `kube`'s watcher, and tells it of the failures that it would pass over.
//!
//! By itself the watcher takes a broken or silent connection for the end of a watch, skips an event that is cut short,
//! reopens a watch with no pause, and never says that one is running.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Bytes, Frame};
use kube::client::Body;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::client::{MAX_RESPONSE_BYTES, causes};
use crate::cluster::{Api, ApiError, wire};

const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The server is asked to end each watch after this long, so longer silence means that the connection is dead.
pub(super) const WATCH_SECONDS: u32 = 10;
/// A second less than the watcher allows before it reconnects without a word.
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 4);
/// A watch that is lost after this much silence may have been cut for being idle.
const QUIET: Duration = Duration::from_secs(2);
/// Only a watch that has lasted shows that the trouble is over; a list may work where watches do not.
const LASTING: Duration = Duration::from_secs(1);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(3);

type Report = dyn Fn(Option<&ApiError>) + Send + Sync;

pub(super) struct Transport {
    api: Api,
    report: Box<Report>,
    state: Mutex<State>,
}

struct State {
    /// What lies behind the error that the watcher is about to give.
    failure: Option<ApiError>,
    delay: Duration,
    /// A quiet watch was lost, and since then nothing else has failed and no watch has ended properly. That is the
    /// habit of a proxy that cuts idle connections, or of a server that ignores our time limit, and no outage.
    loses_quiet_watches: bool,
}

/// Serialized with its type first, which lets the watcher hand the object on as raw text.
#[derive(Deserialize, Serialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl Transport {
    pub fn new(api: Api, report: impl Fn(Option<&ApiError>) + Send + Sync + 'static) -> Arc<Self> {
        let state = State { failure: None, delay: FIRST_DELAY, loses_quiet_watches: false };
        Arc::new(Self { api, report: Box::new(report), state: Mutex::new(state) })
    }

    pub fn report(&self, error: Option<&ApiError>) {
        (self.report)(error);
    }

    pub fn next_pause(&self) -> Duration {
        let mut state = self.state.lock();
        let pause = state.delay.mul_f64(0.5 + fastrand::f64() / 2.0);
        state.delay = LONGEST_DELAY.min(state.delay * 2);
        pause
    }

    pub fn explain(&self, error: &kube::runtime::watcher::Error) -> ApiError {
        self.state.lock().failure.take().unwrap_or_else(|| ApiError::Garbled(causes(error)))
    }

    /// Gives the watcher an error with no cause in it, since it ignores some causes.
    fn fail(&self, error: ApiError, was_quiet: bool) -> io::Error {
        let mut state = self.state.lock();
        state.failure = self.api.noting::<()>(Err(error)).err();
        state.loses_quiet_watches = was_quiet;
        io::ErrorKind::Other.into()
    }

    pub fn client(self: &Arc<Self>) -> kube::Client {
        let transport = self.clone();
        let carry = move |request: Request<Body>| {
            let (transport, path) = (transport.clone(), request.uri().to_string());
            async move {
                let body = match request.extensions().get::<&str>() {
                    Some(&"watch") => transport.watch(&path).await.map(Either::Left),
                    _ => transport.page(&path).await.map(Either::Right),
                };
                body.map(Response::new).map_err(|error| transport.fail(error, false))
            }
        };
        kube::Client::new(tower::service_fn(carry), "")
    }

    /// One object with bytes that are not UTF-8 must not spoil its page.
    async fn page(&self, path: &str) -> Result<Body, ApiError> {
        let page = self.api.call(Method::GET, path, None, PAGE_TIMEOUT).await?;
        Ok(String::from_utf8_lossy(&page).into_owned().into_bytes().into())
    }

    async fn watch(
        self: &Arc<Self>,
        path: &str,
    ) -> Result<impl hyper::body::Body<Data = Bytes, Error = io::Error> + use<>, ApiError> {
        let opened = timeout(SILENCE, self.api.open(Method::GET, path, None)).await;
        let body = opened.map_err(|_| ApiError::silent(SILENCE))??;
        self.report(None);
        let watch = Watch { transport: self.clone(), body, opened: Instant::now(), unread: Bytes::new() };
        let events = stream::try_unfold(watch, |mut watch| async { Ok(watch.next().await?.map(|e| (e, watch))) });
        Ok(StreamBody::new(events.map_ok(Frame::data).boxed()))
    }
}

struct Watch {
    transport: Arc<Transport>,
    body: Body,
    opened: Instant,
    unread: Bytes,
}

impl Watch {
    /// The next event. `None` has the watcher open another watch from where this one ended.
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let waiting_since = Instant::now();
        let outcome = self.event().await;
        let (transport, has_lasted) = (&self.transport, self.opened.elapsed() >= LASTING);
        if has_lasted {
            transport.state.lock().delay = FIRST_DELAY;
        }
        match outcome {
            Ok(Some(event)) => return Ok(Some(event)),
            Ok(None) => transport.state.lock().loses_quiet_watches = false,
            Err(error) => {
                let was_quiet = matches!(error, ApiError::Unreachable(_)) && waiting_since.elapsed() >= QUIET;
                if !(was_quiet && transport.state.lock().loses_quiet_watches) {
                    return Err(transport.fail(error, was_quiet));
                }
            }
        }
        if !has_lasted {
            sleep(transport.next_pause()).await;
        }
        Ok(None)
    }

    async fn event(&mut self) -> Result<Option<Bytes>, ApiError> {
        let Some(line) = self.line().await? else { return Ok(None) };
        let line = String::from_utf8_lossy(&line);
        let event: Event = serde_json::from_str(&line).map_err(ApiError::garbled)?;
        let mut line = match event.r#type {
            "ERROR" => return Err(ApiError::refusal(None, event.object.get().as_bytes(), None)),
            // The watcher insists on a kind, though it reads only the version.
            "BOOKMARK" => {
                let metadata = json!({"resourceVersion": wire::resource_version(event.object)});
                let object = json!({"apiVersion": "", "kind": "", "metadata": metadata});
                json!({"type": event.r#type, "object": object}).to_string().into_bytes()
            }
            _ => serde_json::to_vec(&event).map_err(ApiError::garbled)?,
        };
        line.push(b'\n');
        Ok(Some(line.into()))
    }

    /// The next line that is not blank.
    async fn line(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        let mut line = Vec::new();
        loop {
            let end = self.unread.iter().position(|&byte| byte == b'\n');
            line.extend_from_slice(&self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1)));
            let line_is_blank = line.trim_ascii().is_empty();
            match end {
                Some(_) if line_is_blank => line.clear(),
                Some(_) => return Ok(Some(line)),
                None if line.len() > MAX_RESPONSE_BYTES => return Err(ApiError::Garbled("an event has no end".into())),
                None => match timeout(SILENCE, self.body.frame()).await.map_err(|_| ApiError::silent(SILENCE))? {
                    Some(frame) => {
                        self.unread = frame.map_err(|error| ApiError::broken(&error))?.into_data().unwrap_or_default();
                    }
                    None => return Ok((!line_is_blank).then_some(line)),
                },
            }
        }
    }
}
