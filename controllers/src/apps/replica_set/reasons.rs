//! Why a set creates or deletes pods, for `shoal history`.

use shoal_actors::Object;

use crate::apps::deployment::DESIRED_REPLICAS;
use crate::views::replica_set::PodSet;

/// Why a set that has `active` pods changes their number.
pub fn for_scaling<K: PodSet>(set: &Object<K>, active: i32) -> String {
    let (meta, wanted) = (&set.meta, set.spec().replicas);
    // Otherwise pods have come or gone as well, and the size that it had is not known.
    let is_resized = set.status().observed_generation < meta.generation && set.status().replicas == active;
    let deployment = meta.controller().filter(|owner| owner.kind == "Deployment");
    let deployment = deployment.map(|owner| format!("Deployment {}/{}", meta.namespace, owner.name));
    let is_whole = meta.annotations.get(DESIRED_REPLICAS) == Some(&wanted.to_string());
    match deployment {
        Some(deployment) if !is_resized => {
            format!("{} of {deployment} wants {wanted} and had {active}", meta.key())
        }
        Some(deployment) if is_whole && active > wanted => {
            format!("{deployment} went from {active} to {wanted}")
        }
        Some(deployment) => format!("{deployment} took {} from {active} to {wanted}", meta.key()),
        None if !is_resized => format!("{} wants {wanted} and had {active}", meta.key()),
        None => format!("{} went from {active} to {wanted}", meta.key()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::object;
    use crate::views::replica_set::ReplicaSet;

    #[test]
    fn only_a_change_of_size_is_called_that() {
        let cases = [
            // The generation that the status is about, the Deployment's size, the active pods, and the reason.
            (1, "3", 5, "Deployment shop/web went from 5 to 3"),
            (1, "5", 5, "Deployment shop/web took ReplicaSet shop/web-a from 5 to 3"),
            (2, "3", 5, "ReplicaSet shop/web-a of Deployment shop/web wants 3 and had 5"),
            (1, "3", 4, "ReplicaSet shop/web-a of Deployment shop/web wants 3 and had 4"),
        ];
        for (observed, desired, active, expected) in cases {
            let set = object::<ReplicaSet>(json!({
                "metadata": {
                    "namespace": "shop", "name": "web-a", "generation": 2, "annotations": {DESIRED_REPLICAS: desired},
                    "ownerReferences": [{"kind": "Deployment", "name": "web", "controller": true}],
                },
                "spec": {"replicas": 3},
                "status": {"observedGeneration": observed, "replicas": 5},
            }));
            assert_eq!(for_scaling(&set, active), expected);
        }
    }
}
