use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

fn at(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn schedule(text: &str) -> Schedule {
    Schedule::parse(text, &TimeZone::UTC, &zone("Asia/Tokyo").unwrap()).unwrap()
}

/// The next starts, in UTC.
fn upcoming(text: &str, after: &str, format: &str, count: usize) -> String {
    let schedule = schedule(text);
    let starts = successors(Some(at(after)), |last| schedule.next(*last, *last)).skip(1).take(count);
    starts.map(|start| start.strftime(format).to_string()).collect::<Vec<_>>().join(" ")
}

#[test]
fn schedules_mean_what_they_mean_to_kcm() {
    // From a Tuesday.
    let cases = [
        ("* * * * *", "0101/0001 0101/0002 0101/0003"),
        (" 50/5,,+7\t0 ? ? ? ", "0101/0007 0101/0050 0101/0055"),
        ("0 1-9/4 * * *", "0101/0100 0101/0500 0101/0900"),
        ("0 0 1 feB-Dec/5 *", "0201/0000 0701/0000 1201/0000"),
        ("0 0 * * SAT,sun", "0105/0000 0106/0000 0112/0000"),
        ("0 0 2 * fri", "0102/0000 0104/0000 0111/0000"),
        // A step above 1 makes a wildcard a restriction like any other.
        ("0 0 */9 * fri", "0104/0000 0110/0000 0111/0000"),
        ("0 0 */1 * fri", "0104/0000 0111/0000 0118/0000"),
        ("0 0 2,* * fri", "0104/0000 0111/0000 0118/0000"),
        ("0 0 1-31 * fri", "0102/0000 0103/0000 0104/0000"),
        ("*-5/999 0 31 * *", "0131/0000 0331/0000 0531/0000"),
        ("@hourly", "0101/0100 0101/0200 0101/0300"),
        ("@midnight", "0102/0000 0103/0000 0104/0000"),
        ("@weekly", "0106/0000 0113/0000 0120/0000"),
        ("@monthly", "0201/0000 0301/0000 0401/0000"),
        ("@annually", "0101/0000 0101/0000 0101/0000"),
        ("@every 1.5h.5m30000ms", "0101/0131 0101/0302 0101/0433"),
        ("TZ=Asia/Kolkata @daily", "0101/1830 0102/1830 0103/1830"),
        ("CRON_TZ=Local 0 0 * * *", "0101/1500 0102/1500 0103/1500"),
        ("0 0 30 2 *", ""),
        (", * * * *", ""),
    ];
    for (text, expected) in cases {
        assert_eq!(upcoming(text, "2030-01-01T00:00Z", "%m%d/%H%M", 3), expected, "{text}");
    }
    assert_eq!(upcoming("0 0 29 2 *", "2096-03-01T00:00Z", "%F", 1), "2104-02-29");
    assert_eq!(upcoming("* * * * *", "9999-12-30T22:00Z", "%F", 1), "");
    for text in ["@every 0", "@every -5m", "@every 1999ms"] {
        assert_eq!(upcoming(text, "2030-01-01T00:00Z", "%S", 2), "01 02", "{text}");
    }
}

#[test]
fn what_is_no_schedule_is_named() {
    let cases = [
        ("", "found 0"),
        ("* * * * * *", "found 6"),
        ("TZ=UTC", "found 0"),
        ("60 * * * *", "\"60\" is not"),
        ("* * 0 * *", "within 1-31"),
        ("* * * * 7", "within 0-6"),
        ("* 5-3 * * *", "\"5-3\""),
        ("*/0 * * * *", "\"*/0\""),
        ("1/2/3 * * * *", "\"1/2/3\""),
        ("1-2-3 * * * *", "\"1-2-3\""),
        ("* * L * *", "\"L\""),
        ("@reboot", "descriptor"),
        ("@every 5", "duration"),
        ("@every 1d", "duration"),
        ("@every 1.2.3é", "duration"),
        ("@every 99999999999h", "duration"),
        ("TZ=Mars/Olympus * * * * *", "unknown time zone Mars/Olympus"),
        ("TZ=asia/tokyo * * * * *", "unknown time zone"),
    ];
    for (text, expected) in cases {
        let error = Schedule::parse(text, &TimeZone::UTC, &TimeZone::UTC).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_time_that_happens_twice_runs_once_and_one_that_is_skipped_does_not_run() {
    // New York skips 02:00 to 03:00 at 07:00 UTC, and repeats 01:00 to 02:00 at 06:00 UTC.
    let (spring, autumn) = ("2030-03-10T04:30Z", "2030-11-03T04:30Z");
    let cases = [
        ("30 1 * * *", autumn, "03/0530 04/0630 05/0630"),
        ("0,30 1,2 * * *", autumn, "03/0500 03/0530 03/0700"),
        ("30 1 * * *", "2030-11-03T06:10Z", "04/0630 05/0630 06/0630"),
        ("@hourly", autumn, "03/0500 03/0600 03/0700"),
        ("0 0-23 * * *", autumn, "03/0500 03/0600 03/0700"),
        ("*/30 1 * * *", autumn, "03/0500 03/0530 03/0600"),
        ("30 2 * * *", spring, "11/0630 12/0630 13/0630"),
        ("0 1-3 * * *", spring, "10/0600 10/0700 11/0500"),
    ];
    for (text, after, expected) in cases {
        assert_eq!(upcoming(&format!("TZ=America/New_York {text}"), after, "%d/%H%M", 3), expected, "{text}");
    }
}

#[test]
fn years_of_missed_starts_yield_the_latest() {
    let now = at("2030-01-01T00:00:30.5Z");
    let cases = [
        ("* * * * *", "1970-01-01T00:00Z", "2030-01-01T00:00Z", true),
        ("@every 1s", "0001-01-01T00:00Z", "2030-01-01T00:00:30Z", true),
        ("* * * * *", "2029-12-31T22:20Z", "2030-01-01T00:00Z", false),
        ("* * * * *", "2029-12-31T22:19Z", "2030-01-01T00:00Z", true),
        ("0,1 6,17 * 3 1-5", "2000-01-01T00:00Z", "2029-03-30T17:01Z", true),
    ];
    for (text, last, latest, are_many) in cases {
        assert_eq!(
            schedule(text).starts(at(last), now),
            Some(MissedStarts { latest: at(latest), are_many }),
            "{text}"
        );
    }
}

/// A field's text, and the values that it stands for.
fn random_field(rng: &mut StdRng, min: i8, max: i8) -> (String, Vec<i8>) {
    let (first, step) = (rng.random_range(min..=max), rng.random_range(2..9));
    let last = rng.random_range(first..=max);
    match rng.random_range(0..8) {
        0 => (format!("{first},{last}"), vec![first, last]),
        1 => (format!("{first}-{last}"), (first..=last).collect()),
        2 => (format!("{min}-{last}/{step}"), (min..=last).step_by(step).collect()),
        3 => (format!("{first}/{step}"), (first..=max).step_by(step).collect()),
        4 => (format!("*/{step}"), (min..=max).step_by(step).collect()),
        5 => (format!("{min}-{}", max - 1), (min..max).collect()),
        _ => ("*".into(), (min..=max).collect()),
    }
}

#[test]
fn it_agrees_with_a_scan_of_every_minute() {
    // Each is a day before a change of the clocks: by an hour, half an hour, across midnight, or a day.
    let places = [
        ("Europe/Berlin", "2030-03-30T00:00Z"),
        ("Europe/Berlin", "2030-10-26T00:00Z"),
        ("Australia/Lord_Howe", "2030-04-05T12:00Z"),
        ("America/Santiago", "2024-09-07T00:00Z"),
        ("America/St_Johns", "2009-10-31T00:00Z"),
        ("Pacific/Apia", "2011-12-29T10:00Z"),
    ];
    let mut rng = StdRng::seed_from_u64(7);
    let mut total = 0;
    for (name, from) in places {
        let (zone, from) = (zone(name).unwrap(), at(from));
        let mut seen = std::collections::HashSet::new();
        let times = (1..3 * 24 * 60).map(|minute| from + SignedDuration::from_mins(minute));
        let minutes: Vec<_> =
            times.map(|it| (it, zone.to_datetime(it), seen.insert(zone.to_datetime(it)))).collect();
        let end = minutes.last().unwrap().0;
        for _ in 0..60 {
            let fields = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)]
                .map(|(min, max)| random_field(&mut rng, min, max));
            let text = fields.each_ref().map(|field| field.0.as_str()).join(" ");
            let [minute, hour, day, month, weekday] = &fields;
            let is_periodic = minute.0.starts_with('*') || hour.0.starts_with('*') || hour.1.len() == 24;
            let matching = minutes.iter().filter(|(_, local, is_first)| {
                let days = [
                    day.1.contains(&local.day()),
                    weekday.1.contains(&local.weekday().to_sunday_zero_offset()),
                ];
                let needed = if day.0 == "*" || weekday.0 == "*" { 2 } else { 1 };
                days.iter().filter(|it| **it).count() >= needed
                    && month.1.contains(&local.month())
                    && hour.1.contains(&local.hour())
                    && minute.1.contains(&local.minute())
                    && (*is_first || is_periodic)
            });
            let expected: Vec<_> = matching.map(|it| it.0).collect();
            let schedule = Schedule::parse(&text, &zone, &zone).unwrap();
            let found = successors(Some(from), |after| schedule.next(from, *after)).skip(1);
            assert_eq!(found.take_while(|it| *it <= end).collect::<Vec<_>>(), expected, "{text} in {name}");
            assert_eq!(
                schedule.starts(from, end).map(|it| it.latest),
                expected.last().copied(),
                "{text} in {name}"
            );
            total += expected.len();
        }
    }
    assert!(total > 10_000, "the schedules hardly ever start: {total}");
}

#[test]
fn damaged_text_is_refused_or_starts_only_in_the_future() {
    let now = at("2030-03-31T00:30:00Z");
    let texts = ["*/5 1-3,7 29 feb mon", "TZ=Europe/Oslo 0 2 * * *", "@every 1h30.5m"];
    let texts = texts.into_iter().flat_map(|it| crate::testing::mutations(it, 1000));
    let read: Vec<_> = texts
        .filter_map(|it| Some((Schedule::parse(&it, &TimeZone::UTC, &TimeZone::UTC).ok()?, it)))
        .collect();
    assert!(read.len() > 100);
    for (schedule, text) in read {
        assert!(schedule.next(now, now).is_none_or(|next| next > now), "{text:?}");
    }
}

#[test]
fn a_period_is_the_sum_of_its_parts() {
    let (mut rng, now) = (StdRng::seed_from_u64(1), at("2030-01-01T00:00:00Z"));
    for _ in 0..1000 {
        let [hours, tenths, millis] = [(); 3].map(|()| rng.random_range(1..5000_i64));
        let text = format!("@every {hours}h{}.{}m{millis}ms", tenths / 10, tenths % 10);
        let period = schedule(&text).next(now, now).unwrap().duration_since(now);
        assert_eq!(period.as_secs(), hours * 3600 + tenths * 6 + millis / 1000, "{text}");
    }
}

#[test]
fn a_period_is_read_as_go_reads_it() {
    for period in ["+", "-", "--1s", "+-1s", "1s0", "1h-1s", "1e3s", "2562048h"] {
        let text = format!("@every {period}");
        assert!(Schedule::parse(&text, &TimeZone::UTC, &TimeZone::UTC).is_err(), "{text}");
    }
    let now = at("2030-01-01T00:00:00Z");
    for tenths in (1..25_000_000).step_by(9973) {
        let text = format!("@every {}.{}h", tenths / 10, tenths % 10);
        assert_eq!(
            schedule(&text).next(now, now).unwrap().duration_since(now).as_secs(),
            tenths * 360,
            "{text}"
        );
    }
}
