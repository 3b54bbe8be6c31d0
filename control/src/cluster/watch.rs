//! Follows one kind of object: lists it in pages, watches it, and starts over when that fails.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::api::{MAX_RESPONSE_BYTES, escaped};
use super::wire::{Document, Heading};
use super::{Api, ApiError, Kind, Object, Update};
use crate::config::error::printable;

const PAGE_SIZE: usize = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The server is asked to end each watch after this long, so longer silence means that the connection is dead.
const WATCH_SECONDS: u64 = 10;
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS + 5);
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(3);
/// How often to ask again for a kind that the server does not have, and the most that `Retry-After` may ask.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Where a kind is served, the newest version first.
fn paths(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Service => &["/api/v1/services?"],
        Kind::Slice => &["/apis/discovery.k8s.io/v1/endpointslices?labelSelector=%21service.kubernetes.io%2Fheadless&"],
        Kind::Node => &["/api/v1/nodes?"],
        Kind::ServiceCidr => {
            &["/apis/networking.k8s.io/v1/servicecidrs?", "/apis/networking.k8s.io/v1beta1/servicecidrs?"]
        }
    }
}

/// Sends `kind`'s updates until their receiver is dropped. `report` hears of each failure, and `None` on recovery.
pub(crate) async fn follow(api: Api, kind: Kind, updates: mpsc::Sender<Update>, report: impl Fn(Option<&ApiError>)) {
    let mut follower = Follower { api, kind, updates: &updates, position: None, watching_since: None };
    let mut delay = FIRST_DELAY;
    while !updates.is_closed() {
        let outcome = follower.list_and_watch(&report).await;
        if follower.watching_since.take().is_some_and(|since| since.elapsed() >= Duration::from_secs(1)) {
            delay = FIRST_DELAY;
            if outcome.is_ok() {
                continue;
            }
        }
        let mut pause = delay.mul_f64(0.5 + fastrand::f64() / 2.0);
        delay = LONGEST_DELAY.min(delay * 2);
        if let Err(error) = outcome {
            match (kind, error.code()) {
                (Kind::ServiceCidr | Kind::Node, Some(404)) => {
                    follower.send(Update::Listed(kind, Vec::new())).await;
                    report(None);
                    pause = LONGEST_PAUSE;
                }
                // Before ServiceCIDRs existed, kube-proxy's role did not name them.
                (Kind::ServiceCidr, Some(403)) => {
                    follower.send(Update::Unavailable(kind)).await;
                    report(None);
                    // Soon at first, as a server that is starting refuses everything for a moment.
                    pause = LONGEST_PAUSE.min(pause * 10);
                }
                (_, Some(410)) => {}
                _ => report(Some(&error)),
            }
            if let ApiError::Refused { retry_after: Some(asked), .. } = error {
                pause = pause.max(asked.min(LONGEST_PAUSE));
            }
            // A server restored from a backup accepts a version from its future and stays silent, so only a
            // plain "not now" keeps our place.
            if error.code() != Some(429) {
                follower.position = None;
            }
        }
        sleep(pause).await;
    }
}

struct Follower<'a> {
    api: Api,
    kind: Kind,
    updates: &'a mpsc::Sender<Update>,
    position: Option<Position>,
    /// Only a watch that has lasted shows that the trouble is over; a list may work where watches do not.
    watching_since: Option<Instant>,
}

/// Where the next watch takes up.
struct Position {
    path: &'static str,
    version: String,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: Option<String>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl Follower<'_> {
    async fn send(&self, update: Update) {
        // With no receiver left, `follow` ends.
        let _ = self.updates.send(update).await;
    }

    async fn list_and_watch(&mut self, report: &impl Fn(Option<&ApiError>)) -> Result<(), ApiError> {
        let Position { path, version } = match &self.position {
            Some(position) => position,
            None => {
                let (position, objects) = self.list().await?;
                self.send(Update::Listed(self.kind, objects)).await;
                self.position.insert(position)
            }
        };
        let version = escaped(version);
        let path = format!(
            "{path}watch=true&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={version}"
        );
        let outcome = self.watch(&path, report).await;
        self.api.noting(outcome)
    }

