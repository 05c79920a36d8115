//! Informers: one watch and one indexed store for each resource, shared by all controllers.
//!
//! A cache is always somewhat behind, so this layer also tracks how far each has got. Callers can wait until
//! it shows a given write, or all that happened before a given moment. It reports a deletion only when a
//! watch event, a complete list or the deletion of a CRD shows one, never because a resource stopped being
//! served.

mod backlog;
mod barrier;
mod deletion_log;
mod discovery;
mod first_seen;
mod informer;
mod informers;
mod lag;
mod loads;
mod metadata_cache;
mod observed_clock;
mod read_set;
mod scope;
mod seed;
mod store;
mod sync_state;
#[cfg(test)]
mod tests;
mod typed;
mod watch;

pub(crate) use self::backlog::Backlog;
pub(crate) use self::barrier::FreshnessBarrier;
pub(crate) use self::discovery::DiscoveryWatcher;
pub use self::discovery::{Discovery, ServedResource};
pub use self::first_seen::{FirstSeen, Observation};
pub(crate) use self::informer::{ChangeBatch, Informer};
pub(crate) use self::informers::Informers;
pub(crate) use self::loads::{LoadState, Loads};
pub use self::metadata_cache::MetadataCache;
pub(crate) use self::observed_clock::STEP as CLOCK_STEP;
pub(crate) use self::read_set::ReadSet;
pub use self::scope::CacheScope;
pub(crate) use self::store::{CachedObject, Store, UntypedChange};
use self::sync_state::SyncState;
pub(crate) use self::sync_state::SyncTarget;
pub use self::typed::Cache;
pub(crate) use self::watch::{Pacer, Watches};
