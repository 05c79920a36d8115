//! shoal under a control plane that fails halfway: slow, silent, or on one server of several.
//!
//! The tests measure times, so run them one at a time:
//! `cargo test --workspace --test degraded -- --test-threads 1 --nocapture`. Those whose names start with `kcm_`
//! measure stock KCM under the same fault, and run only with `--ignored`.

mod api_servers;
mod client;
mod clocks;
mod crds;
mod flapping;
mod health;
mod joining;
mod lagging;
mod odd_members;
mod oracle;
mod secrets;
mod setup;
mod standby_kcm;
mod webhook;
mod workload;
