//! Says in plain words how an object is doing. Each object is examined by the replica that owns its key.

mod children;
mod next;
mod tree;
mod verdict;

use jiff::Timestamp;
use shoal_proto::v1::{ExamineResponse, Explanation, Health, Key};
use tonic::Status;

pub use self::tree::walk;
use super::{AdminService, from_wire, keys, to_wire};
use crate::diagnosis::{self, Diagnosis, Examined};

/// Examines one object as the API server has it now, and names the children that are worth a look.
pub async fn examine(admin: &AdminService, key: Key) -> Result<ExamineResponse, Status> {
    let (runtime, own) = (&admin.runtime, from_wire(&key));
    // Some objects of a namespace show no trouble but in the reconciles of other replicas.
    let mut failing = match admin.view() {
        Ok(view) if key.kind == "Namespace" => admin.failing_keys(&view, &key.name).await.0,
        _ => Vec::new(),
    };
    let _permit = admin.searches.acquire().await;
    let (report, live) = tokio::join!(runtime.describe(&own), runtime.read_object(&own));
    let controllers = Vec::from_iter(report.controllers.iter().map(|it| keys::status(&it.report)));
    failing.extend(controllers.iter().cloned());
    let uid = live.iter().flatten().next().map(|object| object.meta().uid.clone());
    let (is_watched, is_key) = (report.resource.is_some(), !controllers.is_empty());
    let (mut diagnosis, selected) = admin
        .diagnose(failing, move |cluster| {
            let object = match live {
                Ok(Some(object)) => Examined::from(object),
                Ok(None) if is_watched => return (diagnosis::absent(&own, cluster), Default::default()),
                Ok(None) if is_key => return (diagnosis::decision(&own, cluster), Default::default()),
                unread => {
                    let why = unread.err().map(|error| format!("It cannot be read: {}", error.message()));
                    let why = why.unwrap_or("No controller of this ring watches this kind.".into());
                    return (Diagnosis::only(Health::Unknown, why), Default::default());
                }
            };
            let mut diagnosis = diagnosis::diagnose(&object, cluster);
            let selected = children::select(&object, cluster, &mut diagnosis);
            (diagnosis, selected)
        })
        .await?;
    let now = Timestamp::now();
    if let Some(uid) = uid.filter(|_| diagnosis.can_have_warnings()) {
        // An operator's role may not allow this, and the rest stands without it.
        let events = runtime.warning_events(&key.namespace, &uid).await.unwrap_or_default();
        diagnosis::add_warnings(&mut diagnosis, &events, now);
    }
    let related = diagnosis
        .related
        .iter()
        .map(to_wire)
        .map(|it| Key { kind: runtime.served_kind(&it.group, &it.kind), ..it });
    let children = selected.keys.iter().map(to_wire).chain(related).collect();
    let object = Explanation {
        key: Some(key),
        health: diagnosis.health.into(),
        waits_for: diagnosis.waits_for(),
        next: next::sentences(&report.controllers, diagnosis.health, now),
        sees: diagnosis.sees,
        controllers,
        omitted_children: selected.omitted as u32,
        unexamined_children: selected.unexamined as u32,
        ..Explanation::default()
    };
    Ok(ExamineResponse { object: Some(object), children })
}
