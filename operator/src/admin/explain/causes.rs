//! Finds causes in the words of the API server and of Events.

use jiff::Timestamp;
use shoal_proto::v1::Health::Stuck;
use shoal_proto::v1::Key;

use super::diagnosis::Diagnosis;
use super::fields::{WarningEvent, why};
use super::human_duration;

/// Seconds after which a warning no longer says how things are.
const RECENT: i64 = 10 * 60;

/// Warnings that are the only sign of their fault, with what the object then waits for.
const BLOCKING: [(&str, &str); 5] = [
    ("FailedMount", "its volumes to be mounted"),
    ("FailedAttachVolume", "its volumes to be attached"),
    ("FailedCreatePodSandBox", "its sandbox and network"),
    ("ProvisioningFailed", "its volume to be made"),
    ("SyncLoadBalancerFailed", "its load balancer"),
];

/// Warnings whose messages can hold what a container printed, or was started with.
const UNQUOTED: [&str; 5] =
    ["Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook", "Failed"];

/// Notes why a write on behalf of `key` failed.
pub fn add_write_error(diagnosis: &mut Diagnosis, key: &Key, message: &str) {
    let Some((name, what)) = quota(message) else {
        return diagnosis.wait(Stuck, format!("a fault to be mended: {message}"));
    };
    let quota = Key::new("", "ResourceQuota", &key.namespace, name);
    diagnosis.wait(Stuck, what.replacen("{}", &quota.to_string(), 1));
    diagnosis.relate(quota);
}

/// The quota that refused a write, and what to wait for, with `{}` in place of that quota.
fn quota(message: &str) -> Option<(&str, String)> {
    if let Some((_, rest)) = message.split_once("exceeded quota: ") {
        let (name, rest) = rest.split_once(", requested: ")?;
        let (requested, rest) = rest.split_once(", used: ")?;
        let (used, rest) = rest.split_once(", limited: ")?;
        let limit = rest.split([' ', ';', ']']).next()?.trim_end_matches(',');
        let what =
            format!("room in {{}}, which allows {limit}; {used} is in use, and it asks for {requested} more");
        return Some((name, what));
    }
    if let Some((_, rest)) = message.split_once("failed quota: ") {
        let (name, demand) = rest.split_once(": ")?;
        return Some((name, format!("a template that satisfies {{}}: it {demand}")));
    }
    let (name, _) = message.split_once("status unknown for quota: ")?.1.split_once(',')?;
    Some((name, "the usage of {} to be counted".into()))
}

/// Adds the latest of the object's Warning Events.
pub fn add_warnings(diagnosis: &mut Diagnosis, events: &[WarningEvent], now: Timestamp) {
    let age =
        |event: &WarningEvent| {
            Some(now.duration_since(
                event.series.last_observed_time.or(event.last_timestamp).or(event.event_time)?,
            ))
        };
    let aged =
        events.iter().filter_map(|event| Some((age(event).filter(|it| it.as_secs() < RECENT)?, event)));
    let Some((age, event)) = aged.min_by_key(|(age, _)| *age) else { return };
    let reason = event.reason.as_str();
    if let Some((_, what)) = BLOCKING.iter().find(|(blocking, _)| *blocking == reason) {
        diagnosis.wait(Stuck, format!("{what} ({})", why(reason, &event.message)));
    } else if diagnosis.health < Stuck {
        let said = if UNQUOTED.contains(&reason) { reason.into() } else { why(reason, &event.message) };
        diagnosis.note(format!("It got a warning {} ago: {said}.", human_duration(age)));
    }
}
