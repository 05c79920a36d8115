//! The runtime that shoal's controllers run on.
//!
//! A [`Controller`] is a pure plan over cached views, and a thin executor. The runtime spreads its keys
//! over the replicas, keeps the caches fresh enough to act on, and lets a write through only while this
//! replica holds the key.
//!
//! For a controller of your own, start with `shoal-operator`: it has the simpler trait of [`sdk`], over whole
//! `kube` types, and makes a program of it. What follows is the layer below.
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
//!     fn plan(&self, pass: &Pass, (): ()) -> Result<Option<Meta>, Error> {
//!         let unstamped = self.0.at(&pass.key).filter(|map| map.meta.labels.get("seen").is_none());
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
//! let definition = Definition::new("stamper", |setup| Stamper(setup.reconciles()));
//!
//! // A plan is tested without a cluster.
//! let map = Object::<ConfigMap>::from_json(&json!({"metadata": {"namespace": "shop", "name": "a"}}))?;
//! let pass = Pass::new(map.meta.key(), jiff::Timestamp::UNIX_EPOCH);
//! assert!(Stamper(Cache::from_iter([map])).plan(&pass, ())?.is_some());
//! # Ok::<(), Error>(())
//! ```

mod api;
mod backoff;
mod cache;
mod controller;
mod discovery;
#[doc(hidden)]
pub mod inspect;
mod metrics;
mod object;
mod rig;
mod run;
pub mod sdk;
mod setup;
mod trace;
mod write;

pub use shoal_shard::{Epoch, Identity, Revision, RingId};

pub use crate::api::{Failure, RateLimit, RequestError};
pub use crate::backoff::Backoff;
pub use crate::cache::{Cache, Index, Terms};
pub use crate::controller::{Controller, Error, Pass};
pub use crate::discovery::{Discovery, Everything, Served};
pub use crate::object::{
    HasStatus, Keep, Key, Kind, Labels, Meta, Name, Namespace, Object, Owner, Resource, Scope, Selector,
    Shareable, Shared, SharedList, Slim, Text, Uid, Whole,
};
pub use crate::run::{Monitor, Options, Runtime, RuntimeError};
pub use crate::setup::{Change, Definition, Setup};
pub use crate::write::{
    Absent, CatchUp, Deletion, Event, LiveList, Lookup, Patch, Propagation, Reader, Record, Scale, Writer,
};
