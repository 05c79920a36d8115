//! shoal under a control plane that fails halfway: slow, silent, or on one server of several.
//!
//! The tests measure times, so run them one at a time:
//! `cargo test --workspace --test degraded -- --test-threads 1 --nocapture`.

mod clocks;
mod webhook;
