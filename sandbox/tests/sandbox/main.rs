//! The sandbox's own tests, in one binary because linking is slow.

mod cleanup;
mod cluster;
mod manifests;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(180);
