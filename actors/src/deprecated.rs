//! The former names of public items, so that programs written against earlier releases still compile.

use serde::Serialize;
use serde::de::DeserializeOwned;

// A type alias would break `use CatchUp::*`, so the enum is re-exported. That gives no warning.
use crate::api::{RequestError, Verb};
use crate::cache::{MetadataCache, ServedResource};
/// The former name of `CacheFreshness`.
#[deprecated(note = "use `CacheFreshness`")]
pub use crate::client::CacheFreshness as CatchUp;
use crate::client::{Event, LeaseRecord, Reader, Writer};
use crate::object::{Kind, Meta, Name, Namespace, Object, Resource};
use crate::runtime::{ControllerDefinition, ReconcileRequest, Runtime, RuntimeHandle, Setup};
use crate::sdk::{Declarations, FencingToken, Typed};

/// The former name of [`ControllerDefinition`].
#[deprecated(note = "use `ControllerDefinition`")]
pub type Definition = ControllerDefinition;

/// The former name of [`MetadataCache`].
#[deprecated(note = "use `MetadataCache`")]
pub type Everything = MetadataCache;

/// The former name of [`RuntimeHandle`].
#[deprecated(note = "use `RuntimeHandle`")]
pub type Monitor = RuntimeHandle;

/// The former name of [`ReconcileRequest`].
#[deprecated(note = "use `ReconcileRequest`")]
pub type Pass = ReconcileRequest;

/// The former name of [`LeaseRecord`].
#[deprecated(note = "use `LeaseRecord`")]
pub type Record<T> = LeaseRecord<T>;

/// The former name of [`ServedResource`].
#[deprecated(note = "use `ServedResource`")]
pub type Served = ServedResource;

impl ControllerDefinition {
    /// The former name of [`ControllerDefinition::supports_dry_run`].
    #[deprecated(note = "use `supports_dry_run`")]
    pub fn rehearsable(self) -> Self {
        self.supports_dry_run()
    }
}

impl FencingToken {
    /// The former name of [`FencingToken::is_dry_run`].
    #[deprecated(note = "use `is_dry_run`")]
    pub fn is_rehearsal(&self) -> bool {
        self.is_dry_run()
    }
}

impl Reader {
    /// The former name of [`Reader::is_dry_run`].
    #[deprecated(note = "use `is_dry_run`")]
    pub fn is_rehearsal(&self) -> bool {
        self.is_dry_run()
    }

    /// The former name of [`Reader::get_as_replica`].
    #[deprecated(note = "use `get_as_replica`")]
    pub async fn peek<K: Kind>(
        &self,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Object<K>>, RequestError> {
        self.get_as_replica(namespace, name).await
    }

    /// The former name of [`Reader::list_as_replica`].
    #[deprecated(note = "use `list_as_replica`")]
    pub async fn peek_all<K: Kind>(&self, namespace: &Namespace) -> Result<Vec<Object<K>>, RequestError> {
        self.list_as_replica(namespace).await
    }

    /// The former name of [`Reader::get_metadata`].
    #[deprecated(note = "use `get_metadata`")]
    pub async fn meta(
        &self,
        resource: &Resource,
        namespace: &Namespace,
        name: &Name,
    ) -> Result<Option<Meta>, RequestError> {
        self.get_metadata(resource, namespace, name).await
    }

    /// The former name of [`Reader::list_metadata`].
    #[deprecated(note = "use `list_metadata`")]
    pub async fn list(&self, resource: &Resource, namespace: &Namespace) -> Result<Vec<Meta>, RequestError> {
        self.list_metadata(resource, namespace).await
    }

    /// The former name of [`Reader::get_path`].
    #[deprecated(note = "use `get_path`")]
    pub async fn read<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, RequestError> {
        self.get_path(path, query).await
    }

    /// The former name of [`Reader::load_record`].
    #[deprecated(note = "use `load_record`")]
    pub async fn record<T: DeserializeOwned + Default>(
        &self,
        name: &'static str,
    ) -> Result<LeaseRecord<T>, RequestError> {
        self.load_record(name).await
    }
}

impl Runtime {
    /// The former name of [`Runtime::handle`].
    #[deprecated(note = "use `handle`")]
    pub fn monitor(&self) -> RuntimeHandle {
        self.handle()
    }
}

impl ServedResource {
    /// [`ServedResource::has_verbs`], with verbs as text.
    #[deprecated(note = "use `has_verbs`")]
    pub fn supports(&self, verbs: &[&str]) -> bool {
        verbs.iter().all(|verb| self.verbs.iter().any(|it| it == verb))
    }
}

impl Setup {
    /// [`Setup::requires`], with verbs as text: `"delete"`, or `"update status"` for a subresource.
    #[deprecated(note = "use `requires`")]
    pub fn needs<K: Kind>(&mut self, verbs: &[&'static str]) {
        self.requires::<K>(&parse(verbs));
    }
}

impl<K: Typed> Declarations<K> {
    /// [`Declarations::requires`], with verbs as text: `"delete"`, or `"update status"` for a subresource.
    #[deprecated(note = "use `requires`")]
    pub fn needs<T: Typed>(&mut self, verbs: &[&'static str]) -> &mut Self {
        self.requires::<T>(&parse(verbs))
    }

    /// The former name of [`Declarations::supports_dry_run`].
    #[deprecated(note = "use `supports_dry_run`")]
    pub fn rehearsable(&mut self) -> &mut Self {
        self.supports_dry_run()
    }
}

impl Writer {
    /// The former name of [`Writer::record_event`].
    #[deprecated(note = "use `record_event`")]
    pub fn record(&self, about: &Meta, event: Event) {
        self.record_event(about, event);
    }

    /// The former name of [`Writer::store_record`].
    #[deprecated(note = "use `store_record`")]
    pub async fn store<T: Serialize>(
        &self,
        read: &LeaseRecord<T>,
        value: T,
    ) -> Result<LeaseRecord<T>, RequestError> {
        self.store_record(read, value).await
    }
}

fn parse(verbs: &[&'static str]) -> Vec<Verb> {
    verbs.iter().copied().map(Verb::from_words).collect()
}
