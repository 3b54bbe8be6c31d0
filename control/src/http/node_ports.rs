//! The `healthCheckNodePort` listeners, which tell a load balancer whether this node has backends.

use std::collections::BTreeMap;
use std::future::ready;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::listener::{ListenError, Listener, MAX_CONNECTIONS, Pool, Response, verdict, without_body};
use super::{Audience, Health};
use crate::api::Warning;
use crate::plan::HealthCheck;

const BIND_RETRY: Duration = Duration::from_secs(1);
/// The listeners get one part in this many of the process's descriptors, and their connections one in that many, so
/// that neither can starve the rest of the gateway.
const LISTENER_SHARE: usize = 2;
const CONNECTION_SHARE: usize = 8;
const MAX_SHARED_CONNECTIONS: usize = 1024;

/// The listeners that should exist: each port on each address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthChecks {
    /// The addresses that serve node ports.
    pub addresses: Vec<IpAddr>,
    pub ports: BTreeMap<u16, HealthCheck>,
}

/// Keeps the listeners equal to `wanted`. Those that cannot be bound are retried, and listed in `failures` meanwhile.
pub async fn serve_health_checks(
    mut wanted: watch::Receiver<HealthChecks>,
    health: watch::Receiver<Health>,
    audience: watch::Receiver<Audience>,
    failures: watch::Sender<Vec<Warning>>,
) {
    let descriptors = rlimit::Resource::NOFILE.get_soft().map_or(usize::MAX, |limit| limit as usize);
    let pool = Pool::new((descriptors / CONNECTION_SHARE).clamp(MAX_CONNECTIONS, MAX_SHARED_CONNECTIONS));
    let mut tasks = JoinSet::new();
    let mut listeners = BTreeMap::<SocketAddr, AbortHandle>::new();
    loop {
        let checks = wanted.borrow_and_update().clone();
        let is_wanted = |at: &SocketAddr| checks.ports.contains_key(&at.port()) && checks.addresses.contains(&at.ip());
        listeners.extract_if(.., |address, _| !is_wanted(address)).for_each(|(_, task)| task.abort());
        // A port is free again only once its task is gone.
        while tasks.len() > listeners.len() {
            tasks.join_next().await;
        }

        let mut failed = Vec::new();
        for (&port, check) in &checks.ports {
            for address in checks.addresses.iter().map(|&ip| SocketAddr::new(ip, port)) {
                if listeners.contains_key(&address) {
                    continue;
                }
                let bound = match listeners.len() < descriptors / LISTENER_SHARE {
                    true => Listener::bind(address),
                    false => Err(ListenError { address, cause: io::Error::from_raw_os_error(libc::EMFILE) }),
                };
                match bound {
                    Ok(listener) => {
                        let (wanted, health, audience) = (wanted.clone(), health.clone(), audience.clone());
                        let respond = move |peer, _| {
                            ready(respond(wanted.borrow().ports.get(&port), &health.borrow(), &audience.borrow(), peer))
                        };
                        listeners.insert(address, tasks.spawn(listener.serve(pool.clone(), respond)));
                    }
                    Err(error) => failed.push(Warning {
                        service: Some(check.service.clone()),
                        message: format!("healthCheckNodePort: {error}"),
                    }),
                }
            }
        }

        let retry = !failed.is_empty();
        if *failures.borrow() != failed {
            failures.send_replace(failed);
        }
        tokio::select! {
            changed = wanted.changed() => if changed.is_err() { return },
            () = sleep(BIND_RETRY), if retry => {}
        }
    }
}

fn respond(check: Option<&HealthCheck>, health: &Health, audience: &Audience, peer: IpAddr) -> Response {
    let healthy = health.why_not_ready().is_none();
    let endpoints = check.map_or(0, |check| check.local_endpoints);
    let service = check.map(|check| &check.service);
    let body = json!({"service": service, "localEndpoints": endpoints, "serviceProxyHealthy": healthy});
    let (full, is_insider) = (verdict(healthy && endpoints > 0, &body), audience.is_insider(peer));
    let mut response = if is_insider { full } else { without_body(&full) };
    if is_insider || service.is_some_and(|service| audience.public.contains(service)) {
        response.headers_mut().insert("x-load-balancing-endpoint-weight", endpoints.into());
    }
    response
}
