//! Retries a workload whose creations were refused, as soon as the cause may have ended.

use std::time::Duration;

use shoal_actors::{Cache, Error, Key, Kind, Namespace, RequestError, Setup};

use crate::views::namespace::NamespaceView;
use crate::views::quota::ResourceQuota;
use crate::views::replica_set::FAILING;

/// The longest back-off. Some refusals, such as a webhook's, end without any watch event.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Enqueues the `workloads` in the [`FAILING`] index when a quota in their namespace changes. It does the same when the
/// namespace changes, because its labels set the Pod Security level and select webhooks.
pub fn watch<K: Kind>(setup: &mut Setup, workloads: &Cache<K>) {
    let workloads = workloads.clone();
    let retry = move |namespace: &Namespace, keys: &mut Vec<Key>| {
        keys.extend(workloads.find(&FAILING, namespace).iter().map(|it| it.meta.key()));
    };
    let on_quota = retry.clone();
    setup.watches::<ResourceQuota>(move |change, keys| {
        if let Some(quota) = change.old {
            on_quota(&quota.meta.namespace, keys);
        }
    });
    setup.watches::<NamespaceView>(move |change, keys| {
        if let Some(namespace) = change.old {
            retry(&namespace.meta.name.as_str().into(), keys);
        }
    });
}

/// Turns a refusal into a reconcile's error, which is retried within a minute.
pub fn retry(refusal: RequestError) -> Error {
    Error::from(refusal).retry_within(MAX_RETRY_DELAY)
}
