//! ControllerRevisions. The cache keeps digests of their templates, and not the templates.

use k8s_openapi::api::apps::v1 as apps;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use shoal_actors::{Kind, Resource, Slim};
use xxhash_rust::xxh3::xxh3_128;

use super::template::Fingerprint;

/// What the API server fills into a pod template, by the fields that may hold it. A revision from before
/// a default was introduced lacks it, and still means the same.
const DEFAULTS: &[(&[&str], &str, &str)] = &[
    (&["template"], "$patch", r#""replace""#),
    (&["spec"], "dnsPolicy", r#""ClusterFirst""#),
    (&["spec"], "restartPolicy", r#""Always""#),
    (&["spec"], "schedulerName", r#""default-scheduler""#),
    (&["spec"], "securityContext", "{}"),
    (&["spec"], "terminationGracePeriodSeconds", "30"),
    (&["spec"], "volumeMode", r#""Filesystem""#),
    (CONTAINERS, "resources", "{}"),
    (CONTAINERS, "terminationMessagePath", r#""/dev/termination-log""#),
    (CONTAINERS, "terminationMessagePolicy", r#""File""#),
    (&["ports"], "protocol", r#""TCP""#),
    (PROBES, "failureThreshold", "3"),
    (PROBES, "periodSeconds", "10"),
    (PROBES, "successThreshold", "1"),
    (PROBES, "timeoutSeconds", "1"),
    (&["httpGet"], "path", r#""/""#),
    (&["httpGet"], "scheme", r#""HTTP""#),
    (&["grpc"], "service", r#""""#),
    (&["fieldRef"], "apiVersion", r#""v1""#),
    (&["resourceFieldRef"], "divisor", r#""0""#),
    (&["hostPath"], "type", r#""""#),
    (&["configMap", "downwardAPI", "projected", "secret"], "defaultMode", "420"),
    (&["serviceAccountToken"], "expirationSeconds", "3600"),
];
const CONTAINERS: &[&str] = &["containers", "initContainers"];
const PROBES: &[&str] = &["livenessProbe", "readinessProbe", "startupProbe"];

/// A ControllerRevision.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ControllerRevision {
    /// Its place in its owner's history.
    pub revision: i64,
    /// What it holds.
    pub data: Digests,
}

/// Two hashes by which to compare revisions: one of the bytes, and one of the meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// Equal where KCM would write the same bytes.
    pub exact: u128,
    /// Also equal across null fields, defaults and the spelling of quantities.
    pub meaning: Fingerprint,
}

impl Digests {
    /// The digests of a revision's `data`.
    pub fn of(mut data: Value) -> Self {
        let exact = xxh3_128(canonical(&mut data).as_bytes());
        drop_defaults("", &mut data);
        Self { exact, meaning: Fingerprint::deserialize(data).unwrap_or_default() }
    }
}

impl<'de> Deserialize<'de> for Digests {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::of)
    }
}

/// The bytes that KCM writes for `data`, and that it compares to find a template's revision.
pub(crate) fn canonical(data: &mut Value) -> String {
    data.sort_all_objects();
    round_numbers(data);
    let mut bytes = String::new();
    // JSON has these characters only inside strings.
    for character in data.to_string().chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => bytes += &format!("\\u{:04x}", u32::from(character)),
            other => bytes.push(other),
        }
    }
    bytes
}

/// KCM passes numbers through a double, and prints the shortest digits that give it back.
fn round_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(round_numbers),
        Value::Object(fields) => fields.values_mut().for_each(round_numbers),
        Value::Number(number) => {
            if let Some(rounded) = number.as_f64().and_then(|it| it.to_string().parse().ok()) {
                *number = rounded;
            }
        }
        _ => {}
    }
}

fn drop_defaults(place: &str, value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| drop_defaults(place, item)),
        Value::Object(fields) => {
            for (_, field, default) in DEFAULTS.iter().filter(|(places, ..)| places.contains(&place)) {
                if fields.get(*field).map(Value::to_string).as_deref() == Some(default) {
                    fields.remove(*field);
                }
            }
            fields.iter_mut().for_each(|(field, value)| drop_defaults(field, value));
        }
        _ => {}
    }
}

impl Kind for ControllerRevision {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<apps::ControllerRevision>()
    }
}
