//! The differences between two normalised sides.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

/// Each object, as `Kind namespace/name`, with the JSON text at each of its paths.
pub type NormalisedObjects = BTreeMap<String, BTreeMap<String, String>>;

/// The value of what one side lacks.
const ABSENT: &str = "absent";

#[derive(Debug, PartialEq)]
pub struct Difference {
    pub object: String,
    /// A path, or `(object)` if one side lacks all of it.
    pub field: String,
    pub kcm: String,
    pub shoal: String,
}

pub fn differences(kcm: &NormalisedObjects, shoal: &NormalisedObjects) -> Vec<Difference> {
    let mut found = Vec::new();
    for object in kcm.keys().chain(shoal.keys()).collect::<BTreeSet<_>>() {
        let mut differ = |field: &str, kcm: Option<&str>, shoal: Option<&str>| {
            if kcm != shoal {
                let [kcm, shoal] = [kcm, shoal].map(|value| value.unwrap_or(ABSENT).to_owned());
                found.push(Difference { object: object.clone(), field: field.into(), kcm, shoal });
            }
        };
        let none = BTreeMap::new();
        let (left, right) = (kcm.get(object), shoal.get(object));
        // A deleted object is known only by its Events, and each of those is compared separately.
        if left.is_some() != right.is_some() && !object.ends_with(" (gone)") {
            differ("(object)", left.and(Some("present")), right.and(Some("present")));
            continue;
        }
        let (left, right) = (left.unwrap_or(&none), right.unwrap_or(&none));
        for field in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
            differ(field, left.get(field).map(String::as_str), right.get(field).map(String::as_str));
        }
    }
    found
}

pub fn report(found: &[Difference]) -> String {
    const SHOWN: usize = 40;
    let mut text = format!("differences that allowed-differences.md does not list: {}", found.len());
    let mut heading = "";
    for Difference { object, field, kcm, shoal } in found.iter().take(SHOWN) {
        if heading != object {
            heading = object;
            let _ = write!(text, "\n  {object}");
        }
        let _ = write!(text, "\n    {field}\n      KCM:   {kcm}\n      shoal: {shoal}");
    }
    if found.len() > SHOWN {
        let _ = write!(text, "\n  and {} more", found.len() - SHOWN);
    }
    text
}
