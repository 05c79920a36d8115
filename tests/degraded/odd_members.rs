//! A replica joins with other flags than the ring's, by mistake or as the first of a rolling change.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node};
use serde_json::{Value, json};
use shoal_harness::{Canaries, Cluster, Replica, pod_template, until};
use shoal_sandbox::faults::ProxyAction;
use shoal_sandbox::{Signal, eventually};

use crate::setup::{as_strs, has_token, proxy, report_time, request_token, secs, share, start_ring, through};

const ODD: &str = "shoal-odd";
const CIDR_FLAGS: [&str; 2] = ["--allocate-node-cidrs", "--cluster-cidr=10.128.0.0/12"];
/// Enough for some to fall into any member's share.
const NAMESPACES: usize = 24;

fn usual_flags(cluster: &Cluster) -> Vec<String> {
    cluster.key_flags().into_iter().chain(CIDR_FLAGS.map(String::from)).collect()
}

/// The usual flags, with `flag` in place of the one of that name.
fn flags_with(cluster: &Cluster, flag: &str) -> Vec<String> {
    let mut flags = usual_flags(cluster);
    flags.retain(|usual| usual.split('=').next() != flag.split('=').next());
    flags.push(flag.into());
    flags
}

/// Writes a bundle that has a second CA after the cluster's. Returns its flag and its text.
fn other_root_ca(cluster: &Cluster) -> Result<(String, String)> {
    let second = rcgen::generate_simple_self_signed(["ca.example".into()])?.cert.pem();
    let (file, bundle) =
        (cluster.dir().join("other-ca.crt"), std::fs::read_to_string(cluster.ca_file())? + &second);
    std::fs::write(&file, &bundle)?;
    Ok((format!("--root-ca-file={}", file.display()), bundle))
}

/// Starts the odd replica. Returns once it has been a member for so long that the others have reacted.
async fn join(cluster: &Cluster, flags: &[String], ready: bool) -> Result<Arc<Replica>> {
    let (odd, mut first_renewal) = (cluster.start_replica(ODD, &as_strs(flags))?, None);
    until("the odd replica to have been a member for three renewals", async || {
        let ring = cluster.ring().await?;
        let member = ring.members.iter().find(|it| it.identity.to_string() == ODD).context("it is none")?;
        ensure!(member.ready == ready, "its readiness is {}", member.ready);
        let renewed = member.renewed.context("it has not renewed")?;
        ensure!(
            renewed.duration_since(*first_renewal.get_or_insert(renewed)) >= SignedDuration::from_secs(3)
        );
        Ok(())
    })
    .await?;
    Ok(odd)
}

async fn leave(cluster: &Cluster, odd: &Replica) -> Result<()> {
    odd.stop(Signal::Term).await?;
    cluster.balanced().await.map(drop)
}

/// Fails unless the odd member holds nothing, and `shoal shards` says why. Returns that member.
async fn stands_by(cluster: &Cluster) -> Result<Value> {
    let member = cluster.member(ODD).await?;
    ensure!(share(&member) == 0, "the odd member holds {} partitions", share(&member));
    let reason = member["standby"].as_str().with_context(|| format!("no reason in {member}"))?;
    let text = cluster.shards(&[]).await?;
    ensure!(text.contains(reason), "{reason:?} is not in:\n{text}");
    Ok(member)
}

/// Creates a node, and returns the pod range that it gets.
async fn new_pod_range(cluster: &Cluster, node: &str) -> Result<String> {
    cluster.create::<Node>("", &json!({"metadata": {"name": node}})).await?;
    let range = eventually("a pod range", secs(10), async || {
        Ok(cluster.get::<Node>("", node).await?["spec"]["podCIDR"].as_str().context("none")?.to_owned())
    });
    Ok(range.await?)
}

async fn create_namespaces(cluster: &Cluster, prefix: &str) -> Result<Vec<String>> {
    let names = Vec::from_iter((0..NAMESPACES).map(|index| format!("{prefix}-{index}")));
    for name in &names {
        cluster.create::<Namespace>("", &json!({"metadata": {"name": name}})).await?;
    }
    Ok(names)
}

/// Waits until each namespace has a root CA, and counts those that have another than `bundle`.
async fn with_another_ca(cluster: &Cluster, namespaces: &[String], bundle: &str) -> Result<usize> {
    until("each namespace to have a root CA", async || {
        let mut others = 0;
        for namespace in namespaces {
            let map = cluster.get::<ConfigMap>(namespace, "kube-root-ca.crt").await?;
            others += usize::from(map["data"]["ca.crt"] != bundle);
        }
        Ok(others)
    })
    .await
}

