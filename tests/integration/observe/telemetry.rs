//! Traces, logs and metrics of one rollout.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use opentelemetry_proto::tonic::common::v1::any_value;
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Collector, Otlp, Replica, deployment, shoal, until};
use tokio::net::TcpListener;

const FLAGS: &[&str] = &["--logging-format=json", "-v=4"];

#[tokio::test]
async fn a_rollout_is_one_trace_across_replicas_and_protocols() -> Result<()> {
    let (cluster, collector) = (&Cluster::bare(Cluster::sandbox()).await?, Collector::start().await?);
    for (identity, protocol) in [("by-grpc", Otlp::Grpc), ("by-http", Otlp::Http)] {
        let mut command = shoal();
        command.envs(collector.variables(protocol)).env("OTEL_BSP_SCHEDULE_DELAY", "100");
        cluster.start_replica_from(command, identity, FLAGS)?;
    }
    cluster.balanced().await?;
    cluster.namespace("shop").await?;
    let replica = &cluster.replicas()[0];
    let series_at_rest = series(replica).await?;

    // Placement decides whether a Deployment and its ReplicaSets meet on one replica.
    let mut story = Vec::new();
    for index in 0..32 {
        story = rollout(cluster, &collector, &format!("web-{index}")).await?;
        if story.iter().any(|(protocol, _)| *protocol != story[0].0) {
            break;
        }
    }
    let replicas = BTreeSet::from_iter(story.iter().filter_map(|(_, span)| text(span, "shoal.replica")));
    ensure!(replicas == BTreeSet::from(["by-grpc", "by-http"]), "{replicas:?}");
    for (protocol, span) in story.iter().filter(|(_, span)| span.name.starts_with("reconcile ")) {
        let sender = if *protocol == Otlp::Grpc { "by-grpc" } else { "by-http" };
        ensure!(text(span, "shoal.replica") == Some(sender), "{span:?}");
        for name in ["key", "partition", "trigger", "queue_seconds", "result"] {
            ensure!(span.attributes.iter().any(|it| it.key == format!("shoal.{name}")), "{name}: {span:?}");
        }
    }

    spans_follow_the_conventions(cluster, &story)?;

    let trace = String::from_iter(story[0].1.trace_id.iter().map(|byte| format!("{byte:02x}")));
    for replica in cluster.replicas() {
        let log = replica.log();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let lines: Vec<Value> = whole_lines.map(serde_json::from_str).collect::<Result<_, _>>()?;
        ensure!(lines.iter().any(|line| line["span"]["trace_id"] == *trace), "no log line of {trace}");
    }

    let grown = Vec::from_iter(series(replica).await?.difference(&series_at_rest).cloned());
    ensure!(grown.iter().all(|it| it.starts_with("rest_client_requests_total")), "{grown:?}");
    for known in [
        "workqueue_depth{name=\"deployment\"}",
        "workqueue_adds_total{name=\"replicaset\"}",
        "workqueue_retries_total{name=\"job\"}",
        "workqueue_queue_duration_seconds_count{name=\"cronjob\"}",
        "workqueue_work_duration_seconds_count{name=\"statefulset\"}",
        "controller_runtime_reconcile_errors_total{controller=\"job-controller\"}",
        "controller_runtime_reconcile_time_seconds_count{controller=\"job-controller\"}",
        "leader_election_master_status{name=\"kube-controller-manager\"}",
        "process_cpu_seconds_total",
        "process_resident_memory_bytes",
    ] {
        ensure!(series_at_rest.contains(known), "{known} is not among {series_at_rest:#?}");
    }
    ensure!(replica.metric("rest_client_request_duration_seconds_count").await? > 0.0);

    a_silent_collector_holds_nothing_up(cluster).await
}

