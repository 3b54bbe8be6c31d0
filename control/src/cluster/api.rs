//! Requests to the API server, with credentials that are read afresh whenever they fail.

use std::error::Error;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, header};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use crate::config::ApiAccess;
use crate::config::error::printable;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that one response or watch event may hold.
pub(super) const MAX_RESPONSE_BYTES: usize = 512 << 20;

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("kubeconfig {path}: {cause}; correct the file, or the `kubeconfig` key")]
    Kubeconfig { path: String, cause: String },
    #[error("no in-cluster credentials: {0}; outside a pod, set `kubeconfig` or `manifests`")]
    NotInCluster(String),
    #[error("the API server cannot be reached: {0}; check its address, its certificate and the route to it")]
    Unreachable(String),
    #[error("the API server answered {code}: {message}{}", remedy(*.code))]
    Refused { code: u16, message: String, retry_after: Option<Duration> },
    #[error("the API server's answer cannot be understood: {0}; check that the address is an API server's")]
    Garbled(String),
}

fn remedy(code: u16) -> &'static str {
    match code {
        401 => "; renew the gateway's credentials",
        403 => "; grant this to the gateway's account",
        _ => "",
    }
}

impl ApiError {
    /// The HTTP status, if the server gave one.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub(super) fn silent(waited: Duration) -> Self {
        Self::Unreachable(format!("no answer for {waited:?}"))
    }

    pub(super) fn broken(error: &dyn Error) -> Self {
        Self::Unreachable(causes(error))
    }

    pub(crate) fn garbled(error: serde_json::Error) -> Self {
        Self::Garbled(causes(&error))
    }

    /// From a `Status` object, or whatever a proxy sent in its place.
    pub(super) fn refusal(code: Option<u16>, body: &[u8], retry_after: Option<Duration>) -> Self {
        #[derive(Default, Deserialize)]
        struct Status {
            code: Option<u16>,
            message: Option<String>,
            details: Option<Details>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Details {
            retry_after_seconds: Option<u64>,
        }
        let status: Status = serde_json::from_slice(body).unwrap_or_default();
        let message = status.message.unwrap_or_else(|| String::from_utf8_lossy(body).into_owned());
        let message = printable(&message.trim().chars().take(400).collect::<String>());
        // An error within a watch has no headers.
        let retry_after = retry_after.or_else(|| status.details?.retry_after_seconds.map(Duration::from_secs));
        Self::Refused { code: code.or(status.code).unwrap_or(500), message, retry_after }
    }
}

/// The first lines of an error and its causes. The further lines of a parse error would show a kubeconfig's secrets.
fn causes(error: &dyn Error) -> String {
    let mut text = String::new();
    let mut next = Some(error);
    while let Some(cause) = next {
        let whole = cause.to_string();
        let line = whole.lines().next().unwrap_or_default();
        if !text.contains(line) {
            text += if text.is_empty() { "" } else { ": " };
            text += line;
        }
        next = cause.source();
    }
    printable(&text)
}

fn bad_kubeconfig(path: &Path, error: &dyn Error) -> ApiError {
    ApiError::Kubeconfig { path: printable(&path.to_string_lossy()), cause: causes(error) }
}

/// Checks that credentials can be read, without any request.
pub fn check_access(access: &ApiAccess) -> Result<(), ApiError> {
    if *access == ApiAccess::None { Ok(()) } else { settings(access).map(drop) }
}

fn settings(access: &ApiAccess) -> Result<kube::Config, ApiError> {
    let mut settings = match access {
        ApiAccess::Kubeconfig(path) => {
            let file = Kubeconfig::read_from(path).map_err(|error| bad_kubeconfig(path, &error))?;
            let names_proxy = file.clusters.iter().flat_map(|named| &named.cluster).any(|c| c.proxy_url.is_some());
            // It is async in name only: it reads files and waits for nothing.
            let loaded =
                futures::executor::block_on(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()));
            let mut settings = loaded.map_err(|error| bad_kubeconfig(path, &error))?;
            // A host's `HTTPS_PROXY` is for the internet, not for its own cluster.
            settings.proxy_url.take_if(|_| !names_proxy);
            settings
        }
        _ => kube::Config::incluster().map_err(|error| ApiError::NotInCluster(causes(&error)))?,
    };
    settings.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers back off themselves, and report why meanwhile.
    settings.default_retry = false;
    Ok(settings)
}

