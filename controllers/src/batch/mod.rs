//! Work that runs to an end: Jobs, their clean-up, and CronJobs.

pub mod cron_job;
pub mod job;
pub mod ttl_after_finished;

use jiff::{SignedDuration, Timestamp};

/// That many seconds after `time`; the end of time, if it is beyond that.
fn after(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(SignedDuration::from_secs(seconds.max(0))).unwrap_or(Timestamp::MAX)
}
