//! What a simulated kubelet does next with one of its pods. No I/O and no clock.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    image::ContainerState,
    pod::{Container, Pod},
};
use crate::annotations::{EXIT_AFTER, EXIT_CODE, HOLD_TERMINATION, PENDING, READY, READY_AFTER, RESTARTS};

/// How long a pod that is meant to finish runs by default.
const DEFAULT_RUN_TIME: Duration = Duration::from_millis(200);

/// The exit code of a process ended by SIGTERM.
const TERMINATED: u8 = 143;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Nothing until the pod changes, or has run for this long.
    Wait(Option<Duration>),
    Report(Report),
    Delete,
}

/// The state of the containers, from which the whole status follows.
#[derive(Debug, PartialEq)]
pub(super) struct Report {
    exit_code: Option<u8>,
    ready: bool,
    restarts: u16,
    message: String,
}

/// How a pod is to behave: as its annotations ask, or as its real process does.
struct PodBehaviour {
    pending: bool,
    hold: bool,
    ready_after: Option<Duration>,
    exit_after: Option<Duration>,
    exit_code: Option<u8>,
    restarts: u16,
    message: String,
}

impl PodBehaviour {
    fn following(process: ContainerState) -> Self {
        Self {
            pending: !process.started && process.message.is_empty(),
            hold: !process.ended,
            ready_after: process.ready.then_some(Duration::ZERO),
            exit_after: None,
            exit_code: None,
            restarts: process.restarts,
            message: process.message,
        }
    }

    fn of(pod: &Pod) -> Self {
        fn read<T>(
            pod: &Pod,
            message: &mut String,
            key: &str,
            parse: impl Fn(&str) -> Option<T>,
        ) -> Option<T> {
            let text = pod.metadata.annotations.get(key)?;
            let value = parse(text);
            if value.is_none() {
                *message = format!("ignoring the annotation {key}: cannot read {text:?}");
            }
            value
        }
        let delay = |text: &str| if text == "never" { Some(None) } else { draw(text, pod).map(Some) };
        let mut message = String::new();
        let mut flag = |key| read::<bool>(pod, &mut message, key, |text| text.parse().ok());
        let (pending, hold, ready) = (flag(PENDING), flag(HOLD_TERMINATION), flag(READY));
        let ready_after = read(pod, &mut message, READY_AFTER, delay).unwrap_or(Some(Duration::ZERO));
        let exit_code = read(pod, &mut message, EXIT_CODE, |text| text.parse().ok());
        let finishes = exit_code.is_some() || pod.spec.restart_policy != "Always";
        Self {
            pending: pending == Some(true),
            hold: hold == Some(true),
            ready_after: ready_after.filter(|_| ready != Some(false)),
            exit_after: read(pod, &mut message, EXIT_AFTER, delay)
                .unwrap_or(finishes.then_some(DEFAULT_RUN_TIME)),
            exit_code,
            restarts: read(pod, &mut message, RESTARTS, |text| text.parse().ok()).unwrap_or(0),
            message,
        }
    }
}

/// Reads a duration, or a range of them from which the pod always draws the same.
fn draw(text: &str, pod: &Pod) -> Option<Duration> {
    let parse = |text: &str| Duration::try_from(text.parse::<SignedDuration>().ok()?).ok();
    let Some((least, most)) = text.split_once("..") else { return parse(text) };
    let (least, most) = (parse(least)?, parse(most)?);
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&pod.metadata.uid);
    Some(least + most.checked_sub(least)? / u32::from(u16::MAX) * u32::from(hash as u16))
}

