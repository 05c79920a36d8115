//! Sends the writes of a plan.
//!
//! A write that shows the plan to be out of date, or that cannot reach the API server, ends the reconcile. Any other
//! failure is noted, and the other children are still written.

use std::collections::HashMap;

use serde_json::Value;

use super::json::{fingerprint_pair, satisfies};
use super::ownership::{ANNOTATIONS, Link};
use super::write::{ChildWrite, ObjectEdit, PlanWrite};
use super::{Plan, Typed, WriteFailure};
use crate::api::{Failure, RequestError};
use crate::client::{Deletion, Patch, Propagation, Writer};
use crate::object::{Meta, Uid, apply_edit};
use crate::runtime::Error;

pub(super) struct PlanExecutor<'a> {
    writer: &'a Writer,
    /// The object that is being reconciled, as it was read.
    owner: Meta,
    /// What this reconcile's edits have made of each object, for the next edit to build on.
    edited: HashMap<Uid, (Meta, Value)>,
    /// The same for the children that it has linked.
    linked: HashMap<Uid, Meta>,
    pub failures: Vec<WriteFailure>,
}

/// Why a write was not made.
enum WriteError {
    /// Nothing more can be done with this plan.
    Fatal(RequestError),
    Refused(Error),
}

impl From<RequestError> for WriteError {
    fn from(error: RequestError) -> Self {
        use Failure::*;
        match error.failure() {
            NotOwner | Conflict | AlreadyExists | NotFound | Unanswered | Throttled | Unauthenticated => {
                Self::Fatal(error)
            }
            _ => Self::Refused(error.redacted().into()),
        }
    }
}

impl<'a> PlanExecutor<'a> {
    pub fn new(writer: &'a Writer, owner: Meta) -> Self {
        Self { writer, owner, edited: HashMap::new(), linked: HashMap::new(), failures: Vec::new() }
    }

    /// The object that is being reconciled, after the edits so far.
    pub fn owner(&self) -> &Meta {
        self.edited.get(&self.owner.uid).map_or(&self.owner, |(meta, _)| meta)
    }

    /// Sends the writes that `plan` has collected so far.
    pub async fn flush<K: Typed>(&mut self, plan: &mut Plan<K>) -> Result<(), RequestError> {
        let result = self.send_writes(plan).await;
        if !plan.no_op_applies.is_empty() {
            self.writer.remember(plan.no_op_applies.clone());
        }
        result
    }

    async fn send_writes<K: Typed>(&mut self, plan: &mut Plan<K>) -> Result<(), RequestError> {
        for write in std::mem::take(&mut plan.writes) {
            if !write.may_follow(&self.failures) {
                continue;
            }
            let key = write.key();
            let sent = match write {
                PlanWrite::Child(child) => {
                    self.write_child(*child).await.map(|it| plan.no_op_applies.extend(it))
                }
                PlanWrite::Link(link) => self.link(link).await,
                PlanWrite::ObjectEdit(edit) => self.edit(edit).await.map_err(WriteError::from),
                PlanWrite::Delete(read) => delete(self.writer, &read, Deletion::default()).await,
                PlanWrite::Prune(read) => self.prune(&read).await,
            };
            match sent {
                Ok(()) => {}
                Err(WriteError::Fatal(error)) => return Err(error),
                Err(WriteError::Refused(error)) => self.failures.push(WriteFailure { key, error }),
            }
        }
        Ok(())
    }

    pub async fn edit(
        &mut self,
        ObjectEdit { read, stored, subresource, old, new }: ObjectEdit,
    ) -> Result<(), RequestError> {
        let (read, before) = self.edited.get(&read.uid).cloned().unwrap_or((read, stored));
        let mut after = before.clone();
        apply_edit(&mut after, &old, &new);
        let written = self.writer.replace(&read, subresource, before, &after).await?;
        self.edited.insert(read.uid, written);
        Ok(())
    }

    /// If what was stored looks different from what was sent, returns the fingerprint of the two.
    async fn write_child(&mut self, child: ChildWrite) -> Result<Option<u64>, WriteError> {
        let ChildWrite { resource, key, read, body, ownership } = &child;
        let read = read.as_ref().map(|read| self.linked.get(&read.uid).unwrap_or(read));
        let writer = self.because(if read.is_some() {
            "wants it to be different"
        } else {
            "wants it, and it was missing"
        });
        let stored = match ownership.options.is_created_once {
            true => writer.create_named(resource, key, body).await.map(|()| None),
            false => writer.apply(resource, key, read, body.clone()).await.map(Some),
        };
        match stored {
            Ok(stored) => Ok(stored.filter(|it| !satisfies(it, body)).map(|it| fingerprint_pair(&it, body))),
            Err(error) if read.is_some() => Err(error.into()),
            // Its namespace is missing, which no new plan would change.
            Err(error) if error.is(Failure::NotFound) => {
                Err(WriteError::Refused(Error::new(error.to_string())))
            }
            Err(error) => {
                let is_taken = error.is(Failure::Conflict) || error.is(Failure::AlreadyExists);
                if is_taken && !ownership.scope.labels.is_empty() {
                    self.bring_into_scope(&child).await?;
                }
                Err(error.into())
            }
        }
    }

    /// The cache would never show an object that lacks its labels. If that is the child, it gets them, and the next plan
    /// sees it.
    async fn bring_into_scope(&mut self, child: &ChildWrite) -> Result<(), WriteError> {
        let Some(found) = self.writer.live_metadata(&child.resource, &child.key, &ANNOTATIONS).await? else {
            return Ok(());
        };
        match child.ownership.link(&found).map_err(WriteError::Refused)? {
            Some(link) => self.link(link).await,
            None => Ok(()),
        }
    }

    async fn link(&mut self, Link { child, patch, adds_reference }: Link) -> Result<(), WriteError> {
        // The child may be one that this very owner has just orphaned, and would then be deleted after all.
        if adds_reference {
            let live = self.writer.live_metadata(&self.owner.resource, &self.owner.key(), &[]).await?;
            if !live.is_some_and(|it| it.uid == self.owner.uid && !it.is_terminating()) {
                let why = format!("{:?} is being deleted", self.owner);
                return Err(RequestError::new(Failure::Conflict, format!("adopt {child:?}"), why).into());
            }
        }
        let linked =
            self.because("claims it as its child").patch(&child, Patch::merge(patch).if_unchanged()).await?;
        self.linked.insert(child.uid, linked);
        Ok(())
    }

    /// A child that has changed since it was read may have been orphaned. One that changes all the time must still go.
    async fn prune(&self, read: &Meta) -> Result<(), WriteError> {
        let writer = self.because("no longer wants it");
        match delete(&writer, read, Deletion::default().if_unchanged()).await {
            Err(WriteError::Fatal(error)) if error.is(Failure::Conflict) => {}
            result => return result,
        }
        match writer.live_metadata(&read.resource, &read.key(), &[]).await? {
            Some(live) if live.uid == read.uid && live.is_controlled_by(&self.owner) => {
                delete(&writer, &live, Deletion::default()).await
            }
            _ => Ok(()),
        }
    }

    fn because(&self, what_the_owner_does: &str) -> Writer {
        self.writer.because(format!("{:?} {what_the_owner_does}", self.owner))
    }
}

async fn delete(writer: &Writer, read: &Meta, how: Deletion) -> Result<(), WriteError> {
    writer.delete(read, how.propagate(Propagation::Background)).await?;
    Ok(())
}
