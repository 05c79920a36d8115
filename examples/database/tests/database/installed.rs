//! A cluster with what `manifests` prints, in which two processes stand for the Deployment's pods.

use std::ops::Deref;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use database::v1::Database;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use shoal_harness::{Cluster, http_get, metric_sum, until};
use shoal_sandbox::{CSI_DRIVER, Manifest, Output, Port, Process, free_port};
use shoal_shard::RingId;

/// Makes this program the operator.
pub const AS_OPERATOR: &str = "DATABASE_TEST_OPERATOR";
/// The one namespace that it watches.
pub const NS: &str = "shop";
pub const HOME: &str = "database-system";
/// Who runs its commands.
pub const CALLER: &str = "caller";
pub const ACCOUNT: &str = "system:serviceaccount:database-system:database";

pub struct Replica {
    pub process: Process,
    http: Port,
    webhooks: Port,
}

pub struct Installed {
    pub replicas: Vec<Replica>,
    manifests: Vec<Value>,
    kcm: Option<Process>,
    cluster: Cluster,
}

impl Deref for Installed {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// A database of two servers.
pub fn manifest(name: &str, size: &str) -> Value {
    json!({
        "apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": name, "namespace": NS},
        "spec": {"replicas": 2, "cpu": "0.5", "storage": {"size": size, "class": "fast"}},
    })
}

fn program() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env("RUST_BACKTRACE", "0").env(AS_OPERATOR, "");
    Ok(command)
}

impl Installed {
    pub async fn start() -> Result<Self> {
        let cluster = Cluster::bare(Cluster::sandbox().nodes(2).csi(true)).await?;
        let restricted =
            json!({"name": HOME, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
        cluster.create::<Namespace>("", &json!({"metadata": restricted})).await?;
        cluster
            .create::<StorageClass>("", &json!({"metadata": {"name": "fast"}, "provisioner": CSI_DRIVER}))
            .await?;
        cluster.create::<Namespace>("", &json!({"metadata": {"name": NS}})).await?;
        let mut installed = Self { replicas: Vec::new(), manifests: Vec::new(), kcm: None, cluster };

        let printed =
            installed.run("manifests --image database:1 -- --watch-namespace shop --workers=4").await?;
        installed.manifests = Manifest::parse(&printed)?.objects().cloned().collect();
        installed.apply_yaml(&printed, "default").await?;
        // Its garbage collector would take 30 s to notice a later CRD.
        installed.kcm = Some(installed.start_kcm(&["--leader-elect=false"]).await?);
        let pods =
            until("the Deployment's pods to be admitted, and its Service to select them", async || {
                let service =
                    installed.manifests.iter().find(|it| it["kind"] == "Service").context("no Service")?;
                let pods = installed.list::<Pod>(HOME, "").await?;
                let selector = service["spec"]["selector"].as_object().context("no selector")?;
                ensure!(
                    pods.len() == 2
                        && selector.iter().all(|(key, value)| pods[0]["metadata"]["labels"][key] == *value)
                );
                Ok(pods)
            })
            .await?;
        installed.replicas = pods.iter().map(|pod| installed.start_replica(pod)).collect::<Result<_>>()?;
        installed.send_webhooks_to(1).await?;
        until("the ring to form", async || {
            let ring = shoal_shard::inspect(installed.client(), &RingId::new("database", HOME)?).await?;
            ensure!(ring.members.iter().filter(|it| it.partitions.len() == 128).count() == 2);
            Ok(())
        })
        .await?;
        Ok(installed)
    }

    fn start_replica(&self, pod: &Value) -> Result<Replica> {
        let (name, spec) = (shoal_harness::name(pod), &pod["spec"]);
        let account = spec["serviceAccountName"].as_str().unwrap_or_default();
        let user = self.user(&format!("system:serviceaccount:{HOME}:{account}"), None)?;
        let (mut command, http, webhooks) = (program()?, free_port()?, free_port()?);
        command.args(serde_json::from_value::<Vec<String>>(spec["containers"][0]["args"].clone())?);
        command.args(["--identity", name, "--grpc-bind=127.0.0.1:0"]).env("KUBECONFIG", user.kubeconfig());
        command.args([format!("--http-bind={http}"), format!("--webhook-bind={webhooks}")]);
        let process = Process::spawn(command, Output::Log(self.dir().join(format!("{name}.log"))))?;
        Ok(Replica { process, http, webhooks })
    }

    /// The sandbox has no kube-proxy, so the Service becomes a name for one replica. The API server still checks the
    /// certificate against the Service's name.
    pub async fn send_webhooks_to(&self, replica: usize) -> Result<()> {
        let port = format!(r#""port":{}"#, self.replicas[replica].webhooks.addr().port());
        let mut objects = self.manifests.clone();
        for service in objects.iter_mut().filter(|it| it["kind"] == "Service") {
            service["spec"] = json!({"type": "ExternalName", "externalName": "127.0.0.1"});
        }
        let text = String::from_iter(objects.iter().map(|it| format!("---\n{it}\n")));
        self.apply_yaml(&text.replace(r#""port":443"#, &port), "default").await.map(drop).map_err(Into::into)
    }

    /// What the program prints for a command line, for a user with all rights.
    pub async fn run(&self, line: &str) -> Result<String> {
        let mut command = tokio::process::Command::from(program()?);
        let output = command
            .env("KUBECONFIG", self.user(CALLER, Some("system:masters"))?.kubeconfig())
            .args(line.split(' '))
            .output()
            .await?;
        ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The sum of some series over both replicas.
    pub async fn metric(&self, prefix: &str) -> Result<f64> {
        let mut text = String::new();
        for replica in &self.replicas {
            text += &http_get(replica.http.addr(), "/metrics").await?.1;
        }
        metric_sum(&text, prefix)
    }

    pub async fn reconciles(&self) -> Result<f64> {
        self.metric("controller_runtime_reconcile_total").await
    }

    /// Waits until a condition of the database's present generation has `status`, and returns the database.
    pub async fn wait_for_condition(&self, name: &str, kind: &str, status: &str) -> Result<Value> {
        until(&format!("{kind} of {name} to be {status}"), async || {
            let database = self.get::<Database>(NS, name).await?;
            let found = condition(&database, kind);
            let is_current = found["observedGeneration"] == database["metadata"]["generation"];
            ensure!(found["status"] == status && is_current, "{}", database["status"]);
            Ok(database)
        })
        .await
    }

    /// How many writes to one object the operator has had accepted.
    pub fn writes_to(&self, resource: &str, name: &str) -> Result<usize> {
        let writes = self.writes()?.into_iter().map(|(_, it)| it);
        Ok(writes
            .filter(|it| it.succeeded() && it.object.resource == resource && it.object.name == name)
            .count())
    }
}

pub fn condition<'a>(database: &'a Value, kind: &str) -> &'a Value {
    database["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null)
}
