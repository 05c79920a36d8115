//! Gets a workload whose creations are refused going again once the cause may have ended.

use std::time::Duration;

use shoal_actors::{Cache, Error, Key, Kind, Namespace, RequestError, Setup};

use crate::views::namespace::NamespaceView;
use crate::views::quota::ResourceQuota;
use crate::views::replica_set::FAILING;

/// No watch shows the end of some refusals, such as a webhook's.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Triggers the `workloads` that are filed under [`FAILING`] when a quota of their namespace changes, or
/// the namespace itself, whose labels set its Pod Security level and choose its webhooks.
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

/// The error with which a refused pass ends.
pub fn retry(refusal: RequestError) -> Error {
    Error::from(refusal).retry_within(LONGEST_RETRY)
}