/// `age` is how long the pod has been running: zero until it does.
pub(super) fn plan(pod: &Pod, age: Duration, process: Option<ContainerState>) -> Step {
    let behaviour = process.map_or_else(|| PodBehaviour::of(pod), PodBehaviour::following);
    let report = |exit_code, ready| Report {
        exit_code,
        ready,
        restarts: behaviour.restarts,
        message: behaviour.message.clone(),
    };
    let grace = pod.metadata.deletion_grace_period_seconds;
    if grace.is_some() && !behaviour.hold {
        return if !pod.is_finished() && !pod.metadata.finalizers.is_empty() {
            // The pod will outlive its deletion, and whoever holds it waits for a terminal phase.
            Step::Report(report(Some(behaviour.exit_code.unwrap_or(TERMINATED)), false))
        } else if grace == Some(0) && !pod.metadata.finalizers.is_empty() {
            Step::Wait(None)
        } else {
            // Also without a grace period: the API server deletes in two steps, and may have died between them.
            Step::Delete
        };
    }
    let running = pod.status.phase == "Running";
    if pod.is_finished() || (!running && (behaviour.pending || grace.is_some())) {
        return Step::Wait(None);
    }
    if behaviour.exit_after.is_some_and(|after| age >= after) {
        return Step::Report(report(Some(behaviour.exit_code.unwrap_or(0)), false));
    }
    let wanted = report(None, behaviour.ready_after.is_some_and(|after| age >= after));
    let reported = running
        && pod.is("ContainersReady") == wanted.ready
        && pod.is("Ready") == (wanted.ready && gates_open(pod))
        && pod.status.message == wanted.message
        && pod
            .status
            .container_statuses
            .iter()
            .all(|status| status.restart_count == i32::from(wanted.restarts));
    if !reported {
        return Step::Report(wanted);
    }
    Step::Wait(
        [behaviour.ready_after, behaviour.exit_after].into_iter().flatten().filter(|&at| at > age).min(),
    )
}

fn gates_open(pod: &Pod) -> bool {
    pod.spec.readiness_gates.iter().all(|gate| pod.is(&gate.condition_type))
}

impl Report {
    /// The pod's `status`, as a strategic merge patch. `serial` numbers the pod's addresses.
    pub(super) fn status(&self, pod: &Pod, host: Ipv4Addr, serial: u32, now: &str) -> Value {
        let started = pod.status.start_time.as_deref().unwrap_or(now);
        let (phase, why_unready) = match self.exit_code {
            None if self.ready => ("Running", "ReadinessGatesNotReady"),
            None => ("Running", "ContainersNotReady"),
            Some(0) => ("Succeeded", "PodCompleted"),
            Some(_) => ("Failed", "PodFailed"),
        };
        let conditions = [
            ("PodReadyToStartContainers", self.exit_code.is_none()),
            ("Initialized", true),
            ("Ready", self.ready && gates_open(pod)),
            ("ContainersReady", self.ready),
            ("PodScheduled", true),
        ];
        let conditions = conditions.map(|(kind, holds)| {
            let status = if holds { "True" } else { "False" };
            let unchanged = pod.condition(kind).filter(|old| old.status == status);
            json!({
                "type": kind,
                "status": status,
                "reason": (!holds && kind.ends_with("Ready")).then_some(why_unready),
                "lastTransitionTime": unchanged.and_then(|old| old.last_transition_time.as_deref()).unwrap_or(now),
            })
        });
        let describe = |container: &Container, exit_code: Option<u8>, ready: bool, restarts: u16| {
            let state = match exit_code {
                None => json!({"running": {"startedAt": started}}),
                Some(code) => json!({"terminated": {
                    "exitCode": code,
                    "reason": if code == 0 { "Completed" } else { "Error" },
                    "startedAt": started,
                    "finishedAt": now,
                }}),
            };
            json!({
                "name": container.name,
                "image": container.image,
                "imageID": "",
                "ready": ready,
                "started": exit_code.is_none(),
                "restartCount": restarts,
                "state": state,
            })
        };
        let main = |container| describe(container, self.exit_code, self.ready, self.restarts);
        let init = pod.spec.init_containers.iter().map(|container| match &*container.restart_policy {
            "Always" => describe(container, self.exit_code.and(Some(0)), self.ready, 0),
            _ => describe(container, Some(0), true, 0),
        });
        let mut status = json!({
            "phase": phase,
            "message": self.message,
            "startTime": started,
            "conditions": conditions,
            "containerStatuses": Value::from_iter(pod.spec.containers.iter().map(main)),
            "initContainerStatuses": Value::from_iter(init),
        });
        if pod.status.pod_ip.is_none() {
            let v4 = Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() | (serial & 0x7f_ffff));
            let v6 = Ipv6Addr::from_bits(
                Ipv6Addr::new(0xfd00, 0x10, 0x128, 0, 0, 0, 0, 0).to_bits() | serial as u128,
            );
            let ips =
                if pod.spec.host_network { json!([{"ip": host}]) } else { json!([{"ip": v4}, {"ip": v6}]) };
            (status["hostIP"], status["hostIPs"]) = (json!(host), json!([{"ip": host}]));
            (status["podIP"], status["podIPs"]) = (ips[0]["ip"].clone(), ips);
        }
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ready_pod(annotations: &[(&str, &str)], edit: fn(&mut Pod)) -> Pod {
        let conditions = ["Ready", "ContainersReady"].map(|kind| json!({"type": kind, "status": "True"}));
        let pod = json!({"spec": {"restartPolicy": "Always"}, "status": {"phase": "Running", "conditions": conditions}});
        let mut pod: Pod = serde_json::from_value(pod).unwrap();
        pod.metadata.annotations.extend(annotations.iter().map(|&(key, value)| (key.into(), value.into())));
        edit(&mut pod);
        pod
    }

