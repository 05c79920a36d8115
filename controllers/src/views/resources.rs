//! What pods and their containers ask for.

use serde::Deserialize;

use super::pod::{Container, ContainerStatus, Pod};
use super::quantity::{Amounts, Quantity};

/// The `resources` of a pod or a container.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// What is set aside for it.
    pub requests: Amounts,
    /// What it may use at most.
    pub limits: Amounts,
}

/// One of the two halves of [`Resources`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestOrLimit {
    /// The requests.
    Request,
    /// The limits.
    Limit,
}

impl Resources {
    /// The request or the limit for a resource.
    pub fn get(&self, bound: RequestOrLimit, resource: &str) -> Option<Quantity> {
        match bound {
            RequestOrLimit::Request => self.requests.get(resource),
            RequestOrLimit::Limit => self.limits.get(resource),
        }
    }
}

/// How much of a resource a container asks for, has been granted by its node, and runs with.
type Sizes = [Option<Quantity>; 3];

impl Pod {
    /// The most of a resource that it takes at any stage of its life, overhead included.
    pub fn total(&self, bound: RequestOrLimit, resource: &str) -> Quantity {
        // During a resize, a container counts with the larger of its old and new size.
        let largest = |[wanted, allocated, running]: Sizes| wanted.max(allocated).max(running);
        self.with_overhead(bound, resource, || self.total_of_containers(bound, resource, largest))
    }

    /// Like [`Pod::total`], as Kubernetes counts from 1.37: what moves from one container to another counts only once.
    pub fn total_by_stage_of_resize(&self, bound: RequestOrLimit, resource: &str) -> Quantity {
        let stages: [fn(Sizes) -> _; 3] = [
            |[wanted, ..]| wanted,
            |[wanted, allocated, _]| allocated.or(wanted),
            |[wanted, allocated, running]| running.or(allocated).or(wanted),
        ];
        let totals = stages.into_iter().map(|stage| self.total_of_containers(bound, resource, stage));
        self.with_overhead(bound, resource, || totals.max().unwrap_or_default())
    }

    fn with_overhead(
        &self,
        bound: RequestOrLimit,
        resource: &str,
        of_containers: impl FnOnce() -> Quantity,
    ) -> Quantity {
        let total =
            self.spec.resources.as_ref().and_then(|it| it.get(bound, resource)).unwrap_or_else(of_containers);
        // Overhead does not turn "no limit" into a limit.
        let overhead = self.spec.overhead.get(resource);
        total
            + overhead
                .filter(|_| bound == RequestOrLimit::Request || total > Quantity::ZERO)
                .unwrap_or_default()
    }

    /// Whether its resize was found not to fit its node, so that the new spec does not count.
    pub fn cannot_resize(&self) -> bool {
        self.condition("PodResizePending").is_some_and(|it| it.reason.as_deref() == Some("Infeasible"))
    }

    fn total_of_containers(
        &self,
        bound: RequestOrLimit,
        resource: &str,
        pick: fn(Sizes) -> Option<Quantity>,
    ) -> Quantity {
        let size = |container: &Container, states: &[ContainerStatus]| {
            let state = states.iter().find(|state| state.name == container.name && state.resources.is_some());
            let wanted =
                container.resources.get(bound, resource).filter(|_| state.is_none() || !self.cannot_resize());
            let allocated = state
                .filter(|_| bound == RequestOrLimit::Request)
                .and_then(|it| it.allocated_resources.get(resource));
            let running = state.and_then(|it| it.resources.as_ref()?.get(bound, resource));
            pick([wanted, allocated, running]).unwrap_or_default()
        };
        let (mut sidecars, mut starting) = (Quantity::ZERO, Quantity::ZERO);
        for container in self.spec.init_containers.iter() {
            if container.is_sidecar() {
                sidecars = sidecars + size(container, &self.status.init_container_statuses);
            } else {
                starting = starting.max(size(container, &[]) + sidecars);
            }
        }
        let containers = self.spec.containers.iter().map(|it| size(it, &self.status.container_statuses));
        starting.max(containers.sum::<Quantity>() + sidecars)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_pod_takes_the_most_of_any_stage() {
        let asks = |cpu: &str| json!({"requests": {"cpu": cpu}, "limits": {"cpu": cpu}});
        let app = |cpu| json!({"name": "app", "resources": asks(cpu)});
        let sidecar = |cpu| json!({"name": "side", "restartPolicy": "Always", "resources": asks(cpu)});
        let running = |cpu| json!([{"name": "app", "resources": asks(cpu)}]);
        let infeasible = json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]);
        let none = json!({});
        let cases: [(Value, &Value, [&str; 2]); 10] = [
            (json!({"containers": [app("1"), app("500m")]}), &none, ["1500m"; 2]),
            (json!({"containers": [app("1")], "initContainers": [app("3"), app("2")]}), &none, ["3"; 2]),
            (json!({"containers": [app("1")], "initContainers": [sidecar("1"), app("3")]}), &none, ["4"; 2]),
            (json!({"containers": [app("1")], "initContainers": [app("3"), sidecar("1")]}), &none, ["3"; 2]),
            (json!({"containers": [app("1")], "resources": asks("5")}), &none, ["5"; 2]),
            (json!({"containers": [app("1")], "overhead": {"cpu": "1"}}), &none, ["2"; 2]),
            (json!({"containers": [{"name": "app"}], "overhead": {"cpu": "1"}}), &none, ["1", "0"]),
            (json!({"containers": [app("1")]}), &json!({"containerStatuses": running("2")}), ["2"; 2]),
            (json!({"containers": [app("3")]}), &json!({"containerStatuses": running("2")}), ["3"; 2]),
            (
                json!({"containers": [app("99")]}),
                &json!({"containerStatuses": running("2"), "conditions": infeasible}),
                ["2"; 2],
            ),
        ];
        for (spec, status, expected) in cases {
            let pod = Pod::deserialize(json!({"spec": spec, "status": status})).unwrap();
            let totals = [RequestOrLimit::Request, RequestOrLimit::Limit]
                .map(|bound| pod.total(bound, "cpu").to_string());
            assert_eq!(totals, expected, "{spec} {status}");
        }
    }
}
