//! `shoal status` and `shoal explain` in a cluster where much is wrong at once.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use shoal_harness::{daemon_set, deployment, name, stateful_set};
use shoal_proto::v1::ListProblemsRequest;
use shoal_proto::v1::diagnostics_client::DiagnosticsClient;
use shoal_sandbox::{Metrics, Signal, SimulatedNode};

use super::explain::verdict;
use super::incidents::{self, DEAD_NODE, DRAINED_NODE, Incident, REPLAY_NODE, REPLAYED, object, with};
use super::*;

const FLAGS: &[&str] = &[
    // Two nodes have no heartbeats, and the API server is frozen for a moment.
    "--node-monitor-grace-period=1h",
    "--member-lease-duration=5m",
    "--horizontal-pod-autoscaler-sync-period=2s",
];

#[tokio::test]
async fn status_lists_each_incident_under_its_cause_and_nothing_healthy() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox().scheduler(true)).await?;
    cluster.start_ring(3, FLAGS).await?;
    let (metrics, incidents) = (Metrics::start(cluster).await?, incidents::all());
    metrics.set_default_usage("cpu", "52m");
    metrics.set_usage("busy", "web", "cpu", "95m");
    assert!(incidents.len() >= 25);
    try_join_all(incidents.iter().map(|it| it.namespace).chain(["shop"]).map(|it| cluster.namespace(it)))
        .await?;
    prepare(cluster).await?;
    for Incident { namespace, objects, triggers, .. } in &incidents {
        apply(cluster, namespace, objects).await?;
        kubectl(cluster, namespace, triggers).await?;
    }
    apply(cluster, "shop", &healthy()).await?;
    replay_statuses(cluster).await?;

    until("each incident under its cause", async || matches(&run_json(cluster, "status").await?, &incidents))
        .await?;
    eprintln!("{}", run(cluster, "status").await?);
    filters_narrow_the_list(cluster).await?;
    explain_agrees(cluster).await?;
    until("the metric", async || {
        let counts = try_join_all(cluster.replicas().iter().map(|it| it.metric("shoal_problems "))).await?;
        ensure!(counts.iter().sum::<f64>() == incidents.len() as f64, "{counts:?}");
        Ok(())
    })
    .await?;
    it_needs_no_api_server(cluster, incidents.len()).await?;

    metrics.set_usage("busy", "web", "cpu", "45m");
    for node in [DEAD_NODE, REPLAY_NODE] {
        cluster.delete::<Node>("", node).await?;
        cluster.nodes().add(SimulatedNode::new(node)).await?;
    }
    for Incident { namespace, cures, .. } in &incidents {
        kubectl(cluster, namespace, cures).await?;
    }
    // Without this, an empty list could only mean that the mended workloads are still starting.
    until("every Deployment to be available", async || {
        let all = cluster.list::<k8s_openapi::api::apps::v1::Deployment>("", "").await?;
        let late = all.iter().find(|it| it["status"]["unavailableReplicas"].as_u64() > Some(0));
        ensure!(late.is_none(), "{}", late.map_or(&Value::Null, |it| &it["metadata"]["namespace"]));
        Ok(())
    })
    .await?;
    until("an empty list", async || matches(&run_json(cluster, "status").await?, &[])).await?;
    assert_eq!(run(cluster, "status").await?, "Nothing is stuck.\n");
    Ok(())
}

/// 200 workloads, with some that only look suspicious.
fn healthy() -> Vec<Value> {
    let named = |prefix: &'static str, count| (0..count).map(move |index| format!("{prefix}-{index}"));
    let mut objects = Vec::from_iter(named("web", 10).map(|it| incidents::serving(&it)));
    objects.extend(named("app", 138).map(|it| deployment(&it, 1)));
    objects.extend(named("db", 20).map(|it| stateful_set(&it, 1)));
    objects.extend(named("agent", 2).map(|it| daemon_set(&it)));
    objects.extend(named("once", 14).map(|it| incidents::job(&it)));
    objects.extend(named("report", 14).map(|it| incidents::cron_job(&it, "0 0 29 2 *")));
    objects.extend([with(deployment("paused", 0), "spec paused", true), deployment("idle", 0)]);
    assert_eq!(objects.len(), 200);
    objects.extend(named("web", 10).chain(["idle".into()]).map(|it| incidents::service(&it, &it, "http")));
    objects.extend([incidents::ingress("web-0"), incidents::scaler("web-0", 1), incidents::budget("web-1")]);
    objects.push(incidents::claim("unused", "fast"));
    objects
}

