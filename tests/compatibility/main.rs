//! Shows that the last release keeps working: its crates' public items, its protos, and its replicas in one ring with
//! today's.
//!
//! Run it with `cargo test --workspace --test compatibility`. `docs/testing.md` says what it needs.

mod allocations;
mod crates;
#[path = "../integration/deploy/load.rs"]
mod load;
mod programs;
mod protos;
mod release;
mod rolling;
#[path = "../integration/apps/workloads.rs"]
mod workloads;

/// The commit of the last release.
const RELEASED_COMMIT: &str = "9774a73d38deb3b13e4e6d2cffeb9b2bfd007652";

/// The tests share the release's source, and a build would slow the replicas down.
static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
