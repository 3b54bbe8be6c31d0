//! Runs the health endpoints, the metrics endpoint and the control socket, and keeps current what they say.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use causeway_dataplane::TablesBuilder;
use causeway_dataplane::spec::PolicySpec;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::error::GatewayError;
use crate::api::{Call, SOCKET_NAME, Server, Warning};
use crate::config::Config;
use crate::http::{self, Audience, Health, HealthChecks, Listener};
use crate::plan::HealthCheck;

const SOCKET_CHECK: Duration = Duration::from_millis(500);

pub(super) struct Servers {
    health: watch::Sender<Health>,
    audience: watch::Sender<Audience>,
    health_checks: watch::Sender<HealthChecks>,
    health_check_failures: watch::Receiver<Vec<Warning>>,
    calls: mpsc::Receiver<Call>,
    tasks: JoinSet<()>,
}

impl Servers {
    pub fn bind(config: &Config) -> Result<Self, GatewayError> {
        let (health, audience) = (watch::Sender::<Health>::default(), watch::Sender::<Audience>::default());
        let (health_checks, wanted) = watch::channel(HealthChecks::default());
        let (failures, health_check_failures) = watch::channel(Vec::new());
        let ((caller, calls), mut tasks) = (mpsc::channel(64), JoinSet::new());
        let listen = |key, address| Listener::bind(address).map_err(|cause| GatewayError::Listen { key, cause });
        if let Some(address) = config.healthz_bind_address {
            // A load balancer probes in either family, so `0.0.0.0` means both, as it does to kube-proxy.
            let both = (address.ip() == Ipv4Addr::UNSPECIFIED).then(|| (Ipv6Addr::UNSPECIFIED, address.port()).into());
            let listener = both.and_then(|both| Listener::bind(both).ok());
            let listener = listener.map_or_else(|| listen("healthzBindAddress", address), Ok)?;
            tasks.spawn_local(http::serve_health(listener, health.subscribe(), audience.subscribe()));
        }
        if let Some(address) = config.metrics_bind_address {
            tasks.spawn_local(http::serve_metrics(listen("metricsBindAddress", address)?, caller.clone()));
        }
        tasks.spawn_local(serve_control_socket(Server::bind(&config.state_dir)?, config.state_dir.clone(), caller));
        tasks.spawn_local(http::serve_health_checks(wanted, health.subscribe(), audience.subscribe(), failures));
        Ok(Self { health, audience, health_checks, health_check_failures, calls, tasks })
    }

    /// The next request of `dpctl`, or for the metrics. Safe to cancel.
    pub async fn next_call(&mut self) -> Option<Call> {
        self.calls.recv().await
    }

    /// Says whether that changed it.
    pub fn set_health(&self, health: &Health) -> bool {
        self.health.send_if_modified(|old| std::mem::replace(old, health.clone()) != *health)
    }

    /// Call it when there are new tables, or new health-check `ports`.
    pub fn follow_tables(
        &self,
        builder: &TablesBuilder,
        policy: &PolicySpec,
        ports: Option<BTreeMap<u16, HealthCheck>>,
    ) {
        if let Some(ports) = ports {
            self.health_checks.send_modify(|checks| checks.ports = ports);
        }
        let addresses = &policy.node_ports.addresses;
        self.health_checks
            .send_if_modified(|checks| std::mem::replace(&mut checks.addresses, addresses.clone()) != *addresses);
        let checks = self.health_checks.borrow();
        let services = checks.ports.values().filter_map(|check| builder.service(&check.service));
        let public = services.filter(|it| !it.access.internal_only && !it.access.closed && it.access.zones.is_none());
        let public = public.map(|service| service.name.clone()).collect();
        self.audience.send_replace(Audience { tables: Some(builder.tables().clone()), public });
    }

    /// The health-check ports that cannot be bound.
    pub fn warnings(&self) -> Vec<Warning> {
        self.health_check_failures.borrow().clone()
    }

    /// Returns once the control socket is removed, which must be while the state directory is still locked.
    pub async fn stop(&mut self) {
        self.tasks.shutdown().await;
    }
}

/// Serves the control socket, and makes it again whenever somebody deletes it.
async fn serve_control_socket(mut server: Server, state_dir: PathBuf, calls: mpsc::Sender<Call>) {
    let path = state_dir.join(SOCKET_NAME);
    loop {
        let deleted = async {
            while path.exists() {
                tokio::time::sleep(SOCKET_CHECK).await;
            }
        };
        tokio::select! {
            () = server.run(calls.clone()) => return,
            () = deleted => {}
        }
        server = loop {
            match Server::bind(&state_dir) {
                Ok(server) => break server,
                Err(_) => tokio::time::sleep(SOCKET_CHECK).await,
            }
        };
        tracing::warn!("{} was removed, and has been made again", path.display());
    }
}
