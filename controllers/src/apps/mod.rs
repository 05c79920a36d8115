//! Workloads that keep pods running.

pub mod replica_set;
