//! The Kubernetes controllers built into shoal.
//!
//! Each is a [`Controller`](shoal_actors::Controller) that uses only the public API of `shoal-actors`.
//! Adding one takes a module and a line in [`all`].

mod apps;
mod catalog;
pub mod condition;
mod identity;
mod lifecycle;
mod pods;
#[cfg(test)]
mod testing;
pub mod views;

use shoal_actors::Definition;

pub use crate::catalog::{Selection, SelectionError, select};

/// What the operator can tune in the built-in controllers. The defaults are kube-controller-manager's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {}

/// Every built-in controller.
pub fn all(_settings: &Settings) -> Vec<Definition> {
    vec![
        // Apps.
        apps::deployment::definition(),
        apps::replica_set::definition(),
        apps::replica_set::replication_controller_definition(),
        // Lifecycle.
        lifecycle::garbage::definition(),
        lifecycle::namespace::definition(),
        // Identity.
        identity::service_account::definition(),
    ]
}
