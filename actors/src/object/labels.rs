//! Label sets and the selectors over them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::text::SharedList;

/// An interned, sorted map of strings: labels, annotations, or a Service's selector.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Labels(SharedList<(Box<str>, Box<str>)>);

impl Labels {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        let at = self.0.binary_search_by(|(candidate, _)| (**candidate).cmp(key)).ok()?;
        Some(&self.0[at].1)
    }

    /// Every pair, in the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    /// Whether there is no pair.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn from_map(map: BTreeMap<Box<str>, Box<str>>) -> Self {
        Self(Vec::from_iter(map).into())
    }
}

/// Of two pairs with one key, the later wins.
impl<K: Into<Box<str>>, V: Into<Box<str>>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self::from_map(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_map(Option::deserialize(deserializer)?.unwrap_or_default()))
    }
}

/// A label selector. An empty one matches everything; one with an unknown operator matches nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: Labels,
    match_expressions: SharedList<Requirement>,
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
struct Requirement {
    key: Box<str>,
    operator: Operator,
    #[serde(default)]
    values: SharedList<Box<str>>,
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    #[serde(other)]
    Unknown,
}

impl Selector {
    /// Reads a selector such as `app=web,tier in (a,b),!canary`.
    #[doc(hidden)]
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut in_list = false;
        let terms = text.split(|c| {
            in_list = c == '(' || (in_list && c != ')');
            c == ',' && !in_list
        });
        let unreadable = |term: &str| format!("cannot read the requirement {term:?}");
        let terms: Result<Vec<_>, _> =
            terms.map(|it| requirement(it.trim()).ok_or_else(|| unreadable(it))).collect();
        Self::deserialize(json!({"matchExpressions": terms?})).map_err(|error| error.to_string())
    }

    /// Whether `labels` meet every requirement.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|requirement| requirement.holds(labels))
    }

    /// Whether it has no requirement, and so matches everything.
    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    /// Whether it has no operator that is newer than this code.
    #[doc(hidden)]
    pub fn is_understood(&self) -> bool {
        self.match_expressions.iter().all(|requirement| requirement.operator != Operator::Unknown)
    }

    /// Pairs that every matching object carries.
    #[doc(hidden)]
    pub fn required(&self) -> impl Iterator<Item = (&str, &str)> {
        let single = self.match_expressions.iter().filter_map(|requirement| {
            match (&requirement.operator, &*requirement.values) {
                (Operator::In, [value]) => Some((&*requirement.key, &**value)),
                _ => None,
            }
        });
        self.match_labels.iter().chain(single)
    }
}

fn requirement(term: &str) -> Option<Value> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    let (negated, term) = term.strip_prefix('!').map_or((false, term), |it| (true, it.trim_start()));
    let (key, rest) = term.split_at(term.find(|c| !is_word(c)).unwrap_or(term.len()));
    let rest = rest.trim_start();
    let one = |sign: &str| rest.strip_prefix(sign).map(|value| vec![value.trim()]);
    let list = |word: &str| {
        let values = rest.strip_prefix(word)?.trim_start().strip_prefix('(')?.strip_suffix(')')?;
        Some(Vec::from_iter(values.split(',').map(str::trim)))
    };
    let (operator, values) = match (negated, rest) {
        (true, "") => ("DoesNotExist", Vec::new()),
        (true, _) => return None,
        (false, "") => ("Exists", Vec::new()),
        _ => match one("!=").or_else(|| list("notin")) {
            Some(values) => ("NotIn", values),
            None => ("In", one("==").or_else(|| one("=")).or_else(|| list("in"))?),
        },
    };
    let is_valid = !key.is_empty() && values.iter().all(|value| value.chars().all(is_word));
    is_valid.then(|| json!({"key": key, "operator": operator, "values": values}))
}

impl Requirement {
    fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let listed = || value.is_some_and(|value| self.values.iter().any(|it| **it == *value));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Unknown => false,
        }
    }
}

/// The selector that asks for all of these labels.
impl From<Labels> for Selector {
    fn from(match_labels: Labels) -> Self {
        Self { match_labels, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_are_read_from_text() {
        let labels = Labels::from_iter([("app", "web"), ("x.io/tier", "")]);
        let cases = [
            ("app=web", true),
            ("app == web , x.io/tier=", true),
            ("app!=web", false),
            ("app in (db, web),x.io/tier,!canary", true),
            ("app notin (db,web)", false),
            ("canary", false),
        ];
        for (text, expected) in cases {
            assert_eq!(Selector::parse(text).unwrap().matches(&labels), expected, "{text}");
        }
        for text in ["", "a=b,", "=b", "!a=b", "a in (b", "a in b", "a=b=c", "map[a:b]", "é=1"] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn selectors_match_as_the_api_defines() {
        let labels = Labels::from_iter([("tier", "web"), ("app", "shop")]);
        let rule = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        let cases = [
            (json!({}), true),
            (json!({"matchLabels": null, "matchExpressions": null}), true),
            (json!({"matchLabels": {"app": "shop", "tier": "web"}}), true),
            (json!({"matchLabels": {"app": "shop", "tier": "db"}}), false),
            (json!({"matchLabels": {"zone": ""}}), false),
            (rule("tier", "In", &["db", "web"]), true),
            (rule("zone", "In", &["a"]), false),
            (rule("tier", "NotIn", &["web"]), false),
            (rule("zone", "NotIn", &["a"]), true),
            (rule("app", "Exists", &[]), true),
            (rule("app", "DoesNotExist", &[]), false),
            (rule("app", "Resembles", &["shop"]), false),
        ];
        for (selector, expected) in cases {
            assert_eq!(Selector::deserialize(&selector).unwrap().matches(&labels), expected, "{selector}");
        }
    }
}