    #[test]
    fn a_pod_follows_its_annotations() {
        let report =
            |exit_code, ready| Step::Report(Report { exit_code, ready, restarts: 0, message: "".into() });
        let same: fn(&mut Pod) = |_| {};
        let new: fn(&mut Pod) = |pod| pod.status = Default::default();
        let job: fn(&mut Pod) = |pod| pod.spec.restart_policy = "Never".into();
        let deleted: fn(&mut Pod) = |pod| pod.metadata.deletion_grace_period_seconds = Some(30);
        let half_gone: fn(&mut Pod) = |pod| pod.metadata.deletion_grace_period_seconds = Some(0);
        let tracked: fn(&mut Pod) = |pod| {
            pod.metadata.deletion_grace_period_seconds = Some(0);
            pod.metadata.finalizers.push("example.com/tracking".into());
        };
        let cases: [(&str, &[_], _, _); _] = [
            ("starts", &[], new, report(None, true)),
            ("steady", &[], same, Step::Wait(None)),
            ("stays pending", &[(PENDING, "true")], new, Step::Wait(None)),
            ("turns unready", &[(READY, "false")], same, report(None, false)),
            ("not ready yet", &[(READY_AFTER, "2s")], new, report(None, false)),
            ("not ready within a range", &[(READY_AFTER, "2s..5s")], new, report(None, false)),
            ("ready after a range", &[(READY_AFTER, "0s..1s")], new, report(None, true)),
            ("waits to exit", &[(EXIT_AFTER, "1m")], same, Step::Wait(Some(Duration::from_secs(60)))),
            ("fails", &[(EXIT_CODE, "3")], same, report(Some(3), false)),
            ("a job succeeds", &[], job, report(Some(0), false)),
            ("a job runs on", &[(EXIT_AFTER, "never")], job, Step::Wait(None)),
            ("goes", &[], deleted, Step::Delete),
            ("is half gone", &[], half_gone, Step::Delete),
            ("is held", &[(HOLD_TERMINATION, "true")], deleted, Step::Wait(None)),
            ("ends for its finalizer", &[], tracked, report(Some(TERMINATED), false)),
        ];
        for (name, annotations, edit, expected) in cases {
            assert_eq!(plan(&ready_pod(annotations, edit), Duration::from_secs(1), None), expected, "{name}");
        }
    }
}
