//! Label selectors as text, which is how scales give them and metrics APIs take them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_actors::Selector;

/// Reads a selector such as `app=web,tier in (a,b),!canary`.
pub fn parse(text: &str) -> Result<Selector, String> {
    let mut in_list = false;
    let terms = text.split(|c| {
        in_list = c == '(' || (in_list && c != ')');
        c == ',' && !in_list
    });
    let unreadable = |term: &str| format!("cannot read the requirement {term:?}");
    let terms: Result<Vec<_>, _> =
        terms.map(|it| requirement(it.trim()).ok_or_else(|| unreadable(it))).collect();
    Selector::deserialize(json!({"matchExpressions": terms?})).map_err(|error| error.to_string())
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
    use shoal_actors::Labels;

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
            assert_eq!(parse(text).unwrap().matches(&labels), expected, "{text}");
        }
        for text in ["", "a=b,", "=b", "!a=b", "a in (b", "a in b", "a=b=c", "map[a:b]", "é=1"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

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
            let (read, meant) = (parse(&text).unwrap(), Selector::deserialize(&json).unwrap());
            for _ in 0..20 {
                let labels = Labels::from_iter([(); 3].map(|()| (word(&keys), word(&values))));
                assert_eq!(read.matches(&labels), meant.matches(&labels), "{text} on {labels:?}");
            }
        }
    }

    #[test]
    fn damaged_text_never_selects_everything() {
        let read: Vec<_> =
            crate::testing::mutations("a in (b,c),!d", 3000).filter_map(|it| parse(&it).ok()).collect();
        assert!(read.len() > 100 && read.iter().all(|selector| !selector.is_empty()));
    }
}
