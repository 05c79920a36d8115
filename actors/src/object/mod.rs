//! Objects as controllers see them: full metadata, and only the fields that some plan reads.
//!
//! A view drops fields, so writing one back with a PUT would erase data. The types prevent that: only an
//! object that is kept [`Whole`] can be given to an update.

pub(crate) mod decode;
mod index;
mod json;
mod key;
mod labels;
mod meta;
mod quantity;
mod resource;
#[cfg(test)]
pub(crate) mod tests;
mod text;
mod untyped;
mod version;

use std::any::Any;
use std::borrow::Cow;
use std::fmt::{self, Debug};
use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::index::IndexTerm;
pub use self::index::{Index, Terms};
pub(crate) use self::json::set_type;
pub use self::json::{apply_edit, drop_nulls};
pub use self::key::Key;
pub use self::labels::{Labels, Selector};
pub use self::meta::{Meta, Owner};
pub use self::quantity::Quantity;
pub use self::resource::{Resource, Scope};
pub use self::text::{Name, Namespace, Shareable, Shared, SharedList, Text, Uid};
pub(crate) use self::untyped::UntypedObject;
pub use self::version::KubernetesVersion;
use crate::protobuf::Schema;

/// A view of one resource: a struct with the top-level fields (`spec`, `status`) that plans read.
///
/// `metadata` is decoded by the runtime into the `meta` of an [`Object`]. All controllers of a process
/// share one view per resource. Make fields lenient (`#[serde(default)]`, `#[serde(other)]`): an object that
/// does not decode is skipped.
pub trait Kind: DeserializeOwned + Debug + Send + Sync + 'static {
    /// [`Whole`] if objects of this kind are written by PUT, else [`Slim`].
    type Keep: Keep;

    /// The annotations that a [`Slim`] object keeps.
    const ANNOTATIONS: &'static [&'static str] = &[];

    /// Every field that the view of a [`Slim`] kind reads. With this, the kind is read in protobuf.
    #[doc(hidden)]
    const PROTOBUF: Option<Schema> = None;

    /// Whether its API is behind a feature gate in some release. It is then watched only once an enabled controller or
    /// discovery calls for it, and in whichever version is served. So the view must suit the alpha and beta versions too.
    #[doc(hidden)]
    const IS_GATED: bool = false;

    /// The resource that this is a view of; usually [`Resource::of`].
    fn resource() -> Resource;

    /// Whether this object of a [`Whole`] kind is kept whole. One that is not is kept as if it were
    /// [`Slim`], and reading its JSON or updating it fails.
    fn keeps_whole(_namespace: &Namespace, _name: &Name) -> bool {
        true
    }

    /// The selector by which [`Cache::selecting`](crate::Cache::selecting) finds this object.
    fn selector(&self) -> Option<&Selector> {
        None
    }

    /// Indexes the object under terms of its own, for [`Cache::find`](crate::Cache::find). Namespace, owners
    /// and labels are always indexed.
    fn index(_object: &Object<Self>, _terms: &mut Terms) {}

    /// The fields of a [`Slim`] object that `shoal status` reads, spelled as in the API.
    #[doc(hidden)]
    fn diagnostic_json(_object: &Object<Self>) -> Option<Value> {
        None
    }

    /// What the object says about who is ending it, for `shoal history`.
    #[doc(hidden)]
    fn disruption(&self) -> Option<String> {
        None
    }
}

/// A kind whose status is written by [`Writer::update_status`](crate::Writer::update_status).
pub trait HasStatus: Kind<Keep = Whole> {
    /// The status fields that the controller manages. Others survive its writes.
    type Status: Serialize + PartialEq;

    /// The status as it was read.
    fn status(&self) -> &Self::Status;
}

/// How much of an object the cache keeps beside its view: [`Slim`] or [`Whole`].
pub trait Keep: sealed::Keep + Send + Sync + 'static {}

/// Keeps only the view. Such an object can be patched and deleted, but a PUT of it does not compile.
///
/// ```compile_fail,E0271
/// # use shoal_actors::*;
/// async fn lossy<K: Kind<Keep = Slim>>(writer: &Writer, object: &Object<K>) {
///     writer.update(object, |_| {}).await;
/// }
/// ```
pub struct Slim(());

/// Also keeps the object's JSON, less `managedFields`, so that a PUT loses nothing.
pub struct Whole(Box<str>);

