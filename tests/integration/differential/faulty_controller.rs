//! Shows that the comparison can fail, by putting a faulty controller in the place of a built-in one.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Kind, Options, ReconcileRequest, Resource, RingId,
    Runtime, Slim, Writer,
};
use shoal_harness::Cluster;

use super::document::Document;
use super::{ClusterPair, PairConfig, Scenario, Side};

#[derive(Debug, serde::Deserialize)]
struct ServiceAccountView {}

impl Kind for ServiceAccountView {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<ServiceAccount>()
    }
}

#[derive(Debug, serde::Deserialize)]
struct NamespaceView {}

impl Kind for NamespaceView {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<Namespace>()
    }
}

/// Makes default accounts that are slightly wrong, and does not notice when one is deleted.
struct FaultyAccountController {
    namespaces: Cache<NamespaceView>,
    accounts: Cache<ServiceAccountView>,
}

impl Controller for FaultyAccountController {
    type Facts = ();
    type Plan = Option<shoal_actors::Namespace>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let namespace = request.key.name.as_str().into();
        let lacking = self.accounts.get(&namespace, &"default".into()).is_none();
        Ok((lacking && self.namespaces.at(&request.key).is_some()).then_some(namespace))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        if let Some(namespace) = plan {
            let account = json!({"metadata": {"name": "default"}, "automountServiceAccountToken": false});
            writer.create::<ServiceAccountView>(&namespace, account).await?;
        }
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_faulty_controller_is_caught() -> Result<()> {
    let config = PairConfig::new("faulty");
    let (kcm, shoal) =
        tokio::try_join!(Cluster::bare(Cluster::sandbox()), Cluster::bare(Cluster::sandbox()))?;
    shoal.start_replica("shoal-0", &["--controllers=replicaset"])?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let mut options = Options::new(shoal.admin().config(), "faulty".parse()?, listener, address);
    options.ring = RingId::new("faulty", "kube-system")?;
    let definition = ControllerDefinition::new("faulty", |setup| FaultyAccountController {
        namespaces: setup.reconciles(),
        accounts: setup.reads(),
    });

    let mut pair = ClusterPair::against(&config, kcm, shoal, &["replicaset", "serviceaccount"]).await?;
    // Each scenario below waits for the state that differs, so little patience is needed.
    pair.patience = Duration::from_secs(1);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let faulty = Runtime::new(options, vec![definition]).run(async { drop(stopped.await) });
    let (ran, checked) = tokio::join!(faulty, async {
        let checked = check(&mut pair).await;
        drop(stop);
        checked
    });
    ran?;
    checked
}

async fn check(pair: &mut ClusterPair) -> Result<()> {
    let idle = |name| Scenario::new(name, async |_: &Side| Ok(()));
    let report = format!("{:#}", idle("wrong").run(pair).await.err().context("a wrong field passed")?);
    let expected = "ServiceAccount wrong/default\n    automountServiceAccountToken\n      KCM:   absent\n      shoal: false";
    ensure!(report.ends_with(&format!(": 1\n  {expected}")), "{report}");

    pair.document = Document::parse(
        "| Object | Field | KCM | shoal | Why |\n| ServiceAccount | automount* | absent | false | On purpose. |",
    )?;
    idle("listed").run(pair).await.context("a listed difference must pass")?;

    let forgetful = Scenario::new("missing", async |side: &Side| {
        let account = side.get::<ServiceAccount>(side.ns, "default").await?;
        side.delete::<ServiceAccount>(side.ns, "default").await?;
        if account["automountServiceAccountToken"].is_null() {
            side.wait_for::<ServiceAccount>(side.ns, "default", "/metadata/name", "default").await?;
        }
        Ok(())
    });
    let report = format!("{:#}", forgetful.run(pair).await.err().context("a missing object passed")?);
    ensure!(
        report.ends_with("missing/default\n    (object)\n      KCM:   present\n      shoal: absent"),
        "{report}"
    );
    Ok(())
}
