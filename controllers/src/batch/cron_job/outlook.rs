//! When a CronJob starts next, or why it never will, for `shoal explain`.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use shoal_actors::Object;
use shoal_actors::inspect::Outlook;

use super::plan::{named_zone, next_start};
use super::view::{ConcurrencyPolicy, CronJob};

pub fn outlook(cron: &Object<CronJob>, local: &TimeZone, now: Timestamp) -> Outlook {
    let last = cron.status.last_schedule_time.unwrap_or(cron.meta.created);
    let next =
        named_zone(&cron.spec).and_then(|named| next_start(&cron.spec, named.as_ref(), local, last, now));
    let obstacle = match next {
        Err(event) => format!("a schedule that it can follow ({})", event.message()),
        Ok(_) if cron.spec.starting_deadline_seconds.is_some_and(|deadline| deadline <= 0) => {
            "a startingDeadlineSeconds above 0, since with 0 every start is too late".into()
        }
        Ok(_)
            if cron.spec.concurrency_policy == ConcurrencyPolicy::Forbid
                && !cron.status.active.is_empty() =>
        {
            return Outlook { state: "starts no Job while its last one runs".into(), obstacle: None };
        }
        Ok((_, next)) => return Outlook { state: format!("has its next start at {next}"), obstacle: None },
    };
    Outlook { state: "can never start".into(), obstacle: Some(obstacle) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;

    #[test]
    fn it_names_the_next_start_or_what_prevents_every_start() {
        let cases = [
            (
                json!({"schedule": "0 3 * * *", "timeZone": "Asia/Tokyo"}),
                "next start at 2030-01-01T18:00:00Z",
            ),
            (
                json!({"schedule": "0 0 29 2 *", "startingDeadlineSeconds": 1}),
                "next start at 2032-02-29T00:00:00Z",
            ),
            (json!({"schedule": "0 0 30 2 *"}), "no such time ever comes"),
            (
                json!({"schedule": "* * * * *", "startingDeadlineSeconds": 0}),
                "startingDeadlineSeconds above 0",
            ),
            (json!({"schedule": "* * * * *", "timeZone": "Mars/Olympus"}), "Mars/Olympus"),
        ];
        for (spec, expected) in cases {
            let cron = object::<CronJob>(json!({"metadata": {"name": "a"}, "spec": spec}));
            let Outlook { state, obstacle } =
                outlook(&cron, &TimeZone::UTC, "2030-01-01T12:00:00Z".parse().unwrap());
            assert_eq!(state == "can never start", obstacle.is_some(), "{spec}");
            assert!(obstacle.as_ref().unwrap_or(&state).contains(expected), "{spec}: {state} {obstacle:?}");
        }
    }
}
