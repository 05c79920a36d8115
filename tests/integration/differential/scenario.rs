//! A scenario runs on two clusters at once, one under KCM and one under shoal. At each checkpoint they are compared.

use std::cell::RefCell;
use std::io::Write;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind};
use tokio::sync::{mpsc, oneshot};

use super::compare::{differences, report};
use super::normalise::normalise;
use super::pair::{ClusterPair, PairConfig};
use super::snapshot::{Included, ListMode, Scope, SnapshotReader};

/// How long both sides must agree without a change.
const QUIET: Duration = Duration::from_secs(1);
/// The least time between two looks.
const PAUSE: Duration = Duration::from_millis(350);
/// Bounds a checkpoint at which a side never stops changing.
const LIMIT: Duration = Duration::from_secs(240);

type Script = dyn for<'a> Fn(&'a Side<'a>) -> LocalBoxFuture<'a, Result<()>>;

/// What a user does, run once under each manager.
pub struct Scenario {
    /// Also the name of its namespace.
    pub name: String,
    /// `None` for the shared pair.
    pub config: Option<PairConfig>,
    script: Box<Script>,
}

impl Scenario {
    /// The end of `script` is a checkpoint.
    pub fn new(name: impl Into<String>, script: impl AsyncFn(&Side) -> Result<()> + 'static) -> Self {
        let script = Rc::new(script);
        let script: Box<Script> = Box::new(move |side| {
            let script = script.clone();
            Box::pin(async move { script(side).await })
        });
        Self { name: name.into(), config: None, script }
    }

    /// Runs it on a pair with this configuration, instead of the shared pair.
    pub fn on(self, config: PairConfig) -> Self {
        Self { config: Some(config), ..self }
    }

    pub(super) async fn run(&self, pair: &ClusterPair) -> Result<()> {
        if let Some([name, path]) =
            pair.document.skipped_scenarios.iter().find(|[name, _]| *name == self.name)
        {
            let answer = pair.kcm.request(http::Method::GET, path, None).await;
            let is_absent = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 404);
            ensure!(answer.as_ref().is_err_and(is_absent), "scenario {name} could be run: {answer:?}");
            // Unlike `eprintln`, this shows when the test passes.
            return Ok(writeln!(std::io::stderr(), "scenario {name} is not run: this release lacks {path}")?);
        }
        let (kcm, from_kcm) = mpsc::unbounded_channel();
        let (shoal, from_shoal) = mpsc::unbounded_channel();
        let began = Instant::now();
        let outcome = tokio::try_join!(
            self.run_side(&pair.kcm, kcm).map(|it| it.context(PossibleKcmRace::FailedUnderKcm)),
            self.run_side(&pair.shoal, shoal).map(|it| it.context("under shoal")),
            compare_checkpoints(pair, from_kcm, from_shoal),
        );
        eprintln!("scenario {} took {:.1?}", self.name, began.elapsed());
        outcome.map(drop).with_context(|| format!("scenario {}", self.name))
    }

    async fn run_side(
        &self,
        cluster: &Cluster,
        checkpoints: mpsc::UnboundedSender<CheckpointRequest>,
    ) -> Result<()> {
        let side = Side { ns: &self.name, cluster, scope: RefCell::default(), checkpoints };
        side.namespace(side.ns).await?;
        let outcome = AssertUnwindSafe((self.script)(&side)).catch_unwind().await;
        outcome.map_err(|_| anyhow!("it panicked, as printed above"))??;
        side.checkpoint("the end").await
    }
}

/// One of the two clusters, to which it dereferences. A scenario cannot tell which.
pub struct Side<'a> {
    /// The scenario's namespace. It exists, and it is compared with all that is in it.
    pub ns: &'a str,
    cluster: &'a Cluster,
    scope: RefCell<Scope>,
    checkpoints: mpsc::UnboundedSender<CheckpointRequest>,
}

