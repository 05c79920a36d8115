//! `shoal dev`: a sandbox, three replicas and an app, in one command.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::{join_all, select_all};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ResourceExt};
use shoal_sandbox::{Manifest, Output, Process, Sandbox, Signal, eventually};
use shoal_shard::{Partition, RingId, RingView};

use shoal_operator::internal::{members, stop_requested, table};

const SAMPLE: &str = include_str!("../../examples/shop.yaml");
const REPLICAS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Apply this manifest and not the sample app; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Exit once every workload is available, and fail if that takes over two minutes
    #[arg(long)]
    exit_when_ready: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let mut manifests = args.files.iter().map(Manifest::read).collect::<Result<Vec<_>, _>>()?;
    if manifests.is_empty() {
        manifests.push(Manifest::parse(SAMPLE)?);
    }
    tokio::select! {
        result = host(&manifests, args.exit_when_ready) => result,
        // Dropping the sandbox and the replicas ends their processes.
        () = stop => if args.exit_when_ready { Err(anyhow!("stopped before the app was ready")) } else { Ok(()) },
    }
}

async fn host(manifests: &[Manifest], exit_when_ready: bool) -> Result<()> {
    println!("Starting etcd, kube-apiserver, kube-scheduler and simulated nodes...");
    let sandbox = Sandbox::builder().zones(&["a", "b", "c"]).csi(true).start().await?;
    println!("Starting {REPLICAS} shoal replicas...");
    let replicas = (0..REPLICAS).map(|index| start_replica(&sandbox, index)).collect::<Result<Vec<_>>>()?;
    let first_exit = select_all(replicas.iter().map(|replica| Box::pin(replica.wait())));
    let workloads = tokio::select! {
        workloads = deploy(&sandbox, manifests) => workloads?,
        (status, index, _) = first_exit => {
            return Err(anyhow!("shoal-{index} ended ({}):\n{}", status?, replicas[index].log_tail(10)));
        }
    };
    let ready = eventually("every workload to be available", PATIENCE, async || {
        for workload in &workloads {
            let (available, wanted) = workload.availability().await?;
            ensure!(
                available >= wanted,
                "{} {} has {available} of {wanted} pods",
                workload.kind,
                workload.name
            );
        }
        Ok(())
    })
    .await;
    report(&sandbox, &workloads).await?;
    if exit_when_ready {
        join_all(replicas.iter().map(|replica| replica.stop(Signal::Term))).await;
        return Ok(ready?);
    }
    if let Err(error) = ready {
        println!("\nNot ready: {error}");
    }
    suggest(&sandbox, &replicas, &workloads)?;
    std::future::pending().await
}

fn start_replica(sandbox: &Sandbox, index: usize) -> Result<Process> {
    let mut command = Command::new(std::env::current_exe().context("cannot find shoal's own program")?);
    command.args(["run", "--identity", &format!("shoal-{index}"), "--use-service-account-credentials"]);
    command.args(["--grpc-bind", "127.0.0.1:0", "--http-bind", "127.0.0.1:0"]);
    command.arg("--kubeconfig").arg(sandbox.controller_manager().kubeconfig());
    Ok(Process::spawn(command, Output::Log(sandbox.dir().join(format!("shoal-{index}.log"))))?)
}

async fn ring(sandbox: &Sandbox) -> Result<RingView> {
    Ok(shoal_shard::inspect(sandbox.client(), &RingId::default()).await?)
}

async fn deploy(sandbox: &Sandbox, manifests: &[Manifest]) -> Result<Vec<Workload>> {
    eventually("the replicas to share the ring", PATIENCE, async || {
        let ring = ring(sandbox).await?;
        let shares: Vec<_> = ring.members.iter().map(|member| member.partitions.len()).collect();
        let fair = shares.iter().all(|share| *share >= ring.partitions / REPLICAS - 1);
        ensure!(shares.len() == REPLICAS && fair && ring.unowned.is_empty(), "shares of {shares:?}");
        Api::<ServiceAccount>::default_namespaced(sandbox.client()).get("default").await?;
        Ok(())
    })
    .await?;
    println!("Rolling out the app...");
    let mut workloads = Vec::new();
    for manifest in manifests {
        let applied = sandbox.apply(manifest, "default").await?;
        workloads.extend(applied.iter().filter_map(|object| Workload::of(sandbox, object)));
    }
    Ok(workloads)
}

