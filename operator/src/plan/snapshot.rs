//! The objects that have been read, with the simulation's writes laid over them.

use std::collections::BTreeMap;

use serde_json::Value;
use shoal_actors::inspect::{self, InspectedObject};
use shoal_actors::{Key, Meta, Namespace, Uid};

/// An API group and a kind.
pub type GroupKind = (&'static str, &'static str);

pub const POD: GroupKind = ("", "Pod");
pub const NODE: GroupKind = ("", "Node");
pub const NAMESPACE: GroupKind = ("", "Namespace");
pub const SERVICE: GroupKind = ("", "Service");
pub const SLICE: GroupKind = ("discovery.k8s.io", "EndpointSlice");
pub const CLAIM: GroupKind = ("", "PersistentVolumeClaim");
pub const VOLUME: GroupKind = ("", "PersistentVolume");
pub const CLASS: GroupKind = ("storage.k8s.io", "StorageClass");
pub const QUOTA: GroupKind = ("", "ResourceQuota");
pub const BUDGET: GroupKind = ("policy", "PodDisruptionBudget");
pub const CRD: GroupKind = ("apiextensions.k8s.io", "CustomResourceDefinition");

pub fn key((group, kind): (&str, &str), namespace: &str, name: &str) -> Key {
    inspect::key(group, kind, namespace, name)
}

pub fn kind_of(key: &Key) -> (&str, &str) {
    (&key.group, &key.kind)
}

/// The JSON of an object that a snapshot holds.
pub fn json(object: &InspectedObject) -> Value {
    object.json().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[derive(Default)]
pub struct Snapshot {
    objects: BTreeMap<Key, InspectedObject>,
    /// How each key that has been written to was before; `None` if it had no object.
    originals: BTreeMap<Key, Option<InspectedObject>>,
    /// The last version of each object that is gone.
    removed: BTreeMap<Uid, InspectedObject>,
}

impl Snapshot {
    pub fn get(&self, key: &Key) -> Option<&InspectedObject> {
        self.objects.get(key)
    }

    /// The object as the cluster really has it, if it has been read.
    pub fn original(&self, key: &Key) -> Option<&InspectedObject> {
        self.originals.get(key).map_or_else(|| self.get(key), Option::as_ref)
    }

    /// The real object of `key`, as it would last be.
    pub fn last_version(&self, key: &Key) -> Option<&InspectedObject> {
        self.removed.get(&self.original(key)?.meta().uid).or_else(|| self.get(key))
    }

    /// The objects of a kind in a namespace, or in all if that is empty.
    pub fn list<'a>(
        &'a self,
        kind: (&'a str, &'a str),
        namespace: &'a Namespace,
    ) -> impl Iterator<Item = &'a InspectedObject> {
        let is_within =
            move |it: &Key| kind_of(it) == kind && (namespace.is_empty() || it.namespace == *namespace);
        self.objects
            .range(key(kind, namespace, "")..)
            .take_while(move |(key, _)| is_within(key))
            .map(|(_, it)| it)
    }

    pub fn is_changed(&self, key: &Key) -> bool {
        self.originals.contains_key(key)
    }

    /// Each key that has been written to, with its real object and the one that it would have.
    pub fn changed(
        &self,
    ) -> impl Iterator<Item = (&Key, Option<&InspectedObject>, Option<&InspectedObject>)> {
        self.originals.iter().map(|(key, original)| (key, original.as_ref(), self.get(key)))
    }

    /// The objects that would exist, and do not.
    pub fn created(&self) -> impl Iterator<Item = &InspectedObject> {
        self.changed().filter_map(|(_, old, new)| {
            new.filter(|new| old.is_none_or(|old| old.meta().uid != new.meta().uid))
        })
    }

    /// The last versions of the objects that exist and would not, but for those that are being deleted anyway.
    pub fn deleted(&self) -> impl Iterator<Item = &InspectedObject> {
        let originals = self.changed().filter_map(|(_, old, _)| old.filter(|it| !it.meta().is_terminating()));
        originals.filter_map(|old| self.removed.get(&old.meta().uid))
    }

    /// The owners of an object that are known, whether or not they would remain.
    pub fn owners<'a>(&'a self, object: &'a Meta) -> impl Iterator<Item = &'a InspectedObject> {
        object.owners.iter().filter_map(|owner| {
            let named =
                |namespace| self.get(&key((owner.serving_group(), &owner.kind), namespace, &owner.name));
            let present =
                named(&object.namespace).or_else(|| named("")).filter(|it| it.meta().uid == owner.uid);
            present.or_else(|| self.removed.get(&owner.uid))
        })
    }

    /// The key of the workload that manages an object, through however many others.
    pub fn workload_of(&self, object: &Meta) -> Option<Key> {
        let owner = object.controller()?;
        let parent = self.owners(object).find(|it| it.meta().uid == owner.uid).map(InspectedObject::meta);
        let above =
            parent.and_then(Meta::controller).filter(|it| it.kind == "Deployment" || it.kind == "CronJob");
        let top = above.unwrap_or(owner);
        Some(key((top.serving_group(), &top.kind), &object.namespace, &top.name))
    }

    /// Adds an object that has been read. Returns `false` if the simulation knows better.
    pub fn load(&mut self, object: InspectedObject) -> bool {
        let key = object.meta().key();
        let is_news = !self.is_changed(&key);
        if is_news {
            self.objects.insert(key, object);
        }
        is_news
    }

    pub fn put(&mut self, object: InspectedObject) {
        let key = object.meta().key();
        let old = self.objects.insert(key.clone(), object);
        self.originals.entry(key).or_insert(old);
    }

    pub fn remove(&mut self, key: &Key) {
        let old = self.objects.remove(key);
        self.removed.extend(old.iter().map(|it| (it.meta().uid.clone(), it.clone())));
        self.originals.entry(key.clone()).or_insert(old);
    }
}
