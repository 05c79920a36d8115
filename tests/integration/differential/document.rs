//! Reads `allowed-differences.md`, which lists the only differences from KCM that the test accepts.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shoal_sandbox::Release;

use super::compare::Difference;
use super::matches;
use super::normalise::text;

const FILE: &str = "tests/integration/differential/allowed-differences.md";

// The header of a table says what its rows mean.
const DIFFERENCES: [&str; 5] = ["Object", "Field", "KCM", "shoal", "Why"];
/// These pass only against KCM 1.31.
const OLDER: [&str; 5] = ["Object", "Field", "KCM 1.31", "shoal", "Why"];
const NEWER_SCENARIOS: [&str; 2] = ["Scenario", "Needs"];
const RACES: [&str; 4] = ["Object", "Event", "Message", "Race"];

#[derive(Default)]
pub struct Document {
    differences: Vec<[String; 5]>,
    races: Vec<[String; 4]>,
    /// Scenarios that this release cannot run, each with the API path that it lacks.
    pub skipped_scenarios: Vec<[String; 2]>,
}

impl Document {
    pub fn read() -> Result<Self> {
        // Read at run time, so that a new row needs no new build.
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(FILE);
        let markdown = std::fs::read_to_string(path).with_context(|| format!("cannot read {FILE}"))?;
        let mut document = Self::parse(&markdown)?;
        let (older, skipped_scenarios) = (rows(&markdown, OLDER)?, rows(&markdown, NEWER_SCENARIOS)?);
        if Release::chosen()? == Release::V1_31 {
            document.differences.extend(older);
            document.skipped_scenarios = skipped_scenarios;
        }
        Ok(document)
    }

    pub fn parse(markdown: &str) -> Result<Self> {
        Ok(Self {
            differences: rows(markdown, DIFFERENCES)?,
            races: rows(markdown, RACES)?,
            skipped_scenarios: Vec::new(),
        })
    }

    pub fn allows(&self, difference: &Difference) -> bool {
        self.differences.iter().any(|[object, field, kcm, shoal, _]| {
            let kind = difference.object.split(' ').next().unwrap_or_default();
            (matches(object, kind) || matches(object, &difference.object))
                && matches(field, &difference.field)
                && matches(kcm, &difference.kcm)
                && matches(shoal, &difference.shoal)
        })
    }

    /// Whether an Event only reports a lost race, so that it may appear in one run and not in the next.
    pub fn is_race(&self, event: &Value) -> bool {
        self.races.iter().any(|[kind, reason, message, _]| {
            matches(kind, text(&event["involvedObject"]["kind"]))
                && matches(reason, text(&event["reason"]))
                && matches(message, text(&event["message"]))
        })
    }
}

/// The rows of all tables with that header.
fn rows<const N: usize>(markdown: &str, header: [&str; N]) -> Result<Vec<[String; N]>> {
    let (mut rows, mut inside) = (Vec::new(), false);
    for line in markdown.lines().map(str::trim) {
        let cells = line.trim_matches('|').split('|').map(|cell| cell.trim().trim_matches('`').to_owned());
        let cells: Vec<_> = cells.collect();
        if !line.starts_with('|') || cells == header {
            inside = cells == header;
        } else if inside && !cells[0].starts_with("---") {
            let whole = cells.len() == N && cells.iter().all(|cell| !cell.is_empty());
            ensure!(whole, "{FILE}: this row must fill in {header:?}: {line}");
            rows.extend(<[String; N]>::try_from(cells));
        }
    }
    Ok(rows)
}

#[test]
fn a_row_excuses_only_what_it_names() -> Result<()> {
    let header = "| Object | Field | KCM | shoal | Why |\n| --- | --- | --- | --- | --- |\n";
    let document = Document::parse(&format!(
        "{header}| Job | `status.*` | `1` | absent | A reason. |\n| `Pod a/*` | `spec` | `*` | `*` | Another. |\n\n\
         | Some | other | table | of | five |\n| * | * | * | * | * |"
    ))?;
    let cases = [
        (["Job a/b", "status.ready", "1", "absent"], true),
        (["Job a/b", "status.ready", "absent", "1"], false),
        (["Job a/b", "spec.ready", "1", "absent"], false),
        (["CronJob a/b", "status.ready", "1", "absent"], false),
        (["Pod a/b", "spec", "1", "2"], true),
        (["Pod c/b", "spec", "1", "2"], false),
    ];
    for (cells, expected) in cases {
        let [object, field, kcm, shoal] = cells.map(String::from);
        assert_eq!(document.allows(&Difference { object, field, kcm, shoal }), expected, "{cells:?}");
    }
    assert!(Document::parse(&format!("{header}| Job | spec | 1 | 2 | |")).is_err(), "a row needs a reason");
    Document::read().map(drop)
}
