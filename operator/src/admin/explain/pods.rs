//! Pods, and what they need to run: claims, volumes and nodes.

use serde_json::Value;
use shoal_proto::v1::Health::{Held, Stuck, Waiting};
use shoal_proto::v1::Key;

use super::reading::{Object, Reading, count, text, why};

pub fn pod(it: &Object, reading: &mut Reading) {
    let (phase, node) = (it.text("/status/phase"), it.text("/spec/nodeName"));
    let containers =
        || it.list("/status/initContainerStatuses").iter().chain(it.list("/status/containerStatuses"));
    let is_ready = it.condition("Ready", "True").is_some();
    reading.see(match (phase, node) {
        ("Succeeded", _) => "It has succeeded.".into(),
        ("Failed", _) => "It has failed.".into(),
        (_, "") => "It has no node.".into(),
        ("Running", _) => format!("It runs on {node}, and is {}ready.", if is_ready { "" } else { "not " }),
        _ => format!("It is on {node}, and has not started."),
    });
    let restarts = containers().filter_map(|it| it["restartCount"].as_i64()).fold(0, i64::saturating_add);
    if restarts > 0 {
        reading.see(format!("Its containers have had {}.", count(restarts, "restart")));
    }
    if !node.is_empty() && (it.is_terminating() || !is_ready) {
        reading.relate(Key::new("", "Node", "", node));
    }
    if it.is_terminating() || phase == "Succeeded" {
        return;
    }
    if phase == "Failed" {
        let cause = containers().find_map(|it| exit(it, "state")).unwrap_or_else(|| why(it.at("/status")));
        // Other owners replace a failed pod, and leave it lying.
        let owners = it.list("/metadata/ownerReferences");
        match owners.is_empty() || owners.iter().any(|owner| owner["kind"] == "Job") {
            true => reading.wait(Stuck, format!("someone to look into why it failed: {cause}")),
            false => reading.see(format!("The cause: {cause}.")),
        }
        return;
    }
    for volume in it.list("/spec/volumes") {
        let name = text(&volume["persistentVolumeClaim"]["claimName"]);
        reading.relate(it.sibling("", "PersistentVolumeClaim", name));
    }
    let gates = Vec::from_iter(it.list("/spec/schedulingGates").iter().map(|gate| text(&gate["name"])));
    if !gates.is_empty() {
        reading.wait(Held, format!("its scheduling gates to be removed: {}", gates.join(", ")));
    } else if let Some(refusal) = it.condition("PodScheduled", "False").filter(|_| node.is_empty()) {
        reading.wait(Stuck, format!("a node that fits ({})", why(refusal)));
    } else if node.is_empty() {
        reading.wait(Waiting, "the scheduler to give it a node");
    } else if !is_ready {
        containers().for_each(|status| container(status, reading));
        let what = if phase == "Running" {
            "its readiness probes and gates to pass"
        } else {
            "the kubelet to start it"
        };
        reading.wait(Waiting, what);
    }
}

fn container(status: &Value, reading: &mut Reading) {
    let (name, waiting) = (text(&status["name"]), &status["state"]["waiting"]);
    match text(&waiting["reason"]) {
        "" | "ContainerCreating" | "PodInitializing" => {}
        "CrashLoopBackOff" => {
            let cause =
                exit(status, "lastState").unwrap_or_else(|| format!("container {name} keeps exiting"));
            reading.wait(Stuck, format!("an end to its crashes: {cause}; see `kubectl logs --previous`"));
        }
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            reading.wait(Stuck, format!("the image of container {name} ({})", why(waiting)));
        }
        // The runtime's message can quote the command and the environment.
        reason if reason != "CreateContainerConfigError" => {
            reading.wait(Stuck, format!("container {name} to start ({reason}); see `kubectl describe`"));
        }
        _ => reading.wait(Stuck, format!("container {name} to start ({})", why(waiting))),
    }
}

/// Without the termination message, which is the container's own output.
fn exit(status: &Value, state: &str) -> Option<String> {
    let ended = &status[state]["terminated"];
    let code = ended["exitCode"].as_i64().filter(|code| *code != 0)?;
    let reason = Some(text(&ended["reason"])).filter(|it| !it.is_empty()).map(|it| format!(" ({it})"));
    Some(format!("container {} exited with {code}{}", text(&status["name"]), reason.unwrap_or_default()))
}

pub fn claim(it: &Object, reading: &mut Reading) {
    let (class, volume) = (it.text("/spec/storageClassName"), it.text("/spec/volumeName"));
    if it.text("/status/phase") == "Bound" {
        reading.see(format!("It is bound to the volume {volume}."));
        if ["Resizing", "FileSystemResizePending"].iter().any(|kind| it.condition(kind, "True").is_some()) {
            reading.wait(Waiting, "its volume to grow");
        }
        return;
    }
    reading.see("It has no volume.");
    if it.text("/status/phase") == "Lost" {
        reading.wait(Stuck, format!("PersistentVolume {volume} to come back"));
    } else if !volume.is_empty() {
        reading.wait(Waiting, format!("PersistentVolume {volume}, which it names"));
        reading.relate(Key::new("", "PersistentVolume", "", volume));
    } else if class.is_empty() {
        reading.wait(Stuck, "a PersistentVolume that fits; it has no StorageClass, so none is made for it");
    } else {
        reading.wait(Waiting, format!("a volume of StorageClass {class}"));
        reading.relate(Key::new("storage.k8s.io", "StorageClass", "", class));
    }
}

pub fn volume(it: &Object, reading: &mut Reading) {
    let claim = format!("{}/{}", it.text("/spec/claimRef/namespace"), it.text("/spec/claimRef/name"));
    match it.text("/status/phase") {
        "Available" => reading.see("It is free for a claim."),
        "Bound" => reading.see(format!("It is bound to the claim {claim}.")),
        "Released" => {
            reading.wait(Held, format!("its provisioner or a person to reclaim it, as {claim} is gone"))
        }
        "Failed" => reading.wait(Stuck, format!("someone to reclaim it ({})", why(it.at("/status")))),
        _ => reading.wait(Waiting, "the binder to look at it"),
    }
}

pub fn node(it: &Object, reading: &mut Reading) {
    match it.condition("Ready", "False").or(it.condition("Ready", "Unknown")) {
        Some(unready) => reading.wait(Stuck, format!("its kubelet to report it ready ({})", why(unready))),
        None if it.condition("Ready", "True").is_some() => reading.see("It is ready."),
        None => reading.wait(Waiting, "its kubelet to report"),
    }
    if it.at("/spec/unschedulable") == true {
        reading.see("It is cordoned.");
    }
    for taint in it.list("/spec/taints") {
        reading.see(format!("It has the taint {}:{}.", text(&taint["key"]), text(&taint["effect"])));
    }
}
