//! The status of the reconciled object: its conditions, and its `observedGeneration`.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::object::HasStatus;
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_shard::Revision;

use super::write::ObjectEdit;
use super::{Plan, Typed};
use crate::object::{Meta, Uid};
use crate::runtime::Error;

/// The condition that kstatus, and so Flux and kpt, read as a failure that will not fix itself.
const STALLED: &str = "Stalled";
const MAX_MESSAGE_BYTES: usize = 1024;

/// A condition that the reconciler has set.
pub(super) struct DesiredCondition {
    kind: &'static str,
    holds: bool,
    reason: &'static str,
    message: String,
}

impl<K: Typed + HasStatus<Status: Default>> Plan<K> {
    /// The status to write, which starts as the one that was read. It is written only if it changes, and needs
    /// [`Declarations::status`](super::Declarations::status).
    pub fn status(&mut self) -> &mut K::Status {
        self.draft.get_or_insert_with(|| K::clone(&self.object)).status_mut().get_or_insert_default()
    }

    /// Sets a condition, with the object's generation, and with the time if `holds` differs from before. The
    /// status needs a field `conditions: Vec<Condition>`, in which the other conditions stay.
    pub fn condition(
        &mut self,
        kind: &'static str,
        holds: bool,
        reason: &'static str,
        message: impl Into<String>,
    ) {
        self.status();
        self.conditions.push(DesiredCondition { kind, holds, reason, message: message.into() });
    }
}

impl<K: Typed> Plan<K> {
    /// The write that the status needs after a reconcile that ended with `error`, if any.
    pub(super) fn plan_status(&mut self, error: Option<&Error>) -> Result<Option<ObjectEdit>, Error> {
        let refuse = |why: &str| Err(Error::new(why).terminal());
        let Some(init_status) = self.declared.init_status else {
            return if self.draft.is_some() { refuse("`declare` lacks `uses.status()`") } else { Ok(None) };
        };
        // The object is about to go, and nobody would read it.
        if self.is_cleaned_up(error) && self.cached.meta.finalizers.len() == 1 {
            return Ok(None);
        }
        let mut draft = self.draft.take().unwrap_or_else(|| K::clone(&self.object));
        init_status(&mut draft);
        let (old, mut new) = (serde_json::to_value(&*self.object)?, serde_json::to_value(draft)?);
        if !new["status"].is_object() {
            return refuse("the status must be a struct");
        }
        if new["status"].get("observed_generation").is_some() {
            return refuse("the status needs `#[serde(rename_all = \"camelCase\")]`");
        }
        let (generation, has_own) = (self.cached.meta.generation, !self.conditions.is_empty());
        let terminal = error.filter(|error| error.is_terminal());
        if error.is_none() || terminal.is_some() {
            new["status"]["observedGeneration"] = generation.into();
        }
        let mut conditions = new["status"]["conditions"].as_array().cloned().unwrap_or_default();
        conditions.retain(|it| it["type"] != STALLED || terminal.is_some());
        let stalled = terminal.map(|error| DesiredCondition {
            kind: STALLED,
            holds: true,
            reason: "Failed",
            message: error.to_string(),
        });
        for DesiredCondition { kind, holds, reason, message } in self.conditions.drain(..).chain(stalled) {
            let status = if holds { "True" } else { "False" };
            let mut before = old["status"]["conditions"].as_array().into_iter().flatten();
            let same = before.find(|it| it["type"] == kind && it["status"] == status);
            let since = same.map_or_else(|| json!(Time(self.now)), |it| it["lastTransitionTime"].clone());
            let condition = json!({
                "type": kind, "status": status, "reason": reason, "message": shorten(&message),
                "observedGeneration": generation, "lastTransitionTime": since,
            });
            match conditions.iter_mut().find(|it| it["type"] == kind) {
                Some(existing) => *existing = condition,
                None => conditions.push(condition),
            }
        }
        if !conditions.is_empty() || new["status"]["conditions"].is_array() {
            new["status"]["conditions"] = conditions.into();
        }
        // Going through the type drops what its schema has no place for.
        let type_error = |cause| Error::new(format!("the status does not fit its type: {cause}")).terminal();
        let new = serde_json::to_value(serde_json::from_value::<K>(new).map_err(type_error)?)?;
        if has_own && !new["status"]["conditions"].is_array() {
            return refuse("the status needs a field `conditions: Vec<Condition>`");
        }
        if new["status"] == old["status"] {
            return Ok(None);
        }
        let only_status = |object: &Value| json!({"status": object["status"]});
        let (read, stored) = (self.cached.meta.clone(), self.cached.json()?);
        Ok(Some(ObjectEdit {
            read,
            stored,
            subresource: Some("status"),
            old: only_status(&old),
            new: only_status(&new),
        }))
    }
}

/// A message may repeat a user's text, of any length.
pub(super) fn shorten(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
}

/// The status writes that the cache has yet to show, by the revision that each replaces.
///
/// If they triggered reconciles, a status with a time or a count in it would never settle, and would defeat back-off.
#[derive(Default)]
pub(super) struct OwnStatusWrites(Mutex<HashMap<Uid, Revision>>);

impl OwnStatusWrites {
    /// Comes before the write, whose change may arrive before its response. If another's change takes its place,
    /// the write conflicts, and is retried.
    pub fn expect(&self, read: &Meta) {
        self.0.lock().insert(read.uid.clone(), read.revision);
    }

    pub fn cancel(&self, read: &Meta) {
        self.0.lock().remove(&read.uid);
    }

    pub fn is_own_write(&self, old: Option<&Meta>, new: Option<&Meta>) -> bool {
        let (Some(old), mut expected) = (old, self.0.lock()) else { return false };
        let Some(replaced) =
            expected.get(&old.uid).copied().filter(|it| *it <= old.revision || new.is_none())
        else {
            return false;
        };
        expected.remove(&old.uid);
        // After a relist, one change may stand for several.
        replaced == old.revision
            && new.is_some_and(|new| *new == Meta { revision: new.revision, ..old.clone() })
    }
}
