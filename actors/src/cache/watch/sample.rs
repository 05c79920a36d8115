//! Asks the API server for its present revision of a resource, against which the watch's lag is measured.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use shoal_shard::Revision;
use tokio::time::sleep;

use super::Reflector;
use crate::api::{Representation, Request};

const INTERVAL: Duration = Duration::from_secs(2);

impl Reflector {
    /// Takes samples while the watch delivers events. Only caches that a controller has a view of are worth
    /// those requests.
    pub(super) async fn sample_revisions(&self) -> Infallible {
        if self.informer.view.is_none() {
            return std::future::pending().await;
        }
        loop {
            sleep(INTERVAL).await;
            let is_needed = self.informer.lag.lock().needs_sample();
            if is_needed && let Some(revision) = self.latest_revision().await {
                self.informer.lag.lock().on_sample(Instant::now(), revision);
            }
        }
    }

    /// A list of one name costs the API server a single lookup, and is still consistent.
    pub(super) async fn latest_revision(&self) -> Option<Revision> {
        let namespace = Some(self.informer.scope().namespace).filter(|it| !it.is_empty());
        let namespace = namespace.unwrap_or("default".into());
        let request = Request::named(&self.informer.served(), &namespace, &"shoal-latest-revision".into())
            .accepting(Representation::Metadata);
        let body = self.api.call(&request).await.ok()?;
        request.parse_page(&body).ok()?.metadata.resource_version.parse().ok().map(Revision)
    }
}
