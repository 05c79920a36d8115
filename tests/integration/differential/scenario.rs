//! A scenario, the side on which it plays, and the checkpoints at which the two sides meet.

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
use super::pair::{Pair, Stage};
use super::snapshot::{Camera, Included, Scope, Sweep};

/// How long both sides must agree without a change.
const QUIET: Duration = Duration::from_secs(1);
/// The least time between two looks.
const PAUSE: Duration = Duration::from_millis(350);
/// Bounds a checkpoint at which a side never comes to rest.
const LIMIT: Duration = Duration::from_secs(240);

type Script = dyn for<'a> Fn(&'a Side<'a>) -> LocalBoxFuture<'a, Result<()>>;

/// What a user does, played once under each manager.
pub struct Scenario {
    /// Also the name of its namespace.
    pub name: String,
    /// `None` for the shared pair.
    pub stage: Option<Stage>,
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
        Self { name: name.into(), stage: None, script }
    }

    /// Plays it away from the shared pair.
    pub fn on(self, stage: Stage) -> Self {
        Self { stage: Some(stage), ..self }
    }

    pub(super) async fn play(&self, pair: &Pair) -> Result<()> {
        if let Some([name, path]) = pair.document.unplayable.iter().find(|[name, _]| *name == self.name) {
            let answer = pair.kcm.request(http::Method::GET, path, None).await;
            let is_absent = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 404);
            ensure!(answer.as_ref().is_err_and(is_absent), "scenario {name} could be played: {answer:?}");
            // Unlike `eprintln`, this shows when the test passes.
            return Ok(writeln!(
                std::io::stderr(),
                "scenario {name} is not played: this release lacks {path}"
            )?);
        }
        let (kcm, from_kcm) = mpsc::unbounded_channel();
        let (shoal, from_shoal) = mpsc::unbounded_channel();
        let began = Instant::now();
        let outcome = tokio::try_join!(
            self.play_side(&pair.kcm, kcm).map(|it| it.context("under KCM")),
            self.play_side(&pair.shoal, shoal).map(|it| it.context("under shoal")),
            referee(pair, from_kcm, from_shoal),
        );
        eprintln!("scenario {} took {:.1?}", self.name, began.elapsed());
        outcome.map(drop).with_context(|| format!("scenario {}", self.name))
    }

    async fn play_side(&self, cluster: &Cluster, referee: mpsc::UnboundedSender<Arrival>) -> Result<()> {
        let side = Side { ns: &self.name, cluster, scope: RefCell::default(), referee };
        side.namespace(side.ns).await?;
        let played = AssertUnwindSafe((self.script)(&side)).catch_unwind().await;
        played.map_err(|_| anyhow!("it panicked, as printed above"))??;
        side.checkpoint("the end").await
    }
}

/// One of the two clusters, to which it dereferences. A scenario cannot tell which.
pub struct Side<'a> {
    /// The scenario's namespace. It exists, and it is compared with all that is in it.
    pub ns: &'a str,
    cluster: &'a Cluster,
    scope: RefCell<Scope>,
    referee: mpsc::UnboundedSender<Arrival>,
}

impl Deref for Side<'_> {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        self.cluster
    }
}

impl Side<'_> {
    /// Waits until both sides are here, agree and are at rest.
    ///
    /// Two managers that have yet to react agree too, so first wait for a sign of the reaction.
    pub async fn checkpoint(&self, label: &str) -> Result<()> {
        let (resume, resumed) = oneshot::channel();
        let arrival = Arrival { label: label.into(), scope: self.scope.borrow().clone(), resume };
        if self.referee.send(arrival).is_err() || resumed.await.is_err() {
            // The referee has failed, and its error is the one to report.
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

/// Marks a failure in which the objects agree.
#[derive(Debug)]
pub(super) struct OnlyEvents;

impl std::fmt::Display for OnlyEvents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("only Events differ")
    }
}

struct Arrival {
    label: String,
    scope: Scope,
    resume: oneshot::Sender<()>,
}

async fn referee(
    pair: &Pair,
    mut kcm: mpsc::UnboundedReceiver<Arrival>,
    mut shoal: mpsc::UnboundedReceiver<Arrival>,
) -> Result<()> {
    let mut cameras = [Camera::new(&pair.kcm)?, Camera::new(&pair.shoal)?];
    while let (Some(kcm), Some(shoal)) = tokio::join!(kcm.recv(), shoal.recv()) {
        ensure!(kcm.label == shoal.label, "KCM is at {:?}, and shoal at {:?}", kcm.label, shoal.label);
        let settled = settle(pair, &mut cameras, [&kcm.scope, &shoal.scope]).await;
        settled.with_context(|| format!("at the checkpoint \"{}\"", kcm.label))?;
        let _ = (kcm.resume.send(()), shoal.resume.send(()));
    }
    Ok(())
}

/// Looks at both sides until they agree and stay as they are. The last look covers every resource.
async fn settle(pair: &Pair, [kcm, shoal]: &mut [Camera<'_>; 2], scopes: [&Scope; 2]) -> Result<()> {
    let began = Instant::now();
    let (mut last, mut since, mut looks, mut agreed) = (None, began, 0, false);
    loop {
        let rested = since.elapsed() >= if agreed { QUIET } else { pair.patience } && looks >= 2;
        // While the sides differ, the cause may be a resource that only one of them is known to use.
        let sweep = if rested || (!agreed && looks % 8 == 1) { Sweep::Everything } else { Sweep::InUse };
        let (left, right) = tokio::try_join!(kcm.take(scopes[0], sweep), shoal.take(scopes[1], sweep))?;
        let now = [left, right].map(|snapshot| normalise(snapshot, &pair.document));
        let mut found = differences(&now[0], &now[1]);
        found.retain(|difference| !pair.document.allows(difference));
        agreed = found.is_empty();
        if last.as_ref() != Some(&now) {
            (last, since, looks) = (Some(now), Instant::now(), 0);
        } else if rested {
            if !agreed && found.iter().all(|difference| difference.field.starts_with("events.")) {
                return Err(anyhow!(OnlyEvents).context(report(&found)));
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
