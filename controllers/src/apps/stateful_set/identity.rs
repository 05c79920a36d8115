//! What belongs to an ordinal: a name, labels, volumes, and claims with their owners.

use serde_json::{Value, json};
use shoal_actors::{Meta, Name, Object, Owner};

use crate::apps::revision::POD_LABEL;
use crate::pods::template::Template;
use crate::views::stateful_set::{RetentionPolicy, StatefulSet};

pub const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

type Set = Object<StatefulSet>;

/// A pod's number. It is wide enough for the sum of any start and count.
pub type Ordinal = i64;

/// Splits `PREFIX-ORDINAL`. Leading zeros are refused, so that no two pod names have the same ordinal.
pub fn split(name: &str) -> Option<(&str, Ordinal)> {
    let (prefix, digits) = name.rsplit_once('-')?;
    let is_plain = digits == "0" || !digits.starts_with('0');
    Some((prefix, digits.parse().ok().filter(|_| is_plain)?))
}

/// The ordinal of `pod`, if it is named after `set`.
pub fn ordinal(set: &Set, pod: &Meta) -> Option<Ordinal> {
    split(&pod.name).filter(|(prefix, _)| set.meta.name == *prefix).map(|(_, ordinal)| ordinal)
}

pub fn pod_name(set: &Set, ordinal: Ordinal) -> Name {
    format!("{}-{ordinal}", set.meta.name).into()
}

/// The names of a pod's claims, in the order of the templates.
pub fn claim_names(set: &Set, ordinal: Ordinal) -> impl Iterator<Item = Name> {
    let templates = set.spec.volume_claim_templates.iter();
    templates.map(move |it| format!("{}-{}", it.metadata.name, pod_name(set, ordinal)).into())
}

pub fn labels(set: &Set, ordinal: Ordinal) -> [(&'static str, String); 2] {
    [(NAME_LABEL, pod_name(set, ordinal).to_string()), (INDEX_LABEL, ordinal.to_string())]
}

/// The body of a pod.
pub fn pod(set: &Set, ordinal: Ordinal, template: &Template, revision: &Name) -> Value {
    let (mut pod, name) = (template.pod(&set.meta), pod_name(set, ordinal));
    pod["metadata"]["name"] = json!(name);
    for (key, value) in labels(set, ordinal).into_iter().chain([(POD_LABEL, revision.to_string())]) {
        pod["metadata"]["labels"][key] = value.into();
    }
    let spec = &mut pod["spec"];
    spec["hostname"] = json!(name);
    spec["subdomain"] = json!(set.spec.service_name);
    let claimed = set.spec.volume_claim_templates.iter().zip(claim_names(set, ordinal));
    let claimed = claimed
        .map(|(it, claim)| json!({"name": it.metadata.name, "persistentVolumeClaim": {"claimName": claim}}));
    let mut volumes: Vec<Value> = Vec::new();
    for volume in claimed.chain(spec["volumes"].as_array().into_iter().flatten().cloned()) {
        if volumes.iter().all(|it| it["name"] != volume["name"]) {
            volumes.push(volume);
        }
    }
    spec["volumes"] = volumes.into();
    pod
}

/// The body of the claim `name`, from the template at `position` in `spec`, which is the set's as JSON.
pub fn claim(set: &Set, spec: &Value, position: usize, name: &Name) -> Value {
    let template = &spec["volumeClaimTemplates"][position];
    let fields = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut labels = fields(&template["metadata"]["labels"]);
    labels.extend(fields(&spec["selector"]["matchLabels"]));
    let mut metadata = Value::Object(fields(&template["metadata"]));
    metadata["name"] = json!(name);
    metadata["namespace"] = json!(set.meta.namespace);
    metadata["labels"] = labels.into();
    if set.spec.retention.when_deleted == RetentionPolicy::Delete {
        let mut owners = metadata["ownerReferences"].as_array().cloned().unwrap_or_default();
        if owners.iter().all(|it| it["controller"] != true) {
            owners.push(json!(set.meta.as_controller()));
        }
        metadata["ownerReferences"] = owners.into();
    }
    json!({"metadata": metadata, "spec": template["spec"]})
}

/// Whether `owner` names the pod `name`, of any UID.
pub fn names_pod(owner: &Owner, name: &Name) -> bool {
    owner.group().is_empty() && owner.kind == "Pod" && owner.name == *name
}

fn names_set(owner: &Owner, set: &Set) -> bool {
    owner.is(&set.meta.resource) && owner.name == set.meta.name
}

/// Whether another controller keeps the retention policy from deleting a claim of the pod `name`.
pub fn has_other_controller(set: &Set, claim: &Meta, name: &Name) -> bool {
    let policy = &set.spec.retention;
    [policy.when_deleted, policy.when_scaled].contains(&RetentionPolicy::Delete)
        && claim.controller().is_some_and(|it| !names_set(it, set) && !names_pod(it, name))
}

/// The owner references that make the garbage collector carry out the retention policy, or `None` if `claim` needs no
/// change.
pub fn desired_owners(set: &Set, claim: &Meta, pod: &Meta, is_surplus: bool) -> Option<Vec<Owner>> {
    let owners = claim.owners.iter().cloned();
    let (ours, mut owners): (Vec<_>, Vec<_>) =
        owners.partition(|it| names_set(it, set) || names_pod(it, &pod.name));
    // An earlier set or pod of this name owns the claim, so leave it to the garbage collector.
    if ours.iter().any(|it| it.uid != set.meta.uid && it.uid != pod.uid) {
        return None;
    }
    let policy = &set.spec.retention;
    let wanted = if has_other_controller(set, claim, &pod.name) {
        None
    } else if is_surplus && policy.when_scaled == RetentionPolicy::Delete {
        Some(pod.as_controller())
    } else {
        (policy.when_deleted == RetentionPolicy::Delete).then(|| set.meta.as_controller())
    };
    let identity_of = |it: &Owner| (it.uid.clone(), it.controller);
    if ours.iter().map(identity_of).eq(wanted.iter().map(identity_of)) {
        return None;
    }
    owners.extend(wanted);
    Some(owners)
}
