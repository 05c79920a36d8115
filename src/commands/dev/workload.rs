//! The objects of an app that `shoal dev` waits for.

use anyhow::Result;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ResourceExt};
use shoal_sandbox::Sandbox;

/// An object that keeps pods running.
pub struct Workload {
    api: Api<DynamicObject>,
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Workload {
    pub fn of(sandbox: &Sandbox, object: &DynamicObject) -> Option<Self> {
        let kind = GroupVersionKind::try_from(object.types.as_ref()?).ok()?;
        let namespace = object.namespace()?;
        let keeps_pods = matches!(
            (kind.group.as_str(), kind.kind.as_str()),
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
                | ("", "ReplicationController")
        );
        let api = Api::namespaced_with(sandbox.client(), &namespace, &ApiResource::from_gvk(&kind));
        keeps_pods.then(|| Self {
            api,
            group: kind.group,
            kind: kind.kind,
            namespace,
            name: object.name_any(),
        })
    }

    /// How many pods are available, and how many are wanted.
    pub async fn availability(&self) -> Result<(u64, u64)> {
        let object = self.api.get(&self.name).await?.data;
        let count = |paths: [&str; 2]| paths.iter().find_map(|path| object.pointer(path)?.as_u64());
        let available = count(["/status/availableReplicas", "/status/numberAvailable"]).unwrap_or(0);
        // A DaemonSet's count is unknown until its controller has seen it.
        let wanted = count(["/spec/replicas", "/status/desiredNumberScheduled"]).unwrap_or(0);
        let unseen = object["status"]["observedGeneration"].is_null();
        Ok((available, wanted.max(unseen.into())))
    }
}
