//! Adoption and release: which pods, ReplicaSets or ControllerRevisions belong to an owner.

use std::sync::Arc;
use std::time::Duration;

use shoal_actors::{Cache, Change, Failure, Key, Kind, Meta, Namespace, Object, Owner, RequestError, Writer};

use crate::parallel::in_parallel;
use crate::patch::ControllerRefEdit;

/// The adoptions and releases that an owner makes before it counts its objects.
#[derive(Debug, PartialEq)]
pub struct OwnershipChanges {
    pub owner: Meta,
    pub adopt: Vec<Meta>,
    pub release: Vec<Meta>,
    /// A finalizer that comes with adoption and goes with release.
    pub finalizer: Option<&'static str>,
}

/// How an owner treats an object that it controls or that its selector matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// It belongs to the owner as long as the selector matches.
    Member,
    /// It is neither adopted nor released. If it is the owner's and matches, it is still listed.
    Inactive,
    /// It does not belong, whatever its labels say.
    Excluded,
}

/// The objects in `cache` that `owner` controls and keeps, sorted by name, and the adoptions and releases that are
/// needed, if any.
///
/// If there are any, carry them out and end the reconcile, so that the next one starts from settled ownership. The
/// owner's view must have a [`Kind::selector`]; an empty one adopts nothing.
pub fn claim<O: Kind, K: Kind>(
    owner: &Object<O>,
    cache: &Cache<K>,
    membership: impl Fn(&Object<K>) -> Membership,
) -> (Vec<Arc<Object<K>>>, Option<OwnershipChanges>) {
    let selector = owner.selector();
    let (owned, mut mismatched): (Vec<_>, Vec<_>) =
        cache.controlled_by(&owner.meta).into_iter().partition(|object| {
            selector.is_none_or(|selector| selector.matches(&object.meta.labels))
                && membership(object) != Membership::Excluded
        });
    if owner.meta.is_terminating() {
        return (owned, None);
    }
    mismatched.retain(|it| membership(it) != Membership::Inactive);
    let selected = selector.filter(|it| !it.is_empty()).map(|it| cache.select(&owner.meta.namespace, it));
    let orphans = selected.iter().flatten().filter(|object| {
        object.meta.controller().is_none()
            && !object.meta.is_terminating()
            && membership(object) == Membership::Member
    });
    let adopt: Vec<_> = orphans.map(|it| it.meta.clone()).collect();
    let release: Vec<_> = mismatched.iter().map(|it| it.meta.clone()).collect();
    let due = !adopt.is_empty() || !release.is_empty();
    (owned, due.then(|| OwnershipChanges { owner: owner.meta.clone(), adopt, release, finalizer: None }))
}

/// The cached object that `owner` names. Its UID decides, as it does in [`claim`], so the reference's
/// `apiVersion` does not matter.
pub fn resolve<O: Kind>(owners: &Cache<O>, namespace: &Namespace, owner: &Owner) -> Option<Arc<Object<O>>> {
    if owner.kind != *owners.resource().kind() {
        return None;
    }
    owners.get(namespace, &owner.name).filter(|it| it.meta.uid == owner.uid)
}

/// The one of `owners` that manages `object`.
pub fn controller_of<O: Kind>(owners: &Cache<O>, object: &Meta) -> Option<Arc<Object<O>>> {
    resolve(owners, &object.namespace, object.controller()?)
}

/// The key of that owner. If the reference has the right group, the owner need not be cached.
pub fn controller_key<O: Kind>(owners: &Cache<O>, object: &Meta) -> Option<Key> {
    object.controller_key(owners.resource()).or_else(|| Some(controller_of(owners, object)?.meta.key()))
}

/// Enqueues the `owners` that a change affects: the object's controller, or all that might adopt it.
pub fn enqueue_owners<O: Kind, K: Kind>(
    owners: &Cache<O>,
    change: &Change<'_, Object<K>>,
    keys: &mut Vec<Key>,
) {
    for meta in change.sides().map(|it| &it.meta) {
        if meta.controller().is_some() {
            keys.extend(controller_key(owners, meta));
        } else {
            keys.extend(owners.selecting(&meta.namespace, &meta.labels).iter().map(|it| it.meta.key()));
        }
    }
}

impl OwnershipChanges {
    /// Sends the patches, and requeues the key. It needs `get` on the owner, which the built-in role of every workload
    /// controller has, and `patch` on the objects.
    pub async fn execute(&self, writer: &Writer) -> Result<(), RequestError> {
        let owner = &self.owner;
        if !self.adopt.is_empty() {
            // An orphaning deletion removes the owner references first. Our cache may not show that deletion yet, and
            // if we adopted the objects again the garbage collector would delete them.
            let live = writer.live().get_metadata(&owner.resource, &owner.namespace, &owner.name).await?;
            if live.is_none_or(|live| live.uid != owner.uid || live.is_terminating()) {
                return Ok(());
            }
        }
        let adoptions = self.adopt.iter().map(|object| (object, ControllerRefEdit::Adopt(owner)));
        let releases = self.release.iter().map(|object| (object, ControllerRefEdit::Release(owner)));
        in_parallel(adoptions.chain(releases).map(|(object, edit)| async move {
            let reason = match edit {
                ControllerRefEdit::Adopt(_) => {
                    format!("{} selects it, and it had no controller", owner.key())
                }
                ControllerRefEdit::Release(_) => format!("{} no longer selects it", owner.key()),
            };
            match writer.because(reason).patch(object, edit.strategic_patch(self.finalizer)).await {
                Err(error) if !error.is(Failure::NotFound) => Err(error),
                _ => Ok(()),
            }
        }))
        .await?;
        writer.requeue_after(Duration::ZERO);
        Ok(())
    }
}