#[tokio::test]
async fn controllers_go_on_when_a_replica_joins_without_them() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let canaries = start_ring(&cluster, |_| usual_flags(&cluster)).await?;
    let served = cluster.ring().await?.controllers;
    // A replica whose lists never end joins the ring, but does not become ready.
    let stuck = proxy(&cluster).await?;
    stuck.set_rule(|call| if call.path == "/api/v1/pods" { ProxyAction::Hang } else { ProxyAction::Pass });
    let fewer = flags_with(&cluster, "--controllers=*,-replicaset");
    let cases = [
        ("fewer-controllers", fewer.clone(), true),
        ("fewer-controllers-unready", [fewer, vec![through(&stuck)]].concat(), false),
        ("no-keys", CIDR_FLAGS.map(String::from).to_vec(), true),
        ("no-cidr", cluster.key_flags().to_vec(), true),
    ];
    for (case, flags, ready) in cases {
        let go_on = async {
            let odd = join(&cluster, &flags, ready).await?;
            let longest = canaries.served_within(secs(10)).await;
            report_time(&format!("a replica joins with {case}"), "shoal", &longest);
            longest?;
            new_pod_range(&cluster, case).await?;
            request_token(&cluster, case).await?;
            eventually("a token", secs(10), async || has_token(&cluster, case).await).await?;
            let now_served = cluster.ring().await?.controllers;
            ensure!(
                now_served == served,
                "the ring stopped {:?}",
                Vec::from_iter(served.difference(&now_served))
            );
            stands_by(&cluster).await?;
            ensure!(odd.ready().await.is_ok() == ready, "/readyz says {:?}", odd.http("/readyz").await);
            leave(&cluster, &odd).await
        };
        go_on.await.with_context(|| format!("with {case}"))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_replica_with_another_ca_or_range_is_named_and_holds_nothing() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    start_ring(&cluster, |_| usual_flags(&cluster)).await?;
    let ca = std::fs::read_to_string(cluster.ca_file())?;
    for flag in [other_root_ca(&cluster)?.0, "--cluster-cidr=172.16.0.0/12".into()] {
        let name = flag.split('=').next().unwrap_or_default();
        let (odd, prefix) = (join(&cluster, &flags_with(&cluster, &flag), true).await?, &name[2..]);
        let others = with_another_ca(&cluster, &create_namespaces(&cluster, prefix).await?, &ca).await?;
        ensure!(others == 0, "{others} of {NAMESPACES} namespaces got the odd member's CA");
        let range = new_pod_range(&cluster, prefix).await?;
        ensure!(range.starts_with("10."), "a node got {range}");

        let member = stands_by(&cluster).await?;
        ensure!(member["differs"] == json!([name]), "{member}");
        ensure!(cluster.shards(&[]).await?.contains(name), "`shoal shards` does not name {name}");
        for replica in cluster.replicas() {
            replica.ready().await?;
        }
        ensure!(odd.series("shoal_flag_differs", &[ODD, name]).await? > 0.0);
        ensure!(odd.series("shoal_standby", &[]).await? > 0.0);
        leave(&cluster, &odd).await?;
    }
    Ok(())
}

/// Replaces each replica, as a Deployment would: the next one stops only once the last one is ready.
async fn roll(cluster: &Cluster, canaries: &Canaries<'_>, flags: &[String]) -> Result<()> {
    for old in cluster.replicas() {
        ensure!(old.stop(Signal::Term).await?.success());
        let new = cluster.start_replica(&old.identity, &as_strs(flags))?;
        until("the new replica to be ready", async || new.ready().await).await?;
        canaries
            .served_within(secs(10))
            .await
            .with_context(|| format!("after {} was replaced", old.identity))?;
    }
    cluster.balanced().await?;
    let members = cluster.members().await?;
    ensure!(members.iter().all(|it| it["standby"].is_null() && it["differs"][0].is_null()), "{members:?}");
    Ok(())
}

#[tokio::test]
async fn a_rolling_change_of_the_root_ca_completes() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let canaries = start_ring(&cluster, |_| usual_flags(&cluster)).await?;
    let (namespaces, (flag, bundle)) = (create_namespaces(&cluster, "old").await?, other_root_ca(&cluster)?);
    ensure!(with_another_ca(&cluster, &namespaces, &bundle).await? == NAMESPACES);
    roll(&cluster, &canaries, &flags_with(&cluster, &flag)).await?;
    until("each namespace to have the new bundle", async || {
        let others = with_another_ca(&cluster, &namespaces, &bundle).await?;
        ensure!(others == 0, "{others} have the old one");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_rolling_change_of_the_controllers_completes_both_ways() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let canaries = start_ring(&cluster, |_| Vec::new()).await?;
    roll(&cluster, &canaries, &["--controllers=*,-job".into()]).await?;
    let served = cluster.ring().await?.controllers;
    ensure!(!served.iter().any(|it| it.to_string() == "job-controller"), "{served:?}");

    let mut template = pod_template("once");
    template["spec"]["restartPolicy"] = "Never".into();
    cluster
        .create::<Job>("default", &json!({"metadata": {"name": "once"}, "spec": {"template": template}}))
        .await?;
    canaries.served_within(secs(10)).await?;
    ensure!(cluster.created("pods", "default")? == 0, "the Job ran without its controller");
    roll(&cluster, &canaries, &[]).await?;
    cluster.wait_for::<Job>("default", "once", "/status/succeeded", 1).await.map(drop)
}
