//! The live page in Chromium. With `SHOAL_SCREENSHOT=docs/page.png` it also takes the README's picture.

mod driver;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ResourceQuota, Service};
use k8s_openapi::api::rbac::v1::ClusterRole;
use serde_json::json;
use shoal_harness::{Cluster, deployment, until};
use shoal_sandbox::Signal;

use self::driver::Browser;

/// A browser can starve a small machine, and no partition should move for that.
const PATIENT: &[&str] = &["--member-lease-duration=5m"];
/// It has no slash, so it can be the name of a ClusterRole.
const HOSTILE: &str = r#""'><img src=x onerror=window.ran=1>&amp;#<script>window.ran=1"#;

/// Waits until the picture has as many colours as there are `shares`, on that many partitions each.
async fn shows_shares(browser: &Browser, shares: &[u32]) -> Result<()> {
    let fills =
        "Object.values(Object.groupBy(document.querySelectorAll('#partitions path'), it => it.style.fill))";
    until("the picture of the ring", async || {
        let drawn = browser.eval(&format!("{fills}.map(it => it.length).sort()")).await?;
        ensure!(drawn == json!(shares), "{drawn}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_page_follows_the_ring_and_explains_on_a_click() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    cluster.start_ring(2, PATIENT).await?;
    cluster.namespace("shop").await?;
    let quota = json!({"metadata": {"name": "compute"}, "spec": {"hard": {"pods": "1"}}});
    cluster.create::<ResourceQuota>("shop", &quota).await?;
    cluster.wait_for::<ResourceQuota>("shop", "compute", "/status/used/pods", "0").await?;
    let (address, browser) = (cluster.ring().await?.members[0].address, Browser::start(&cluster).await?);
    browser.post("/url", json!({"url": format!("http://{address}/")})).await?;
    shows_shares(&browser, &[128, 128]).await?;
    browser.sees("#count", "No key is failing.").await?;
    browser.sees("#stuck", "Nothing is stuck.").await?;

    let joining = cluster.start_replica("shoal-2", PATIENT)?;
    shows_shares(&browser, &[85, 85, 86]).await?;
    browser.sees("#moves", "shoal-2 took").await?;
    browser.sees("#members", "shoal-2\tactive\t8").await?;
    cluster.create::<Deployment>("shop", &deployment("storefront", 3)).await?;
    browser.sees("#keys", "exceeded quota: compute").await?;
    browser.act("//tbody[@id='keys']//a[starts-with(., 'ReplicaSet shop/')]", "click", json!({})).await?;
    browser.sees("#verdict", "room in ResourceQuota shop/compute").await?;
    browser.sees("#tree", "pods: 1 of 1 in use").await?;
    let lone = json!({"metadata": {"name": "checkout"}, "spec": {"selector": {"app": "storefornt"}, "ports": [{"port": 80}]}});
    cluster.create::<Service>("shop", &lone).await?;
    browser.sees("#stuck", "Causes: 2 of 2.").await?;
    if let Some(file) = std::env::var_os("SHOAL_SCREENSHOT") {
        browser.eval("scrollTo(0, 0)").await?;
        std::fs::write(file, browser.screenshot().await?)?;
    }
    browser.act("//input[@id='words']", "value", json!({"text": "QUOTA deploy"})).await?;
    browser.sees("#stuck", "Causes: 1 of 2.").await?;
    browser.act("//ol[@id='causes']//a[.='Deployment shop/storefront']", "click", json!({})).await?;
    browser.sees("#verdict", "Deployment shop/storefront is stuck").await?;
    browser.eval("document.getElementById('words').value = ''").await?;
    joining.stop(Signal::Term).await?;
    shows_shares(&browser, &[128, 128]).await?;

    // In a message, and in a name.
    cluster.create::<ClusterRole>("", &json!({"metadata": {"name": HOSTILE}, "aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {"a": "b"}}]}})).await?;
    let mut odd = deployment("odd", 0);
    odd["metadata"]["finalizers"] = json!(["example.com/keep"]);
    cluster.create::<Deployment>("default", &odd).await?;
    cluster.delete::<Deployment>("default", "odd").await?;
    let failure =
        json!({"status": {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": HOSTILE}]}});
    cluster.patch::<Deployment>("default", "odd/status", &failure).await?;
    browser.eval("location.hash = 'group=apps&kind=Deployment&namespace=default&name=odd'").await?;
    browser.sees("#verdict", HOSTILE).await?;
    browser.sees("#causes", HOSTILE).await?;
    browser.act("//option[.='all']", "click", json!({})).await?;
    browser.act("//a[starts-with(., 'ClusterRole ') and contains(., '<img')]", "click", json!({})).await?;
    browser.sees("#verdict", &format!("ClusterRole {HOSTILE} is healthy.")).await?;
    assert_eq!(
        browser.eval("[window.ran, document.images.length, document.scripts.length]").await?,
        json!([null, 0, 1])
    );
    let origins = "[...new Set(performance.getEntriesByType('resource').map(it => new URL(it.name).host))]";
    assert_eq!(browser.eval(origins).await?, json!([address]));
    // A blocked script or style would be reported here.
    assert_eq!(browser.post("/se/log", json!({"type": "browser"})).await?, json!([]));

    // Over TLS it shows nothing until it has a token that may read.
    browser.post("/url", json!({"url": format!("https://{address}/")})).await?;
    browser.sees("#problem", "send a bearer token").await?;
    cluster
        .kubectl(&[
            "create",
            "clusterrolebinding",
            "a",
            "--clusterrole=cluster-admin",
            "--serviceaccount=shop:default",
        ])
        .await?;
    for (namespace, selector, text) in
        [("default", "#problem", "may not get rings"), ("shop", "#members", "shoal-1")]
    {
        assert_eq!(browser.eval("document.querySelectorAll('td').length").await?, 0);
        let token = cluster.kubectl(&["create", "token", "default", "-n", namespace]).await?;
        browser.act("//input[@id='token']", "value", json!({"text": format!("{}\n", token.trim())})).await?;
        browser.sees(selector, text).await?;
    }
    cluster.stop_ring().await?;
    browser.sees("#problem", "Failed to fetch").await?;
    browser.quit().await
}