fn spans_follow_the_conventions(cluster: &Cluster, story: &[(Otlp, Span)]) -> Result<()> {
    let span = |name: &str| story.iter().map(|it| &it.1).find(|it| it.name == name).context(name.to_owned());
    let number = |span: &Span, name: &str| match span
        .attributes
        .iter()
        .find(|it| it.key == name)?
        .value
        .clone()?
        .value?
    {
        any_value::Value::IntValue(number) => Some(number),
        _ => None,
    };
    let (created, server) = (span("POST pods")?, cluster.admin().config().cluster_url);
    assert_eq!(number(created, "http.response.status_code"), Some(201));
    assert_eq!(number(created, "server.port"), server.port_u16().map(i64::from));
    assert_eq!([text(created, "server.address"), text(created, "error.type")], [server.host(), None]);
    let url = format!("https://{}/api/v1/namespaces/shop/pods", server.authority().context("host")?);
    ensure!(text(created, "url.full").is_some_and(|it| it.starts_with(&url)), "{created:?}");
    let reason = text(span("DELETE pods")?, "shoal.reason");
    ensure!(reason.is_some_and(|it| it.contains("Deployment shop/web")), "{reason:?}");
    for (name, attribute) in [
        ("Deployment changed", "k8s.deployment.name"),
        ("reconcile replicaset-controller", "k8s.replicaset.name"),
        ("DELETE pods", "k8s.pod.name"),
    ] {
        let span = span(name)?;
        ensure!(text(span, attribute).is_some_and(|it| it.starts_with("web-")), "{span:?}");
        assert_eq!(text(span, "k8s.namespace.name"), Some("shop"));
    }
    Ok(())
}

/// Rolls a new Deployment on to a second image, and returns that rollout's spans once they form one tree.
async fn rollout(cluster: &Cluster, collector: &Collector, name: &str) -> Result<Vec<(Otlp, Span)>> {
    cluster.create::<Deployment>("shop", &deployment(name, 2)).await?;
    cluster.wait_for::<Deployment>("shop", name, "/status/availableReplicas", 2).await?;
    let containers = json!([{"name": "app", "image": "app.example/app:2"}]);
    let patch = json!({"spec": {"template": {"spec": {"containers": containers}}}});
    cluster.patch::<Deployment>("shop", name, &patch).await?;
    cluster.kubectl(&["-n", "shop", "rollout", "status", "deployment", name, "--timeout=90s"]).await?;
    until("the rollout's spans", async || {
        let (mut spans, key) = (collector.spans(), format!("Deployment shop/{name}"));
        let is_root =
            |it: &&(_, Span)| it.1.name == "Deployment changed" && text(&it.1, "shoal.key") == Some(&key);
        let root = spans.iter().find(is_root).context("no root")?.1.clone();
        spans.retain(|(_, span)| span.trace_id == root.trace_id);
        let names = HashMap::<_, _>::from_iter(spans.iter().map(|(_, it)| (&it.span_id, it.name.as_str())));
        let mut edges = Vec::new();
        for (_, span) in spans.iter().filter(|(_, span)| span.span_id != root.span_id) {
            let parent =
                names.get(&span.parent_span_id).with_context(|| format!("{} has no parent", span.name))?;
            edges.push(format!("{parent} > {}", span.name));
        }
        let count = |edge: &str| edges.iter().filter(|it| *it == edge).count();
        ensure!(count("reconcile deployment-controller > POST replicasets.apps") == 1, "{edges:#?}");
        ensure!(count("reconcile replicaset-controller > POST pods") == 2, "{edges:#?}");
        ensure!(count("reconcile replicaset-controller > DELETE pods") == 2, "{edges:#?}");
        Ok(spans)
    })
    .await
}

/// The collector takes connections and never answers, and the queue has room for few spans.
async fn a_silent_collector_holds_nothing_up(cluster: &Cluster) -> Result<()> {
    cluster.stop_ring().await?;
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    let mut command = shoal();
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", silent.local_addr()?));
    command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000").env("OTEL_BSP_MAX_QUEUE_SIZE", "8");
    cluster.start_replica_from(command, "unheard", &[])?;
    let _unanswered = tokio::time::timeout(Duration::from_secs(90), silent.accept()).await??;
    cluster.create::<Deployment>("shop", &deployment("late", 20)).await?;
    cluster.wait_for::<Deployment>("shop", "late", "/status/availableReplicas", 20).await?;
    cluster.stop_ring().await
}

fn text<'a>(span: &'a Span, name: &str) -> Option<&'a str> {
    match span.attributes.iter().find(|it| it.key == name)?.value.as_ref()?.value.as_ref()? {
        any_value::Value::StringValue(text) => Some(text),
        _ => None,
    }
}

async fn series(replica: &Replica) -> Result<BTreeSet<String>> {
    let (_, text) = replica.http("/metrics").await?;
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    Ok(samples.filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned())).collect())
}
