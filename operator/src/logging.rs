//! Logs go to standard error, filtered by `RUST_LOG`.

use std::io::IsTerminal;

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;

/// Starts logging.
pub fn init() -> Result<()> {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty());
    let wanted = wanted.as_deref().unwrap_or("info");
    // The HTTP stack repeats failures that shoal reports itself, and can print headers and bodies.
    let filter =
        EnvFilter::try_new(format!("{wanted},kube_client=off,tower=off,hyper=off,h2=off,rustls=off"))
            .with_context(|| {
                format!("RUST_LOG={wanted:?} is not a log filter; try `info` or `info,shoal_actors=debug`")
            })?;
    let stderr = std::io::stderr;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(stderr().is_terminal())
        .with_writer(stderr)
        .init();
    Ok(())
}
