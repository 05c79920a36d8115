//! Amounts of a resource, such as `250m` or `1.5Gi`.

use serde::Deserialize;

/// An amount, rounded up to a thousandth. One that is too large saturates; one that is malformed is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "String")]
pub struct Quantity(i128);

impl Quantity {
    /// The amount in thousandths.
    pub fn millis(self) -> i128 {
        self.0
    }

    fn parse(text: &str) -> Option<Self> {
        let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let position = |units: &[&str]| (0..).zip(units).find(|(_, unit)| **unit == suffix).map(|it| it.0);
        let (twos, tens) = if let Some(at) = position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
            (10 * at, 0)
        } else if let Some(at) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            (0, 3 * at - 9)
        } else {
            (0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into())
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = [whole, fraction].concat().parse::<i128>().ok()?.saturating_mul(1 << twos);
        let tens: i32 = tens + 3 - i32::from(u8::try_from(fraction.len()).ok()?);
        let scale = 10_i128.saturating_pow(tens.unsigned_abs());
        let rounded = || digits / scale + (digits % scale).signum();
        Some(Self(if tens >= 0 { digits.saturating_mul(scale) } else { rounded() }))
    }
}

impl From<String> for Quantity {
    fn from(text: String) -> Self {
        Self::parse(&text).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read() {
        let cases = [
            ("4", 4000),
            ("3920m", 3920),
            ("0.5", 500),
            ("10k", 10_000_000),
            ("1.5Ki", 1_536_000),
            ("12e-1", 1200),
            ("1E", 10_i128.pow(21)),
            ("1n", 1),
            ("-2", -2000),
            ("1e999", i128::MAX),
            ("many", 0),
        ];
        for (text, millis) in cases {
            assert_eq!(Quantity::from(text.to_owned()).millis(), millis, "{text}");
        }
    }
}
