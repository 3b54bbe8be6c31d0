//! Follows one kind of object with `kube`'s watcher.
//!
//! That watcher keeps its resource version through errors, but a server that is restored from a backup accepts a
//! version from its future and stays silent. So an error ends the watcher, and the next one begins with a list.
//! `transport` sees to it that no error is passed over, and `item` that no object is.
//!
//! | Event | Response |
//! |---|---|
//! | An error, or a watch that has been silent for 14 s | Lists afresh, after a pause that grows to 3 s. That also follows a store that was restored from a backup. |
//! | Quiet watches are lost again and again, and nothing else fails, as behind a proxy that cuts idle connections | Lists once, and then resumes each watch |
//! | 429 | Waits as the server asks, up to 30 s, and resumes |
//! | 401, or a failed connection | Also reads the kubeconfig again, and runs its credential plugin |
//! | No ServiceCIDR API, or no right to it | Goes on without, and warns unless `serviceCIDRs` is set |
//! | A Service that cannot be decoded | It admits nobody, on the frontends that can be made out and those that `dpd` last saw it with since it started |
//! | Another object that cannot be decoded | It counts as empty, with a warning |

mod item;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{ApiResource, GroupVersionKind};
use kube::runtime::watcher::{self, Event, watcher};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::{Api, ApiError, Kind, Update};
use item::{Decoder, Item};
use transport::{Transport, WATCH_SECONDS};

/// How often to ask again for a kind that the server does not have, and the most that `Retry-After` may ask.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Where a kind is served, the newest version first.
fn resources(kind: Kind) -> Vec<ApiResource> {
    let (group, versions): (_, &[_]) = match kind {
        Kind::Service | Kind::Node => ("", &["v1"]),
        Kind::Slice => ("discovery.k8s.io", &["v1"]),
        Kind::ServiceCidr => ("networking.k8s.io", &["v1", "v1beta1"]),
    };
    versions.iter().map(|version| ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind.name()))).collect()
}

/// Sends `kind`'s updates until their receiver is dropped. `report` hears of each failure, and `None` on recovery.
pub(crate) async fn follow(
    api: Api,
    kind: Kind,
    updates: mpsc::Sender<Update>,
    report: impl Fn(Option<&ApiError>) + Send + Sync + 'static,
) {
    let transport = Transport::new(api, report);
    let mut follower = Follower { kind, transport, updates: updates.clone(), decoder: Decoder::new(kind) };
    let run = async {
        loop {
            for resource in resources(kind) {
                let error = follower.run_watcher(&resource).await;
                if error.code() != Some(404) || resources(kind).last() == Some(&resource) {
                    follower.recover(error).await;
                    break;
                }
            }
        }
    };
    tokio::select! {
        () = run => {}
        () = updates.closed() => {}
    }
}

struct Follower {
    kind: Kind,
    transport: Arc<Transport>,
    updates: mpsc::Sender<Update>,
    decoder: Decoder,
}

impl Follower {
    async fn send(&self, update: Update) {
        // With no receiver left, `follow` ends.
        let _ = self.updates.send(update).await;
    }

    /// Lists and watches, until an error that calls for a new list.
    async fn run_watcher(&mut self, resource: &ApiResource) -> ApiError {
        let mut config = watcher::Config::default().timeout(WATCH_SECONDS);
        config.label_selector = (self.kind == Kind::Slice).then(|| "!service.kubernetes.io/headless".into());
        let mut events = watcher(kube::Api::<Item>::all_with(self.transport.client(), resource), config).boxed().fuse();
        let mut listed = Vec::new();
        loop {
            let update = match events.select_next_some().await {
                Ok(Event::Init) => {
                    listed.clear();
                    None
                }
                Ok(Event::InitApply(item)) => {
                    listed.extend(self.decoder.decode(&item).map(|(object, _)| object));
                    None
                }
                Ok(Event::InitDone) => Some(Update::Listed(self.kind, std::mem::take(&mut listed))),
                Ok(Event::Apply(item)) => self.decoder.decode(&item).map(|(object, cause)| Update::Put(object, cause)),
                Ok(Event::Delete(item)) => {
                    self.decoder.decode(&item).map(|(object, _)| Update::Deleted(self.kind, object.name().clone()))
                }
                Err(error) => match self.transport.explain(&error) {
                    // Only a plain "not now" keeps our place.
                    error if error.code() == Some(429) => {
                        self.recover(error).await;
                        None
                    }
                    error => return error,
                },
            };
            if let Some(update) = update {
                self.decoder.remember(&update);
                self.send(update).await;
            }
        }
    }

    /// Reports the error, and waits until it is time to try again.
    async fn recover(&mut self, error: ApiError) {
        let mut pause = self.transport.next_pause();
        match (self.kind, error.code()) {
            // The server may lack the kind. A proxy before it may say the same of everything, so what is known stays.
            (Kind::ServiceCidr | Kind::Node, Some(404)) => {
                self.send(Update::Unavailable(self.kind)).await;
                self.transport.report(None);
                pause = LONGEST_PAUSE;
            }
            // Before ServiceCIDRs existed, kube-proxy's role did not name them.
            (Kind::ServiceCidr, Some(403)) => {
                self.send(Update::Unavailable(self.kind)).await;
                self.transport.report(None);
                // Soon at first, as a server that is starting refuses everything for a moment.
                pause = LONGEST_PAUSE.min(pause * 10);
            }
            (_, Some(410)) => {}
            _ => self.transport.report(Some(&error)),
        }
        if let ApiError::Refused { retry_after: Some(asked), .. } = error {
            pause = pause.max(asked.min(LONGEST_PAUSE));
        }
        sleep(pause).await;
    }
}
