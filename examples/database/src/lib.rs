//! An operator that runs each `Database` as MySQL servers with their disks, a password and a configuration.
//!
//! It shows what an operator of something with state needs from shoal. It sets up no replication between the servers.

pub mod admission;
pub mod children;
pub mod controller;
pub mod v1;
pub mod v1alpha1;

use shoal_operator::Operator;

/// The CRD, its webhooks and its controller, on the ring `database` in the namespace `database-system`.
pub fn operator() -> Operator {
    Operator::new("database", "database-system")
        .version(env!("CARGO_PKG_VERSION"))
        .crd::<v1::Database>()
        .crd::<v1alpha1::Database>()
        .conversion(v1alpha1::to_v1, v1alpha1::from_v1)
        .defaulter(admission::default)
        .validator(admission::validate)
        .reconciler("database", controller::Databases::default())
}
