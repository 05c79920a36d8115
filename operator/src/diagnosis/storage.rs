//! Claims and volumes.

use shoal_actors::inspect;
use shoal_proto::v1::Health::{Held, Stuck, Waiting};

use super::cluster::{GroupKind, Presence};
use super::fields::why;
use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE, OVERDUE};

pub const CLAIM: GroupKind = ("", "PersistentVolumeClaim");

pub fn claim(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let name = object.spec.volume_name.as_str();
    if object.status.phase == "Bound" {
        diagnosis.note(format!("It is bound to the volume {name}."));
        if let Some(error) =
            ["ControllerResizeError", "NodeResizeError"].iter().find_map(|it| object.condition(it, "True"))
        {
            diagnosis.wait(Stuck, format!("its volume to grow ({})", error.why()));
        } else if let Some(resizing) = object.condition("Resizing", "True") {
            let health =
                cluster.health_after(resizing.last_transition_time.unwrap_or(cluster.now), LONG_OVERDUE);
            diagnosis.wait(health, "its volume to grow").detailed_by(&["VolumeResizeFailed"]);
        } else if object.condition("FileSystemResizePending", "True").is_some() {
            diagnosis.wait(Waiting, "a node that mounts its volume to grow the file system");
        }
        return;
    }
    diagnosis.note("It has no volume.");
    let volume = inspect::key("", "PersistentVolume", "", name);
    if object.status.phase == "Lost" {
        diagnosis.wait(Stuck, format!("{volume} to come back"));
    } else if name.is_empty() {
        provisioning(object, cluster, diagnosis);
    } else if let Presence::Missing = cluster.get(&volume) {
        diagnosis.wait(Stuck, format!("{volume}, which does not exist{}", cluster.namesake_hint(&volume)));
    } else {
        let health = cluster.health_after(object.meta().created, OVERDUE);
        diagnosis
            .wait(health, format!("{volume}, which it names, to be free and to fit"))
            .detailed_by(&["FailedBinding", "VolumeMismatch"]);
        diagnosis.relate(volume);
    }
}

fn provisioning(claim: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let annotations = &claim.metadata.annotations;
    let name = annotations.storage_class.as_ref().unwrap_or(&claim.spec.storage_class_name);
    let key = inspect::key("storage.k8s.io", "StorageClass", "", name);
    let health = cluster.health_after(claim.meta().created, LONG_OVERDUE);
    match cluster.get(&key) {
        _ if name.is_empty() => diagnosis
            .wait(Stuck, "a PersistentVolume that fits; it has no StorageClass, so none is made for it"),
        Presence::Missing => {
            let hint = cluster.namesake_hint(&key);
            let what =
                format!("{key}, which does not exist{hint}, or a PersistentVolume of that class that fits");
            diagnosis.wait(Stuck, what).shared(format!("{key} does not exist{hint}"))
        }
        Presence::Found(class) if class.has_fields => {
            let provisioner = &class.provisioner;
            if class.volume_binding_mode == "WaitForFirstConsumer" && annotations.selected_node.is_empty() {
                diagnosis.wait(Held, format!("a pod that uses it to get a node, as {key} asks"))
            } else if provisioner == "kubernetes.io/no-provisioner" {
                diagnosis.wait(Stuck, format!("a PersistentVolume that fits; {key} makes none"))
            } else {
                let cause = format!("The provisioner {provisioner} of {key} makes no volume");
                let what = format!("the provisioner {provisioner} of {key} to make its volume");
                diagnosis.wait(health, what).shared(cause).detailed_by(&["ProvisioningFailed"])
            }
        }
        _ => diagnosis.wait(health, format!("a volume of {key}")).detailed_by(&["ProvisioningFailed"]),
    };
}

pub fn volume(object: &Examined, _: &Cluster, diagnosis: &mut Diagnosis) {
    let claim = format!("{}/{}", object.spec.claim_ref.namespace, object.spec.claim_ref.name);
    let said = || why(&object.status.reason, &object.status.message);
    match object.status.phase.as_str() {
        "Available" => diagnosis.note("It is free for a claim."),
        "Bound" => diagnosis.note(format!("It is bound to the claim {claim}.")),
        "Released" => {
            _ = diagnosis.wait(Held, format!("its provisioner or a person to reclaim it, as {claim} is gone"))
        }
        "Failed" => _ = diagnosis.wait(Stuck, format!("someone to reclaim it ({})", said())),
        _ => _ = diagnosis.wait(Waiting, "the binder to look at it"),
    }
}
