//! `shoal dev`: a sandbox, three replicas and an app, in one command.

mod install;
mod workload;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::Api;
use shoal_sandbox::{Manifest, Metrics, Sandbox, eventually};
use shoal_shard::{Partition, RingId, RingView};

use shoal_operator::internal::{members, stop_requested, table};

use self::install::NAMESPACE;
use self::workload::Workload;

const SAMPLE: &str = include_str!("../../../examples/shop.yaml");
const REPLICAS: usize = 3;
/// What a container uses until its pod is annotated with more.
const IDLE_USAGE: [(&str, &str); 2] = [("cpu", "10m"), ("memory", "32Mi")];
const TIMEOUT: Duration = Duration::from_secs(120);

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
    let mut manifests = args.files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?;
    if manifests.is_empty() {
        manifests.push(Manifest::parse(SAMPLE)?);
    }
    tokio::select! {
        result = host(&manifests, args.exit_when_ready) => result,
        // Dropping the sandbox ends its processes.
        () = stop => if args.exit_when_ready { Err(anyhow!("stopped before the app was ready")) } else { Ok(()) },
    }
}

async fn host(manifests: &[Manifest], exit_when_ready: bool) -> Result<()> {
    println!("Starting etcd, kube-apiserver, kube-scheduler and simulated nodes...");
    let program = std::env::current_exe().context("cannot find shoal's own program")?;
    let sandbox = Sandbox::builder().zones(&["a", "b", "c"]).csi(true).shoal_image(program).start().await?;
    println!("Installing shoal as a StatefulSet of {REPLICAS} replicas...");
    install::apply(&sandbox).await?;
    let metrics = Metrics::start(&sandbox).await?;
    IDLE_USAGE.iter().for_each(|(resource, value)| metrics.set_default_usage(resource, value));
    tokio::select! {
        result = show(&sandbox, manifests, exit_when_ready) => result,
        never = install::stand_by(&sandbox) => match never {},
    }
}

async fn show(sandbox: &Sandbox, manifests: &[Manifest], exit_when_ready: bool) -> Result<()> {
    let workloads = tokio::select! {
        workloads = deploy(sandbox, manifests) => workloads?,
        error = install::first_crash(sandbox) => return Err(error),
    };
    let ready = eventually("every workload to be available", TIMEOUT, async || {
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
    report(sandbox, &workloads).await?;
    if exit_when_ready {
        return Ok(ready?);
    }
    if let Err(error) = ready {
        println!("\nNot ready: {error}");
    }
    suggest(sandbox, &workloads)?;
    std::future::pending().await
}

fn read(file: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(file)?;
    ensure!(
        manifest.objects().len() > 0,
        "{} holds no objects; leave out -f to get the sample app",
        file.display()
    );
    Ok(manifest)
}

async fn ring(sandbox: &Sandbox) -> Result<RingView> {
    Ok(shoal_shard::inspect(sandbox.client(), &RingId::default()).await?)
}

async fn deploy(sandbox: &Sandbox, manifests: &[Manifest]) -> Result<Vec<Workload>> {
    eventually("the replicas to share the ring", TIMEOUT, async || {
        let ring = ring(sandbox).await?;
        let shares: Vec<_> = ring.members.iter().map(|member| member.partitions.len()).collect();
        let fair = shares.iter().all(|share| *share >= ring.partitions / REPLICAS - 1);
        let pods = ring.members.iter().all(|member| member.identity.as_str() != install::STANDBY);
        ensure!(shares.len() == REPLICAS && fair && pods && ring.unowned.is_empty(), "shares of {shares:?}");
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
    if let Some(member) = ring.members.first() {
        println!("Live page:  http://{}/", member.address);
    }
    Ok(())
}

fn suggest(sandbox: &Sandbox, workloads: &[Workload]) -> Result<()> {
    let shoal = quoted(&std::env::current_exe()?.to_string_lossy());
    println!("Logs:       {}", sandbox.dir().display());
    println!("\nIn another terminal, try:\n");
    println!("  export KUBECONFIG={}", quoted(&sandbox.admin().kubeconfig().to_string_lossy()));
    println!(
        "  kubectl -n {NAMESPACE} scale statefulset shoal --replicas=5    # real replicas join the ring"
    );
    println!("  {shoal} shards");
    println!("  {shoal} status");
    if let Some(Workload { namespace, name, .. }) = workloads.iter().find(|it| it.kind == "Deployment") {
        println!("  {shoal} explain deployment {namespace}/{name}");
        println!("  kubectl -n {namespace} scale deployment {name} --replicas=10");
        println!("  {shoal} history deployment {namespace}/{name}");
        println!("  kubectl -n {namespace} rollout restart deployment {name}");
        println!("  kubectl -n {namespace} autoscale deployment {name} --min=3 --max=10");
        println!(
            "  kubectl -n {namespace} annotate pods --all sandbox.shoal.dev/cpu-usage=200m    # feigns load"
        );
    }
    if let Some(replica) = sandbox.nodes().process(NAMESPACE, "shoal-0") {
        println!(
            "  kill {}    # stops shoal-0; its partitions move at once, and its node restarts it",
            replica.pid()
        );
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
