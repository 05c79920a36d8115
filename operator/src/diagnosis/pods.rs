//! Pods and their containers.

use jiff::SignedDuration;
use shoal_actors::{Key, inspect};
use shoal_proto::v1::Health::{self, Held, Stuck, Waiting};

use super::cluster::{POD, Presence};
use super::fields::{ContainerStatus, ContainerTerminated, why};
use super::storage::CLAIM;
use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE, OVERDUE, count, refusals};

/// A kubelet forgets a container's crashes once it has run for this long.
const CRASH_MEMORY: SignedDuration = SignedDuration::from_mins(10);
/// A container that is ready for the moment is in a crash loop if it has had this many restarts.
const LOOPING_RESTARTS: u32 = 3;
/// How long such a container must be ready at least before its loop counts as over.
const MIN_RECOVERY: SignedDuration = SignedDuration::from_secs(30);
const START_WARNINGS: &[&str] = &[
    "FailedMount",
    "FailedMapVolume",
    "FailedAttachVolume",
    "FailedCreatePod",
    "FailedPrepare",
    "NetworkNotReady",
];

pub fn pod(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (phase, node) = (object.status.phase.as_str(), object.spec.node_name.as_str());
    diagnosis.note(match (phase, node) {
        ("Succeeded", _) => "It has succeeded.".into(),
        ("Failed", _) => "It has failed.".into(),
        (_, "") => "It has no node.".into(),
        ("Running", _) => {
            format!("It runs on {node}, and is {}ready.", if object.is_ready() { "" } else { "not " })
        }
        _ => format!("It is on {node}, and has not started."),
    });
    for status in object.container_statuses().filter(|it| it.restart_count > 0) {
        let last = status.last_state.terminated.as_ref();
        let last = last.map(|it| format!("; its last run {}", exit(it))).unwrap_or_default();
        diagnosis.note(format!(
            "Container {} has had {}{last}.",
            status.name,
            count(status.restart_count, "restart")
        ));
    }
    if object.is_terminating() || phase == "Succeeded" {
        return;
    }
    if phase == "Failed" {
        return failure(object, diagnosis);
    }
    let lacks_volumes = claims(object, cluster, diagnosis);
    if node.is_empty() {
        if !lacks_volumes {
            scheduling(object, cluster, diagnosis);
        }
        return;
    }
    if let Some(node) = (!object.is_ready()).then(|| unready_node(object, cluster)).flatten() {
        // What its kubelet last reported no longer says how it is.
        diagnosis.wait(Waiting, format!("{node} to be ready")).on([node.clone()]);
        return diagnosis.relate(node);
    }
    let waits_before = diagnosis.waits.len();
    object.container_statuses().for_each(|status| container(object, status, cluster, diagnosis));
    if !object.is_ready() && !lacks_volumes && diagnosis.waits.len() == waits_before {
        start(object, cluster, diagnosis);
    }
}

/// The pod's node, if that is known not to be ready.
pub fn unready_node(pod: &Examined, cluster: &Cluster) -> Option<Key> {
    let key = inspect::key("", "Node", "", &pod.spec.node_name);
    matches!(cluster.get(&key), Presence::Found(node) if node.has_fields && !node.is_ready()).then_some(key)
}

fn failure(pod: &Examined, diagnosis: &mut Diagnosis) {
    diagnosis.is_left_over = pod.meta().controller().is_some();
    let (reason, node) = (&pod.status.reason, &pod.spec.node_name);
    let said = why(reason, &pod.status.message);
    if is_rejected(pod) {
        let cause = format!("The kubelet on {node} rejects pods ({said})");
        let what = format!("a node that admits it; the kubelet on {node} rejected it ({said})");
        diagnosis.wait(Stuck, what).shared_as(format!("{node} rejects {reason}"), cause);
        return;
    }
    let exited = pod.container_statuses().find_map(|status| {
        let end = status.state.terminated.as_ref().filter(|it| it.exit_code != 0)?;
        Some(format!("container {} {}", status.name, exit(end)))
    });
    // The containers of a pod that was evicted or ran out of time were only killed for that.
    let cause = exited.filter(|_| reason.is_empty()).unwrap_or(said);
    diagnosis.wait(Stuck, format!("someone to look into why it failed: {cause}"));
}

fn is_rejected(pod: &Examined) -> bool {
    pod.status.message.starts_with("Pod was rejected") || pod.status.reason.starts_with("OutOf")
}

