//! Durations as Go spells them.

use std::time::Duration;

/// Parses a duration such as `1m30s`, `1.5h` or `0`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const UNITS: [(&str, f64); 8] = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("μs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
    ];
    let invalid = || "expected a duration such as 500ms, 30s or 1h30m".to_owned();
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let text = text.strip_prefix('+').unwrap_or(text);
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let (mut rest, mut seconds) = (text, 0.0);
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).ok_or_else(invalid)?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(invalid)?;
        seconds += number.parse::<f64>().map_err(|_| invalid())? * scale;
        rest = tail;
        if rest.is_empty() {
            // Go's limit, about 292 years, also keeps sums of times from overflowing.
            return Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds < 9.2e9).ok_or_else(invalid);
        }
    }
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
        for text in ["", "6", "s", "-1s", "1d", "1 s", "1..2s", "1s2", "99999999999h", "é"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
