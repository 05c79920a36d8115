//! Whether an object belongs to an owner, and the patch that makes it say so.
//!
//! A child that goes with its owner has an owner reference. One that outlives it has an annotation with the owner's name,
//! so that a later object of that name finds it again.

use serde_json::{Value, json};

use crate::cache::CacheScope;
use crate::object::{Key, Meta, Resource};
use crate::runtime::Error;

/// On each child that outlives its owner: the owner's kind, group and name.
pub(super) const OWNER: &str = "shoal.dev/owner";
/// On each child: the controller's name, and a hash of what it last applied. The hash shows that a field is no
/// longer wanted, which no comparison with the stored object could.
pub(super) const APPLIED: &str = "shoal.dev/applied";
/// All that the runtime puts on a child.
pub(super) const ANNOTATIONS: [&str; 2] = [APPLIED, OWNER];

/// How [`Plan::own_with`](super::Plan::own_with) treats a child. With none set, it does as [`Plan::own`](super::Plan::own).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct ChildOptions {
    pub(super) is_created_once: bool,
    pub(super) outlives_owner: bool,
    pub(super) adopts: bool,
    adopts_any: bool,
}

impl ChildOptions {
    /// The child is made if it is missing, and its content is never written again.
    pub fn create_once(self) -> Self {
        Self { is_created_once: true, ..self }
    }

    /// The child has no owner reference, so neither the garbage collector nor [`prune`](super::Plan::prune) deletes it. It
    /// belongs to whichever object has its owner's kind and name.
    pub fn outlive_owner(self) -> Self {
        Self { outlives_owner: true, ..self }
    }

    /// An object of the child's name that this controller once made, and that now belongs to nobody, becomes the child again, as
    /// after `kubectl delete --cascade=orphan`.
    pub fn adopt(self) -> Self {
        Self { adopts: true, ..self }
    }

    /// Like [`adopt`](Self::adopt), whoever made the object.
    ///
    /// Whoever may create an owner can then have such an object overwritten, and deleted with that owner.
    pub fn adopt_any(self) -> Self {
        Self { adopts: true, adopts_any: true, ..self }
    }
}

/// How one child is to be tied to its owner.
#[derive(Clone)]
pub(super) struct Ownership {
    /// The controller's name.
    pub controller: &'static str,
    pub owner: Meta,
    pub options: ChildOptions,
    /// That of the child's cache, whose labels it must have.
    pub scope: CacheScope,
    /// Whether the controller has declared that it patches the child's kind.
    pub may_patch: bool,
}

/// A merge patch that corrects how a child is tied to its owner.
pub(super) struct Link {
    pub child: Meta,
    pub patch: Value,
    /// Whether the child would from then on be deleted with the owner.
    pub adds_reference: bool,
}

impl Ownership {
    /// Ties a child that is about to be written.
    pub fn mark(&self, metadata: &mut Value) {
        for (key, value) in self.scope.labels.iter() {
            metadata["labels"][key] = value.into();
        }
        match self.annotation() {
            Some(owner) => metadata["annotations"][OWNER] = owner.into(),
            None => metadata["ownerReferences"] = json!([self.owner.as_controller()]),
        }
    }

    /// The patch that an existing object needs, if any. It fails if the object is someone else's.
    pub fn link(&self, child: &Meta) -> Result<Option<Link>, Error> {
        let (owner, named) = (&self.owner, child.annotations.get(OWNER));
        let has_reference = child.is_controlled_by(owner);
        let is_own = has_reference || child.controller().is_none() && named == Some(&name_of(owner));
        let is_orphan = child.controller().is_none() && named.is_none() && !child.is_terminating();
        let may_adopt =
            self.options.adopts_any || self.options.adopts && maker(child) == Some(self.controller);
        if !(is_own || is_orphan && may_adopt) {
            return Err(Error::new(format!("{child:?} exists, and does not belong to {owner:?}")));
        }
        let wants_reference = !self.options.outlives_owner;
        let is_tied = has_reference == wants_reference && named == self.annotation().as_deref();
        if is_tied && self.scope.matches(&child.labels) || child.is_terminating() {
            return Ok(None);
        }
        let adds_reference = wants_reference && !has_reference;
        if adds_reference && owner.is_terminating() {
            let why = format!(
                "{owner:?} is being deleted, and cannot become the owner of {child:?}; use `Plan::delete`"
            );
            return Err(Error::new(why));
        }
        if !self.may_patch {
            let kind = child.resource.kind();
            let cure = format!("`declare` lacks `uses.requires::<{kind}>(&[Verb::PATCH])`");
            return Err(Error::new(format!(
                "the labels or the owner of {child:?} must be corrected, and {cure}"
            )));
        }
        let others = child.owners.iter().filter(|it| it.uid != owner.uid).cloned();
        let owners = Vec::from_iter(others.chain(wants_reference.then(|| owner.as_controller())));
        let metadata = json!({"ownerReferences": owners, "annotations": {OWNER: self.annotation()}, "labels": self.scope.labels});
        Ok(Some(Link { child: child.clone(), patch: json!({"metadata": metadata}), adds_reference }))
    }

    fn annotation(&self) -> Option<String> {
        self.options.outlives_owner.then(|| name_of(&self.owner))
    }
}

/// The name of the controller that last wrote `child`.
pub(super) fn maker(child: &Meta) -> Option<&str> {
    Some(child.annotations.get(APPLIED)?.rsplit_once(' ')?.0)
}

fn prefix(owners: &Resource) -> String {
    format!("{}/", format!("{}.{}", owners.kind(), owners.group()).trim_end_matches('.'))
}

fn name_of(owner: &Meta) -> String {
    format!("{}{}", prefix(&owner.resource), owner.name)
}

/// The key of the object of `owners` that a child belongs to, if it does to one.
pub(super) fn owner_key(child: &Meta, owners: &Resource) -> Option<Key> {
    child.controller_key(owners).or_else(|| {
        let name = child.annotations.get(OWNER)?.strip_prefix(&prefix(owners))?;
        Some(Key::new(owners, &child.namespace, &name.into()))
    })
}
