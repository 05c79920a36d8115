//! Workloads that keep pods running.

pub mod daemon_set;
pub mod deployment;
mod refusals;
pub mod replica_set;
mod revision;
pub mod stateful_set;
