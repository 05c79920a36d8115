//! The objects that a reconciler makes, and that go when their owner goes.

use std::any::TypeId;
use std::sync::Arc;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::cache_reader::{typed, undeclared};
use super::json::{drop_nulls, satisfies};
use super::plan::PlanWrite;
use super::{Plan, Typed};
use crate::object::{Key, Namespace, Resource, set_type};
use crate::runtime::Error;

/// On each child: the controller's name, and a hash of what it last applied. The hash shows that a field is no
/// longer wanted, which no comparison with the stored object could.
const APPLIED: &str = "shoal.dev/applied";

/// A child as the cache shows it, before this reconcile's writes.
#[derive(Debug)]
pub struct Child<T> {
    object: Option<Arc<T>>,
    is_current: bool,
}

impl<T> Child<T> {
    /// The child; `None` if it is yet to be made.
    pub fn get(&self) -> Option<&T> {
        self.object.as_deref()
    }

    /// The child, if its status reflects what was just asked for: it was applied by an earlier reconcile, and
    /// its `status.observedGeneration`, if it has one, has caught up.
    pub fn current(&self) -> Option<&T> {
        self.get().filter(|_| self.is_current)
    }
}

impl<K: Typed> Plan<K> {
    /// Wants `child` to exist with the fields that it sets. It needs a name, and gets the owner's namespace and
    /// a reference to the owner.
    ///
    /// It is applied server-side, and only if it is missing or differs: other fields are left to others, and
    /// one that is no longer set is removed. An object of that name that is not this owner's is an error.
    pub fn own<T: Typed>(&mut self, child: T) -> Result<Child<T>, Error> {
        self.check_owns::<T>()?;
        let (resource, owner) = (Resource::of::<T>(), &self.cached.meta);
        let key = self.child_key(&resource, &child)?;
        let mut body = serde_json::to_value(child)?;
        drop_nulls(&mut body);
        set_type(&mut body, &resource);
        body.as_object_mut().map(|fields| fields.remove("status"));
        let mut metadata = json!({"name": key.name, "ownerReferences": [owner.as_controller()]});
        // The rest is the server's, and is there only if the child was copied from another object.
        for field in ["labels", "annotations", "finalizers"] {
            metadata[field] = body["metadata"][field].take();
        }
        drop_nulls(&mut metadata);
        body["metadata"] = metadata;
        let applied = format!("{} {:016x}", self.declared.name, fingerprint(&resource, &body));
        body["metadata"]["annotations"][APPLIED] = applied.as_str().into();

        let Some(cached) = self.view().cache::<T>()?.at(&key) else {
            self.keep(&key)?;
            self.writes.push(PlanWrite::Apply { resource, key, read: None, body });
            return Ok(Child { object: None, is_current: false });
        };
        if !cached.meta.is_controlled_by(owner) {
            return Err(Error::new(format!("{key} exists, and does not belong to {owner:?}")));
        }
        self.keep(&key)?;
        let (stored, is_terminating) = (cached.json()?, cached.meta.is_terminating());
        let observed = stored["status"]["observedGeneration"].as_i64();
        let is_current = cached.meta.annotations.get(APPLIED) == Some(&applied)
            && observed.is_none_or(|observed| observed >= cached.meta.generation)
            && !is_terminating;
        if !is_terminating && !satisfies(&stored, &body) {
            self.writes.push(PlanWrite::Apply { resource, key, read: Some(cached.meta.clone()), body });
        }
        Ok(Child { object: Some(typed(&cached)?), is_current })
    }

    /// The cached objects of kind `T` that this object controls, by name.
    pub fn children<T: Typed>(&self) -> Result<Vec<Arc<T>>, Error> {
        self.view().cache::<T>()?.controlled_by(&self.cached.meta).iter().map(|it| typed(it)).collect()
    }

    /// Deletes the children of kind `T` that this controller made and that this reconcile does not
    /// [own](Self::own), before or after this call. It happens last, and only if the reconcile succeeds.
    pub fn prune<T: Typed>(&mut self) -> Result<(), Error> {
        self.check_owns::<T>()?;
        for child in self.view().cache::<T>()?.controlled_by(&self.cached.meta) {
            let maker = child.meta.annotations.get(APPLIED).and_then(|applied| applied.rsplit_once(' '));
            if maker.is_some_and(|(maker, _)| maker == self.declared.name) && !child.meta.is_terminating() {
                self.prunable.push(child.meta.clone());
            }
        }
        Ok(())
    }

    /// Turns what is left to prune into writes.
    pub(super) fn plan_pruning(&mut self) {
        for child in std::mem::take(&mut self.prunable) {
            if self.kept.insert(child.key()) {
                self.writes.push(PlanWrite::Delete(child));
            }
        }
    }

    fn check_owns<T: Typed>(&self) -> Result<(), Error> {
        if self.declared.owned.contains(&TypeId::of::<T>()) {
            Ok(())
        } else {
            Err(undeclared::<T>("owns", ""))
        }
    }

    /// Marks a child as wanted. It may be wanted only once, as two versions would overwrite each other for
    /// ever.
    fn keep(&mut self, key: &Key) -> Result<(), Error> {
        let is_new = self.kept.insert(key.clone());
        if is_new { Ok(()) } else { Err(Error::new(format!("the plan owns {key} twice")).terminal()) }
    }

    /// The child's key, which must be in its owner's namespace. The garbage collector would take an owner in
    /// another namespace for one that is gone.
    fn child_key<T: Typed>(&self, resource: &Resource, child: &T) -> Result<Key, Error> {
        let (owner, kind) = (&self.cached.meta, resource.kind());
        let refuse = |why: String| Err(Error::new(why).terminal());
        let Some(name) = child.meta().name.as_deref().filter(|name| !name.is_empty()) else {
            return refuse(format!("a child {kind} needs a name"));
        };
        let namespace = child.meta().namespace.as_deref().map_or(owner.namespace.clone(), Namespace::from);
        let key = Key::new(resource, &namespace, &name.into());
        if resource.is_namespaced() && namespace.is_empty() {
            refuse(format!("{key} needs a namespace, as its owner has none"))
        } else if !owner.namespace.is_empty() && key.namespace != owner.namespace {
            refuse(format!("{owner:?} cannot own {key}, which is outside its namespace"))
        } else {
            Ok(key)
        }
    }
}

/// A Secret's values stay out of it, as tools show annotations freely.
fn fingerprint(resource: &Resource, body: &Value) -> u64 {
    let mut body = body.clone();
    if resource.group().is_empty() && *resource.kind() == "Secret" {
        for field in ["data", "stringData"] {
            body[field].as_object_mut().into_iter().flatten().for_each(|(_, value)| *value = Value::Null);
        }
    }
    // With serde_json's `preserve_order`, a `HashMap` in the child would change it at each reconcile.
    body.sort_all_objects();
    xxh3_64(body.to_string().as_bytes())
}