/// What must be in force before the workloads come.
async fn prepare(cluster: &Cluster) -> Result<()> {
    cluster.nodes().add(SimulatedNode::new(DRAINED_NODE)).await?;
    let node = |name, ready, message| {
        let ready = json!({"type": "Ready", "status": ready, "message": message});
        let taint = json!({"key": "test", "effect": "NoSchedule"});
        json!({"metadata": {"name": name}, "spec": {"taints": [taint]}, "status": {"conditions": [ready]}})
    };
    cluster.create::<Node>("", &node(REPLAY_NODE, "True", "")).await?;
    cluster.create::<Node>("", &node(DEAD_NODE, "False", "its disk is gone")).await?;
    let webhook = json!({
        "name": "pods.policy.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": "https://127.0.0.1:1/"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "webhook"}},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
    });
    let class = json!({"provisioner": "csi.example", "volumeBindingMode": "WaitForFirstConsumer"});
    let shared = [
        object(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            "policy",
            json!({"webhooks": [webhook]}),
        ),
        object("storage.k8s.io/v1", "StorageClass", "fast", class),
    ];
    apply(cluster, "default", &shared).await?;
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    cluster.patch::<Namespace>("", "security", &restricted).await?;
    for (namespace, hard) in [("quota", json!({"pods": "0"})), ("limits", json!({"limits.cpu": "9"}))] {
        cluster
            .create::<ResourceQuota>(
                namespace,
                &json!({"metadata": {"name": "compute"}, "spec": {"hard": hard}}),
            )
            .await?;
    }
    let pod = with(shoal_harness::pod_template("probe"), "metadata name", "probe");
    for (namespace, refusal) in
        [("webhook", "webhook"), ("security", "violates"), ("quota", "exceeded"), ("limits", "must specify")]
    {
        until("the API server to refuse pods", async || {
            let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
            let answer = cluster.request(http::Method::POST, &path, Some(&pod)).await;
            ensure!(
                answer.as_ref().is_err_and(|it| it.root_cause().to_string().contains(refusal)),
                "{answer:?}"
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn apply(cluster: &Cluster, namespace: &str, objects: &[Value]) -> Result<()> {
    let documents = Vec::from_iter(objects.iter().map(Value::to_string)).join("\n---\n");
    Ok(cluster.apply_yaml(&documents, namespace).await.map(drop)?)
}

async fn kubectl(cluster: &Cluster, namespace: &str, lines: &[String]) -> Result<()> {
    for line in lines {
        // A patch comes last, and may hold spaces.
        let (words, patch) =
            line.split_once(" -p=").map_or((&**line, None), |(words, patch)| (words, Some(["-p", patch])));
        let args = ["-n", namespace].into_iter().chain(words.split(' ')).chain(patch.into_iter().flatten());
        cluster.kubectl(&Vec::from_iter(args)).await?;
    }
    Ok(())
}

/// Gives each pod on the node without a kubelet the status that a real one gave such a pod. The cluster suite recorded those.
async fn replay_statuses(cluster: &Cluster) -> Result<()> {
    let recorded: Value = serde_json::from_str(include_str!("kubelet-statuses.json"))?;
    let expected =
        incidents::all().iter().filter(|it| json!(it.objects).to_string().contains(REPLAY_NODE)).count();
    let pods = until("the pods", async || {
        let pods = cluster.list::<Pod>("", REPLAYED[0]).await?;
        ensure!(pods.len() == expected, "{} of {expected}", pods.len());
        Ok(pods)
    });
    for pod in pods.await? {
        let [fault, state] =
            REPLAYED.map(|label| pod["metadata"]["labels"][label].as_str().unwrap_or_default());
        let status =
            recorded[fault].get(state).with_context(|| format!("no record of {fault} as {state}"))?;
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
        cluster
            .patch::<Pod>(namespace, &format!("{}/status", name(&pod)), &json!({"status": status}))
            .await?;
    }
    Ok(())
}

/// Whether the answer has these incidents and nothing else, the widest first.
fn matches(answer: &Value, incidents: &[Incident]) -> Result<()> {
    let mut problems = Vec::from_iter(answer["problems"].as_array().context("no list")?);
    let width = |problem: &&Value| std::cmp::Reverse(problem["objects"].as_array().map(Vec::len));
    ensure!(problems.is_sorted_by_key(width) && answer["unexamined"] == json!([]), "{answer}");
    for Incident { namespace, cause, listed, .. } in incidents {
        let has_cause =
            |it: &&Value| cause.iter().all(|part| it["cause"].as_str().is_some_and(|it| it.contains(part)));
        let at = problems
            .iter()
            .position(has_cause)
            .with_context(|| format!("no {cause:?} among {}", json!(problems)))?;
        let problem = problems.remove(at);
        let objects = problem["objects"].as_array().into_iter().flatten().map(|key| {
            let [kind, within, name] =
                ["kind", "namespace", "name"].map(|field| key[field].as_str().unwrap_or_default());
            if ["", namespace].contains(&within) { format!("{kind} {name}") } else { key.to_string() }
        });
        ensure!(BTreeSet::from_iter(objects) == BTreeSet::from_iter(listed.iter().cloned()), "{problem}");
    }
    ensure!(problems.is_empty(), "it also lists {}", json!(problems));
    Ok(())
}

async fn filters_narrow_the_list(cluster: &Cluster) -> Result<()> {
    for (filter, expected) in [
        ("-n shop", &[][..]),
        ("-n quota", &["Service", "Deployment"]),
        ("svc -n quota", &["Service"]),
        ("pods -l fault=oom", &["Pod"]),
        ("-l fault=oom", &["ReplicaSet"]),
        ("-A cronjobs", &["CronJob", "CronJob"]),
    ] {
        until(filter, async || {
            let answer = run_json(cluster, &format!("status {filter}")).await?;
            let objects = answer["problems"]
                .as_array()
                .into_iter()
                .flatten()
                .flat_map(|it| it["objects"].as_array())
                .flatten();
            ensure!(json!(Vec::from_iter(objects.map(|it| &it["kind"]))) == json!(expected), "{answer}");
            Ok(())
        })
        .await?;
    }
    fails(run(cluster, "status -l a=b=c").await, "in -l: cannot read");
    fails(run(cluster, "status deploymnet").await, "did you mean deployment?");
    Ok(())
}

async fn explain_agrees(cluster: &Cluster) -> Result<()> {
    for (object, parts) in [
        ("svc port/web", &["is stuck, and has no backend", "htpp"][..]),
        ("endpoints selector/web", &["has no backend", "app=wbe"]),
        ("ingress selector/front", &["has no backend", "Service selector/web waits for a pod"]),
        ("svc quota/web", &["has no backend", "room in ResourceQuota"]),
        ("cronjob never/report", &["is stuck, and can never start"]),
        ("cronjob shop/report-0", &["is healthy, and has its next start at", "-02-29T"]),
        (
            "node drained",
            &["cannot be drained", "drain/web to allow the eviction of web-", "allows 0 evictions"],
        ),
        ("hpa busy/web", &["is stuck", "cpu at 95% against a target of 50%", "maximum of 1"]),
        (
            "hpa shop/web-0",
            &["is healthy", "cpu at 52% against a target of 50%", "within its tolerance of 10%"],
        ),
        ("hpa blind/web", &["is stuck", "no value for cpu, whose target is 50%", "missing request"]),
        ("deploy deadline/web", &["is stuck: Pod deadline/web-", "readiness"]),
        ("deploy rejected/web", &["is stuck: Pod rejected/web-", "OutOfcpu"]),
        ("sts webhook/db", &["is stuck", "ValidatingWebhookConfiguration policy"]),
        ("ns port", &["Something in Namespace port is stuck: Service port/web", "htpp"]),
        ("ns busy", &["is stuck: HorizontalPodAutoscaler busy/web"]),
        ("deploy port/wbe", &["does not exist (did you mean web?)"]),
        ("lease kube-system/kube-controller-manager", &["is unknown"]),
    ] {
        verdict(cluster, object, parts).await?;
    }
    Ok(())
}

async fn it_needs_no_api_server(cluster: &Cluster, expected: usize) -> Result<()> {
    let mut client = DiagnosticsClient::connect(format!("http://{}", address(cluster, 0).await?)).await?;
    let server = cluster.api_server().context("no API server")?;
    until("an answer while the API server is frozen", async || {
        server.signal(Signal::Stop)?;
        let answer = client.list_problems(ListProblemsRequest::default()).await;
        server.signal(Signal::Cont)?;
        let found = answer?.into_inner().problems;
        ensure!(found.len() == expected, "{found:?}");
        Ok(())
    })
    .await
}