impl Keep for Slim {}
impl Keep for Whole {}

mod sealed {
    pub trait Keep {
        const WHOLE: bool;
        fn keep(json: impl FnOnce() -> Box<str>) -> Self;
        fn json(&self) -> Option<&str>;
    }

    impl Keep for super::Slim {
        const WHOLE: bool = false;
        fn keep(_: impl FnOnce() -> Box<str>) -> Self {
            Self(())
        }
        fn json(&self) -> Option<&str> {
            None
        }
    }

    impl Keep for super::Whole {
        const WHOLE: bool = true;
        fn keep(json: impl FnOnce() -> Box<str>) -> Self {
            Self(json())
        }
        fn json(&self) -> Option<&str> {
            Some(&*self.0).filter(|json| !json.is_empty())
        }
    }
}

/// One object: its metadata, and through `Deref` its view.
pub struct Object<K: Kind> {
    /// Its metadata.
    pub meta: Meta,
    view: K,
    kept: K::Keep,
}

impl<K: Kind> Object<K> {
    /// Decodes an object as the cache would. Only `metadata.name` is required, which keeps tests short.
    pub fn from_json(json: &Value) -> serde_json::Result<Self> {
        decode::object(&K::resource(), &json.to_string())
    }
}

impl<K: Kind<Keep = Whole>> Object<K> {
    /// The object as the API server sent it, less `managedFields`.
    ///
    /// This parses it anew, and fails only if it is nested more than 128 levels deep, or if
    /// [`Kind::keeps_whole`] left it out.
    pub fn json(&self) -> serde_json::Result<Value> {
        if self.kept.0.is_empty() {
            return Err(serde::de::Error::custom("the cache does not keep this object whole"));
        }
        let mut json: Value = serde_json::from_str(&self.kept.0)?;
        if let Some(metadata) = json["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        set_type(&mut json, &self.meta.resource);
        Ok(json)
    }
}

impl<K: HasStatus> Object<K> {
    /// Puts `status` into `json`, which came from [`Object::json`], leaving alone the fields that it does
    /// not change or does not know.
    pub fn write_status(&self, json: &mut Value, status: &K::Status) -> serde_json::Result<()> {
        let (old, new) = (serde_json::to_value(self.status())?, serde_json::to_value(status)?);
        if let Some(object) = json.as_object_mut() {
            apply_edit(object.entry("status").or_insert(Value::Null), &old, &new);
        }
        Ok(())
    }
}

impl<K: Kind> Deref for Object<K> {
    type Target = K;
    fn deref(&self) -> &K {
        &self.view
    }
}

/// Shows which object it is and not its content, as plans are logged and objects may hold secrets.
impl<K: Kind> Debug for Object<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meta.fmt(f)
    }
}

/// Two reads are equal if they saw one version of one object.
impl<K: Kind> PartialEq for Object<K> {
    fn eq(&self, other: &Self) -> bool {
        self.meta == other.meta
    }
}

/// An object of any kind, as stores hold it.
pub(crate) trait AnyObject: Any + Send + Sync {
    fn meta(&self) -> &Meta;
    fn has_view(&self) -> bool;
    /// Adds the terms of its view.
    fn index(&self, terms: &mut Terms);
    /// As much of its JSON as is kept, beyond the metadata.
    fn diagnostic_json(&self) -> Option<Cow<'_, str>> {
        None
    }
    /// See [`Kind::disruption`].
    fn disruption(&self) -> Option<String> {
        None
    }
}

impl<K: Kind> AnyObject for Object<K> {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn has_view(&self) -> bool {
        true
    }

    fn index(&self, terms: &mut Terms) {
        if let Some(selector) = self.selector() {
            terms.add_selector(&self.meta.namespace, selector);
        }
        K::index(self, terms);
    }

    fn diagnostic_json(&self) -> Option<Cow<'_, str>> {
        let kept = sealed::Keep::json(&self.kept).map(Cow::Borrowed);
        kept.or_else(|| Some(K::diagnostic_json(self)?.to_string().into()))
    }

    fn disruption(&self) -> Option<String> {
        self.view.disruption()
    }
}

impl AnyObject for Meta {
    fn meta(&self) -> &Meta {
        self
    }

    fn has_view(&self) -> bool {
        false
    }

    fn index(&self, _: &mut Terms) {}
}
