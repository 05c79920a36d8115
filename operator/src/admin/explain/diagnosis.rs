//! What `explain` finds out about one object.

use std::cmp::Reverse;
use std::ops::Deref;

use jiff::Timestamp;
use shoal_proto::v1::{Health, Key};

use super::fields::LiveObject;
use super::human_duration;

/// Whoever writes an object decides how long its messages are, and how many there are.
const MAX_LINE_CHARS: usize = 1200;
const MAX_LINES: usize = 12;

/// An object's health, with the facts and causes behind it.
#[derive(Debug)]
pub struct Diagnosis {
    pub health: Health,
    /// Whole sentences.
    pub sees: Vec<String>,
    /// Each completes "It waits for".
    waits: Vec<(Health, String)>,
    /// What it depends on and does not own.
    pub related: Vec<Key>,
}

impl Default for Diagnosis {
    fn default() -> Self {
        Self { health: Health::Healthy, sees: Vec::new(), waits: Vec::new(), related: Vec::new() }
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

    pub fn wait(&mut self, health: Health, what: impl Into<String>) {
        self.health = self.health.max(health);
        let wait = (health, truncate_line(what.into()));
        if !self.waits.contains(&wait) {
            self.waits.push(wait);
        }
    }

    pub fn relate(&mut self, key: Key) {
        if !self.related.contains(&key) && self.related.len() < MAX_LINES {
            self.related.push(key);
        }
    }

    /// The gravest first.
    pub fn waits_for(&self) -> Vec<String> {
        let mut waits = self.waits.clone();
        waits.sort_by_key(|(health, _)| Reverse(*health));
        waits.into_iter().take(MAX_LINES).map(|(_, what)| what).collect()
    }
}

pub fn truncate_line(mut text: String) -> String {
    if let Some((at, _)) = text.char_indices().nth(MAX_LINE_CHARS) {
        text.replace_range(at.., "…");
    }
    text
}

/// As in `1 pod` and `2 pods`.
pub fn count(number: impl Into<i64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A live object, with its key and the time of the examination.
pub struct ExaminedObject<'a> {
    pub live: &'a LiveObject,
    pub key: &'a Key,
    pub now: Timestamp,
}

impl Deref for ExaminedObject<'_> {
    type Target = LiveObject;

    fn deref(&self) -> &LiveObject {
        self.live
    }
}

impl ExaminedObject<'_> {
    pub fn ago(&self, time: Option<Timestamp>) -> Option<String> {
        Some(format!("{} ago", human_duration(self.now.duration_since(time?))))
    }

    /// The key of another object in its namespace.
    pub fn sibling(&self, group: &str, kind: &str, name: &str) -> Key {
        Key::new(group, kind, &self.key.namespace, name)
    }
}
