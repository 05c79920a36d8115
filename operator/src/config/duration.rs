//! Durations as Go spells them.

use std::time::Duration;

/// Parses a duration such as `1m30s`, `1.5h` or `0`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    // kube's parser also accepts a sign, no digits at all, and a last `0` without a unit.
    let is_complete = unsigned == "0" || unsigned.ends_with(char::is_alphabetic);
    let parsed = unsigned.parse::<kube::core::Duration>().ok().map(Duration::from);
    // Go's limit, about 292 years, also keeps sums of times from overflowing.
    parsed
        .filter(|duration| {
            is_complete && !unsigned.starts_with(['+', '-']) && duration.as_secs() < 9_200_000_000
        })
        .ok_or_else(|| "expected a duration such as 500ms, 30s or 1h30m".into())
}

/// Parses the time between two runs of something, which must not be zero.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "expected a duration above 0".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_spelled_as_in_go() {
        for (text, millis) in
            [("0", 0), ("+6s", 6000), ("1m30s", 90_000), ("1.5h", 5_400_000), ("250ms", 250)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "6", "s", "-1s", "1d", "1 s", "1..2s", "1s2", "1s0", "++1s", "99999999999h", "é"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
