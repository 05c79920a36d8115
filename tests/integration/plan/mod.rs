//! `shoal plan`, on a cluster that stock KCM runs. `differential::generator::planned` compares its answers with what happens.

mod input;
mod warnings;

use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, shoal};
use shoal_sandbox::CSI_DRIVER;
use tokio::io::AsyncWriteExt;

use crate::admin::report_outcome;
use crate::differential::normalise::{items, text};

/// How a run of the command ended.
#[derive(Debug)]
pub struct Answer {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Answer {
    pub fn json(&self) -> Result<Value> {
        ensure!(self.code == Some(0), "{self:?}");
        Ok(serde_json::from_str(&self.stdout)?)
    }

    /// Checks that the warnings are just these, in this order: each a type, and the parts of its message.
    fn warns(&self, expected: &[(&str, &[&str])]) -> Result<Value> {
        let json = self.json()?;
        let warnings = items(&json["warnings"]);
        let fits = |(found, (kind, parts)): (&Value, &(&str, &[&str]))| {
            found["type"] == *kind && parts.iter().all(|part| text(&found["message"]).contains(part))
        };
        ensure!(
            warnings.len() == expected.len() && warnings.iter().zip(expected).all(fits),
            "wanted {expected:?}, got {json:#}"
        );
        Ok(json)
    }

    fn fails(&self, parts: &[&str]) -> Result<()> {
        ensure!(
            self.code == Some(1) && parts.iter().all(|it| self.stderr.contains(it)),
            "wanted {parts:?}, got {self:?}"
        );
        Ok(())
    }
}

/// Runs `shoal plan`, for JSON unless `line` names a format.
pub async fn plan(kubeconfig: &Path, line: &str, input: impl AsRef<[u8]>) -> Result<Answer> {
    let mut command = tokio::process::Command::from(shoal());
    command.env("KUBECONFIG", kubeconfig).arg("plan").args(line.split(' '));
    command.args((!line.contains("-o ")).then_some("--output=json"));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        stdin.write_all(input.as_ref()).await?;
    }
    let output = child.wait_with_output().await?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Answer { code: output.status.code(), stdout, stderr })
}

/// One check's namespace, and a user whose only requests are plans.
struct Place<'a> {
    cluster: &'a Cluster,
    planner: &'a Path,
    namespace: &'a str,
}

impl Place<'_> {
    async fn plan(&self, line: &str) -> Result<Answer> {
        plan(self.planner, &format!("{line} -n {}", self.namespace), "").await
    }

    async fn plan_apply(&self, objects: &[&Value]) -> Result<Answer> {
        plan(self.planner, &format!("-f - -n {}", self.namespace), list(objects)).await
    }

    /// Applies objects for real, and waits for the pods of those that want any.
    async fn apply(&self, objects: &[&Value]) -> Result<()> {
        let file = self.cluster.dir().join(format!("{}.json", self.namespace));
        std::fs::write(&file, list(objects))?;
        self.cluster
            .kubectl(&["apply", "--validate=false", "-n", self.namespace, "-f", &file.to_string_lossy()])
            .await?;
        shoal_harness::until("all to be at rest", async || {
            crate::differential::Inventory::at_rest(self.cluster, self.namespace).await.map(drop)
        })
        .await
    }
}

fn list(objects: &[&Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !spec.is_null() {
        object["spec"] = spec;
    }
    object
}

fn service(name: &str) -> Value {
    object("v1", "Service", name, json!({"selector": {"app": name}, "ports": [{"port": 80}]}))
}

fn with_image(workload: &Value, tag: u32) -> Value {
    let mut workload = workload.clone();
    workload["spec"]["template"]["spec"]["containers"][0]["image"] = format!("app.example/app:{tag}").into();
    workload
}

#[tokio::test]
async fn a_plan_warns_of_what_matters_and_writes_nothing() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox().csi(true)).await?;
    let _kcm =
        cluster.start_kcm(&["--leader-elect=false", "--kube-api-qps=5000", "--kube-api-burst=5000"]).await?;
    cluster
        .create::<StorageClass>("", &json!({"metadata": {"name": "fast"}, "provisioner": CSI_DRIVER}))
        .await?;
    for node in cluster.nodes().names() {
        cluster.wait_for::<Node>("", &node, "/spec/taints", Value::Null).await?;
    }
    let planner = cluster.user("planner", Some("system:masters"))?;
    let check =
        async |namespace,
               check: &dyn for<'a> Fn(&'a Place) -> futures::future::LocalBoxFuture<'a, Result<()>>| {
            let place = Place { cluster, planner: planner.kubeconfig(), namespace };
            report_outcome(namespace, async {
                cluster.namespace(namespace).await?;
                check(&place).await
            })
            .await
        };
    let outcomes = [
        check("rollout", &|it| Box::pin(warnings::of_rollouts(it))).await,
        check("traffic", &|it| Box::pin(warnings::of_traffic(it))).await,
        check("data", &|it| Box::pin(warnings::of_data(it))).await,
        check("quota", &|it| Box::pin(warnings::of_quotas(it))).await,
        check("admission", &|it| Box::pin(warnings::of_admission(it))).await,
        check("drain", &|it| Box::pin(warnings::of_drains(it))).await,
        check("files", &|it| Box::pin(input::files_as_people_write_them(it))).await,
        check("bad", &|it| Box::pin(input::bad_files(it))).await,
        check("rights", &|it| Box::pin(input::few_rights(it))).await,
        check("huge", &|it| Box::pin(input::too_many_steps(it))).await,
    ];
    let audit = cluster.audit()?;
    let (dry_runs, writes): (Vec<_>, Vec<_>) =
        audit.iter().filter(|it| it.user == "planner").partition(|it| it.is_dry_run);
    ensure!(
        writes.is_empty() && dry_runs.len() > 20,
        "{} dry runs, and these writes: {writes:#?}",
        dry_runs.len()
    );
    ensure!(!outcomes.contains(&false), "a check failed; see above");
    Ok(())
}
