//! Makes a store equal to a consistent list.
//!
//! The store changes in one step, after the last page has come. So a list that fails halfway removes nothing,
//! and no plan sees a mixture of two states.

use std::collections::HashSet;
use std::time::Instant;

use shoal_shard::Revision;

use super::{Reflector, ResourceVersion, metadata_check};
use crate::api::{Pager, RequestError};
use crate::cache::informer::ListDiff;
use crate::metrics::DecodeTimer;
use crate::object::decode::parse_revision;

/// A cache of up to this many objects is listed again without a metadata check first.
const SMALL_CACHE: usize = 32;

impl Reflector {
    /// Returns the list's resource version, and whether the cache had missed nothing.
    pub(super) async fn list(&self) -> Result<(ResourceVersion, bool), RequestError> {
        let _listing = self.pacer.begin_list();
        let mut result = ListDiff {
            began: Instant::now(),
            revision: Revision(0),
            changed: Vec::new(),
            names: HashSet::new(),
            is_initial: self.informer.sync_state().synced_at.is_none() || self.is_invalidated(),
        };
        if !result.is_initial
            && self.informer.store.read().len() > SMALL_CACHE
            && let Some(revision) = metadata_check::confirm(&self.informer, &self.api).await
        {
            self.informer.sync_state.send_modify(|sync_state| {
                (sync_state.synced_revision, sync_state.synced_at) = (revision, Some(result.began));
                sync_state.listed_at = Some(Instant::now());
                (sync_state.unlistable, sync_state.unserved) = (false, false);
            });
            return Ok((ResourceVersion(revision.0.to_string()), true));
        }
        let list = self.informer.list().accepting(self.informer.representation());
        let (mut pager, mut next) = (Pager::new(), String::new());
        loop {
            let (request, body) =
                pager.fetch(&list, &next, |page| async move { self.api.call(&page).await }).await?;
            self.set_failing(false);
            let _timer = DecodeTimer::start(&self.api.metrics);
            let page = request.parse_page(&body)?;
            for item in page.items {
                if let Some(entry) = self.decode(item) {
                    let meta = entry.meta();
                    result.names.insert((meta.namespace.clone(), meta.name.clone()));
                    if result.is_initial || !self.informer.has(meta) {
                        result.changed.push(entry);
                    }
                } else if let Ok(meta) = item.meta(&self.informer.resource) {
                    // It still exists, so its last good version stays.
                    result.names.insert((meta.namespace, meta.name));
                }
            }
            next = page.metadata.next;
            if next.is_empty() {
                result.revision = parse_revision(&page.metadata.resource_version);
                let was_current = !result.is_initial
                    && result.revision != Revision(0)
                    && result.changed.is_empty()
                    && result.names.len() == self.informer.store.read().len();
                self.informer.replace(result);
                return Ok((ResourceVersion(page.metadata.resource_version), was_current));
            }
        }
    }
}
