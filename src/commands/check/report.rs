//! What `shoal check` prints.

use std::fmt;

use serde::Serialize;
use serde_json::Value;
use shoal_actors::inspect::{DryRunReport, KeyDryRun, PlannedWrite};
use shoal_operator::internal::plain;
use shoal_shard::KubernetesSupport;

use super::harm::harm;

/// In the text, longer values are cut short. The JSON has them whole.
const MAX_VALUE_LEN: usize = 100;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Why a takeover should wait.
    pub objections: Vec<String>,
    kubernetes: Option<KubernetesSupport>,
    missing_permissions: Vec<String>,
    pub unserved: Vec<String>,
    unchecked: Vec<Unchecked>,
    keys: usize,
    writes: Vec<Write>,
}

/// A controller, or one of its keys, whose dry run did not finish.
#[derive(Serialize)]
struct Unchecked {
    controller: &'static str,
    key: Option<String>,
    reason: String,
}

#[derive(PartialEq, Serialize)]
struct Write {
    controller: &'static str,
    key: String,
    verb: String,
    object: String,
    subresource: String,
    diff: Vec<Change>,
    harm: Option<&'static str>,
}

#[derive(PartialEq, Serialize)]
struct Change {
    path: String,
    old: Value,
    new: Value,
}

impl Report {
    pub fn new(dry_run: DryRunReport, lack_files: &[&'static str]) -> Self {
        let DryRunReport { missing_permissions, skipped, mut unserved, kubernetes, keys, findings } = dry_run;
        let unchecked_pod_controllers = skipped.iter().filter(|it| it.governs_pods).count();
        let to_unchecked = |skipped: shoal_actors::inspect::SkippedController| Unchecked {
            controller: skipped.controller,
            key: None,
            reason: skipped.reason,
        };
        let (mut unchecked, mut writes) = (Vec::from_iter(skipped.into_iter().map(to_unchecked)), Vec::new());
        unserved.retain(|name| !lack_files.contains(&name.as_str()));
        let reason = "the check does not have its files";
        unchecked.extend(lack_files.iter().map(|&controller| Unchecked {
            controller,
            key: None,
            reason: reason.into(),
        }));
        for KeyDryRun { controller, key, pods, writes: planned, error } in findings {
            unchecked.extend(error.map(|reason| Unchecked {
                controller,
                key: Some(key.to_string()),
                reason,
            }));
            for (write, own_pods) in planned {
                let harm = harm(&write, own_pods, pods);
                let PlannedWrite { verb, object, subresource, edits } = write;
                let diff =
                    edits.into_iter().map(|it| Change { path: it.path, old: it.old, new: it.new }).collect();
                let (key, verb, object) = (key.to_string(), verb.to_string(), object.to_string());
                writes.push(Write { controller, key, verb, object, subresource, diff, harm });
            }
        }
        let objections = [
            (
                "writes that would restart or delete pods",
                writes.iter().filter(|it| it.harm.is_some()).count(),
            ),
            ("missing permissions", missing_permissions.len()),
            ("unchecked controllers that can delete pods", unchecked_pod_controllers),
        ];
        let raised = objections.iter().filter(|(_, count)| *count > 0);
        let too_new = kubernetes.iter().filter(|it| !it.is_known).map(|it| {
            format!(
                "Kubernetes {} is newer than {}, the newest that this shoal knows",
                it.version, it.newest_known
            )
        });
        let objections = too_new.chain(raised.map(|(what, count)| format!("{what}: {count}"))).collect();
        Self { objections, kubernetes, missing_permissions, unserved, unchecked, keys, writes }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unchecked = self.unchecked.iter().map(|entry| match &entry.key {
            Some(key) => format!("{}, {key}: {}", entry.controller, entry.reason),
            None => format!("{}: {}", entry.controller, entry.reason),
        });
        section(f, "Missing permissions", self.missing_permissions.clone())?;
        section(f, "Controllers that nobody would run", self.unserved.clone())?;
        section(f, "Not checked", unchecked.collect())?;
        section(f, "Writes", self.writes.chunk_by(|a, b| a == b).flat_map(describe).collect())?;
        let verdict =
            if self.objections.is_empty() { " A takeover would restart or delete no pod." } else { "" };
        write!(f, "Checked {} keys.{verdict}", self.keys)
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: Vec<String>) -> fmt::Result {
    writeln!(f, "{title}:{}", if lines.is_empty() { " none" } else { "" })?;
    lines.iter().try_for_each(|line| writeln!(f, "  {}", plain(line)))
}

fn describe(same: &[Write]) -> Vec<String> {
    let Write { controller, verb, object, subresource, diff, harm, .. } = &same[0];
    let part = if subresource.is_empty() { String::new() } else { format!("the {subresource} of ") };
    let times = if same.len() > 1 { format!(", {} times", same.len()) } else { String::new() };
    let harm = harm.map(|harm| format!("  [{}]", harm.to_uppercase())).unwrap_or_default();
    let mut lines = vec![format!("{controller}: {verb} {part}{object}{times}{harm}")];
    for Change { path, old, new } in diff {
        let sides = [('-', old), ('+', new)].into_iter().filter(|(_, value)| !value.is_null());
        lines.extend(sides.map(|(sign, value)| format!("    {sign} {path}: {}", brief(value))));
        lines.extend((old.is_null() && new.is_null()).then(|| format!("    - {path}")));
    }
    lines
}

fn brief(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(MAX_VALUE_LEN).map_or(text.clone(), |(at, _)| format!("{}...", &text[..at]))
}
