//! Workloads that keep pods running.

mod create_retry;
pub mod daemon_set;
pub mod deployment;
mod progress;
pub mod replica_set;
mod revision;
pub mod stateful_set;
