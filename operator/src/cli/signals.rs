//! The signals that ask a process to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Starts to catch SIGTERM and SIGINT at once, and completes at the first of them.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot catch SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
