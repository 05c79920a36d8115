//! Spells enums and times as words.

use prost_types::{Duration, Timestamp};
use serde::{Serialize, Serializer};

use crate::v1::{Health, KeyState};

impl KeyState {
    /// The state in one lower-case word.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("KEY_STATE_").to_ascii_lowercase()
    }
}

impl Health {
    /// The health in one lower-case word.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("HEALTH_").to_ascii_lowercase()
    }
}

pub fn state<S: Serializer>(state: &i32, to: S) -> Result<S::Ok, S::Error> {
    KeyState::try_from(*state).unwrap_or_default().word().serialize(to)
}

pub fn states<S: Serializer>(states: &[i32], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(states.iter().map(|state| KeyState::try_from(*state).unwrap_or_default().word()))
}

pub fn health<S: Serializer>(health: &i32, to: S) -> Result<S::Ok, S::Error> {
    Health::try_from(*health).unwrap_or_default().word().serialize(to)
}

pub fn time<S: Serializer>(time: &Option<Timestamp>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.to_string()).serialize(to)
}

pub fn duration<S: Serializer>(duration: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    duration.map(|duration| duration.to_string()).serialize(to)
}
