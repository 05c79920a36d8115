//! The promises of `docs/guarantees.md`, on real processes under faults.

pub mod aggregated;
pub mod apis;
pub mod bystanders;
mod crash;
pub mod crd;
mod degraded;
mod end_state;
mod failpoints;
mod injection;
mod oracles;
mod progress;
pub mod proxied;
mod round;
mod slow_webhook;
mod soak;
mod start;
mod undone;
