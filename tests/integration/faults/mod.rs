//! The promises of `docs/guarantees.md`, on real processes under faults.

pub mod aggregated;
pub mod apis;
pub mod bystanders;
mod crash;
pub mod crd;
mod end_state;
mod failpoints;
mod injection;
mod oracles;
pub mod proxied;
mod round;
mod soak;
mod start;
