//! The rules by which an object chooses nodes.

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use shoal_actors::{Meta, SharedList, Text};

const NAME_FIELD: &str = "metadata.name";

/// A pod's `affinity`, as far as it binds the pod to certain nodes or looks into other namespaces.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: NodeAffinity,
    #[serde(deserialize_with = "names_namespaces")]
    pod_affinity: bool,
    #[serde(deserialize_with = "names_namespaces")]
    pod_anti_affinity: bool,
}

fn names_namespaces<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Rules {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        required: Vec<Rule>,
        #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
        preferred: Vec<Weighted>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Weighted {
        pod_affinity_term: Rule,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Rule {
        namespaces: Vec<IgnoredAny>,
        namespace_selector: Option<IgnoredAny>,
    }
    let Rules { required, preferred } = Option::deserialize(deserializer)?.unwrap_or_default();
    let mut rules = required.iter().chain(preferred.iter().map(|it| &it.pod_affinity_term));
    Ok(rules.any(|rule| !rule.namespaces.is_empty() || rule.namespace_selector.is_some()))
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: NodeSelector,
}

/// Terms of which a node must match one. The API server refuses an empty list, so an empty one means that there is no
/// rule.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: SharedList<Term>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: SharedList<Requirement>,
    match_fields: SharedList<Requirement>,
}

#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct Requirement {
    key: Text,
    operator: Text,
    values: SharedList<Text>,
}

impl Affinity {
    /// Whether a pod may be put on `node`.
    pub fn admits(&self, node: &Meta) -> bool {
        self.terms().is_empty() || self.terms().iter().any(|term| term.admits(node))
    }

    /// Whether [`Affinity::admits`] knows all its operators and fields. If not, it may refuse a node wrongly.
    pub fn is_understood(&self) -> bool {
        self.terms().iter().all(|term| {
            let mut requirements = term.match_expressions.iter().chain(term.match_fields.iter());
            requirements.all(|it| it.holds(None).is_some())
                && term.match_fields.iter().all(|it| it.key == NAME_FIELD)
        })
    }

    /// The node that it asks for by name, as the pod of a DaemonSet does.
    pub fn pinned_node(&self) -> Option<&Text> {
        let mut fields = self.terms().iter().flat_map(|term| term.match_fields.iter());
        match &*fields.find(|it| it.key == NAME_FIELD && it.operator == "In")?.values {
            [node] => Some(node),
            _ => None,
        }
    }

    /// Whether its pod affinity or anti-affinity names or selects namespaces.
    pub fn crosses_namespaces(&self) -> bool {
        self.pod_affinity || self.pod_anti_affinity
    }

    fn terms(&self) -> &[Term] {
        &self.node_affinity.required.node_selector_terms
    }
}

impl Term {
    /// An empty term admits no node.
    fn admits(&self, node: &Meta) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|it| it.holds(node.labels.get(&it.key)) == Some(true))
            && self
                .match_fields
                .iter()
                .all(|it| it.holds((it.key == NAME_FIELD).then_some(&node.name)) == Some(true))
    }
}

impl Requirement {
    /// `None` if its operator is newer than this code.
    fn holds(&self, value: Option<&str>) -> Option<bool> {
        let listed = || self.values.iter().any(|it| value == Some(it));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        Some(match self.operator.as_str() {
            "In" => listed(),
            "NotIn" => !listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|it| it.is_gt()),
            "Lt" => order().is_some_and(|it| it.is_lt()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;
    use crate::views::node::Node;

    #[test]
    fn a_node_must_meet_all_of_one_term() {
        let node = object::<Node>(json!({"metadata": {"name": "a", "labels": {"zone": "x", "cores": "16"}}}));
        let rule = |key, operator, value| json!([{"key": key, "operator": operator, "values": [value]}]);
        let label = |key, operator, value| json!({"matchExpressions": rule(key, operator, value)});
        let cases = [
            (json!(null), true),
            (json!([{}]), false),
            (json!([label("zone", "In", "y"), label("zone", "In", "x")]), true),
            (json!([label("zone", "NotIn", "x")]), false),
            (json!([label("rack", "NotIn", "x")]), true),
            (json!([label("rack", "Exists", "")]), false),
            (json!([label("rack", "DoesNotExist", "")]), true),
            (json!([label("cores", "Gt", "9")]), true),
            (json!([label("cores", "Lt", "16")]), false),
            (json!([label("cores", "Gt", "many"), label("zone", "Lt", "1")]), false),
            (json!([{"matchFields": rule(NAME_FIELD, "In", "a")}]), true),
            (
                json!([{"matchFields": rule(NAME_FIELD, "In", "b"), "matchExpressions": rule("zone", "In", "x")}]),
                false,
            ),
        ];
        for (terms, expected) in cases {
            let required =
                json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            let affinity = Affinity::deserialize(json!({"nodeAffinity": required})).unwrap();
            assert_eq!(affinity.admits(&node.meta), expected, "{terms}");
        }
    }
}
