//! Takes out of the API server's refusals the whole patches and specs that they quote, since those may hold secrets.

const MARK: &str = "Invalid value: ";

/// A single value stays, as it is the cause.
pub fn without_quoted_objects(message: &str) -> String {
    // The refusal of an edit of a pod goes on with a diff.
    let first_line = message.lines().next().filter(|line| line.contains("pod updates may not change"));
    let (mut rest, mut kept) = (first_line.unwrap_or(message), String::new());
    while let Some((before, value)) = rest.split_once(MARK) {
        kept += before;
        let is_compound = value.split([' ', '"']).next().is_some_and(|it| it.contains('{'));
        if is_compound || before.ends_with("patch: ") {
            rest = after_value(value).trim_start_matches([':', ' ']);
        } else {
            kept += MARK;
            rest = value;
        }
    }
    kept + rest
}

/// What follows the quoted string or the brackets with which `text` starts.
fn after_value(text: &str) -> &str {
    let (mut chars, mut depth, mut is_quoted) = (text.chars(), 0, false);
    while let Some(next) = chars.next() {
        match next {
            '\\' => _ = chars.next(),
            '"' => is_quoted = !is_quoted,
            '{' | '[' if !is_quoted => depth += 1,
            '}' | ']' if !is_quoted => depth -= 1,
            _ => {}
        }
        if depth == 0 && !is_quoted && chars.as_str().starts_with(": ") {
            break;
        }
    }
    chars.as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_goes_and_its_cause_stays() {
        let single = r#"spec.replicas: Invalid value: -1: must be positive, a: Invalid value: "{x}": bad"#;
        for (message, expected) in [
            (r#"patch: Invalid value: "map[a:\"x: y\"]": unknown field "b""#, r#"patch: unknown field "b""#),
            (r#"t: Invalid value: {"env":[{"value":"}: x"}]}: field is immutable"#, "t: field is immutable"),
            (
                r#"t: Invalid value: []core.Env{core.Var{Value:"x"}}: field is immutable"#,
                "t: field is immutable",
            ),
            ("pod updates may not change it\n@@ -1 +1 @@\n+x", "pod updates may not change it"),
            (single, single),
        ] {
            assert_eq!(without_quoted_objects(message), expected);
        }
    }
}
