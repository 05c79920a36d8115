//! The writes of each step.

use serde_json::{Value, json};
use shoal_actors::{Event, Kind, Object, RequestError, Whole, Writer};

use super::sync::is_bound_by_controller;
use super::{BOUND_BY_CONTROLLER, IN_TREE_FINALIZER, MIGRATED_TO, PROVISIONER, Step};
use crate::patch::{FinalizerEdit, set_annotation, set_field};
use crate::storage::{Claim, PRE_RESIZE_CAPACITY, Volume};
use crate::views::claim::BIND_COMPLETED;
use crate::views::quantity::Quantity;
use crate::views::volume::{PersistentVolume, VolumePhase};

const CURRENT_ATTRIBUTES: &str = "currentVolumeAttributesClassName";

const MIGRATION: &str = "it must name the CSI driver that serves it in place of an in-tree plugin";

impl Step {
    pub(super) async fn execute(self, writer: &Writer) -> Result<(), RequestError> {
        match self {
            Self::Bind(claim, volume) => bind(writer, &claim, &volume).await?,
            Self::MarkBound(claim, volume) => {
                edit_status(writer, &claim, |status| bound_status(status, &claim, &volume)).await?;
            }
            Self::MarkClaim(claim, phase, why) => mark_claim(writer, &claim, phase, why).await?,
            Self::MarkLost(claim, evidence) => {
                let message = "Bound claim has lost its PersistentVolume. Data on the volume is lost!";
                mark_claim(
                    &writer.destroying_because(format!("it has lost its volume: {evidence}")),
                    &claim,
                    VolumePhase::Lost,
                    Some(Event::warning("ClaimLost", message)),
                )
                .await?;
            }
            Self::SetClass(claim, class) => {
                writer
                    .because("it names no class, and there is a default one")
                    .update(&claim, |json| json["spec"]["storageClassName"] = json!(class.meta.name))
                    .await?;
            }
            Self::SetProvisioner(claim, name) => {
                writer
                    .because(format!("no volume fits it, so {name} is to make one"))
                    .update(&claim, |json| {
                        PROVISIONER.iter().for_each(|key| set_annotation(json, key, Some(&name)))
                    })
                    .await?;
            }
            Self::MigrateClaim(claim, driver) => {
                writer
                    .because(MIGRATION)
                    .update(&claim, |json| set_annotation(json, MIGRATED_TO, driver))
                    .await?;
            }
            Self::MigrateVolume(volume, driver, remove_finalizer) => {
                let edit = |json: &mut Value| {
                    set_annotation(json, MIGRATED_TO, driver);
                    if remove_finalizer {
                        FinalizerEdit::Remove(IN_TREE_FINALIZER).apply_to(json, &volume.meta);
                    }
                };
                writer.because(MIGRATION).update(&volume, edit).await?;
            }
            Self::MarkVolume(volume, phase, why) => {
                set_phase(writer, &volume, phase, why.as_ref().map(Event::message)).await?;
                why.into_iter().for_each(|why| writer.record_event(&volume.meta, why));
            }
            Self::Release(volume, evidence) => {
                let writer =
                    writer.destroying_because(format!("its claim is gone, which releases it: {evidence}"));
                set_phase(&writer, &volume, VolumePhase::Released, None).await?;
            }
            Self::ReleaseSurplus(volume) => {
                let writer =
                    writer.destroying_because("its claim is bound to another volume, which releases it");
                set_phase(&writer, &volume, VolumePhase::Released, None).await?;
            }
            Self::Unbind(volume) => {
                // A `claimRef` that a user set stays, without its UID.
                let edit = |json: &mut Value| match is_bound_by_controller(&volume.meta) {
                    true => {
                        set_field(&mut json["spec"], "claimRef", None);
                        set_annotation(json, BOUND_BY_CONTROLLER, None);
                    }
                    false => set_field(&mut json["spec"]["claimRef"], "uid", None),
                };
                writer.because("its claim no longer uses it").update(&volume, edit).await?;
            }
        }
        Ok(())
    }
}

async fn mark_claim(
    writer: &Writer,
    claim: &Claim,
    phase: VolumePhase,
    why: Option<Event>,
) -> Result<(), RequestError> {
    let edit = |status: &mut Value| {
        status["phase"] = json!(phase);
        ["accessModes", "capacity", CURRENT_ATTRIBUTES].iter().for_each(|it| set_field(status, it, None));
    };
    edit_status(writer, claim, edit).await?;
    why.into_iter().for_each(|why| writer.record_event(&claim.meta, why));
    Ok(())
}

async fn bind(writer: &Writer, claim: &Claim, volume: &Volume) -> Result<(), RequestError> {
    let meta = &claim.meta;
    let writer = &writer.because(format!("{} is to have {}", meta.key(), volume.meta.key()));
    let point_at_claim = |json: &mut Value| {
        if volume.spec.claim_ref.is_none() {
            set_annotation(json, BOUND_BY_CONTROLLER, Some("yes"));
        }
        if !volume.is_bound_to(meta) {
            json["spec"]["claimRef"] = json!({
                "apiVersion": "v1", "kind": meta.resource.kind(), "namespace": meta.namespace, "name": meta.name,
                "uid": meta.uid, "resourceVersion": meta.revision.0.to_string(),
            });
        }
    };
    let written = writer.update(volume, point_at_claim).await?;
    set_phase(writer, written.as_ref().unwrap_or(volume), VolumePhase::Bound, None).await?;
    let point_at_volume = |json: &mut Value| {
        if claim.volume_name().is_none() {
            json["spec"]["volumeName"] = json!(volume.meta.name);
            set_annotation(json, BOUND_BY_CONTROLLER, Some("yes"));
        }
        set_annotation(json, BIND_COMPLETED, meta.annotations.get(BIND_COMPLETED).or(Some("yes")));
    };
    writer.update(claim, point_at_volume).await.map(drop)
}

pub(super) fn bound_status(status: &mut Value, claim: &Claim, volume: &Volume) {
    status["phase"] = json!(VolumePhase::Bound);
    status["accessModes"] = json!(volume.spec.access_modes);
    // Once it is bound, its size and attributes are the resizer's to report.
    if claim.status.phase != VolumePhase::Bound {
        let before_resize = volume.meta.annotations.get(PRE_RESIZE_CAPACITY).and_then(Quantity::parse);
        status["capacity"] = json!({"storage": before_resize.unwrap_or(volume.size())});
    }
    if claim.status.phase == VolumePhase::Pending {
        set_field(
            status,
            CURRENT_ATTRIBUTES,
            volume.spec.volume_attributes_class_name.as_ref().map(|it| json!(it)),
        );
    }
}

async fn set_phase(
    writer: &Writer,
    volume: &Object<PersistentVolume>,
    phase: VolumePhase,
    message: Option<&str>,
) -> Result<(), RequestError> {
    if volume.status.phase == phase {
        return Ok(());
    }
    edit_status(writer, volume, |status| {
        status["phase"] = json!(phase);
        set_field(status, "message", message.map(Value::from));
    })
    .await
}

async fn edit_status<K: Kind<Keep = Whole>>(
    writer: &Writer,
    object: &Object<K>,
    edit: impl FnOnce(&mut Value),
) -> Result<(), RequestError> {
    let edit = |json: &mut Value| {
        edit(&mut json["status"]);
        Ok(())
    };
    writer.update_subresource(object, "status", edit).await.map(drop)
}
