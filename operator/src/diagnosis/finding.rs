//! What the rules find out about one object.

use std::cmp::Reverse;

use shoal_actors::Key;
use shoal_proto::v1::Health;

/// Whoever writes an object decides how long its messages are, and how many there are.
const MAX_LINE_CHARS: usize = 1200;
const MAX_LINES: usize = 12;
/// How many objects a sentence names.
const MAX_NAMES: usize = 5;

/// An object's health, with the facts and causes behind it.
#[derive(Debug)]
pub struct Diagnosis {
    pub health: Health,
    /// What matters most about it. It completes "It", as in "has no backend".
    pub state: Option<String>,
    /// Whole sentences.
    pub sees: Vec<String>,
    pub(super) waits: Vec<Wait>,
    /// What it depends on and does not own.
    pub related: Vec<Key>,
    /// It has ended, and is trouble only if its controller still waits for it.
    pub is_left_over: bool,
    /// Its own status says why its controller's writes are refused.
    pub(super) shows_refusal: bool,
}

/// Something that must happen before an object is healthy.
#[derive(Debug, Default)]
pub struct Wait {
    pub health: Health,
    /// Completes "It waits for". It names no age, so that it is the same for all pods of a workload.
    pub what: String,
    /// The objects whose trouble, if they have any, is the cause.
    pub on: Vec<Key>,
    /// The cause, if it is one that other workloads can share.
    pub shared: Option<SharedCause>,
    /// How the reasons of the Warning Events that can be about this wait start.
    pub warnings: &'static [&'static str],
}

/// A cause, worded without the object that it holds up.
#[derive(Debug)]
pub struct SharedCause {
    /// The same for all that it holds up, though `text` may quote errors that differ.
    pub id: String,
    pub text: String,
}

impl Default for Diagnosis {
    fn default() -> Self {
        let (sees, waits, related) = Default::default();
        Self {
            health: Health::Healthy,
            state: None,
            sees,
            waits,
            related,
            is_left_over: false,
            shows_refusal: false,
        }
    }
}

impl Diagnosis {
    pub fn only(health: Health, sentence: impl Into<String>) -> Self {
        Self { health, sees: vec![truncate_line(sentence.into())], ..Self::default() }
    }

    pub fn note(&mut self, sentence: impl Into<String>) {
        if self.sees.len() < MAX_LINES {
            self.sees.push(truncate_line(sentence.into()));
        }
    }

    /// Notes why it cannot be called healthy.
    pub fn unknown(&mut self, sentence: impl Into<String>) {
        self.health = self.health.max(Health::Unknown);
        self.sees.insert(0, truncate_line(sentence.into()));
        self.sees.truncate(MAX_LINES);
    }

    pub fn set_state(&mut self, state: impl Into<String>) {
        let state = truncate_line(state.into());
        self.note(format!("It {state}."));
        self.state = Some(state);
    }

    pub fn wait(&mut self, health: Health, what: impl Into<String>) -> &mut Wait {
        self.health = self.health.max(health);
        self.waits.push_mut(Wait { health, what: truncate_line(what.into()), ..Wait::default() })
    }

    pub fn relate(&mut self, key: Key) {
        if !self.related.contains(&key) && self.related.len() < MAX_LINES {
            self.related.push(key);
        }
    }

    /// Whether something that it waits for depends on `key`.
    pub fn waits_on(&self, key: &Key) -> bool {
        self.waits.iter().any(|wait| wait.on.contains(key))
    }

    /// Whether a Warning Event could add to what it waits for.
    pub fn can_have_warnings(&self) -> bool {
        self.waits.iter().any(|wait| !wait.warnings.is_empty())
    }

    /// The gravest first.
    pub fn waits_for(&self) -> Vec<String> {
        let mut waits = Vec::from_iter(&self.waits);
        waits.sort_by_key(|wait| Reverse(wait.health));
        waits.dedup_by_key(|wait| &wait.what);
        waits.into_iter().take(MAX_LINES).map(|wait| wait.what.clone()).collect()
    }
}

impl Wait {
    pub fn on(&mut self, objects: impl IntoIterator<Item = Key>) -> &mut Self {
        self.on.extend(objects);
        self
    }

    pub fn shared(&mut self, text: String) -> &mut Self {
        self.shared_as(text.clone(), text)
    }

    pub fn shared_as(&mut self, id: String, text: String) -> &mut Self {
        self.shared = Some(SharedCause { id: truncate_line(id), text: truncate_line(text) });
        self
    }

    pub fn detailed_by(&mut self, warnings: &'static [&'static str]) -> &mut Self {
        self.warnings = warnings;
        self
    }
}

pub fn truncate_line(mut text: String) -> String {
    if let Some((at, _)) = text.char_indices().nth(MAX_LINE_CHARS) {
        text.replace_range(at.., "…");
    }
    text
}

/// As in `1 pod` and `2 pods`.
pub fn count(number: impl TryInto<i64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(i64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl ToString]) -> String {
    let shown = Vec::from_iter(names.iter().take(MAX_NAMES).map(ToString::to_string)).join(", ");
    match names.len().saturating_sub(MAX_NAMES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
