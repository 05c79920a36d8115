//! When a CronJob starts. The syntax and its meaning are those of KCM's cron library, `robfig/cron`.
//!
//! A local time that the clocks skip has no start. One that happens twice has one, the first, unless the
//! schedule is periodic: its minute or hour field starts with a wildcard, or it names every hour.

mod parse;
#[cfg(test)]
mod tests;

use std::iter::successors;

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

pub use self::parse::zone;

/// No two starts are further apart: the 29th of February can take eight years to come again.
const HORIZON_DAYS: u16 = 9 * 366;

#[derive(Debug)]
pub enum Schedule {
    Calendar(Calendar, TimeZone),
    /// So many seconds after the last start.
    Every(i64),
}

/// The local times of a five-field schedule.
#[derive(Debug)]
pub struct Calendar {
    minutes: Field,
    hours: Field,
    days: Field,
    months: Field,
    weekdays: Field,
    is_periodic: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Field {
    values: u64,
    /// Whether it has a `*` or `?` without a step.
    is_wildcard_field: bool,
}

/// The starts in a span of time.
#[derive(Debug, PartialEq)]
pub struct MissedStarts {
    pub latest: Timestamp,
    /// Whether there are more than a hundred, at which KCM warns.
    pub are_many: bool,
}

impl Field {
    fn has(self, value: i8) -> bool {
        self.values >> value & 1 == 1
    }

    fn since(self, first: i8) -> impl Iterator<Item = i8> {
        (first..60).filter(move |value| self.has(*value))
    }
}

impl Calendar {
    fn runs_on(&self, date: Date) -> bool {
        let (day, weekday) =
            (self.days.has(date.day()), self.weekdays.has(date.weekday().to_sunday_zero_offset()));
        let both = self.days.is_wildcard_field || self.weekdays.is_wildcard_field;
        self.months.has(date.month()) && if both { day && weekday } else { day || weekday }
    }

    /// Its first local time in a later minute than that of `after`.
    fn next(&self, after: DateTime) -> Option<DateTime> {
        let dates = successors(Some(after.date()), |date| date.tomorrow().ok()).take(HORIZON_DAYS.into());
        dates.filter(|date| self.runs_on(*date)).find_map(|date| {
            let (hour, minute) =
                if date == after.date() { (after.hour(), after.minute() + 1) } else { (0, 0) };
            self.hours.since(hour).find_map(|at| {
                let minute = self.minutes.since(if at == hour { minute } else { 0 }).next()?;
                Some(date.at(at, minute, 0, 0))
            })
        })
    }

    /// Searches one stretch of constant UTC offset after another, as local time is steady within each.
    fn next_in(&self, zone: &TimeZone, after: Timestamp) -> Option<Timestamp> {
        let second = SignedDuration::from_secs(1);
        let horizon = SignedDuration::from_hours(24 * i64::from(HORIZON_DAYS));
        let mut cursor = Timestamp::from_second(after.as_second()).ok()?;
        while cursor.duration_since(after) < horizon {
            let first = cursor.checked_add(second).ok()?;
            let offset = zone.to_offset(first);
            let local = self.next(offset.to_datetime(cursor))?;
            let start = offset.to_timestamp(local).ok()?;
            match zone.following(first).next().map(|it| it.timestamp()).filter(|change| *change <= start) {
                Some(change) => cursor = change.checked_sub(second).ok()?,
                None if self.is_periodic || zone.to_ambiguous_timestamp(local).earlier().ok()? == start => {
                    return Some(start);
                }
                None => cursor = start,
            }
        }
        None
    }
}

impl Schedule {
    /// The first start later than `after`; `None` if there is none ever. `@every` counts from `last`.
    pub fn next(&self, last: Timestamp, after: Timestamp) -> Option<Timestamp> {
        let after = after.max(last);
        match self {
            Self::Calendar(calendar, zone) => calendar.next_in(zone, after),
            Self::Every(period) => {
                let periods = (after.as_second() - last.as_second()) / period + 1;
                Timestamp::from_second(last.as_second() + periods * period).ok()
            }
        }
    }

    /// The starts later than `last`, up to `now`. It takes no longer for years of them than for hours.
    pub fn starts(&self, last: Timestamp, now: Timestamp) -> Option<MissedStarts> {
        let next = |after| self.next(last, after).filter(|start| *start <= now);
        let (skipped, mut latest) =
            successors(next(last), |start| next(*start)).take(101).enumerate().last()?;
        // Bisect: no start is later than `bound`.
        let mut bound = now;
        while next(latest).is_some() {
            let middle = latest.checked_add(latest.duration_until(bound) / 2).ok()?;
            match next(middle) {
                Some(start) => latest = start,
                None => bound = middle,
            }
        }
        Some(MissedStarts { latest, are_many: skipped >= 100 })
    }
}
