//! `/healthz`, `/livez` and `/readyz`.

use std::future::ready;

use serde_json::json;
use tokio::sync::watch;

use super::Audience;
use super::listener::{Listener, Pool, Response, not_found, verdict, without_body};

/// The facts that the health endpoints rest on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// What keeps all traffic from being served, such as an uplink with no programs. Fails `/healthz` and `/readyz`.
    pub fault: Option<String>,
    /// A restart would cure the fault, as with a stuck worker. Fails `/livez` too.
    pub needs_restart: bool,
    /// State is restored and the Services are loaded. Until then only `/livez` passes.
    pub ready: bool,
    /// Fails `/healthz`, `/readyz` and every `healthCheckNodePort`.
    pub draining: bool,
    /// The Node is being deleted, or the autoscaler has tainted it. Fails `/healthz`.
    pub node_leaving: bool,
}

impl Health {
    /// Why new connections should not be sent here.
    pub(super) fn why_not_ready(&self) -> Option<&str> {
        let starting = (!self.ready).then_some("the Services are not loaded yet");
        self.fault.as_deref().or(starting).or(self.draining.then_some("draining"))
    }

    fn respond(&self, path: &str) -> Response {
        let problem = match path {
            "/livez" => self.fault.as_deref().filter(|_| self.needs_restart),
            "/readyz" => self.why_not_ready(),
            "/healthz" => self.why_not_ready().or(self.node_leaving.then_some("the Node is being removed")),
            _ => return not_found("/healthz, /livez and /readyz"),
        };
        let body = json!({"healthy": problem.is_none(), "nodeEligible": !self.node_leaving, "reason": problem});
        verdict(problem.is_none(), &body)
    }
}

/// Serves the three health endpoints from the latest `health`. An outsider gets only the status code.
pub async fn serve_health(listener: Listener, health: watch::Receiver<Health>, audience: watch::Receiver<Audience>) {
    let respond = move |peer, path: String| {
        let response = health.borrow().respond(&path);
        ready(if audience.borrow().is_insider(peer) { response } else { without_body(&response) })
    };
    listener.serve(Pool::for_one_listener(), respond).await;
}
