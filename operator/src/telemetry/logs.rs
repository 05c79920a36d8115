//! Logs go to standard error, as text or JSON.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;

/// The flags that shape the log.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct LogFlags {
    /// The verbosity: from 4 on, each reconcile's plan is logged; RUST_LOG overrides it
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u32,
    /// The format of the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    logging_format: LogFormat,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Starts logging with the defaults.
pub fn init_logging() -> Result<()> {
    LogFlags::default().init()
}

impl LogFlags {
    /// Starts logging, unless the program has done so.
    pub fn init(self) -> Result<()> {
        let usual = if self.verbosity >= 4 { "info,shoal_actors=debug,shoal_shard=debug" } else { "info" };
        let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty());
        let wanted = wanted.as_deref().unwrap_or(usual);
        // The HTTP stack repeats failures that shoal reports itself, and can print headers and bodies.
        let quiet = "kube_client=off,tower=off,hyper=off,hyper_util=off,h2=off,rustls=off,tungstenite=off";
        let filter = EnvFilter::try_new(format!("{wanted},{quiet}")).with_context(|| {
            format!("RUST_LOG={wanted:?} is not a log filter; try `info` or `info,shoal_actors=debug`")
        })?;
        let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(stderr);
        let _already_started = match self.logging_format {
            LogFormat::Text => logger.with_ansi(stderr().is_terminal()).try_init(),
            LogFormat::Json => logger.json().flatten_event(true).with_span_list(false).try_init(),
        };
        Ok(())
    }
}
