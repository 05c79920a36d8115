//! The answer: what would be made and deleted, and what to be warned of.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Meta, Namespace};

use super::Forecast;
use super::snapshot::{self, CLAIM, CRD, NAMESPACE, NODE, POD, VOLUME, items, kind_of, text};
use super::storage::defined_by;
use crate::diagnosis::truncate_line;

/// Owners can form a circle.
const MAX_CHAIN: usize = 10;

/// What a change would do.
#[derive(Debug, Default, Serialize)]
pub struct Prediction {
    pub creates: Vec<Entry>,
    /// The objects of the input that exist, and would change.
    pub updates: Vec<Entry>,
    pub deletes: Vec<Entry>,
    /// The worst first.
    pub warnings: Vec<Warning>,
    /// What could not be found out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partial: Vec<String>,
}

/// One object, or a number of objects whose names cannot be known.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Entry {
    pub namespace: String,
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct Warning {
    #[serde(rename = "type")]
    pub kind: WarningType,
    pub message: String,
}

/// From the worst to the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum WarningType {
    /// A claim, a volume or a Secret would be deleted
    Data,
    /// A Service would be without a ready endpoint
    Traffic,
    /// A rollout, a drain or a deletion would not come to an end
    Stall,
    /// A workload would replace its pods
    Restart,
}

impl Entry {
    pub fn named(key: &Key) -> Self {
        Self {
            namespace: key.namespace.to_string(),
            kind: key.kind.to_string(),
            name: Some(key.name.to_string()),
            count: None,
        }
    }
}

impl Prediction {
    fn warn(&mut self, kind: WarningType, messages: impl IntoIterator<Item = String>) {
        self.warnings
            .extend(messages.into_iter().map(|message| Warning { kind, message: truncate_line(message) }));
    }
}

/// Whether its name is random, or ends in a hash that differs between KCM and shoal.
pub fn has_drawn_name(object: &InspectedObject) -> bool {
    let (meta, json) = (object.meta(), snapshot::json(object));
    // A StatefulSet's pods have a `generateName` too, and do not use it.
    let is_generated = json["metadata"]["generateName"].is_string()
        && meta.controller().is_none_or(|it| it.kind != "StatefulSet");
    let is_hashed = ["ReplicaSet", "ControllerRevision"].contains(&meta.resource.kind().as_str())
        && meta.controller().is_some();
    is_generated || is_hashed
}

fn entries<'a>(
    objects: impl Iterator<Item = &'a InspectedObject>,
    is_counted: impl Fn(&InspectedObject) -> bool,
) -> Vec<Entry> {
    let (mut entries, mut counts) = (Vec::new(), BTreeMap::<_, usize>::new());
    for object in objects {
        match Entry::named(&object.meta().key()) {
            // That is a record which shoal keeps for itself.
            Entry { kind, .. }
                if kind == "Lease"
                    && snapshot::json(object)["metadata"]["annotations"]["shoal.dev/record"].is_string() => {}
            entry if is_counted(object) => *counts.entry((entry.namespace, entry.kind)).or_default() += 1,
            entry => entries.push(entry),
        }
    }
    entries.extend(counts.into_iter().map(|((namespace, kind), count)| Entry {
        namespace,
        kind,
        name: None,
        count: Some(count),
    }));
    entries.sort();
    entries
}

impl Forecast {
    pub(super) async fn describe(&self, prediction: &mut Prediction) {
        prediction.creates = entries(self.snapshot.created(), has_drawn_name);
        // Which of a workload's pods a scale-down takes depends on the moment.
        let is_interchangeable = |it: &InspectedObject| {
            has_drawn_name(it) && kind_of(&it.meta().key()) == POD && !self.named.contains(&it.meta().key())
        };
        prediction.deletes = entries(self.snapshot.deleted(), is_interchangeable);
        prediction.warn(WarningType::Data, self.lost_data());
        prediction.warn(WarningType::Traffic, self.traffic.warnings(&self.snapshot));
        prediction.warn(WarningType::Stall, self.stalls());
        prediction.warn(WarningType::Stall, self.pods_without_their_data().await);
        prediction.warn(WarningType::Restart, self.availability.restarts(&self.snapshot));
    }

