//! Amounts of a resource, such as `250m` or `1.5Gi`.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::{fmt, iter, ops};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const ONE: i128 = 1_000_000_000;
const MILLI: i128 = ONE / 1000;
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// An amount, exact to a billionth as in the API. Beyond about 10²⁹ it saturates, and so do sums.
///
/// Two spellings of one amount are equal. It is displayed in the API server's canonical form, and a
/// malformed one decodes as zero.
#[derive(Clone, Copy, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

impl Quantity {
    /// Nothing.
    pub const ZERO: Self = Self { nanos: 0, notation: Notation::Decimal };

    /// Reads any spelling that the API accepts, rounding up to a billionth.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(end);
        let position = |units: &[&str]| (0_i64..).zip(units).find(|it| *it.1 == suffix).map(|it| it.0);
        let (notation, twos, tens) = match (position(&DECIMAL), position(&BINARY)) {
            (Some(at), _) => (Notation::Decimal, 0, 3 * at),
            (_, Some(at)) => (Notation::Binary, 10 * at, 9),
            _ => {
                (Notation::Exponent, 0, 9 + i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?))
            }
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return None;
        }
        // Long multiplication from the last digit on, so that no number of digits overflows or rounds.
        let mut digits = whole.bytes().chain(fraction.bytes()).rev().map(|digit| i128::from(digit - b'0'));
        let mut place = tens - i64::try_from(fraction.len()).ok()?;
        let (mut nanos, mut carry, mut inexact) = (0_i128, 0_i128, false);
        while let Some(digit) = digits.next().or((carry > 0).then_some(0)) {
            carry += digit << twos;
            match u32::try_from(place.min(40)) {
                Ok(place) => {
                    nanos = nanos.saturating_add((carry % 10).saturating_mul(10_i128.saturating_pow(place)));
                }
                Err(_) => inexact |= carry % 10 != 0,
            }
            (carry, place) = (carry / 10, place + 1);
        }
        let nanos = nanos.saturating_add(inexact.into());
        Some(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }

    /// That many thousandths.
    pub fn from_millis(millis: i128) -> Self {
        Self { nanos: millis.saturating_mul(MILLI), ..Self::ZERO }
    }

    /// The amount in thousandths, rounded away from zero.
    pub fn millis(self) -> i128 {
        self.units_of(MILLI)
    }

    /// The amount rounded away from zero to a whole number.
    pub fn rounded_up(self) -> Self {
        Self { nanos: self.units_of(ONE).saturating_mul(ONE), ..self }
    }

    /// The same amount, spelled in powers of 1024 where that is exact.
    pub fn in_binary(self) -> Self {
        Self { notation: Notation::Binary, ..self }
    }

    fn units_of(self, unit: i128) -> i128 {
        self.nanos / unit + (self.nanos % unit).signum()
    }
}

impl From<usize> for Quantity {
    fn from(count: usize) -> Self {
        Self { nanos: count as i128 * ONE, ..Self::ZERO }
    }
}

/// A sum is spelled like its first term that is not zero.
impl ops::Add for Quantity {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_add(other.nanos), ..if self.nanos == 0 { other } else { self } }
    }
}

impl ops::Sub for Quantity {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_sub(other.nanos), ..self }
    }
}

impl iter::Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, ops::Add::add)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl Hash for Quantity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nanos.hash(state);
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reduce = |mut number: i128, base: i128, most: usize| {
            let mut steps = 0;
            while steps < most && number % base == 0 {
                (number, steps) = (number / base, steps + 1);
            }
            (number, steps)
        };
        if self.nanos == 0 {
            return f.write_str("0");
        }
        let is_whole = self.nanos % ONE == 0;
        if self.notation == Notation::Binary && is_whole && (self.nanos / ONE).abs() >= 1024 {
            let (number, steps) = reduce(self.nanos / ONE, 1024, BINARY.len() - 1);
            return write!(f, "{number}{}", BINARY[steps]);
        }
        let (number, steps) = reduce(self.nanos, 1000, usize::MAX);
        match DECIMAL.get(steps) {
            Some(unit) if self.notation != Notation::Exponent || unit.is_empty() => {
                write!(f, "{number}{unit}")
            }
            _ => write!(f, "{number}e{}", 3 * steps as i64 - 9),
        }
    }
}

impl fmt::Debug for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(QuantityVisitor)
    }
}

/// The API server sends text, but an aggregated API may send a bare number.
struct QuantityVisitor;

impl de::Visitor<'_> for QuantityVisitor {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        Ok(Quantity::parse(text).unwrap_or_default())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_unit<E>(self) -> Result<Quantity, E> {
        Ok(Quantity::ZERO)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn parse(text: &str) -> Quantity {
        Quantity::parse(text).unwrap_or_else(|| panic!("cannot read {text}"))
    }

    #[test]
    fn every_spelling_is_read_and_made_canonical() {
        let cases = [
            ("4", "4", 4000),
            ("+3920m", "3920m", 3920),
            (".5", "500m", 500),
            ("10000", "10k", 10_000_000),
            ("1.5Ki", "1536", 1_536_000),
            ("1.5Gi", "1536Mi", 1_610_612_736_000),
            ("0.5Ki", "512", 512_000),
            ("1024Ki", "1Mi", 1_048_576_000),
            ("0.1Ki", "102400m", 102_400),
            ("12e-1", "1200e-3", 1200),
            ("1e0", "1", 1000),
            ("1E", "1E", 10_i128.pow(21)),
            ("1000E", "1e21", 10_i128.pow(24)),
            ("0.1n", "1n", 1),
            ("1e-2000000000", "1e-9", 1),
            ("0e2000000000", "0", 0),
            ("-2", "-2", -2000),
            ("1.0000000000000000000000000000000000000000000001", "1000000001n", 1001),
        ];
        for (text, canonical, millis) in cases {
            assert_eq!(
                (parse(text).to_string().as_str(), parse(text).millis()),
                (canonical, millis),
                "{text}"
            );
        }
        for text in ["", ".", "-", "many", "1.2.3", "1e", "1Kb", "1 ", "--1", "1é", "1e99999999999"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }

    #[test]
    fn absurd_amounts_saturate() {
        let most = parse("1e999");
        assert_eq!(most + most, parse(&"9".repeat(500)));
        assert_eq!((parse("-1e999") - most).min(most).rounded_up().millis().signum(), -1);
        assert_eq!(parse(&most.to_string()), most);
    }

    #[test]
    fn parsing_is_exact_and_formatting_loses_nothing() {
        let mut random = StdRng::seed_from_u64(7);
        let decimal = DECIMAL.iter().zip(0..).map(|(unit, at)| (*unit, 1000_i128.pow(at)));
        let binary = BINARY.iter().zip(0..).map(|(unit, at)| (*unit, ONE << (10 * at)));
        let units: Vec<_> = decimal.chain(binary).chain([("e4", ONE * 10_000), ("E-7", 100)]).collect();
        let mut previous = Quantity::ZERO;
        for _ in 0..20_000 {
            let (unit, scale) = units[random.random_range(0..units.len())];
            let digits = random.random_range(0..100_000_i128) * 10_i128.pow(random.random_range(0..4));
            let text = format!("{}.{:03}{unit}", digits / 1000, digits % 1000);
            let amount = parse(&text);
            assert_eq!(amount.nanos, (digits * scale + 999) / 1000, "{text}");
            assert_eq!(parse(&amount.to_string()), amount, "{text}");
            assert_eq!(amount + previous - amount, previous, "{text}");
            previous = amount;
        }
    }
}
