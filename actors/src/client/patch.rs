//! Patches and deletions, with their preconditions.
//!
//! Both always name the UID that was read, so neither can hit a later object of the same name.

use serde_json::{Value, json};

use crate::object::Meta;

/// A change to some fields of an object. It applies only to the object with the UID that was read.
#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub(super) content_type: &'static str,
    pub(super) subresource: Option<&'static str>,
    /// The field manager of a server-side apply.
    pub(super) applier: Option<&'static str>,
    body: Value,
    if_unchanged: bool,
}

impl Patch {
    /// A JSON merge patch. It replaces lists whole, so add [`Patch::if_unchanged`] when it holds one.
    pub fn merge(body: Value) -> Self {
        Self {
            content_type: "application/merge-patch+json",
            subresource: None,
            applier: None,
            body,
            if_unchanged: false,
        }
    }

    /// A strategic merge patch, which only built-in kinds take.
    pub fn strategic(body: Value) -> Self {
        Self { content_type: "application/strategic-merge-patch+json", ..Self::merge(body) }
    }

    /// A server-side apply as `manager`, which takes the fields in `body` from whoever has them.
    /// `body` must have its `apiVersion`, `kind` and name.
    pub fn apply(manager: &'static str, body: Value) -> Self {
        Self { content_type: "application/apply-patch+yaml", applier: Some(manager), ..Self::merge(body) }
    }

    /// Fails with a conflict if the object changed after it was read.
    pub fn if_unchanged(self) -> Self {
        Self { if_unchanged: true, ..self }
    }

    /// Sends it to the `status` subresource.
    pub fn of_status(self) -> Self {
        Self { subresource: Some("status"), ..self }
    }

    pub(super) fn body_for(mut self, object: &Meta) -> Value {
        let metadata = self.body.as_object_mut().map(|body| body.entry("metadata").or_insert(json!({})));
        if let Some(Value::Object(metadata)) = metadata {
            metadata.extend(preconditions(object, self.if_unchanged));
        }
        self.body
    }
}

/// What becomes of the dependents of a deleted object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Propagation {
    /// They are collected after it is gone.
    Background,
    /// They are collected before it goes.
    Foreground,
    /// They stay.
    Orphan,
}

/// How to delete. A deletion applies only to the object with the UID that was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deletion {
    propagation: Option<Propagation>,
    at_once: bool,
    if_unchanged: bool,
}

impl Deletion {
    /// Overrides the kind's default treatment of dependents.
    pub fn propagate(self, propagation: Propagation) -> Self {
        Self { propagation: Some(propagation), ..self }
    }

    /// Gives no grace period, so a pod goes without waiting for its kubelet.
    pub fn at_once(self) -> Self {
        Self { at_once: true, ..self }
    }

    /// Fails with a conflict if the object changed after it was read.
    pub fn if_unchanged(self) -> Self {
        Self { if_unchanged: true, ..self }
    }

    pub(super) fn body_for(self, object: &Meta) -> Value {
        json!({
            "propagationPolicy": self.propagation,
            "gracePeriodSeconds": self.at_once.then_some(0),
            "preconditions": preconditions(object, self.if_unchanged),
        })
    }
}

fn preconditions(object: &Meta, if_unchanged: bool) -> serde_json::Map<String, Value> {
    let revision = if_unchanged.then(|| ("resourceVersion".into(), object.revision.0.to_string().into()));
    [("uid".into(), object.uid.as_str().into())].into_iter().chain(revision).collect()
}
