//! The commands of the operator's program.

use anyhow::{Context, Result, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};
use shoal_harness::until;
use shoal_sandbox::Manifest;

use crate::installed::{ACCOUNT, CALLER, Installed, NS, manifest};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The lines of a plan: `+ Kind name` for a creation, `- Kind name` for a deletion, and each warning after its type.
async fn plan(cluster: &Installed, arguments: &str) -> Result<Vec<String>> {
    let answer: Value = serde_json::from_str(&cluster.run(&format!("plan -o json {arguments}")).await?)?;
    ensure!(answer["partial"].is_null(), "{answer}");
    let written =
        Vec::from_iter(cluster.audit()?.into_iter().filter(|it| it.user == CALLER && !it.is_dry_run));
    ensure!(written.is_empty(), "{written:?}");
    let text = |value: &Value| value.as_str().unwrap_or("*").to_owned();
    let entries = |sign, list| {
        items(&answer[list]).map(move |it| format!("{sign} {} {}", text(&it["kind"]), text(&it["name"])))
    };
    let warnings =
        items(&answer["warnings"]).map(|it| format!("{}: {}", text(&it["type"]), text(&it["message"])));
    Ok(entries('+', "creates").chain(entries('-', "deletes")).chain(warnings).collect())
}

async fn plan_file(cluster: &Installed, object: &Value) -> Result<Vec<String>> {
    let file = cluster.dir().join("planned.json");
    std::fs::write(&file, object.to_string())?;
    plan(cluster, &format!("-f {}", file.display())).await
}

fn expect(lines: &[String], present: &[&str], absent: &[&str]) -> Result<()> {
    let has = |part: &&str| lines.iter().any(|line| line.contains(part));
    ensure!(
        present.iter().all(has) && !absent.iter().any(has),
        "{lines:#?}\nshould have {present:?}, and not {absent:?}"
    );
    Ok(())
}

pub async fn it_has_a_version_and_one_definition(cluster: &Installed) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    ensure!(cluster.run("--version").await? == format!("database {version} (shoal {version})\n"));
    ensure!(Manifest::parse(&cluster.run("crds").await?)?.objects().len() == 1);
    let crd = cluster.get::<CustomResourceDefinition>("", "databases.example.com").await?;
    let versions = Vec::from_iter(
        items(&crd["spec"]["versions"]).map(|it| json!([it["name"], it["served"], it["storage"]])),
    );
    ensure!(versions == [json!(["v1", true, true]), json!(["v1alpha1", true, false])], "{versions:?}");
    Ok(())
}

pub async fn plan_shows_a_creation(cluster: &Installed) -> Result<()> {
    let made = [
        "+ Secret orders-root",
        "+ StatefulSet orders",
        "+ Pod orders-1",
        "+ PersistentVolumeClaim data-orders-1",
    ];
    expect(&plan_file(cluster, &manifest("orders", "1Gi")).await?, &made, &["stall", "- "])
}

pub async fn plan_shows_a_roll_a_refusal_and_a_deletion(cluster: &Installed) -> Result<()> {
    let old_version = |cpu, settings| {
        let spec =
            json!({"servers": 2, "disk": "1Gi", "cpu": cpu, "settings": {"max_connections": settings}});
        json!({"apiVersion": "example.com/v1alpha1", "kind": "Database", "metadata": {"name": "orders", "namespace": NS}, "spec": spec})
    };
    let roll = "restart: StatefulSet shop/orders would roll, for spec.template.metadata.annotations.example.com/config: 2 pods made";
    expect(
        &plan_file(cluster, &old_version("0.5", "99")).await?,
        &[roll, "- Pod orders-0"],
        &["stall", "Secret"],
    )?;
    expect(&plan_file(cluster, &old_version("500m", "50")).await?, &[], &[" "])?;
    let refused = ["stall: Database shop/orders would stall", "must be greater than or equal to 0"];
    expect(&plan_file(cluster, &old_version("-1", "50")).await?, &refused, &["- Pod"])?;

    let lost =
        ["- Database orders", "- StatefulSet orders", "- Pod orders-1", "traffic: Service shop/orders "];
    expect(
        &plan(cluster, "delete database shop/orders").await?,
        &lost,
        &["stall", "data:", "Secret", "Claim"],
    )?;
    let remade = ["data: Secret shop/orders-root would be deleted", "+ Secret orders-root"];
    expect(&plan(cluster, "delete secret shop/orders-root").await?, &remade, &[])
}

pub async fn status_and_history_know_databases(cluster: &Installed) -> Result<()> {
    until("`status` to name the refusal", async || {
        let status: Value = serde_json::from_str(&cluster.run("status database -o json").await?)?;
        let problem = items(&status["problems"]).find(|it| it["cause"].to_string().contains("Forbidden"));
        let object = &problem.with_context(|| status.to_string())?["objects"][0];
        ensure!(object["kind"] == "Database" && object["name"] == "orders", "{status}");
        Ok(())
    })
    .await?;
    until("`history` to have the writes", async || {
        let history = cluster.run("history database shop/orders").await?;
        let lines = Vec::from_iter(history.lines().map(str::to_owned));
        let reasons = [
            "Secret shop/orders-root created",
            "StatefulSet shop/orders created",
            "wants it to be different",
            "claims it as its child",
        ];
        expect(&lines, &reasons, &[])
    })
    .await
}

pub async fn the_printed_roles_are_narrow_and_were_enough(cluster: &Installed) -> Result<()> {
    let denied =
        Vec::from_iter(cluster.audit()?.into_iter().filter(|it| it.user == ACCOUNT && it.code == 403));
    ensure!(denied.is_empty(), "{denied:?}");
    for (verb, resource, namespace, expected) in [
        ("list", "secrets", NS, true),
        ("delete", "secrets", NS, false),
        ("patch", "secrets", NS, false),
        ("list", "secrets", "default", false),
        ("delete", "statefulsets", "default", false),
        ("update", "crds/databases.example.com", NS, true),
        ("update", "crds/others.example.com", NS, false),
    ] {
        let answer =
            cluster.kubectl(&["auth", "can-i", verb, resource, "-n", namespace, "--as", ACCOUNT]).await;
        ensure!(answer.is_ok() == expected, "{verb} {resource} in {namespace}: {answer:?}");
    }
    Ok(())
}
