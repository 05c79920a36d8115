//! Amounts of several resources.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
pub use shoal_actors::Quantity;
use shoal_actors::{SharedList, Text};

/// An interned map from the names of resources to amounts, such as a container's requests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Amounts(SharedList<(Text, Quantity)>);

impl Amounts {
    /// The amount of that resource.
    pub fn get(&self, resource: &str) -> Option<Quantity> {
        self.0.iter().find(|(name, _)| name == resource).map(|(_, amount)| *amount)
    }

    /// Whether it names no resource.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'de> Deserialize<'de> for Amounts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let amounts = Option::<BTreeMap<Text, Quantity>>::deserialize(deserializer)?;
        Ok(Self(Vec::from_iter(amounts.unwrap_or_default()).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_read_is_spelled_so_that_it_reads_the_same() {
        let texts =
            ["-1.5Gi", "12e-3", "999E"].into_iter().flat_map(|it| crate::testing::mutations(it, 2000));
        let read: Vec<_> = texts.filter_map(|it| Some((Quantity::parse(&it)?, it))).collect();
        assert!(read.len() > 500);
        read.iter().for_each(|(amount, text)| {
            assert_eq!(Quantity::parse(&amount.to_string()), Some(*amount), "{text:?}")
        });
    }
}
