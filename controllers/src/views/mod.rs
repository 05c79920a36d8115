//! The views that controllers of several areas share. A process has one view per resource.
//!
//! A field is here only because some plan reads it, or `shoal status` does.

pub mod address;
pub mod affinity;
pub mod claim;
pub mod config_map;
pub mod daemon_set;
pub mod deployment;
mod diagnostic_json;
pub mod disk;
pub mod inline_volume;
pub mod int_or_percent;
pub(crate) mod lease;
pub mod namespace;
pub mod node;
pub mod pod;
pub mod pod_claims;
pub mod quantity;
pub mod quota;
pub mod replica_set;
pub mod resource_claim;
pub mod resources;
pub mod revision;
mod schemas;
pub mod secret;
pub mod selinux;
pub mod service;
pub mod service_account;
pub mod stateful_set;
pub mod taint;
pub mod template;
#[cfg(test)]
mod tests;
pub mod volume;

use jiff::Timestamp;
use serde::Deserialize;
use shoal_actors::Text;

/// The `status` of a condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, Deserialize)]
pub enum ConditionStatus {
    /// It holds.
    True,
    /// It does not hold.
    False,
    /// Nobody can tell.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A condition that plans read and do not write back.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConditionView {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why.
    pub reason: Option<Text>,
    /// The same in words.
    pub message: Text,
    /// When `status` last changed.
    pub last_transition_time: Option<Timestamp>,
}

/// Reads `body` as a response, with each view that can come in protobuf.
#[cfg(fuzzing)]
pub fn read_with_every_schema(body: &[u8]) {
    use shoal_actors::fuzzing::read_every_way;

    read_every_way::<lease::Lease>(body);
    read_every_way::<node::Node>(body);
    read_every_way::<pod::Pod>(body);
    read_every_way::<secret::Secret>(body);
    read_every_way::<service::Service>(body);
    read_every_way::<service_account::ServiceAccount>(body);
}
