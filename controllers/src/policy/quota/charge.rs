//! What one object costs a quota, as the API server's admission counts it, for `shoal plan`.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_actors::{Kind, KubernetesVersion, Object, Resource};

use super::measure::{self, QuotaResource, ScopedObjects};
use super::source_of;
use crate::features::{FeatureGates, Features};
use crate::views::quantity::Quantity;
use crate::views::quota::ResourceQuota;

/// Adds to the `status.used` of `quota` what an object of `resource` costs more once it has gone from `old` to `new`.
///
/// Returns the API server's words for a refusal, if that takes the quota past a limit, or if a new pod does not say how much
/// CPU or memory it takes.
#[doc(hidden)]
pub fn charge_quota(
    quota: &mut Value,
    resource: &Resource,
    [old, new]: [Option<&Value>; 2],
    version: KubernetesVersion,
) -> Option<String> {
    let (view, features) = (ResourceQuota::deserialize(&*quota).ok()?, FeatureGates::default().at(version));
    let (mut exceeded, mut unspecified) = (Vec::new(), Vec::new());
    for (name, limit) in &view.spec.hard {
        let Some(measure) = QuotaResource::of(name, features).filter(|it| it.counts(source_of(resource)))
        else {
            continue;
        };
        let [before, after] =
            [old, new].map(|object| object.and_then(|it| cost(&view, measure, resource, it, features)));
        let (added, used) =
            (after.unwrap_or_default() - before.unwrap_or_default(), view.status.used.get(name).copied());
        let used = used.unwrap_or_default();
        if added != Quantity::ZERO {
            quota["status"]["used"][name.as_str()] = json!((used + added).max(Quantity::ZERO));
        }
        if let (None, Some(pod)) = (old, new)
            && leaves_out(pod, name)
            && is_selected(&view, resource, pod, features)
        {
            unspecified.push(name.as_str());
        }
        if added > Quantity::ZERO && used + added > *limit {
            exceeded.push([added, used, *limit].map(|amount| format!("{name}={amount}")));
        }
    }
    let [requested, used, limited] =
        [0, 1, 2].map(|at| Vec::from_iter(exceeded.iter().map(|it| it[at].as_str())).join(","));
    let name = quota["metadata"]["name"].as_str()?;
    if !exceeded.is_empty() {
        return Some(format!(
            "exceeded quota: {name}, requested: {requested}, used: {used}, limited: {limited}"
        ));
    }
    (!unspecified.is_empty()).then(|| format!("failed quota: {name}: must specify {}", unspecified.join(",")))
}

/// Whether `limit` is one on CPU or memory, and a container of `pod` has no such amount.
fn leaves_out(pod: &Value, limit: &str) -> bool {
    let (side, name) = limit.split_once('.').unwrap_or(("requests", limit));
    let mut containers =
        ["initContainers", "containers"].iter().filter_map(|it| pod["spec"][it].as_array()).flatten();
    // The API server takes a missing request from the limit.
    let lacks =
        |container: &Value| [side, "limits"].iter().all(|it| container["resources"][it][name].is_null());
    ["cpu", "memory"].contains(&name) && pod["spec"]["resources"].is_null() && containers.any(lacks)
}

fn is_selected(quota: &ResourceQuota, resource: &Resource, pod: &Value, features: Features) -> bool {
    QuotaResource::of("pods", features).and_then(|pods| cost(quota, pods, resource, pod, features))
        > Some(Quantity::ZERO)
}

fn cost(
    quota: &ResourceQuota,
    measure: QuotaResource,
    resource: &Resource,
    object: &Value,
    features: Features,
) -> Option<Quantity> {
    fn only<K: Kind>(resource: &Resource, object: &Value) -> Vec<Arc<Object<K>>> {
        Vec::from_iter(
            (K::resource() == *resource).then(|| Object::from_json(object).ok()).flatten().map(Arc::new),
        )
    }
    let scopes = quota.spec.scopes();
    let mut scoped = ScopedObjects {
        pods: only(resource, object),
        claims: only(resource, object),
        services: only(resource, object),
        device_claims: Some(only(resource, object)),
        device_classes: None,
        features,
        objects: &|_| Some(1),
        is_scoped: !scopes.is_empty(),
        // A terminating pod counts until it is gone.
        now: Timestamp::MIN,
    };
    scoped.pods.retain(|pod| scopes.iter().all(|scope| measure::pod_is_in(scope, pod)));
    scoped.claims.retain(|claim| scopes.iter().all(|scope| measure::claim_is_in(scope, claim)));
    scoped.usage(measure)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::pod::Pod;

    #[test]
    fn a_pod_is_charged_while_it_can_run_and_refused_past_a_limit() {
        let pod = |phase| {
            let containers = json!([{"resources": {"requests": {"cpu": "600m"}}}]);
            json!({"metadata": {"name": "a"}, "spec": {"containers": containers}, "status": {"phase": phase}})
        };
        let hard = json!({"requests.cpu": "1", "count/pods": "9", "services": "0"});
        let mut quota = json!({"metadata": {"name": "q"}, "spec": {"hard": hard}});
        let mut charge = |old: Option<&Value>, new: Option<&Value>| {
            let refusal =
                charge_quota(&mut quota, &Pod::resource(), [old, new], KubernetesVersion::default());
            (quota["status"]["used"].to_string(), refusal.unwrap_or_default())
        };
        let (running, ended) = (pod("Running"), pod("Succeeded"));
        assert_eq!(
            charge(None, Some(&running)),
            (r#"{"count/pods":"1","requests.cpu":"600m"}"#.into(), String::new())
        );
        assert_eq!(charge(Some(&running), Some(&ended)).0, r#"{"count/pods":"1","requests.cpu":"0"}"#);
        assert_eq!(charge(None, Some(&running)).1, "");
        let refusal = "exceeded quota: q, requested: requests.cpu=600m, used: requests.cpu=600m, limited: requests.cpu=1";
        assert_eq!(charge(None, Some(&running)).1, refusal);
    }
}
