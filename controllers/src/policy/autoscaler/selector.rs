//! Label selectors as text, which is how metrics APIs take them and conditions show them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

/// Formats a selector for a query.
pub fn to_query(selector: Option<&LabelSelector>) -> Result<String, String> {
    let Some(selector) = selector else { return Ok(String::new()) };
    let pairs = selector.match_labels.iter().flatten().map(|(key, value)| Ok(format!("{key}={value}")));
    let expressions = selector.match_expressions.iter().flatten().map(|requirement| {
        let (key, values) = (&requirement.key, requirement.values.as_deref().unwrap_or_default().join(","));
        match requirement.operator.as_str() {
            "In" => Ok(format!("{key} in ({values})")),
            "NotIn" => Ok(format!("{key} notin ({values})")),
            "Exists" => Ok(key.clone()),
            "DoesNotExist" => Ok(format!("!{key}")),
            other => Err(format!("{other:?} is not a valid label selector operator")),
        }
    });
    Ok(pairs.chain(expressions).collect::<Result<Vec<_>, _>>()?.join(","))
}

/// Formats a selector as KCM's conditions do, so that they stay the same when one takes over from the other.
pub fn describe(selector: Option<&LabelSelector>) -> String {
    let Some(selector) = selector else { return "nil".into() };
    let pairs = selector.match_labels.iter().flatten().map(|(key, value)| format!("{key}: {value},"));
    let expressions = selector.match_expressions.iter().flatten().map(|requirement| {
        let values = requirement.values.as_deref().unwrap_or_default().join(" ");
        format!(
            "LabelSelectorRequirement{{Key:{},Operator:{},Values:[{values}],}},",
            requirement.key, requirement.operator
        )
    });
    format!(
        "&LabelSelector{{MatchLabels:map[string]string{{{}}},MatchExpressions:[]LabelSelectorRequirement{{{}}},}}",
        String::from_iter(pairs),
        String::from_iter(expressions),
    )
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;
    use shoal_actors::{Labels, Selector};

    use super::*;

    #[test]
    fn selectors_are_formatted_for_queries() {
        let with = |operator| {
            let rule = json!({"key": "b", "operator": operator, "values": ["1", "2"]});
            LabelSelector::deserialize(json!({"matchLabels": {"a": "1"}, "matchExpressions": [rule]}))
                .unwrap()
        };
        assert_eq!(to_query(Some(&with("NotIn"))).unwrap(), "a=1,b notin (1,2)");
        assert!(to_query(Some(&with("Near"))).is_err());
    }

    #[test]
    fn a_formatted_selector_reads_back_and_matches_the_same_labels() {
        use rand::rngs::StdRng;
        use rand::{RngExt, SeedableRng};

        let mut rng = StdRng::seed_from_u64(1);
        let mut word = |words: &[&'static str]| words[rng.random_range(0..words.len())];
        let (keys, values) = (["a", "in", "notin", "x.io/b"], ["", "1", "in", "a-b"]);
        for _ in 0..1000 {
            let rules = [(); 2].map(|()| {
                let operator = word(&["In", "NotIn", "Exists", "DoesNotExist"]);
                let listed = operator.ends_with("In").then(|| [word(&values), word(&values)]);
                json!({"key": word(&keys), "operator": operator, "values": listed})
            });
            let json = json!({"matchLabels": {word(&keys): word(&values)}, "matchExpressions": rules});
            let text = to_query(Some(&LabelSelector::deserialize(&json).unwrap())).unwrap();
            let (read, meant) = (Selector::parse(&text).unwrap(), Selector::deserialize(&json).unwrap());
            for _ in 0..20 {
                let labels = Labels::from_iter([(); 3].map(|()| (word(&keys), word(&values))));
                assert_eq!(read.matches(&labels), meant.matches(&labels), "{text} on {labels:?}");
            }
        }
    }

    #[test]
    fn damaged_text_never_selects_everything() {
        let read: Vec<_> = crate::testing::mutations("a in (b,c),!d", 3000)
            .filter_map(|it| Selector::parse(&it).ok())
            .collect();
        assert!(read.len() > 100 && read.iter().all(|selector| !selector.is_empty()));
    }
}
