//! `keys`, `reconcile`, `drain` and `shards --watch`, and the calls behind them.

use std::collections::BTreeSet;
use std::process::Stdio;

use k8s_openapi::api::apps::v1::Deployment;
use shoal_proto::v1::*;
use shoal_sandbox::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

pub async fn keys(cluster: &Cluster) -> Result<()> {
    let failing = run_json(cluster, "keys --failing -n shop").await?;
    let [status] = &failing["keys"].as_array().context("keys")?[..] else { anyhow::bail!("{failing}") };
    let set = status["key"]["name"].as_str().context("name")?;
    let owner = cluster.owner("apps", "ReplicaSet", "shop", set).await?;
    assert_eq!([&status["owner"], &status["state"]], [&*owner.identity, "failing"]);
    assert!(run(cluster, "keys --failing").await?.contains("exceeded quota: compute"));
    assert_eq!(run(cluster, "keys --failing -n default").await?, "No key is failing.\n");
    fails(run(cluster, "keys --controller nope").await, "replicaset-controller");

    // Each page comes from another replica.
    let mut request = ListKeysRequest { namespace: "shop".into(), page_size: 1, ..Default::default() };
    let mut paged = Vec::new();
    for turn in 0.. {
        let page = plaintext(address(cluster, turn % 3).await?)
            .await?
            .list_keys(request.clone())
            .await?
            .into_inner();
        paged.extend(page.keys.iter().map(|it| json!([it.key, it.controller])));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    let whole = run_json(cluster, "keys -n shop").await?;
    let whole = whole["keys"].as_array().context("keys")?;
    assert_eq!(paged, Vec::from_iter(whole.iter().map(|it| json!([it["key"], it["controller"]]))));
    assert!(paged.len() >= 3, "{paged:?}");
    let some = run_json(cluster, "keys -n shop --limit 2").await?;
    assert_eq!((some["keys"].as_array().map(Vec::len), &some["total"]), (Some(2), &json!(paged.len())));

    let mut admin = plaintext(address(cluster, 0).await?).await?;
    let key = Some(Key::new("apps", "ReplicaSet", "shop", set));
    until("a retry to be due", async || {
        let described = admin.describe_key(DescribeKeyRequest { key: key.clone() }).await?.into_inner();
        let status = described.controllers.iter().find(|it| it.controller == "replicaset-controller");
        ensure!(
            status.is_some_and(|it| it.next_run.is_some() && it.failures > 0 && it.owner == owner.identity)
        );
        Ok(())
    })
    .await?;
    let located = admin.locate(LocateRequest { key }).await?.into_inner().location;
    assert_eq!(json!(located), run_json(cluster, &format!("locate rs shop/{set}")).await?);

    // An idle key runs again only because it is asked to.
    let key = Some(Key::new("apps", "StatefulSet", "yard", "db"));
    let mut last_run = async || -> Result<_> {
        let described = admin.describe_key(DescribeKeyRequest { key: key.clone() }).await?.into_inner();
        let status = described.controllers.into_iter().find(|it| it.controller == "statefulset-controller");
        Ok(status.and_then(|it| it.last?.at))
    };
    let before = last_run().await?;
    assert!(run(cluster, "reconcile sts yard/db").await?.contains("statefulset-controller"));
    until("a reconcile", async || {
        ensure!(last_run().await? != before);
        Ok(())
    })
    .await?;
    fails(run(cluster, "reconcile sts yard/none").await, "no controller reconciles StatefulSet yard/none");
    fails(run(cluster, "reconcile sts yard/db --controller job-controller").await, "does not reconcile");
    Ok(())
}

pub async fn drain(cluster: &Cluster) -> Result<()> {
    let mut admin = plaintext(address(cluster, 0).await?).await?;
    let mut stream = admin.watch_ring(WatchRingRequest {}).await?.into_inner();
    let mut watch = tokio::process::Command::from(shoal());
    watch.env("KUBECONFIG", cluster.admin().kubeconfig()).args(["shards", "--watch", "-o", "json"]);
    let mut watch = watch.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().context("stdout")?).lines();
    let shares = |ring: &Value| -> Vec<_> {
        ring["members"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| Some(it["partitions"].as_array()?.len()))
            .collect()
    };
    let mut printed =
        async || anyhow::Ok(shares(&serde_json::from_str(&lines.next_line().await?.context("end")?)?));
    assert!(!printed().await?.contains(&0));

    assert_eq!(shares(&run_json(cluster, "drain shoal-0").await?), [0, 128, 128]);
    assert!(run(cluster, "drain shoal-1").await?.contains("drained"));
    fails(run(cluster, "drain shoal-2").await, "no other replica can take");
    fails(run(cluster, "drain shoal-9").await, "it has shoal-0, shoal-1, shoal-2");
    let both_see_it = async {
        while printed().await? != [0, 0, 256] {}
        while shares(&json!(stream.message().await?.context("end")?.ring)) != [0, 0, 256] {}
        anyhow::Ok(())
    };
    tokio::time::timeout(std::time::Duration::from_secs(90), both_see_it).await??;

    let before = cluster.writes()?.len();
    cluster.patch::<Deployment>("yard", "many", &json!({"spec": {"replicas": 1}})).await?;
    cluster.wait_for::<Deployment>("yard", "many", "/status/replicas", 1).await?;
    let writers =
        BTreeSet::from_iter(cluster.writes()?.split_off(before).into_iter().map(|(it, _)| it.replica));
    assert_eq!(writers, ["shoal-2".to_owned()].into());
    assert_eq!(cluster.replicas()[0].http("/readyz").await?.0, 200);

    run(cluster, "undrain shoal-0 --timeout=0").await?;
    run(cluster, "undrain shoal-1").await?;
    cluster.balanced().await.map(drop)
}

pub async fn without_a_replica(cluster: &Cluster) -> Result<()> {
    let lost = cluster.owner("apps", "Deployment", "shop", "web").await?;
    lost.stop(Signal::Kill).await?;
    for line in ["keys", "explain deploy shop/web"] {
        assert_eq!(run_json(cluster, line).await?["unreachable"][0]["identity"], *lost.identity, "{line}");
    }
    let said = run(cluster, "explain deploy shop/web").await?;
    assert!(said.contains("ResourceQuota shop/compute") && said.contains("did not answer"), "{said}");
    fails(run(cluster, "reconcile deploy shop/web").await, "did not take the call");

    let members = cluster.ring().await?.members;
    let other = members.iter().find(|it| it.identity.as_str() != lost.identity).context("member")?;
    let answer = plaintext(other.address).await?.get_ring(GetRingRequest {}).await?.into_inner();
    assert_eq!(Vec::from_iter(answer.unreachable.iter().map(|it| &it.identity)), [&lost.identity]);
    assert_eq!(answer.ring.context("ring")?.members.iter().filter(|it| it.load.is_some()).count(), 2);

    for replica in cluster.replicas() {
        replica.stop(Signal::Kill).await?;
    }
    assert!(run(cluster, "shards").await?.contains("shoal-2"));
    assert_eq!(run_json(cluster, "locate deploy shop/web").await?["owner"], *lost.identity);
    fails(run(cluster, "keys").await, "cannot reach a replica of ring kube-system/shoal");
    Ok(())
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() -> Result<()> {
    for shell in ["bash", "zsh", "fish"] {
        let script = run_as(Path::new("/nonexistent"), &format!("completions {shell}")).await?;
        assert!(script.contains("undrain") && script.contains("failing"), "{shell}");
    }
    Ok(())
}