/// Says whether one of its claims holds it up.
fn claims(pod: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) -> bool {
    let waits_before = diagnosis.waits.len();
    for key in pod.claim_names().map(|name| pod.sibling(CLAIM, name)) {
        diagnosis.relate(key.clone());
        match (pod.status.phase != "Running").then(|| cluster.get(&key)) {
            Some(Presence::Missing) => {
                // The claims of ephemeral volumes are made just after their pod.
                let is_due = pod.condition("PodScheduled", "False").is_some()
                    && !key.name.starts_with(&*pod.meta().name);
                let health = if is_due { Stuck } else { cluster.health_after(pod.meta().created, OVERDUE) };
                wait_for_missing(&key, health, cluster, diagnosis);
            }
            // A claim that is on hold waits for this pod's node.
            Some(Presence::Found(_)) if [Waiting, Stuck].contains(&cluster.health(&key)) => {
                diagnosis.wait(Waiting, format!("{key} to have a volume")).on([key]);
            }
            _ => {}
        }
    }
    diagnosis.waits.len() > waits_before
}

fn scheduling(pod: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let gates = Vec::from_iter(pod.spec.scheduling_gates.iter().map(|gate| gate.name.as_str()));
    match pod.condition("PodScheduled", "False") {
        _ if !gates.is_empty() => {
            diagnosis.wait(Held, format!("its scheduling gates to be removed: {}", gates.join(", ")))
        }
        Some(gated) if gated.reason == "SchedulingGated" => {
            diagnosis.wait(Held, "its scheduling gates to be removed")
        }
        Some(refusal) => {
            // The rest says what the scheduler tried in order to make room.
            let said = why(&refusal.reason, refusal.message.split(". ").next().unwrap_or_default());
            // The numbers of nodes differ from one attempt to the next.
            let id = said.replace(|c: char| c.is_ascii_digit(), "");
            diagnosis
                .wait(Stuck, format!("a node that fits ({said})"))
                .shared_as(id, format!("No node fits ({said})"))
        }
        None => diagnosis
            .wait(cluster.health_after(pod.meta().created, OVERDUE), "a scheduler to give it a node")
            .shared(
                "No scheduler has looked at these pods; check that it runs, and their schedulerName".into(),
            ),
    };
}

fn container(pod: &Examined, status: &ContainerStatus, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (name, waiting) = (status.name.as_str(), &status.state.waiting);
    let role = if pod.status.init_container_statuses.iter().any(|it| it.name == name) {
        "init container"
    } else {
        "container"
    };
    match waiting.reason.as_str() {
        "" | "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" => {
            if let Some(end) = crash(pod, status, cluster) {
                diagnosis.wait(
                    Stuck,
                    format!("{role} {name} to stop crashing: it {end}; see `kubectl logs --previous`"),
                );
            }
        }
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            let (image, said) = (&status.image, why(&waiting.reason, &waiting.message));
            let cause = format!("The image {image} cannot be pulled ({said})");
            diagnosis
                .wait(Stuck, format!("the image of {role} {name} ({said})"))
                .shared_as(format!("image {image}"), cause);
        }
        "CreateContainerConfigError" => {
            let hint = refusals::missing_reference_hint(&pod.key(), &waiting.message, cluster);
            let (namespace, said) = (&pod.meta().namespace, why(&waiting.reason, &waiting.message));
            let cause = format!("Containers in namespace {namespace} cannot start ({said}){hint}");
            let wait = diagnosis.wait(Stuck, format!("{role} {name} to start ({said}){hint}"));
            // Other messages name the pod.
            match waiting.message.ends_with("not found") {
                true => wait.shared(cause),
                false => wait.shared_as(
                    format!("{:?} {name}", cluster.controllers(pod.meta()).last().unwrap_or(pod.key())),
                    cause,
                ),
            };
        }
        // The runtime's message can quote the command and the environment.
        reason => {
            _ = diagnosis.wait(Stuck, format!("{role} {name} to start ({reason}); see `kubectl describe`"))
        }
    }
}

/// How a container last crashed, if it is in a crash loop. In turn, that shows as `terminated`, `waiting` and `running`.
fn crash(pod: &Examined, status: &ContainerStatus, cluster: &Cluster) -> Option<String> {
    let init = pod.spec.init_containers.iter().find(|it| it.name == status.name);
    let must_run = init.map_or(&pod.spec.restart_policy, |it| &it.restart_policy) == "Always";
    let is_crash = |end: &&ContainerTerminated| end.exit_code != 0 || must_run;
    if let Some(end) = &status.state.terminated {
        return is_crash(&end).then(|| exit(end));
    }
    let last = status.last_state.terminated.as_ref().filter(is_crash);
    if status.state.waiting.reason == "CrashLoopBackOff" {
        return Some(last.map_or("keeps exiting".into(), exit));
    }
    let (last_run, ended) = (last?.started_at, last?.finished_at.unwrap_or(cluster.now));
    let is_looping = match pod.condition("Ready", "True") {
        // It counts as mended once it has run for much longer than it did the last time.
        Some(ready) => {
            let lasted = ended.duration_since(last_run.unwrap_or(ended));
            let runs = cluster.now.duration_since(ready.last_transition_time.unwrap_or(ended).max(ended));
            status.restart_count >= LOOPING_RESTARTS
                && lasted < CRASH_MEMORY
                && runs < (lasted * 2).max(MIN_RECOVERY)
        }
        None => {
            let is_repeated = status.restart_count > 1 || last?.reason == "OOMKilled";
            is_repeated && cluster.now.duration_since(ended) < CRASH_MEMORY
        }
    };
    last.filter(|_| is_looping).map(exit)
}

