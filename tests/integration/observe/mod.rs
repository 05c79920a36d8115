//! Looking at shoal, and at what it would do: traces, logs, metrics, shadow replicas and `shoal check`.

mod dry_run;
mod stable_metrics;
mod telemetry;
