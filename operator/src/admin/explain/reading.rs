//! What is found out about one object, and the object that it is found in.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde_json::Value;
use shoal_proto::v1::{Health, Key};

use super::span;

/// An object's owner decides how long its messages are, and how many.
const LONGEST_LINE: usize = 1200;
const MOST_LINES: usize = 12;

#[derive(Debug)]
pub struct Reading {
    pub health: Health,
    /// Whole sentences.
    pub sees: Vec<String>,
    /// Each completes "It waits for".
    waits: Vec<(Health, String)>,
    /// What it depends on and does not own.
    pub related: Vec<Key>,
}

impl Default for Reading {
    fn default() -> Self {
        Self { health: Health::Healthy, sees: Vec::new(), waits: Vec::new(), related: Vec::new() }
    }
}

impl Reading {
    pub fn only(health: Health, sentence: impl Into<String>) -> Self {
        Self { health, sees: vec![cut(sentence.into())], ..Self::default() }
    }

    pub fn see(&mut self, sentence: impl Into<String>) {
        if self.sees.len() < MOST_LINES {
            self.sees.push(cut(sentence.into()));
        }
    }

    pub fn wait(&mut self, health: Health, what: impl Into<String>) {
        self.health = self.health.max(health);
        let wait = (health, cut(what.into()));
        if !self.waits.contains(&wait) {
            self.waits.push(wait);
        }
    }

    pub fn relate(&mut self, key: Key) {
        if !self.related.contains(&key) && self.related.len() < MOST_LINES {
            self.related.push(key);
        }
    }

    /// The gravest first.
    pub fn waits_for(&self) -> Vec<String> {
        let mut waits = self.waits.clone();
        waits.sort_by_key(|(health, _)| Reverse(*health));
        waits.into_iter().take(MOST_LINES).map(|(_, what)| what).collect()
    }
}

pub fn cut(mut text: String) -> String {
    if let Some((at, _)) = text.char_indices().nth(LONGEST_LINE) {
        text.replace_range(at.., "…");
    }
    text
}

/// As in `1 pod` and `2 pods`.
pub fn count(number: i64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A condition or a container's state, by its reason and its message.
pub fn why(state: &Value) -> String {
    match (text(&state["reason"]), text(&state["message"]).trim().trim_end_matches('.')) {
        ("", "") => "no reason is given".into(),
        (only, "") | ("", only) => only.into(),
        (reason, message) => format!("{reason}: {message}"),
    }
}

/// Any field may be missing, or of the wrong type. They are named by JSON pointers.
pub struct Object<'a> {
    pub json: &'a Value,
    pub key: &'a Key,
    pub now: Timestamp,
}

impl Object<'_> {
    pub fn at(&self, pointer: &str) -> &Value {
        self.json.pointer(pointer).unwrap_or(&Value::Null)
    }

    pub fn text(&self, pointer: &str) -> &str {
        text(self.at(pointer))
    }

    pub fn number(&self, pointer: &str) -> i64 {
        self.at(pointer).as_i64().unwrap_or(0).clamp(0, u32::MAX.into())
    }

    pub fn list(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    pub fn condition(&self, kind: &str, status: &str) -> Option<&Value> {
        self.list("/status/conditions").iter().find(|it| it["type"] == kind && it["status"] == status)
    }

    pub fn time(&self, pointer: &str) -> Option<Timestamp> {
        self.text(pointer).parse().ok()
    }

    pub fn ago(&self, pointer: &str) -> Option<String> {
        Some(format!("{} ago", span(self.now.duration_since(self.time(pointer)?))))
    }

    pub fn is_terminating(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// The key of another object in its namespace.
    pub fn sibling(&self, group: &str, kind: &str, name: &str) -> Key {
        Key::new(group, kind, &self.key.namespace, name)
    }
}