impl Deref for Side<'_> {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl Side<'_> {
    /// Waits until both sides are here, agree and have stopped changing.
    ///
    /// Two managers that have yet to react agree too, so first wait for a sign of the reaction.
    pub async fn checkpoint(&self, label: &str) -> Result<()> {
        let (resume, resumed) = oneshot::channel();
        let request = CheckpointRequest { label: label.into(), scope: self.scope.borrow().clone(), resume };
        if self.checkpoints.send(request).is_err() || resumed.await.is_err() {
            // The comparison has failed, and its error is the one to report.
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    /// Creates a further namespace, which is compared with all that is in it.
    pub async fn namespace(&self, name: &str) -> Result<()> {
        self.scope.borrow_mut().namespaces.push(name.into());
        self.include::<k8s_openapi::api::core::v1::Namespace>("", name);
        self.cluster.namespace(name).await
    }

    /// Also compares objects outside the scenario's namespaces. `namespace` is empty for the cluster scope,
    /// and `*` in `name` stands for anything.
    pub fn include<K: Kind>(&self, namespace: &str, name: &str) {
        let included = Included { kind: K::kind(&()).into(), namespace: namespace.into(), name: name.into() };
        self.scope.borrow_mut().included.push(included);
    }

    /// Also compares something that no object shows, such as an answer of the API server.
    pub fn note(&self, name: &str, value: impl Into<Value>) {
        let notes = &mut self.scope.borrow_mut().notes;
        notes.insert(name.into(), json!({"kind": "Note", "metadata": {"name": name}, "value": value.into()}));
    }
}

/// Marks a failure that one of KCM's own races may have caused.
#[derive(Debug)]
pub(super) enum PossibleKcmRace {
    /// The objects agree.
    OnlyEventsDiffer,
    /// The script failed on KCM's side, which says nothing about shoal.
    FailedUnderKcm,
}

impl std::fmt::Display for PossibleKcmRace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::OnlyEventsDiffer => "only Events differ",
            Self::FailedUnderKcm => "under KCM",
        })
    }
}

/// Sent by a side that has reached a checkpoint. It waits until `resume` fires.
struct CheckpointRequest {
    label: String,
    scope: Scope,
    resume: oneshot::Sender<()>,
}

async fn compare_checkpoints(
    pair: &ClusterPair,
    mut kcm: mpsc::UnboundedReceiver<CheckpointRequest>,
    mut shoal: mpsc::UnboundedReceiver<CheckpointRequest>,
) -> Result<()> {
    let mut readers = [SnapshotReader::new(&pair.kcm)?, SnapshotReader::new(&pair.shoal)?];
    while let (Some(kcm), Some(shoal)) = tokio::join!(kcm.recv(), shoal.recv()) {
        ensure!(kcm.label == shoal.label, "KCM is at {:?}, and shoal at {:?}", kcm.label, shoal.label);
        let settled = wait_for_agreement(pair, &mut readers, [&kcm.scope, &shoal.scope]).await;
        settled.with_context(|| format!("at the checkpoint \"{}\"", kcm.label))?;
        let _ = (kcm.resume.send(()), shoal.resume.send(()));
    }
    Ok(())
}

/// Looks at both sides until they agree and stay as they are. The last look covers every resource.
async fn wait_for_agreement(
    pair: &ClusterPair,
    [kcm, shoal]: &mut [SnapshotReader<'_>; 2],
    scopes: [&Scope; 2],
) -> Result<()> {
    let began = Instant::now();
    let (mut last, mut since, mut looks, mut agreed) = (None, began, 0, false);
    loop {
        let rested = since.elapsed() >= if agreed { QUIET } else { pair.patience } && looks >= 2;
        // While the sides differ, the cause may be a resource that only one of them is known to use.
        let mode = if rested || (!agreed && looks % 8 == 1) { ListMode::Everything } else { ListMode::InUse };
        let (left, right) = tokio::try_join!(kcm.take(scopes[0], mode), shoal.take(scopes[1], mode))?;
        let now = [left, right].map(|snapshot| normalise(snapshot, &pair.document));
        let mut found = differences(&now[0], &now[1]);
        found.retain(|difference| !pair.document.allows(difference));
        agreed = found.is_empty();
        if last.as_ref() != Some(&now) {
            (last, since, looks) = (Some(now), Instant::now(), 0);
        } else if rested {
            if !agreed && found.iter().all(|difference| difference.field.starts_with("events.")) {
                return Err(anyhow!(PossibleKcmRace::OnlyEventsDiffer).context(report(&found)));
            }
            ensure!(agreed, "{}", report(&found));
            return Ok(());
        }
        if began.elapsed() > LIMIT + pair.patience {
            bail!("the objects never came to rest; {}", report(&found));
        }
        looks += 1;
        tokio::time::sleep(PAUSE * (1 + looks / 4).min(6)).await;
    }
}
