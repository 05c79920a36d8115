//! The reason for a write, which goes into the history, onto the request's span and, if it destroys, into the log.

use tracing::{info, warn};

use super::Writer;
use crate::api::Request;
use crate::history::{self, Author, HistoryEntry};
use crate::object::{Meta, Text};

/// Why a plan makes some writes.
#[derive(Clone)]
pub(super) struct Reason {
    pub text: Text,
    is_destructive: bool,
}

impl Writer {
    /// A writer for the same reconcile, whose writes are made for `reason`. That completes "It was written as", and must
    /// hold nothing of an object's content. Without one, a write of a status leaves no history.
    #[doc(hidden)]
    pub fn because(&self, reason: impl AsRef<str>) -> Self {
        self.with_reason(Reason { text: history::reason(reason.as_ref()), is_destructive: false })
    }

    /// Like [`Writer::because`], for writes that are no deletions, and that remove something or let it be removed.
    #[doc(hidden)]
    pub fn destroying_because(&self, reason: impl AsRef<str>) -> Self {
        self.with_reason(Reason { text: history::reason(reason.as_ref()), is_destructive: true })
    }

    /// Notes that `request` has changed `object`, or may have if it was not `answered`.
    pub(super) fn add_to_history(&self, request: &Request, object: &Meta, answered: bool) {
        let subresource = request.target.as_ref().map_or("", |target| target.subresource.as_str());
        if self.live.is_dry_run() || self.reason.is_none() && subresource == "status" {
            return;
        }
        let (context, verb) = (&self.live.context, request.verb.name());
        let mut reason = self.reason.as_ref().map(|it| it.text.clone()).unwrap_or_else(|| {
            if cfg!(feature = "testing") && context.gives_reasons {
                warn!(verb, object = object.key().to_string(), "a write has no reason");
            }
            format!("the plan for {} called for it", self.key).into()
        });
        if !answered {
            reason =
                format!("{reason}; the request got no clear answer, so it may have had no effect").into();
        }
        let mut entry = HistoryEntry::new(verb, object, reason, context.informers());
        entry.deleted =
            (verb == "delete" && answered && !object.is_terminating()).then(|| object.uid.clone());
        entry.subresource = subresource.into();
        entry.is_destructive |= self.reason.as_ref().is_some_and(|it| it.is_destructive);
        entry.author = Some(Author {
            controller: context.controller.clone(),
            replica: context.replica.clone(),
            key: self.key.clone(),
            trace_id: self.live.trace_span.trace,
        });
        if entry.is_destructive {
            // The fields are quoted, as they may repeat a user's text.
            info!(
                verb,
                object = entry.object.to_string(),
                reason = entry.reason.as_str(),
                "made a destructive write"
            );
        }
        context.history.record(entry);
    }
}
