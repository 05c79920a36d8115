use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use serde_json::json;
use shoal_harness::{Cluster, pod_template};

use crate::differential::{PairConfig, Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    // Without that plugin, a pod does not wait for its account.
    let sandbox = Cluster::sandbox().api_server_arg("--disable-admission-plugins=ServiceAccount");
    let config =
        PairConfig { sandbox, flags: &["--kube-api-qps=20"], ..PairConfig::new("no-account-admission") };
    vec![
        Scenario::new("service-account", default_account),
        Scenario::new("service-account-unenforced", default_account).on(config),
    ]
}

async fn default_account(side: &Side<'_>) -> Result<()> {
    let mut pod = pod_template("user");
    pod["metadata"]["generateName"] = "user-".into();
    let pod = side.create::<Pod>(side.ns, &pod).await?;
    side.note("the pod's account", pod["spec"]["serviceAccountName"].clone());
    side.wait_for::<Pod>(side.ns, shoal_harness::name(&pod), "/status/phase", "Running").await?;
    side.patch::<ServiceAccount>(side.ns, "default", &json!({"automountServiceAccountToken": false})).await?;
    side.checkpoint("an edited account is left alone").await?;

    side.delete::<ServiceAccount>(side.ns, "default").await?;
    side.wait_for::<ServiceAccount>(side.ns, "default", "/metadata/name", "default").await.map(drop)
}
