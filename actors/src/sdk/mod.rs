//! Controllers for `kube` custom resources and `k8s-openapi` types, in one trait.
//!
//! A [`Reconciler`] says in a [`Plan`] what should be, and the runtime sends only the writes that are
//! missing. `shoal-operator` re-exports all of this, and makes a program of it.

mod adapter;
mod cache_reader;
mod children;
mod controller;
mod declarations;
mod deprecated;
mod executor;
mod fencing_token;
mod json;
mod ownership;
mod plan;
mod reconciler_test;
mod status;
mod supervise;
#[cfg(test)]
mod tests;
mod triggers;
mod write;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::adapter::adapt;
pub use self::cache_reader::CacheReader;
pub use self::children::Child;
pub use self::declarations::Declarations;
#[expect(deprecated, reason = "programs written against earlier releases use these names")]
pub use self::deprecated::{Fence, Trial, Uses, View};
pub use self::fencing_token::FencingToken;
pub use self::ownership::ChildOptions;
pub use self::plan::Plan;
pub use self::reconciler_test::{Outcome, ReconcilerTest};
pub use self::write::WriteFailure;
use crate::object::Scope;
use crate::runtime::{ControllerDefinition, Error};

/// A `k8s-openapi` object, or the type that `#[derive(kube::CustomResource)]` makes.
pub trait Typed:
    kube::Resource<DynamicType = (), Scope: Scope> + Clone + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<T> Typed for T
where
    T: kube::Resource<DynamicType = (), Scope: Scope>,
    T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static,
{
}

/// Keeps the objects of one kind as they should be.
///
/// For each object one reconcile runs at a time in the whole ring, and it sees all that earlier reconciles wrote. A
/// reconcile that fails or panics is retried with back-off, unless its error is [terminal](Error::terminal).
/// One that hangs, even by blocking its thread, holds up only its own object.
pub trait Reconciler: Send + Sync + 'static {
    /// The kind whose objects it reconciles.
    type Object: Typed;

    /// Says what else it watches and writes. The RBAC rules follow from this.
    fn declare(&self, uses: &mut Declarations<Self::Object>);

    /// Says what should be, with no side effect: it also runs in dry runs. It is not called for an object
    /// that is being deleted.
    ///
    /// If it fails, only the status and the Events in `plan` take effect.
    fn plan(&self, object: &Self::Object, plan: &mut Plan<Self::Object>) -> Result<(), Error>;

    /// Learns of a write that the API server did not take, before the status is written. It can still change the status
    /// and record Events; any other write is dropped. The reconcile is then retried with back-off.
    fn write_failed(&self, _object: &Self::Object, _failure: &WriteFailure, _plan: &mut Plan<Self::Object>) {}

    /// Does work outside the cluster, after the writes of [`plan`](Self::plan) have all succeeded, and before the status is
    /// written. It runs in every reconcile, so it must be idempotent.
    ///
    /// It is dropped at an `await` when this replica loses the object, or at its [deadline](Declarations::deadline).
    /// A dry run leaves it out, unless the reconciler is declared [to support dry runs](Declarations::supports_dry_run).
    fn act(
        &self,
        _object: &Self::Object,
        _plan: &mut Plan<Self::Object>,
        _fence: FencingToken,
    ) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }

    /// Undoes its work for an object that is being deleted. It needs a [finalizer](Declarations::finalizer), which is
    /// lifted once this succeeds without asking to [run again](Plan::requeue_after).
    ///
    /// It runs under the same rules as [`act`](Self::act), and may be the first that is seen of an object.
    fn cleanup(
        &self,
        _object: &Self::Object,
        _plan: &mut Plan<Self::Object>,
        _fence: FencingToken,
    ) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }
}

impl ControllerDefinition {
    /// The controller that runs `reconciler`. Its children are marked with `name`.
    pub fn of<R: Reconciler>(name: &'static str, reconciler: R) -> Self {
        // In a dry run, `ReconcilerController` itself leaves out the work outside the cluster.
        Self::new(name, move |setup| controller::ReconcilerController::new(name, reconciler, setup))
            .supports_dry_run()
    }
}
