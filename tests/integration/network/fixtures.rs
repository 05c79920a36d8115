//! Services, their pods, and ways to wait for their endpoints.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Endpoints, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use shoal_harness::{Cluster, pod_template, until};
use shoal_sandbox::Release;

/// A Service that sends port 80 to the port `http` of the pods of app `web`. `spec` overrides that.
pub fn service(name: &str, spec: Value) -> Value {
    let mut service = json!({
        "metadata": {"name": name, "labels": {"tier": "front"}},
        "spec": {"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": "http"}]},
    });
    for (field, value) in spec.as_object().into_iter().flatten() {
        service["spec"][field] = value.clone();
    }
    service
}

/// A pod of app `web`, steered by the sandbox's annotations.
pub fn pod(name: &str, steering: &[(&str, &str)]) -> Value {
    let mut pod = pod_template("web");
    pod["metadata"]["name"] = name.into();
    pod["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": 8080}]);
    for (key, value) in steering {
        pod["metadata"]["annotations"][format!("sandbox.shoal.dev/{key}")] = (*value).into();
    }
    pod
}

/// Sets one of the sandbox's annotations on a pod.
pub async fn steer(cluster: &Cluster, ns: &str, pod: &str, key: &str, value: &str) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {format!("sandbox.shoal.dev/{key}"): value}}});
    cluster.patch::<Pod>(ns, pod, &patch).await.map(drop)
}

/// Pods in every state, and Services of every shape over them.
pub async fn create_pods_and_services(cluster: &Cluster, ns: &str) -> Result<()> {
    let mut named = pod("named", &[]);
    (named["spec"]["hostname"], named["spec"]["subdomain"]) = ("first".into(), "headless".into());
    let mut sidecar = pod("sidecar", &[("hold-termination", "true")]);
    let ports = json!([{"name": "http", "containerPort": 8081}]);
    sidecar["spec"]["containers"][0]["ports"].take();
    sidecar["spec"]["initContainers"] =
        json!([{"name": "proxy", "image": "app.example/proxy:1", "restartPolicy": "Always", "ports": ports}]);
    if cluster.release() == Release::V1_31 {
        // Its KCM does not find a sidecar's ports by name.
        sidecar["spec"]["containers"][0]["ports"] = sidecar["spec"]["initContainers"][0]["ports"].take();
    }
    let pods = [
        (named, "Running"),
        (sidecar, "Running"),
        (pod("unready", &[("ready", "false")]), "Running"),
        (pod("succeeded", &[("exit-code", "0")]), "Succeeded"),
        (pod("failed", &[("exit-code", "1")]), "Failed"),
    ];
    for (pod, phase) in pods {
        cluster.create::<Pod>(ns, &pod).await?;
        cluster.wait_for::<Pod>(ns, shoal_harness::name(&pod), "/status/phase", phase).await?;
    }
    let ports = json!([
        {"name": "http", "port": 80, "targetPort": "http", "appProtocol": "http"},
        {"name": "dns", "port": 53, "protocol": "UDP"},
    ]);
    let services = [
        ("plain", json!({"ports": [{"port": 80}]})),
        ("ports", json!({"ports": ports})),
        ("dual", json!({"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]})),
        ("headless", json!({"clusterIP": "None", "ports": null})),
        ("eager", json!({"publishNotReadyAddresses": true})),
        ("near", json!({"trafficDistribution": distribution(cluster, "PreferSameNode")})),
        ("unmatched", json!({"ports": [{"port": 80, "targetPort": "none"}]})),
        ("empty", json!({"selector": {"app": "none"}})),
        ("external", json!({"type": "ExternalName", "externalName": "db.example"})),
        ("manual", json!({"selector": null})),
    ];
    for (name, spec) in services {
        cluster.create::<Service>(ns, &service(name, spec)).await?;
    }
    let target = json!({"kind": "Node", "name": "db", "apiVersion": "v1"});
    let manual = json!({
        "metadata": {"name": "manual", "labels": {"by": "hand"}, "annotations": {"note": "kept"}},
        "subsets": [{
            "addresses": [{"ip": "192.0.2.1", "hostname": "db", "targetRef": target}, {"ip": "2001:db8::1"}],
            "notReadyAddresses": [{"ip": "192.0.2.2", "nodeName": "db"}],
            "ports": [{"name": "http", "port": 80}, {"name": "sql", "port": 5432, "appProtocol": "sql"}],
        }],
    });
    cluster.create::<Endpoints>(ns, &manual).await?;
    for name in ["plain", "ports", "dual", "headless", "near"] {
        ready(cluster, ns, name, &["named", "sidecar"]).await?;
    }
    ready(cluster, ns, "eager", &["named", "sidecar", "unready"]).await?;
    ready(cluster, ns, "empty", &[]).await?;
    slices(cluster, ns, "unmatched", &[3]).await?;
    cluster.wait_for::<Endpoints>(ns, "unmatched", "/subsets", Value::Null).await?;
    slices(cluster, ns, "dual", &[1, 1, 2, 2]).await?;
    slices(cluster, ns, "manual", &[1, 2]).await.map(drop)
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

async fn slices_of(cluster: &Cluster, ns: &str, service: &str) -> Result<Vec<Value>> {
    cluster.list::<EndpointSlice>(ns, &format!("kubernetes.io/service-name={service}")).await
}

/// Waits until a Service's slices have these numbers of endpoints, smallest first.
pub async fn slices(cluster: &Cluster, ns: &str, service: &str, sizes: &[usize]) -> Result<Vec<Value>> {
    until(&format!("slices of {sizes:?} for {service}"), async || {
        let slices = slices_of(cluster, ns, service).await?;
        let mut found: Vec<_> = slices.iter().map(|slice| items(&slice["endpoints"]).count()).collect();
        found.sort_unstable();
        ensure!(found == sizes, "{found:?}");
        Ok(slices)
    })
    .await
}

/// Waits until both the slices and the Endpoints of a Service have exactly these pods as ready.
pub async fn ready(cluster: &Cluster, ns: &str, service: &str, pods: &[&str]) -> Result<()> {
    until(&format!("{pods:?} to be ready behind {service}"), async || {
        let (slices, endpoints) =
            (slices_of(cluster, ns, service).await?, cluster.get::<Endpoints>(ns, service).await?);
        ensure!(!slices.is_empty(), "no slice");
        let sliced = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        let sliced: Vec<_> = sliced.filter(|endpoint| endpoint["conditions"]["ready"] == true).collect();
        let listed = items(&endpoints["subsets"]).flat_map(|subset| items(&subset["addresses"])).collect();
        for entries in [sliced, listed] {
            let mut names: Vec<_> =
                entries.iter().filter_map(|it| it["targetRef"]["name"].as_str()).collect();
            names.sort_unstable();
            names.dedup();
            ensure!(names == pods, "{names:?}");
        }
        Ok(())
    })
    .await
}

/// `wanted`, unless the cluster is of 1.31, which has only one traffic distribution.
pub fn distribution(cluster: &Cluster, wanted: &'static str) -> &'static str {
    if cluster.release() == Release::V1_31 { "PreferClose" } else { wanted }
}
