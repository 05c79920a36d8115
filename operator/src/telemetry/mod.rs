//! Where logs and traces go.

mod exporter;
mod logs;
mod traces;

pub use self::logs::{LogFlags, init_logging};
pub(crate) use self::traces::TraceExport;
