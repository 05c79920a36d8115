//! The pod that empties a volume.

use serde_json::{Value, json};

use crate::storage::Volume;

/// The image that KCM uses, which a cluster that recycles can therefore pull.
const IMAGE: &str = "registry.k8s.io/build-image/debian-base:bookworm-v1.0.6";
pub(super) const NAME_PREFIX: &str = "recycler-for-";
/// Tells shoal's recycler pods from a user's pod of such a name.
pub(super) const LABEL: &str = "shoal.dev/recycler";

/// How one type of volume is emptied under the reclaim policy `Recycle`.
#[derive(Clone, Debug)]
pub struct Recycler {
    /// The least time that a pod gets, in seconds.
    pub minimum_timeout: i64,
    /// The time that it gets for each GiB of the volume, in seconds.
    pub timeout_increment: i64,
    template: Value,
}

/// Why a file is not the template of a recycler pod.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RecyclerTemplateError(String);

impl Recycler {
    /// A recycler with the built-in pod.
    pub fn new(minimum_timeout: i64, timeout_increment: i64) -> Self {
        let container = json!({
            "name": "pv-recycler", "image": IMAGE, "command": ["find", "/scrub", "-mindepth", "1", "-delete"],
            "volumeMounts": [{"name": "vol", "mountPath": "/scrub"}],
        });
        let spec = json!({"restartPolicy": "Never", "containers": [container], "volumes": [{"name": "vol"}]});
        Self { minimum_timeout, timeout_increment, template: json!({"spec": spec}) }
    }

    /// Runs this Pod, given in YAML or JSON, instead. Its first volume is replaced by the one to empty.
    pub fn with_template(self, text: &str) -> Result<Self, RecyclerTemplateError> {
        let template: Value = serde_saphyr::from_str(text)
            .map_err(|error| RecyclerTemplateError(error.without_snippet().to_string()))?;
        let pod = serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(template.clone());
        let pod = pod.map_err(|error| RecyclerTemplateError(error.to_string()))?;
        if pod.spec.and_then(|spec| spec.volumes).is_none_or(|volumes| volumes.is_empty()) {
            return Err(RecyclerTemplateError("the pod has no volume".into()));
        }
        Ok(Self { template, ..self })
    }

    /// The namespace of its pods.
    pub(super) fn namespace(&self) -> &str {
        self.template["metadata"]["namespace"].as_str().filter(|it| !it.is_empty()).unwrap_or("default")
    }

    /// The pod for `volume`, which has that `source` and may be reached only from the nodes of `node_affinity`.
    pub(super) fn pod(&self, volume: &Volume, mut source: Value, node_affinity: &Value) -> Value {
        let given = &self.template["metadata"];
        let mut metadata = json!({
            "namespace": self.namespace(), "name": format!("{NAME_PREFIX}{}", volume.meta.name),
            "labels": given["labels"], "annotations": given["annotations"],
        });
        metadata["labels"][LABEL] = "true".into();
        let mut spec = self.template["spec"].clone();
        let gibibytes = i64::try_from((volume.size().millis() / 1000) >> 30).unwrap_or(i64::MAX);
        let timeout = gibibytes.saturating_mul(self.timeout_increment).max(self.minimum_timeout);
        spec["activeDeadlineSeconds"] = json!(timeout.min(i32::MAX.into()));
        source["name"] = spec["volumes"][0]["name"].take();
        spec["volumes"][0] = source;
        // On another node, the same path holds someone else's data.
        if !node_affinity.is_null() {
            spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                node_affinity.clone();
        }
        json!({"metadata": metadata, "spec": spec})
    }
}
