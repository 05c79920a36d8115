//! What the differential scenarios cannot compare, as KCM has no answer for it.

use anyhow::{Result, ensure};
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy as Policy;
use serde_json::json;
use shoal_harness::Cluster;

/// The API server binds parameters through its REST mapper, so `configmap` gives a policy ConfigMaps.
pub async fn a_parameter_kind_in_lower_case_is_checked(cluster: &Cluster) -> Result<()> {
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let spec = json!({
        "paramKind": {"apiVersion": "v1", "kind": "configmap"}, "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "params.date.size() > 0"}],
    });
    cluster.create::<Policy>("", &json!({"metadata": {"name": "lower-case"}, "spec": spec})).await?;
    let policy = cluster.wait_for::<Policy>("", "lower-case", "/status/observedGeneration", 1).await?;
    let checked = policy["status"]["typeChecking"].to_string();
    ensure!(checked.contains("undefined field 'date'"), "{checked}");
    Ok(())
}
