//! Reads and writes one Kubernetes Lease.

use std::time::Duration;

use http::Method;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::cluster::{Api, ApiError};
use crate::config::LeaseConfig;

pub(super) struct LeaseClient {
    api: Api,
    collection: String,
    pub name: String,
    pub duration: Duration,
    /// When a whole round of reading and writing last worked.
    pub worked_at: Instant,
}

impl LeaseClient {
    pub fn new(api: &Api, config: &LeaseConfig, role: &str) -> Self {
        Self {
            api: api.clone(),
            collection: format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", config.namespace),
            name: format!("{}-{role}", config.name),
            duration: config.duration,
            worked_at: Instant::now(),
        }
    }

    /// `None` for a 404. That proves nothing until a write succeeds, since a proxy before the API server may send one too.
    pub async fn read(&self) -> Result<Option<Lease>, ApiError> {
        match self.call(Method::GET, None).await {
            Err(ApiError::Refused { code: 404, .. }) => Ok(None),
            body => serde_json::from_slice(&body?).map(Some).map_err(ApiError::garbled),
        }
    }

    /// Merges `fields` into the Lease, or makes it of them. A `resourceVersion` among them is a precondition.
    pub async fn write(&self, exists: bool, mut fields: Value) -> Result<(), ApiError> {
        (fields["apiVersion"], fields["kind"]) = (json!("coordination.k8s.io/v1"), json!("Lease"));
        fields["metadata"]["name"] = self.name.clone().into();
        self.call(if exists { Method::PATCH } else { Method::POST }, Some(&fields)).await.map(drop)
    }

    /// Whether calls have failed for so long that the other gateways may have missed a renewal too. They then get a whole
    /// duration to come back. A single failure, as of one API server among several, excuses nobody.
    pub fn is_in_outage(&self) -> bool {
        self.worked_at.elapsed() > self.duration / 3
    }

    async fn call(&self, method: Method, body: Option<&Value>) -> Result<Vec<u8>, ApiError> {
        let path =
            if method == Method::POST { self.collection.clone() } else { format!("{}/{}", self.collection, self.name) };
        let limit = (self.duration / 2).clamp(Duration::from_secs(1), Duration::from_secs(5));
        self.api.call(method, &path, body, limit).await
    }
}
