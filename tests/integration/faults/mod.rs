//! The promises of `docs/guarantees.md`, on real processes under faults.

pub mod aggregated;
pub mod apis;
pub mod bystanders;
mod crash;
pub mod custom;
mod kinds;
mod oracles;
mod portrait;
pub mod rig;
mod round;
mod sabotage;
mod soak;
mod start;