/// A handle on the API server. Clones share their connections.
#[derive(Clone)]
pub struct Api(Arc<Shared>);

struct Shared {
    access: ApiAccess,
    client: Mutex<Option<kube::Client>>,
    addresses: watch::Sender<Vec<SocketAddr>>,
}

impl Api {
    /// `None` if no API server is used. Nothing is read or contacted until the first request.
    pub fn new(access: &ApiAccess) -> Option<Self> {
        let shared =
            || Shared { access: access.clone(), client: Mutex::default(), addresses: watch::Sender::default() };
        (*access != ApiAccess::None).then(|| Self(Arc::new(shared())))
    }

    /// The addresses that the server's URL leads to.
    pub(super) fn addresses(&self) -> watch::Receiver<Vec<SocketAddr>> {
        self.0.addresses.subscribe()
    }

    async fn client(&self) -> Result<kube::Client, ApiError> {
        let mut slot = self.0.client.lock().await;
        if let Some(client) = &*slot {
            return Ok(client.clone());
        }
        let shared = self.0.clone();
        // Off this thread, because a credential plugin is another program.
        let built = tokio::task::spawn_blocking(move || {
            let settings = settings(&shared.access)?;
            let url = settings.cluster_url.clone();
            let client = kube::Client::try_from(settings).map_err(|error| match &shared.access {
                ApiAccess::Kubeconfig(path) => bad_kubeconfig(path, &error),
                _ => ApiError::NotInCluster(causes(&error)),
            })?;
            Ok((client, url))
        });
        let (client, url) = built.await.map_err(|error| ApiError::broken(&error))??;
        self.resolve(&url).await;
        Ok(slot.insert(client).clone())
    }

    async fn resolve(&self, url: &http::Uri) {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
        // A name that does not resolve fails the request too, which reports it.
        if let Ok(Ok(found)) = timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((host, port))).await {
            let mut found: Vec<_> = found.collect();
            found.sort();
            self.0.addresses.send_if_modified(|known| std::mem::replace(known, found) != *known);
        }
    }

    /// Passes `result` on. If it shows dead connections or stale credentials, the next request starts afresh.
    pub(super) fn noting<T>(&self, result: Result<T, ApiError>) -> Result<T, ApiError> {
        if matches!(result, Err(ApiError::Unreachable(_) | ApiError::Refused { code: 401, .. }))
            && let Ok(mut client) = self.0.client.try_lock()
        {
            *client = None;
        }
        result
    }

    /// Sends a request, and gives the body of a successful response as it comes.
    pub(super) async fn open(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Body, ApiError> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, concat!("causeway/", env!("CARGO_PKG_VERSION")))
            .body(body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into()))
            .map_err(|error| ApiError::Garbled(causes(&error)))?;
        let response = self.client().await?.send(request).await.map_err(|error| ApiError::broken(&error))?;
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let text = Limited::new(body, 1 << 20).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        Err(ApiError::refusal(Some(head.status.as_u16()), &text, retry_after.map(Duration::from_secs)))
    }

    /// One whole exchange, within `limit`. A PATCH is a JSON merge patch.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        limit: Duration,
    ) -> Result<Vec<u8>, ApiError> {
        let exchange = async {
            let body = Limited::new(self.open(method, path, body).await?, MAX_RESPONSE_BYTES);
            Ok(body.collect().await.map_err(|error| ApiError::broken(&*error))?.to_bytes().into())
        };
        self.noting(timeout(limit, exchange).await.unwrap_or_else(|_| Err(ApiError::silent(limit))))
    }
}

/// Makes text safe as one segment of a path or one value of a query.
pub(crate) fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}
