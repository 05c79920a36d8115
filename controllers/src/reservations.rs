//! Finds the deleted objects whose reserved ranges or addresses may be given to others.

use std::collections::{HashMap, HashSet};

use shoal_actors::{Absent, Cache, Kind, Namespace, Reader, Uid};
use tracing::warn;

/// The objects that had a reservation, and that a live list shows to be gone.
pub type DeletedHolders = HashMap<Uid, Absent>;

/// Checks the `holders` that the cache lacks. If that fails, their reservations stay, and others are still served.
pub async fn gone<'a, K: Kind>(
    holders: impl Iterator<Item = &'a Uid>,
    cache: &Cache<K>,
    live: &Reader,
) -> DeletedHolders {
    let cached: HashSet<_> = cache.all().iter().map(|object| object.meta.uid.clone()).collect();
    let missing = Vec::from_iter(holders.filter(|uid| !cached.contains(*uid)));
    if missing.is_empty() {
        return DeletedHolders::new();
    }
    match live.list_now(cache, &Namespace::default(), "").await {
        Ok(list) => {
            let confirm = |uid: &Uid| Some((uid.clone(), list.none(|object| object.meta.uid == *uid)?));
            missing.into_iter().filter_map(confirm).collect()
        }
        Err(error) => {
            warn!(%error, "cannot tell whether an object with a reservation is gone; the reservation stays");
            DeletedHolders::new()
        }
    }
}
