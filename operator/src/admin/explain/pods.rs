//! Pods, and what they need to run: claims, volumes and nodes.

use shoal_proto::v1::Health::{Held, Stuck, Waiting};
use shoal_proto::v1::Key;

use super::diagnosis::{Diagnosis, ExaminedObject, count};
use super::fields::{ContainerState, ContainerStatus, ContainerTerminated, why};

pub fn pod(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (phase, node) = (object.status.phase.as_str(), object.spec.node_name.as_str());
    let containers = || object.status.init_container_statuses.iter().chain(&object.status.container_statuses);
    let is_ready = object.condition("Ready", "True").is_some();
    diagnosis.note(match (phase, node) {
        ("Succeeded", _) => "It has succeeded.".into(),
        ("Failed", _) => "It has failed.".into(),
        (_, "") => "It has no node.".into(),
        ("Running", _) => format!("It runs on {node}, and is {}ready.", if is_ready { "" } else { "not " }),
        _ => format!("It is on {node}, and has not started."),
    });
    let restarts = containers().map(|it| it.restart_count).fold(0, u32::saturating_add);
    if restarts > 0 {
        diagnosis.note(format!("Its containers have had {}.", count(restarts, "restart")));
    }
    if !node.is_empty() && (object.is_terminating() || !is_ready) {
        diagnosis.relate(Key::new("", "Node", "", node));
    }
    if object.is_terminating() || phase == "Succeeded" {
        return;
    }
    if phase == "Failed" {
        let cause = containers()
            .find_map(|it| exit(it, &it.state))
            .unwrap_or_else(|| why(&object.status.reason, &object.status.message));
        // Other owners replace a failed pod, and keep it only for inspection.
        let owners = &object.metadata.owner_references;
        match owners.is_empty() || owners.iter().any(|owner| owner.kind == "Job") {
            true => diagnosis.wait(Stuck, format!("someone to look into why it failed: {cause}")),
            false => diagnosis.note(format!("The cause: {cause}.")),
        }
        return;
    }
    for claim in object.spec.volumes.iter().filter_map(|it| it.persistent_volume_claim.as_ref()) {
        diagnosis.relate(object.sibling("", "PersistentVolumeClaim", &claim.claim_name));
    }
    let gates = Vec::from_iter(object.spec.scheduling_gates.iter().map(|gate| gate.name.as_str()));
    if !gates.is_empty() {
        diagnosis.wait(Held, format!("its scheduling gates to be removed: {}", gates.join(", ")));
    } else if let Some(refusal) = object.condition("PodScheduled", "False").filter(|_| node.is_empty()) {
        diagnosis.wait(Stuck, format!("a node that fits ({})", refusal.why()));
    } else if node.is_empty() {
        diagnosis.wait(Waiting, "the scheduler to give it a node");
    } else if !is_ready {
        containers().for_each(|status| container(status, diagnosis));
        let what = if phase == "Running" {
            "its readiness probes and gates to pass"
        } else {
            "the kubelet to start it"
        };
        diagnosis.wait(Waiting, what);
    }
}

fn container(status: &ContainerStatus, diagnosis: &mut Diagnosis) {
    let (name, waiting) = (status.name.as_str(), &status.state.waiting);
    match waiting.reason.as_str() {
        "" | "ContainerCreating" | "PodInitializing" => {}
        "CrashLoopBackOff" => {
            let cause =
                exit(status, &status.last_state).unwrap_or_else(|| format!("container {name} keeps exiting"));
            diagnosis.wait(Stuck, format!("an end to its crashes: {cause}; see `kubectl logs --previous`"));
        }
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            diagnosis.wait(
                Stuck,
                format!("the image of container {name} ({})", why(&waiting.reason, &waiting.message)),
            );
        }
        // The runtime's message can quote the command and the environment.
        reason if reason != "CreateContainerConfigError" => {
            diagnosis.wait(Stuck, format!("container {name} to start ({reason}); see `kubectl describe`"));
        }
        _ => diagnosis
            .wait(Stuck, format!("container {name} to start ({})", why(&waiting.reason, &waiting.message))),
    }
}

/// How a container failed, if `state` shows that it did.
fn exit(container: &ContainerStatus, state: &ContainerState) -> Option<String> {
    let ContainerTerminated { exit_code, reason } = &state.terminated;
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    (*exit_code != 0).then(|| format!("container {} exited with {exit_code}{reason}", container.name))
}

pub fn claim(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let (class, volume) = (object.spec.storage_class_name.as_str(), object.spec.volume_name.as_str());
    if object.status.phase == "Bound" {
        diagnosis.note(format!("It is bound to the volume {volume}."));
        if ["Resizing", "FileSystemResizePending"].iter().any(|kind| object.condition(kind, "True").is_some())
        {
            diagnosis.wait(Waiting, "its volume to grow");
        }
        return;
    }
    diagnosis.note("It has no volume.");
    if object.status.phase == "Lost" {
        diagnosis.wait(Stuck, format!("PersistentVolume {volume} to come back"));
    } else if !volume.is_empty() {
        diagnosis.wait(Waiting, format!("PersistentVolume {volume}, which it names"));
        diagnosis.relate(Key::new("", "PersistentVolume", "", volume));
    } else if class.is_empty() {
        diagnosis.wait(Stuck, "a PersistentVolume that fits; it has no StorageClass, so none is made for it");
    } else {
        diagnosis.wait(Waiting, format!("a volume of StorageClass {class}"));
        diagnosis.relate(Key::new("storage.k8s.io", "StorageClass", "", class));
    }
}

pub fn volume(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    let claim = format!("{}/{}", object.spec.claim_ref.namespace, object.spec.claim_ref.name);
    match object.status.phase.as_str() {
        "Available" => diagnosis.note("It is free for a claim."),
        "Bound" => diagnosis.note(format!("It is bound to the claim {claim}.")),
        "Released" => {
            diagnosis.wait(Held, format!("its provisioner or a person to reclaim it, as {claim} is gone"))
        }
        "Failed" => diagnosis.wait(
            Stuck,
            format!("someone to reclaim it ({})", why(&object.status.reason, &object.status.message)),
        ),
        _ => diagnosis.wait(Waiting, "the binder to look at it"),
    }
}

pub fn node(object: &ExaminedObject, diagnosis: &mut Diagnosis) {
    match object.condition("Ready", "False").or(object.condition("Ready", "Unknown")) {
        Some(unready) => diagnosis.wait(Stuck, format!("its kubelet to report it ready ({})", unready.why())),
        None if object.condition("Ready", "True").is_some() => diagnosis.note("It is ready."),
        None => diagnosis.wait(Waiting, "its kubelet to report"),
    }
    if object.spec.unschedulable {
        diagnosis.note("It is cordoned.");
    }
    for taint in &object.spec.taints {
        diagnosis.note(format!("It has the taint {}:{}.", taint.key, taint.effect));
    }
}
