mod deployment;
mod replica_set;
pub mod rollouts;
mod webhook;
