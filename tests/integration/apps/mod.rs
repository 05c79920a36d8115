mod daemon_set;
mod deployment;
mod handover;
mod replica_set;
pub mod rollouts;
pub mod sets;
mod stateful_set;
mod takeover;
mod webhook;
