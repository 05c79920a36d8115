//! The objects that a reconciler makes.

use std::any::TypeId;
use std::sync::Arc;

use serde_json::{Value, json};

use super::cache_reader::{typed, undeclared};
use super::json::{fingerprint, fingerprint_pair, is_secret, normalise, satisfies};
use super::ownership::{APPLIED, OWNER, Ownership, maker};
use super::write::{ChildWrite, PlanWrite};
use super::{ChildOptions, Plan, Typed};
use crate::api::Verb;
use crate::object::{Key, Namespace, Resource, drop_nulls, set_type};
use crate::runtime::Error;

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
        self.own_with(child, ChildOptions::default())
    }

    /// Like [`own`](Self::own), for a child that is made only once, that outlives its owner, or that may be adopted.
    pub fn own_with<T: Typed>(&mut self, child: T, options: ChildOptions) -> Result<Child<T>, Error> {
        if !(options.is_created_once && self.declared.created.contains(&TypeId::of::<T>())) {
            self.check_owns::<T>()?;
        }
        if options.adopts {
            self.check::<T>(Verb::PATCH)?;
        }
        let resource = Resource::of::<T>();
        let key = self.child_key(&resource, &child)?;
        let cached = self.view().whole_cache::<T>(&key.namespace)?.at(&key);
        let (owner, may_patch) = (self.cached.meta.clone(), self.check::<T>(Verb::PATCH).is_ok());
        let ownership = Ownership {
            controller: self.declared.name,
            owner,
            options,
            scope: self.view().scope::<T>()?,
            may_patch,
        };
        let (body, applied) = self.body(&resource, &key, child, &ownership)?;
        let link = cached.as_ref().map(|it| ownership.link(&it.meta)).transpose()?.flatten();
        self.keep(&key)?;
        let Some(cached) = cached else {
            self.writes.push(PlanWrite::Child(Box::new(ChildWrite {
                resource,
                key,
                read: None,
                body,
                ownership,
            })));
            return Ok(Child { object: None, is_current: false });
        };
        let (stored, is_terminating) = (cached.json()?, cached.meta.is_terminating());
        let observed = stored["status"]["observedGeneration"].as_i64();
        let is_current = (options.is_created_once || cached.meta.annotations.get(APPLIED) == Some(&applied))
            && observed.is_none_or(|observed| observed >= cached.meta.generation)
            && !is_terminating;
        self.writes.extend(link.map(PlanWrite::Link));
        if !is_terminating && !options.is_created_once && self.would_change(&stored, &body) {
            let read = Some(cached.meta.clone());
            self.writes.push(PlanWrite::Child(Box::new(ChildWrite { resource, key, read, body, ownership })));
        }
        Ok(Child { object: Some(typed(&cached)?), is_current })
    }

    /// The cached objects of kind `T` that this object controls, by name. Those that outlive it are not among them.
    pub fn children<T: Typed>(&self) -> Result<Vec<Arc<T>>, Error> {
        self.view().controlled_by::<T>(&self.cached.meta)?.iter().map(|it| typed(it)).collect()
    }

    /// Deletes the children of kind `T` that this controller made and that this reconcile does not
    /// [own](Self::own), before or after this call. It happens last, and only if the reconcile succeeds.
    ///
    /// It deletes nothing for an object that is being deleted with `--cascade=orphan`.
    pub fn prune<T: Typed>(&mut self) -> Result<(), Error> {
        self.check_owns::<T>()?;
        if self.cached.meta.is_terminating() && self.cached.meta.has_finalizer("orphan") {
            return Ok(());
        }
        for child in self.view().controlled_by::<T>(&self.cached.meta)? {
            if maker(&child.meta) == Some(self.declared.name) && !child.meta.is_terminating() {
                self.prunable.push(child.meta.clone());
            }
        }
        Ok(())
    }

    /// Turns what is left to prune into writes.
    pub(super) fn plan_pruning(&mut self) {
        for child in std::mem::take(&mut self.prunable) {
            if self.kept.insert(child.key()) {
                self.writes.push(PlanWrite::Prune(child));
            }
        }
    }

    /// What to send for a child, and the value of its annotation [`APPLIED`].
    fn body(
        &self,
        resource: &Resource,
        key: &Key,
        child: impl Typed,
        ownership: &Ownership,
    ) -> Result<(Value, String), Error> {
        let mut body = serde_json::to_value(child)?;
        drop_nulls(&mut body);
        set_type(&mut body, resource);
        body.as_object_mut().map(|fields| fields.remove("status"));
        let mut metadata = json!({"name": key.name});
        // The rest is the server's, and is there only if the child was copied from another object.
        for field in ["labels", "annotations", "finalizers"] {
            metadata[field] = body["metadata"][field].take();
        }
        metadata["annotations"].as_object_mut().map(|annotations| annotations.remove(OWNER));
        ownership.mark(&mut metadata);
        drop_nulls(&mut metadata);
        body["metadata"] = metadata;
        let applied =
            format!("{} {:016x}", self.declared.name, fingerprint(without_secrets(resource, &body)));
        body["metadata"]["annotations"][APPLIED] = applied.as_str().into();
        normalise(resource, &mut body);
        Ok((body, applied))
    }

    /// The API server drops some values, and a webhook may change any. Only its answer to an earlier apply shows that.
    fn would_change(&mut self, stored: &Value, body: &Value) -> bool {
        if satisfies(stored, body) {
            return false;
        }
        let pair = fingerprint_pair(stored, body);
        let is_no_op = self.earlier_no_op_applies.contains(&pair);
        self.no_op_applies.extend(is_no_op.then_some(pair));
        !is_no_op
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

/// A Secret's values stay out of its fingerprint, as tools show annotations freely.
fn without_secrets(resource: &Resource, body: &Value) -> Value {
    let mut body = body.clone();
    if is_secret(resource) {
        for field in ["data", "stringData"] {
            body[field].as_object_mut().into_iter().flatten().for_each(|(_, value)| *value = Value::Null);
        }
    }
    body
}
