//! Counts that may be given as a share, such as `maxUnavailable`.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A count, or a percentage of some total. Text that is neither reads as 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntOrPercent {
    /// That many.
    Int(i32),
    /// That many in a hundred.
    Percent(i32),
}

impl IntOrPercent {
    /// The count out of `total`, rounded up.
    pub fn ceil_of(self, total: i32) -> i32 {
        self.of(total, 99)
    }

    /// The count out of `total`, rounded down.
    pub fn floor_of(self, total: i32) -> i32 {
        self.of(total, 0)
    }

    fn of(self, total: i32, bias: i64) -> i32 {
        match self {
            Self::Int(count) => count,
            Self::Percent(share) => {
                ((i64::from(share) * i64::from(total) + bias) / 100).try_into().unwrap_or(i32::MAX)
            }
        }
    }
}

impl<'de> Deserialize<'de> for IntOrPercent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let bounded = |number: u64| i32::try_from(number).unwrap_or(i32::MAX);
        let share = value.as_str().and_then(|text| text.strip_suffix('%')?.parse().ok());
        Ok(share.map_or(Self::Int(value.as_u64().map_or(0, bounded)), |it| Self::Percent(bounded(it))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn shares_round_as_asked_and_never_overflow() {
        let cases = [
            (json!(3), 10, (3, 3)),
            (json!("25%"), 10, (2, 3)),
            (json!("25%"), 0, (0, 0)),
            (json!("100%"), 7, (7, 7)),
            (json!("99999999999%"), i32::MAX, (i32::MAX, i32::MAX)),
            (json!("many"), 10, (0, 0)),
        ];
        for (json, total, expected) in cases {
            let value = IntOrPercent::deserialize(&json).unwrap();
            assert_eq!((value.floor_of(total), value.ceil_of(total)), expected, "{json}");
        }
    }
}
