//! Sets of completion indexes, in the API's notation: `1,3-5,7`.

use std::fmt;
use std::ops::Range;

/// Sorted ranges that neither overlap nor touch, so that the cost never depends on `completions`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Indexes(Vec<Range<i32>>);

impl Indexes {
    /// Skips what is malformed or not below `limit`. The limit falls when an elastic Job shrinks.
    pub fn parse(text: &str, limit: i32) -> Self {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..last.parse::<i32>().ok()?.saturating_add(1).min(limit))
        };
        Self::merge(text.split(',').filter_map(range).collect())
    }

    /// These indexes and some more.
    pub fn with(&self, more: impl IntoIterator<Item = i32>) -> Self {
        Self::merge(
            self.0.iter().cloned().chain(more.into_iter().map(|it| it..it.saturating_add(1))).collect(),
        )
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merge([&self.0[..], &other.0[..]].concat())
    }

    pub fn count(&self) -> i32 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// How many indexes are in both.
    pub fn common(&self, other: &Self) -> i32 {
        self.count() - (self.union(other).count() - other.count())
    }

    pub fn contains(&self, index: i32) -> bool {
        self.0.get(self.0.partition_point(|range| range.end <= index)).is_some_and(|it| it.contains(&index))
    }

    /// The indexes below `limit` that it lacks, in order.
    pub fn missing(&self, limit: i32) -> impl Iterator<Item = i32> {
        let starts = [0].into_iter().chain(self.0.iter().map(|range| range.end));
        let ends = self.0.iter().map(|range| range.start).chain([limit]);
        starts.zip(ends).flat_map(move |(start, end)| start..end.min(limit))
    }

    fn merge(mut ranges: Vec<Range<i32>>) -> Self {
        ranges.retain(|range| !range.is_empty() && range.start >= 0);
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(ranges)
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, range) in self.0.iter().enumerate() {
            let (comma, first, last) = (if at == 0 { "" } else { "," }, range.start, range.end - 1);
            match last - first {
                0 => write!(f, "{comma}{first}"),
                1 => write!(f, "{comma}{first},{last}"),
                _ => write!(f, "{comma}{first}-{last}"),
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn text_is_normalised_and_cut_at_the_limit() {
        let cases = [
            ("", 9, ""),
            ("0-1,3,4,5,7", 9, "0,1,3-5,7"),
            ("0-5,8", 4, "0-3"),
            ("x,-1,5-2,3,1-,99999999999", 9, "3"),
            ("0-2147483647", i32::MAX, "0-2147483646"),
        ];
        for (text, limit, expected) in cases {
            assert_eq!(Indexes::parse(text, limit).to_string(), expected);
        }
    }

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..300 {
            let [a, b]: [BTreeSet<i32>; 2] =
                [12, 5].map(|size| (0..size).map(|_| rng.random_range(0..16)).collect());
            let [left, right] = [&a, &b].map(|set| Indexes::default().with(set.iter().copied()));
            assert_eq!(Indexes::parse(&left.to_string(), 16), left);
            assert_eq!(left.common(&right) as usize, a.intersection(&b).count());
            assert!(left.missing(14).eq((0..14).filter(|index| !a.contains(index))), "{left}");
            assert!((0..17).all(|index| left.contains(index) == a.contains(&index)), "{left}");
        }
    }

    #[test]
    fn damaged_text_yields_a_sound_set() {
        for (text, limit) in
            crate::testing::mutations("0,2-4,9-2147483647", 2000).zip([7, i32::MAX].into_iter().cycle())
        {
            let read = Indexes::parse(&text, limit);
            assert!((0..=limit).contains(&read.count()) && !read.contains(limit), "{text:?}");
            assert_eq!(Indexes::parse(&read.to_string(), limit), read, "{text:?}");
        }
    }
}
