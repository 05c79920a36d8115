//! Workloads that keep pods running.

pub mod deployment;
mod refusals;
pub mod replica_set;