    async fn list(&self) -> Result<(Position, Vec<Object>), ApiError> {
        let paths = paths(self.kind);
        let mut outcome = self.list_at(paths[0]).await;
        for older in &paths[1..] {
            if matches!(outcome, Err(ApiError::Refused { code: 404, .. })) {
                outcome = self.list_at(older).await;
            }
        }
        outcome
    }

    async fn list_at(&self, path: &'static str) -> Result<(Position, Vec<Object>), ApiError> {
        let (mut objects, mut next) = (Vec::new(), String::new());
        loop {
            let body =
                self.api.call(Method::GET, &format!("{path}limit={PAGE_SIZE}{next}"), None, PAGE_TIMEOUT).await?;
            let metadata = self.read_page(&body, &mut objects)?;
            match metadata.r#continue.filter(|token| !token.is_empty()) {
                Some(token) => next = format!("&continue={}", escaped(&token)),
                None => return Ok((Position { path, version: metadata.resource_version }, objects)),
            }
        }
    }

    fn read_page(&self, body: &[u8], objects: &mut Vec<Object>) -> Result<PageMetadata, ApiError> {
        let body = String::from_utf8_lossy(body);
        if let Ok(page) = serde_json::from_str::<Page<Document>>(&body) {
            objects.extend(page.items.iter().flatten().filter_map(|document| document.object(self.kind)));
            return Ok(page.metadata);
        }
        // Some object is at fault: take them one by one.
        let page: Page<&RawValue> = serde_json::from_str(&body).map_err(ApiError::garbled)?;
        objects.extend(page.items.iter().flatten().filter_map(|raw| self.decode(raw).0));
        Ok(page.metadata)
    }

    /// The object and its resource version.
    fn decode(&self, raw: &RawValue) -> (Option<Object>, Option<String>) {
        let read = |document: Document| (document.object(self.kind), document.resource_version().map(str::to_owned));
        let error = match serde_json::from_str(raw.get()) {
            Ok(document) => return read(document),
            Err(error) => error.to_string(),
        };
        let problem = format!("it cannot be decoded, so it counts as empty: {}", printable(&error));
        let (mut object, version) = serde_json::from_str(raw.get()).map(Heading::emptied).map(read).unwrap_or_default();
        match &mut object {
            Some(Object::Service(service)) => Arc::make_mut(service).problems = vec![problem],
            other => {
                let name = other.as_ref().map_or("with no name".into(), |object| printable(&object.name().to_string()));
                tracing::warn!("{} {name}: {problem}", self.kind);
            }
        }
        (object, version)
    }

    async fn watch(&mut self, path: &str, report: &impl Fn(Option<&ApiError>)) -> Result<(), ApiError> {
        let silent = |_| ApiError::silent(SILENCE);
        let mut body = timeout(SILENCE, self.api.open(Method::GET, path, None)).await.map_err(silent)??;
        report(None);
        self.watching_since = Some(Instant::now());
        let mut line = Vec::new();
        while let Some(frame) = timeout(SILENCE, body.frame()).await.map_err(silent)? {
            let Ok(data) = frame.map_err(|error| ApiError::broken(&error))?.into_data() else { continue };
            for piece in data.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if piece.ends_with(b"\n") {
                    self.handle(&line).await?;
                    line.clear();
                }
            }
            if line.len() > MAX_RESPONSE_BYTES {
                return Err(ApiError::Garbled("a watch event has no end".into()));
            }
        }
        self.handle(&line).await
    }

    async fn handle(&mut self, line: &[u8]) -> Result<(), ApiError> {
        let line = String::from_utf8_lossy(line.trim_ascii());
        if line.is_empty() {
            return Ok(());
        }
        let event: Event = serde_json::from_str(&line).map_err(ApiError::garbled)?;
        if event.r#type == "ERROR" {
            return Err(ApiError::refusal(None, event.object.get().as_bytes(), None));
        }
        let (object, version) = self.decode(event.object);
        match (event.r#type, object) {
            ("ADDED" | "MODIFIED", Some(object)) => self.send(Update::Put(object)).await,
            ("DELETED", Some(object)) => self.send(Update::Deleted(self.kind, object.name().clone())).await,
            _ => {}
        }
        if let (Some(position), Some(version)) = (&mut self.position, version) {
            position.version = version;
        }
        Ok(())
    }
}
