//! Puts warnings where a Service's owner looks: in Kubernetes Events.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use causeway_dataplane::spec::ServiceName;
use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::{Api, NameId, escaped};
use crate::config::error::printable;

const QUEUE: usize = 1024;
const REMEMBERED: usize = 8192;
/// How long the same warning is not sent again.
const QUIET: Duration = Duration::from_secs(600);
const SPACING: Duration = Duration::from_millis(50);
const ATTEMPTS: u32 = 5;

/// Something that a Service's owner should put right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub service: Arc<ServiceName>,
    /// `None` if the Service is not the API server's, and so has no Events.
    pub uid: Option<String>,
    /// One word in CamelCase, for the Event.
    pub reason: &'static str,
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("Service {}: {}", self.service, self.message)))
    }
}

/// Writes Events in the background, for as long as a clone of it lives.
#[derive(Clone)]
pub struct Events(mpsc::Sender<Warning>);

impl Events {
    /// With no API server, warnings go nowhere.
    pub fn spawn(api: Option<Api>, node_name: &str) -> Self {
        let (sender, queue) = mpsc::channel(QUEUE);
        if let Some(api) = api {
            tokio::spawn(write(api, node_name.to_owned(), queue));
        }
        Self(sender)
    }

    /// Never waits. When the queue is full the Event is lost; the log and `dpctl services` still have the warning.
    pub fn publish(&self, warning: &Warning) {
        if warning.uid.is_some() {
            let _ = self.0.try_send(warning.clone());
        }
    }
}

async fn write(api: Api, node: String, mut queue: mpsc::Receiver<Warning>) {
    let mut sent = AHashMap::<NameId, Instant>::new();
    while let Some(warning) = queue.recv().await {
        let id = NameId::of(&format!("{node} {:?} {warning}", warning.uid));
        if sent.get(&id).is_some_and(|at| at.elapsed() < QUIET) {
            continue;
        }
        if sent.len() >= REMEMBERED {
            sent.clear();
        }
        let path = format!("/api/v1/namespaces/{}/events", escaped(&warning.service.namespace));
        let event = event(&warning, &node, id);
        for attempt in 1..=ATTEMPTS {
            match api.call(Method::POST, &path, Some(&event), Duration::from_secs(10)).await.map(drop) {
                // The name follows from the content, so a conflict means that an earlier run has said it.
                Err(error) if error.code() != Some(409) => {
                    if attempt == ATTEMPTS || matches!(error.code(), Some(400 | 403 | 404 | 422)) {
                        tracing::warn!("no Event for Service {}: {error}", printable(&warning.service.to_string()));
                        break;
                    }
                    sleep(Duration::from_secs(attempt.into())).await;
                }
                _ => {
                    sent.insert(id, Instant::now());
                    break;
                }
            }
        }
        sleep(SPACING).await;
    }
}

fn event(warning: &Warning, node: &str, id: NameId) -> Value {
    let ServiceName { namespace, name } = &*warning.service;
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": namespace, "name": format!("{name}.{id:016x}")},
        "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": warning.uid},
        "type": "Warning",
        "reason": warning.reason,
        "message": warning.message,
        "source": {"component": "causeway", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}
