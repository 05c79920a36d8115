//! Adds detail from Warning Events. An Event may be long out of date, so none changes an object's health.

use jiff::Timestamp;

use super::fields::{WarningEvent, why};
use super::{Diagnosis, human_duration, truncate_line};

/// For a wait that any warning may be about.
pub const ANY_WARNING: &[&str] = &[""];

/// Warnings whose messages can hold what a container printed, or was started with.
const UNQUOTED: [&str; 5] =
    ["Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook", "Failed"];

/// Adds to each wait the latest warning that can be about it.
pub fn add_warnings(diagnosis: &mut Diagnosis, events: &[WarningEvent], now: Timestamp) {
    for wait in &mut diagnosis.waits {
        let related =
            events.iter().filter(|it| wait.warnings.iter().any(|start| it.reason.starts_with(start)));
        let dated = related.filter_map(|it| {
            Some((it.series.last_observed_time.or(it.last_timestamp).or(it.event_time)?, it))
        });
        let Some((time, WarningEvent { reason, message, .. })) = dated.max_by_key(|(time, _)| *time) else {
            continue;
        };
        let said = why(reason, if UNQUOTED.contains(&reason.as_str()) { "" } else { message });
        let age = human_duration(now.duration_since(time));
        wait.what = truncate_line(format!("{}; its last warning, {age} ago, was {said}", wait.what));
    }
}
