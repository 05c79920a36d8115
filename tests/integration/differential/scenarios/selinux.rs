use std::collections::BTreeSet;

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim as Claim};
use k8s_openapi::api::storage::v1::CSIDriver;
use serde_json::{Value, json};

use super::storage::{claim, config, pod, using, volume};
use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    Vec::from_iter((!super::is_old()).then(|| Scenario::new("storage-selinux", conflicts).on(config())))
}

async fn conflicts(side: &Side<'_>) -> Result<()> {
    for (driver, mounts) in [("labels.example", true), ("plain.example", false)] {
        let spec = json!({"attachRequired": false, "seLinuxMount": mounts});
        side.create::<CSIDriver>("", &json!({"metadata": {"name": driver}, "spec": spec})).await?;
    }
    let label = |level: &str, kind: &str| json!({"seLinuxOptions": {"level": level, "type": kind}});
    let (one, two) = (label("s0:c1", ""), label("s0:c2", ""));
    let recursive = json!({"seLinuxOptions": {"level": "s0:c1"}, "seLinuxChangePolicy": "Recursive"});
    let container = |name: &str, context: &Value| {
        let mounts = json!([{"name": "data", "mountPath": "/data"}]);
        json!({"name": name, "image": "a", "securityContext": context, "volumeMounts": mounts})
    };
    let shared =
        |context: &Value| json!({"securityContext": context, "containers": [container("a", &Value::Null)]});
    let own = |contexts: [&Value; 2]| json!({"containers": [container("a", contexts[0]), container("b", contexts[1])]});
    let privileged =
        json!({"securityContext": two, "containers": [container("a", &json!({"privileged": true}))]});
    let pairs = [
        ("same", [shared(&one), own([&one, &Value::Null])]),
        ("plain", [shared(&one), shared(&two)]),
        ("defaulted", [shared(&one), shared(&label("s0:c1", "a_t"))]),
        ("unmounted", [shared(&one), json!({"securityContext": two})]),
        ("unlabelled", [shared(&one), shared(&json!({}))]),
        ("unlabelled-recursive", [shared(&recursive), shared(&json!({}))]),
        ("no-level", [shared(&one), shared(&label("", "a_t"))]),
        ("privileged", [shared(&one), privileged]),
        ("types", [shared(&label("s0:c1", "a_t")), shared(&label("s0:c1", "b_t"))]),
        ("policies", [shared(&one), shared(&recursive)]),
        ("twice", [shared(&one), own([&one, &two])]),
        ("levels", [shared(&one), shared(&two)]),
    ];
    let runs = pairs.into_iter().map(async |(case, specs)| {
        let name = &format!("selinux-{case}");
        let driver = if case == "plain" { "plain.example" } else { "labels.example" };
        volume(side, name, "2Gi", json!({"csi": {"driver": driver, "volumeHandle": name}})).await?;
        claim(side, name, json!({"volumeName": name})).await?;
        side.wait_for::<Claim>(side.ns, name, "/status/phase", "Bound").await?;
        for (at, mut spec) in specs.into_iter().enumerate() {
            spec["volumes"] = using(name, "")["volumes"].take();
            pod(side, &format!("{case}-{at}"), spec).await?;
        }
        anyhow::Ok(())
    });
    try_join_all(runs).await?;
    side.wait_for_event(side.ns, "twice-1", "MultipleSELinuxLabels").await?;
    side.wait_for_event(side.ns, "levels-0", "SELinuxLabelConflict").await?;
    side.checkpoint("told").await?;

    let events = side.list::<Event>(side.ns, "").await?;
    let ours = events.iter().filter(|it| it["source"]["component"] == "selinux_warning");
    let messages = ours.map(|it| format!("{}: {}", it["involvedObject"]["name"], it["message"]));
    side.note("messages", json!(BTreeSet::from_iter(messages)));
    Ok(())
}
