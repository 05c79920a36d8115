//! The dashboard and the alert rules, against promtool and a real Prometheus that scrapes the chart's pods.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, until};
use shoal_sandbox::{Manifest, Output, Process, free_port};

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/monitoring/alerts.yaml");
const RULE_TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/monitoring/alerts_test.yaml");
const DASHBOARD: &str = include_str!("../../deploy/monitoring/dashboard.json");

#[test]
fn each_alert_fires_when_it_should() -> Result<()> {
    for args in [["check", "rules", RULES], ["test", "rules", RULE_TESTS]] {
        let output =
            Command::new("promtool").args(args).output().context("this suite needs promtool on PATH")?;
        ensure!(output.status.success(), "{}", String::from_utf8([output.stdout, output.stderr].concat())?);
    }
    let tests = std::fs::read_to_string(RULE_TESTS)?;
    for alert in
        std::fs::read_to_string(RULES)?.lines().filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} never fires in {RULE_TESTS}");
    }
    Ok(())
}

#[tokio::test]
async fn every_query_finds_real_series() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox_for_chart()).await?;
    let seed = Manifest::parse(include_str!("../../deploy/static-pod.yaml"))?;
    let seed = cluster.nodes().run_static_pod("node-0", &seed).await?;
    cluster.install().await?;
    cluster.wait_for::<StatefulSet>("kube-system", "shoal", "/status/readyReplicas", 3).await?;
    let port = free_port()?;
    let _server = start_prometheus(&cluster, port.addr())?;
    let prometheus = Prometheus(kube::Config::new(format!("http://{port}").parse()?).try_into()?);
    until("three targets", async || prometheus.expect(r#"count(up{job="shoal"} == 1) == 3"#).await).await?;

    // A handover, some work, and some that fails.
    cluster.delete::<Pod>("kube-system", &seed).await?;
    cluster.wait_for_chart_pods(3).await?;
    let quota = json!({"metadata": {"name": "few"}, "spec": {"hard": {"pods": "2"}}});
    cluster.create::<ResourceQuota>("default", &quota).await?;
    cluster.wait_for::<ResourceQuota>("default", "few", "/status/hard/pods", "2").await?;
    cluster.create::<Deployment>("default", &deployment("web", 3)).await?;

    check_dashboard(&prometheus).await?;
    check_rules(&prometheus).await
}

fn start_prometheus(cluster: &Cluster, address: SocketAddr) -> Result<Process> {
    let target = |index| Some(cluster.nodes().process("kube-system", &format!("shoal-{index}"))?.http());
    let targets: Vec<_> = (0..3).filter_map(target).collect();
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [RULES],
        "scrape_configs": [{"job_name": "shoal", "static_configs": [{"targets": targets}]}],
    });
    std::fs::write(cluster.dir().join("prometheus.yml"), config.to_string())?;
    let mut command = Command::new("prometheus");
    command.current_dir(cluster.dir()).args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
    command.arg(format!("--web.listen-address={address}"));
    Process::spawn(command, Output::Log(cluster.dir().join("prometheus.log")))
        .context("this suite needs prometheus on PATH")
}

/// Every panel shows a number, under the label that its legend names.
async fn check_dashboard(prometheus: &Prometheus) -> Result<()> {
    let filled =
        DASHBOARD.replace("$job", "shoal").replace("$instance", ".+").replace("$__rate_interval", "5m");
    let dashboard: Value = serde_json::from_str(&filled)?;
    let mut queries = Vec::new();
    for target in items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])) {
        queries.push((text(&target["expr"]), text(&target["legendFormat"]).trim_matches(['{', '}'])));
    }
    for variable in items(&dashboard["templating"]["list"]).filter(|it| it["type"] == "query") {
        let arguments = text(&variable["query"]).trim_start_matches("label_values(").trim_end_matches(')');
        queries.push(arguments.rsplit_once(", ").context("a variable does not use label_values")?);
    }
    assert!(queries.len() > 20);
    for (query, label) in queries {
        until(query, async || {
            let series = prometheus.expect(query).await?;
            ensure!(items(&series).any(|it| it["value"][1] != "NaN"), "only NaN");
            ensure!(
                label.is_empty() || items(&series).all(|it| it["metric"][label].is_string()),
                "no {label}"
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// An alert's own query is empty while all is well, so each of its selectors is asked alone.
async fn check_rules(prometheus: &Prometheus) -> Result<()> {
    let groups = prometheus.get("rules").await?;
    for rule in items(&groups["groups"]).flat_map(|group| items(&group["rules"])) {
        assert_eq!(rule["health"], "ok", "{rule}");
        let selectors = text(&rule["query"]).split_inclusive('}').filter_map(|part| {
            let name = part[..part.find('{')?].rfind([' ', '(']).map_or(0, |before| before + 1);
            Some(&part[name..])
        });
        let selectors = Vec::from_iter(selectors);
        assert!(!selectors.is_empty(), "{rule}");
        for selector in selectors {
            prometheus.expect(selector).await?;
        }
    }
    until("the quota to be the only trouble", async || {
        let alerts = prometheus.get("alerts").await?;
        // A busy machine may cost a replica its Lease once.
        let raised =
            items(&alerts["alerts"]).filter(|it| it["labels"]["alertname"] != "ShoalLosingPartitions");
        let raised = raised.map(|it| (text(&it["labels"]["alertname"]), text(&it["labels"]["controller"])));
        ensure!(
            BTreeSet::from_iter(raised) == [("ShoalKeysFailing", "replicaset-controller")].into(),
            "{alerts}"
        );
        Ok(())
    })
    .await
}

/// Its HTTP API. Any HTTP client would do, and `kube` is at hand.
struct Prometheus(kube::Client);

impl Prometheus {
    async fn get(&self, path: &str) -> Result<Value> {
        let request = http::Request::get(format!("/api/v1/{path}")).body(Vec::new())?;
        Ok(self.0.request::<Value>(request).await?["data"].take())
    }

    /// The series of a query, of which there must be one at least.
    async fn expect(&self, query: &str) -> Result<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let series = self.get(&format!("query?query={encoded}")).await?["result"].take();
        ensure!(items(&series).next().is_some(), "{query} finds nothing");
        Ok(series)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
