//! The runtime that shoal's controllers run on.
//!
//! A [`Controller`] is a pure plan over cached views, and a thin executor. The runtime spreads its keys
//! over the replicas, keeps the caches fresh enough to act on, and lets a write through only while this
//! replica holds the key.
//!
//! For a controller of your own, start with `shoal-operator`: it has the simpler trait of [`sdk`], over whole
//! `kube` types, and makes a program of it. This crate is what that builds on.
//!
//! The crate is in layers, and each uses only those above it:
//!
//! | Module | Its job |
//! | --- | --- |
//! | `protobuf` | Reads protobuf as if it were JSON |
//! | `object` | Keys, metadata, views and index terms |
//! | `api` | HTTP, flow control and credentials |
//! | `cache` | Informers, stores, discovery, the freshness barrier and the backlog |
//! | `trace` | The spans of reconciles and requests |
//! | `history` | What was written, and why |
//! | `client` | [`Reader`], [`Writer`], held partitions, Events and dry runs |
//! | `runtime` | The [`Controller`] trait, actors, work queues and supervision |
//! | [`sdk`], `inspect` | Typed reconcilers, and reports for the admin API |
//!
//! ```
//! use k8s_openapi::api::core::v1 as core;
//! use serde_json::json;
//! use shoal_actors::*;
//!
//! /// The view of a ConfigMap: nothing but its metadata.
//! #[derive(Debug, serde::Deserialize)]
//! struct ConfigMap {}
//!
//! impl Kind for ConfigMap {
//!     type Keep = Slim;
//!     fn resource() -> Resource {
//!         Resource::of::<core::ConfigMap>()
//!     }
//! }
//!
//! /// Labels every ConfigMap.
//! struct Stamper(Cache<ConfigMap>);
//!
//! impl Controller for Stamper {
//!     type Facts = ();
//!     type Plan = Option<Meta>;
//!
//!     fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Option<Meta>, Error> {
//!         let unstamped = self.0.at(&request.key).filter(|map| map.meta.labels.get("seen").is_none());
//!         Ok(unstamped.map(|map| map.meta.clone()))
//!     }
//!
//!     async fn execute(&self, plan: Option<Meta>, writer: &Writer) -> Result<(), Error> {
//!         if let Some(map) = plan {
//!             writer.patch(&map, Patch::merge(json!({"metadata": {"labels": {"seen": "yes"}}}))).await?;
//!         }
//!         Ok(())
//!     }
//! }
//!
//! // This is what a `Runtime` takes.
//! let definition = ControllerDefinition::new("stamper", |setup| Stamper(setup.reconciles()));
//!
//! // A plan is tested without a cluster.
//! let map = Object::<ConfigMap>::from_json(&json!({"metadata": {"namespace": "shop", "name": "a"}}))?;
//! let request = ReconcileRequest::new(map.meta.key(), jiff::Timestamp::UNIX_EPOCH);
//! assert!(Stamper(Cache::from_iter([map])).plan(&request, ())?.is_some());
//! # Ok::<(), Error>(())
//! ```

mod api;
mod backoff;
mod cache;
mod client;
mod deprecated;
mod digest;
mod failpoints;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod fuzzing;
mod history;
#[doc(hidden)]
pub mod inspect;
mod metrics;
mod object;
#[doc(hidden)]
pub mod protobuf;
mod runtime;
pub mod sdk;
mod trace;

pub use shoal_shard::{Epoch, Identity, Revision, RingId};

pub use crate::api::{Failure, RateLimit, RequestError, Verb};
pub use crate::backoff::Backoff;
#[doc(hidden)]
pub use crate::cache::FirstSeen;
pub use crate::cache::{Cache, Discovery, MetadataCache, ServedResource};
pub use crate::client::{
    Absent, CacheFreshness, Deletion, Event, LeaseRecord, LiveList, Lookup, Patch, Propagation, Reader,
    Scale, Writer,
};
#[expect(deprecated, reason = "programs written against earlier releases use these names")]
pub use crate::deprecated::{CatchUp, Definition, Everything, Monitor, Pass, Record, Served};
pub use crate::object::{
    HasStatus, Index, Keep, Key, Kind, Labels, Meta, Name, Namespace, Object, Owner, Resource, Scope,
    Selector, Shareable, Shared, SharedList, Slim, Terms, Text, Uid, Whole,
};
#[doc(hidden)]
pub use crate::object::{KubernetesVersion, Quantity};
#[doc(hidden)]
pub use crate::runtime::ClusterVersion;
pub use crate::runtime::{
    Change, Controller, ControllerDefinition, Error, Options, ReconcileRequest, Runtime, RuntimeError,
    RuntimeHandle, Setup,
};