    /// Adds the harm that has come only since the finalizers were lifted.
    pub(super) fn describe_what_follows(&self, prediction: &mut Prediction) {
        let known = BTreeSet::from_iter(prediction.warnings.iter().map(|it| it.message.clone()));
        let later = |messages: Vec<String>| {
            let new = messages.into_iter().filter(|it| !known.contains(&truncate_line(it.clone())));
            Vec::from_iter(new.map(|it| format!("Once the finalizers are removed, {it}")))
        };
        prediction.warn(WarningType::Data, later(self.lost_data()));
        prediction.warn(WarningType::Traffic, later(self.traffic.warnings(&self.snapshot)));
    }

    fn lost_data(&self) -> Vec<String> {
        let empties_node = self.drain.is_some() || self.named.iter().any(|it| kind_of(it) == NODE);
        // Its deletion cannot be taken back.
        let is_protected = |object: &InspectedObject| {
            let kept = self.snapshot.get(&object.meta().key()).map(InspectedObject::meta);
            kept.is_some_and(|it| {
                it.is_terminating() && it.finalizers.iter().any(|it| it.ends_with("-protection"))
            })
        };
        let doomed = self.snapshot.changed().filter(|(key, old, _)| {
            [CLAIM, VOLUME].contains(&kind_of(key)) && old.is_some_and(|it| !it.meta().is_terminating())
        });
        let doomed = doomed.filter_map(|(_, _, new)| new.filter(|it| is_protected(it)));
        let sentence = |object: &InspectedObject| {
            let key = object.meta().key();
            let loss = match kind_of(&key) {
                CLAIM | VOLUME if is_protected(object) => "would be deleted, once nothing uses it",
                CLAIM | VOLUME | ("", "Secret") => "would be deleted",
                POD if empties_node && object.meta().controller().is_none() => {
                    "would be deleted, and has no controller to make it again"
                }
                POD if empties_node
                    && items(&snapshot::json(object)["spec"]["volumes"])
                        .iter()
                        .any(|it| it["emptyDir"].is_object()) =>
                {
                    return Some(format!("{key} would lose what is in its emptyDir volumes"));
                }
                _ => return None,
            };
            let above =
                std::iter::successors(self.deleted_for(object), |it| self.deleted_for(it)).take(MAX_CHAIN);
            let mut chain = Vec::from_iter(above.map(|it| it.meta().key().to_string()));
            chain.reverse();
            Some(if chain.is_empty() {
                format!("{key} {loss}")
            } else {
                format!("{key} {loss}, through {}", chain.join(" → "))
            })
        };
        self.snapshot.deleted().chain(doomed).filter_map(sentence).collect()
    }

    /// The object whose deletion or decision takes this one with it.
    fn deleted_for(&self, object: &InspectedObject) -> Option<InspectedObject> {
        let (meta, key) = (object.meta(), object.meta().key());
        let goes = |it: &&InspectedObject| {
            self.snapshot
                .get(&it.meta().key())
                .is_none_or(|now| now.meta().is_terminating() || now.meta().uid != it.meta().uid)
        };
        let going = |key: Key| self.snapshot.last_version(&key).filter(goes);
        if self.named.contains(&key) || !goes(&object) {
            return None;
        }
        let claim = || {
            let reference = &snapshot::json(object)["spec"]["claimRef"];
            going(snapshot::key(CLAIM, text(&reference["namespace"]), text(&reference["name"])))
        };
        let defines = |crd: &&InspectedObject| defined_by(&snapshot::json(crd)) == kind_of(&key);
        let crd = || {
            self.named.iter().filter(|it| kind_of(it) == CRD).filter_map(|it| going(it.clone())).find(defines)
        };
        let namespace = |within: &Namespace| going(snapshot::key(NAMESPACE, "", within));
        let controller = |meta: &Meta| meta.controller().map(|it| it.uid.clone());
        (namespace(&meta.namespace).or_else(crd).or_else(claim))
            .or_else(|| self.snapshot.owners(meta).find(goes))
            .or_else(|| self.snapshot.owners(meta).find(|it| Some(it.meta().uid.clone()) == controller(meta)))
            .cloned()
    }
}
