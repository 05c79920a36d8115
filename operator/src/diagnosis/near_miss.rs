//! Finds what someone who mistyped a name most likely meant.

/// The candidate that is fewest edits away from `typed`, if that is few enough for a slip. Two swapped letters are one edit.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let (most, lower) = ((typed.len() / 5).clamp(1, 2), typed.to_lowercase());
    let alike = candidates.into_iter().filter(|it| *it != typed && it.len().abs_diff(typed.len()) <= most);
    let scored = alike.map(|it| (strsim::osa_distance(&lower, &it.to_lowercase()), it));
    // Any two single letters are one edit apart.
    scored.filter(|(edits, _)| *edits <= most && *edits < typed.len()).min().map(|(_, it)| it)
}

/// Words to append to a sentence; none without a suggestion.
pub fn hint(suggestion: Option<impl std::fmt::Display>) -> String {
    suggestion.map(|it| format!(" (did you mean {it}?)")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slip_gets_a_suggestion() {
        let names = ["web", "fast", "http", "x", "checkout-service"];
        for (typed, expected) in [
            ("wbe", Some("web")),
            ("fsat", Some("fast")),
            ("HTTP", Some("http")),
            ("chekout-servce", Some("checkout-service")),
            ("web", None),
            ("db", None),
            ("y", None),
            ("", None),
        ] {
            assert_eq!(nearest(typed, names), expected, "{typed}");
        }
    }
}
