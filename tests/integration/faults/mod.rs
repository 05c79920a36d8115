//! The promises of `docs/guarantees.md`, on real processes under faults.

mod crash;
mod kinds;
mod oracles;
mod portrait;
mod rig;
mod round;
mod sabotage;
mod soak;
mod start;
