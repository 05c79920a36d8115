//! What the chart's account may do. The differential tests run every controller under it.

use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use k8s_openapi::api::flowcontrol::v1::FlowSchema;
use k8s_openapi::api::rbac::v1::RoleBinding;
use serde_json::Value;
use shoal_harness::manifests;

use super::*;

const ACCOUNT: &str = "system:serviceaccount:kube-system:shoal";

async fn allowed(cluster: &Cluster, user: &str, attributes: &Value) -> Result<bool> {
    let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
    Ok(cluster.create::<SubjectAccessReview>("", &review).await?["status"]["allowed"] == true)
}

/// So whatever works under the chart's roles works under kubeadm's.
pub async fn are_within_kubeadms(cluster: &Cluster) -> Result<()> {
    let mut checked = 0;
    for role in manifests()?.objects().filter(|it| it["metadata"]["name"] == "shoal") {
        for rule in role["rules"].as_array().into_iter().flatten() {
            let each = |field: &str| rule[field].as_array().into_iter().flatten().filter_map(Value::as_str);
            for (resource, verb) in each("resources").flat_map(|it| each("verbs").map(move |verb| (it, verb)))
            {
                let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                let attributes = json!({
                    "group": rule["apiGroups"][0], "resource": resource, "subresource": subresource, "verb": verb,
                    "namespace": role["metadata"]["namespace"], "name": rule["resourceNames"][0],
                });
                for user in [ACCOUNT, "system:kube-controller-manager"] {
                    assert!(allowed(cluster, user, &attributes).await?, "{user} may not {attributes}");
                }
                checked += 1;
            }
        }
    }
    assert!(checked > 0);
    let token = |namespace, name| json!({"verb": "create", "resource": "serviceaccounts", "subresource": "token", "namespace": namespace, "name": name});
    for attributes in [token(SYSTEM, "default"), token("default", "job-controller")] {
        assert!(!allowed(cluster, ACCOUNT, &attributes).await?, "{attributes}");
    }
    Ok(())
}

pub async fn let_people_look_or_act(cluster: &Cluster) -> Result<()> {
    for (role, may_act) in [("shoal-viewer", false), ("shoal-operator", true)] {
        let binding = json!({
            "metadata": {"name": role},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": role}],
        });
        cluster.create::<RoleBinding>(SYSTEM, &binding).await?;
        let cases = [
            ("get", "shoal.dev", "rings", "", "shoal", true),
            ("create", "shoal.dev", "rings", "reconcile", "shoal", may_act),
            ("create", "shoal.dev", "rings", "drain", "shoal", may_act),
            ("create", "", "pods", "portforward", "shoal-4", true),
            ("create", "", "pods", "portforward", "etcd-node-0", false),
        ];
        for (verb, group, resource, subresource, name, expected) in cases {
            let attributes = json!({
                "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                "namespace": SYSTEM, "name": name,
            });
            until(&format!("{role} to be answered {expected} for {attributes}"), async || {
                ensure!(allowed(cluster, role, &attributes).await? == expected);
                Ok(())
            })
            .await?;
        }
    }
    Ok(())
}

pub async fn put_the_ring_before_other_requests(cluster: &Cluster) -> Result<()> {
    let ours = cluster.get::<FlowSchema>("", "shoal").await?["metadata"]["uid"].take();
    let client = cluster.user(ACCOUNT, None)?.client()?;
    for (path, expected) in
        [("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", true), ("/api/v1/pods", false)]
    {
        let answer = client.send(http::Request::get(path).body(Vec::new().into())?).await?;
        let schema = answer.headers().get("x-kubernetes-pf-flowschema-uid").context("no schema")?.to_str()?;
        assert_eq!(ours == schema, expected, "{path}");
    }
    Ok(())
}

/// The audit log has the writes. A denied read is in a replica's log, which the harness checks.
pub fn denied_nothing(cluster: &Cluster) -> Result<()> {
    let audit = cluster.audit()?;
    assert!(audit.iter().any(|it| it.user == ACCOUNT && it.object.resource == "leases" && it.succeeded()));
    assert_eq!(audit.iter().find(|it| it.code == 403), None);
    Ok(())
}
