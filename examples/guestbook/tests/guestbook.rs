//! Tests the plan without a cluster, and the operator on a real API server.

use std::time::Duration;

use anyhow::{Result, ensure};
use guestbook::controller::Guestbooks;
use guestbook::crd::{Guestbook, GuestbookSpec};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use serde_json::{from_value, json};
use shoal_operator::ReconcilerTest;
use shoal_sandbox::{Sandbox, eventually};

fn book(image: &str) -> Guestbook {
    Guestbook::new("hall", GuestbookSpec { image: image.into(), replicas: 2 })
}

#[test]
fn it_is_ready_when_its_pods_are() {
    let cases = [
        // The Deployment's observedGeneration, updatedReplicas and readyReplicas; then Ready.
        ("starting", 1, 2, 1, "False"),
        ("serving", 1, 2, 2, "True"),
        ("rolling out", 1, 1, 2, "False"),
        ("a status from before the spec", 0, 2, 2, "False"),
    ];
    for (case, observed, updated, ready, expected) in cases {
        let mut trial = ReconcilerTest::new(Guestbooks, book("nginx"));
        assert_eq!(
            trial.plan().writes[..2],
            ["create Deployment default/hall", "create Service default/hall"]
        );
        let status =
            json!({"observedGeneration": observed, "updatedReplicas": updated, "readyReplicas": ready});
        trial.edit("hall", |pods: &mut Deployment| pods.status = from_value(status).unwrap());
        trial.plan();
        assert_eq!(trial.condition("Ready").unwrap().status, expected, "{case}");
    }
}

#[tokio::test]
async fn it_runs_in_a_cluster() -> Result<()> {
    let sandbox = Sandbox::builder().nodes(1).scheduler(false).start().await?;
    let _built_in_controllers = sandbox.start_kcm(&["--leader-elect=false"]).await?;
    sandbox.kubectl(&["create", "namespace", "guestbook-system"]).await?;
    sandbox.apply_yaml(&guestbook::operator().manifests()?, "default").await?;
    let account = sandbox.user("system:serviceaccount:guestbook-system:guestbook", None)?;
    let replica = guestbook::operator().serve(account.config());
    tokio::spawn(async { replica.await.unwrap() });

    let (books, patience) = (Api::default_namespaced(sandbox.client()), Duration::from_secs(90));
    eventually("the CRD", patience, async || Ok(books.create(&Default::default(), &book("nginx")).await?))
        .await?;
    sandbox.kubectl(&["wait", "guestbook/hall", "--for=condition=Ready", "--timeout=90s"]).await?;
    sandbox.kubectl(&["delete", "guestbook/hall", "--timeout=90s"]).await?;
    let services = Api::<Service>::default_namespaced(sandbox.client());
    ensure!(services.get_opt("hall").await?.is_none(), "the Service outlived the guestbook");
    Ok(())
}

#[tokio::test]
async fn it_closes_its_service_before_it_goes() {
    let mut trial = ReconcilerTest::new(Guestbooks, book("nginx"));
    trial.plan();
    let outcome = trial.delete(1).await;
    assert_eq!(outcome.writes, ["delete Service default/hall", "release Guestbook default/hall"]);
    assert_eq!(outcome.events[0].reason(), "Closed");
}

#[test]
fn it_stalls_without_an_image() {
    let mut trial = ReconcilerTest::new(Guestbooks, book(""));
    assert_eq!(trial.plan().writes, ["update the status of Guestbook default/hall"]);
    assert_eq!(trial.condition("Stalled").unwrap().message, "spec.image is empty");
}
