//! Counts the reconciles that occupy a controller's workers.
//!
//! The keys of one namespace can all be slow, for example behind its admission webhook. So for the other
//! namespaces, the slow reconciles of one take up at most a quarter of the workers. More reconciles than there
//! are workers may then run, which is why a limit that someone has set is never exceeded this way.

use std::collections::HashMap;
use std::time::Duration;

use crate::object::Namespace;

/// The workers of a controller that sets no limit.
pub(crate) const DEFAULT_WORKERS: usize = 16;
/// A reconcile that has run for this long counts as slow.
pub(crate) const SLOW_RECONCILE: Duration = Duration::from_millis(200);

pub(crate) struct Workers {
    limit: usize,
    /// How many slow reconciles of one namespace count against the others.
    share: usize,
    busy: usize,
    slow: HashMap<Namespace, usize>,
}

impl Workers {
    pub fn new(limit: Option<usize>) -> Self {
        let (limit, share) = limit.map_or((DEFAULT_WORKERS, DEFAULT_WORKERS / 4), |limit| (limit, limit));
        Self { limit, share, busy: 0, slow: HashMap::new() }
    }

    /// Whether a namespace without slow reconciles may start one.
    pub(super) fn has_room(&self) -> bool {
        self.counted(None) < self.limit
    }

    pub(super) fn has_room_for(&self, namespace: &Namespace) -> bool {
        self.counted(Some(namespace)) < self.limit
    }

    pub fn begin(&mut self) {
        self.busy += 1;
    }

    pub fn note_slow(&mut self, namespace: Namespace) {
        *self.slow.entry(namespace).or_default() += 1;
    }

    /// `slow_in` is the reconcile's namespace, if it was noted as slow.
    pub fn end(&mut self, slow_in: Option<&Namespace>) {
        self.busy -= 1;
        if let Some(count) = slow_in.and_then(|namespace| self.slow.get_mut(namespace)) {
            *count -= 1;
            self.slow.retain(|_, count| *count > 0);
        }
    }

    fn counted(&self, own: Option<&Namespace>) -> usize {
        let others = self.slow.iter().filter(|(namespace, _)| Some(*namespace) != own);
        self.busy - others.map(|(_, slow)| slow.saturating_sub(self.share)).sum::<usize>()
    }
}