/// An object that keeps pods running.
struct Workload {
    api: Api<DynamicObject>,
    group: String,
    kind: String,
    namespace: String,
    name: String,
}

impl Workload {
    fn of(sandbox: &Sandbox, object: &DynamicObject) -> Option<Self> {
        let kind = GroupVersionKind::try_from(object.types.as_ref()?).ok()?;
        let namespace = object.namespace()?;
        let keeps_pods = matches!(
            (kind.group.as_str(), kind.kind.as_str()),
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet")
                | ("", "ReplicationController")
        );
        let api = Api::namespaced_with(sandbox.client(), &namespace, &ApiResource::from_gvk(&kind));
        keeps_pods.then(|| Self {
            api,
            group: kind.group,
            kind: kind.kind,
            namespace,
            name: object.name_any(),
        })
    }

    /// How many pods are available, and how many are wanted.
    async fn availability(&self) -> Result<(u64, u64)> {
        let object = self.api.get(&self.name).await?.data;
        let count = |paths: [&str; 2]| paths.iter().find_map(|path| object.pointer(path)?.as_u64());
        let available = count(["/status/availableReplicas", "/status/numberAvailable"]).unwrap_or(0);
        // A DaemonSet's count is unknown until its controller has seen it.
        let wanted = count(["/spec/replicas", "/status/desiredNumberScheduled"]).unwrap_or(0);
        let unseen = object["status"]["observedGeneration"].is_null();
        Ok((available, wanted.max(unseen.into())))
    }
}

async fn report(sandbox: &Sandbox, workloads: &[Workload]) -> Result<()> {
    let ring = ring(sandbox).await?;
    let mut rows = Vec::new();
    for workload @ Workload { group, kind, namespace, name, .. } in workloads {
        let (available, wanted) = workload.availability().await?;
        let partition = Partition::of(group, kind, namespace, name);
        let owner =
            ring.owner(partition).map_or_else(|| "<none>".into(), |it| it.member.identity.to_string());
        let pods = format!("{available}/{wanted}");
        rows.push([kind.clone(), format!("{namespace}/{name}"), pods, partition.index().to_string(), owner]);
    }
    let owners = table(["KIND", "OBJECT", "AVAILABLE", "PARTITION", "OWNER"], rows);
    println!("\n{}\n\n{owners}\n", members(&ring));
    println!("Kubeconfig: {}", sandbox.admin().kubeconfig().display());
    Ok(())
}

fn suggest(sandbox: &Sandbox, replicas: &[Process], workloads: &[Workload]) -> Result<()> {
    let shoal = quoted(&std::env::current_exe()?.to_string_lossy());
    println!("Logs:       {}", sandbox.dir().display());
    println!("\nIn another terminal, try:\n");
    println!("  export KUBECONFIG={}", quoted(&sandbox.admin().kubeconfig().to_string_lossy()));
    println!("  {shoal} shards");
    if let Some(Workload { namespace, name, .. }) = workloads.iter().find(|it| it.kind == "Deployment") {
        println!("  {shoal} locate deployment {namespace}/{name}");
        println!("  kubectl -n {namespace} scale deployment {name} --replicas=10");
        println!("  kubectl -n {namespace} rollout restart deployment {name}");
    }
    if let Some(replica) = replicas.first() {
        println!("  kill {}    # stops shoal-0; its partitions move at once", replica.pid());
    }
    println!("\nCtrl-C stops everything.");
    Ok(())
}

/// A word that a shell reads back unchanged.
fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