fn exit(ContainerTerminated { exit_code, reason, .. }: &ContainerTerminated) -> String {
    if reason.is_empty() {
        format!("exited with {exit_code}")
    } else {
        format!("exited with {exit_code} ({reason})")
    }
}

/// A pod on a node, which is not ready and shows no fault.
fn start(pod: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let unready = pod.condition("Ready", "False");
    let since = unready
        .and_then(|it| it.last_transition_time)
        .or(pod.status.start_time)
        .unwrap_or(pod.meta().created);
    let slow = cluster.health_after(since, LONG_OVERDUE);
    let statuses = &pod.status.container_statuses;
    if pod.status.phase != "Running" {
        if missing_data(pod, cluster, diagnosis) {
            return;
        }
        match pod.status.init_container_statuses.iter().any(|it| it.state.waiting.reason.is_empty()) {
            true => diagnosis.wait(slow, "its init containers to finish, and the others to start"),
            false => diagnosis.wait(slow, "the kubelet to start it").detailed_by(START_WARNINGS),
        };
    } else if statuses.iter().any(|it| it.state.terminated.is_some()) {
        diagnosis.note("Some of its containers have finished, so it is never ready again.");
    } else if statuses.iter().any(|it| it.started == Some(false)) {
        diagnosis
            .wait(slow, "its containers to start, and their startup probes to pass")
            .detailed_by(&["Unhealthy"]);
    } else {
        // Neither the pull of its image nor the delay of its probe counts against it.
        let first_probes = statuses.iter().filter_map(|status| {
            let container = pod.spec.containers.iter().find(|it| it.name == status.name);
            let delay = container.map_or(0, |it| it.readiness_probe.initial_delay_seconds);
            status.state.running.started_at?.checked_add(SignedDuration::from_secs(delay.into())).ok()
        });
        let since = first_probes.fold(since, Ord::max);
        let detail = unready.filter(|it| !it.message.is_empty()).map(|it| format!(" ({})", it.message));
        let what = format!("its readiness probes and gates to pass{}", detail.unwrap_or_default());
        diagnosis.wait(cluster.health_after(since, OVERDUE), what).detailed_by(&["Unhealthy"]);
    }
}

/// Says whether it mounts a Secret or a ConfigMap that does not exist. Only an Event would show that otherwise.
fn missing_data(pod: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) -> bool {
    let mounted =
        pod.spec.volumes.iter().flat_map(|it| [("Secret", &it.secret), ("ConfigMap", &it.config_map)]);
    let required = mounted.filter_map(|(kind, data)| {
        Some(pod.sibling(("", kind), &data.as_ref().filter(|it| !it.optional)?.name))
    });
    let missing = Vec::from_iter(required.filter(|key| matches!(cluster.get(key), Presence::Missing)));
    missing.iter().for_each(|key| wait_for_missing(key, Stuck, cluster, diagnosis));
    !missing.is_empty()
}

fn wait_for_missing(key: &Key, health: Health, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let hint = cluster.namesake_hint(key);
    diagnosis
        .wait(health, format!("{key}, which does not exist{hint}"))
        .shared(format!("{key} does not exist{hint}"));
}

/// The pods of a workload that is short of available ones, by the part that they can have in that.
#[derive(Default)]
pub struct WorkloadPods {
    pub unready: Vec<Key>,
    pub terminating: Vec<Key>,
    /// The latest that failed, unless a pod has become ready since.
    pub last_failed: Option<Key>,
    /// The same, but only if nothing shows that its replacement will do better.
    pub failing: Option<Key>,
}

impl WorkloadPods {
    pub fn of(owner: &shoal_actors::Meta, cluster: &Cluster) -> Self {
        let (mut pods, mut last_ready, mut last_failed) = (Self::default(), None, None::<Examined>);
        for pod in cluster.controlled(POD, owner).into_iter().map(Examined::from) {
            let created = Some(pod.meta().created);
            match pod.status.phase.as_str() {
                _ if pod.is_terminating() => pods.terminating.push(pod.key()),
                "Failed" if created >= last_failed.as_ref().map(|it| it.meta().created) => {
                    last_failed = Some(pod)
                }
                "Failed" | "Succeeded" => {}
                _ if pod.is_ready() => last_ready = last_ready.max(created),
                _ => pods.unready.push(pod.key()),
            }
        }
        if let Some(failed) = last_failed.filter(|it| Some(it.meta().created) >= last_ready) {
            pods.last_failed = Some(failed.key());
            pods.failing = (pods.unready.is_empty() || is_rejected(&failed)).then(|| failed.key());
        }
        pods
    }
}
