//! Predicts what a change will do to a cluster, and writes nothing.
//!
//! The change goes to the API server as a dry run. Its result is laid over a snapshot of the objects that it can reach, and
//! the real controllers then run against that, with stand-ins for the API server's storage, the scheduler, the kubelets and the
//! provisioners, until nothing changes.

mod admission;
mod apply;
mod apply_patch;
mod change;
mod drain;
mod merge;
mod nodes;
mod operator;
mod prediction;
mod reach;
mod remote;
mod server;
mod snapshot;
mod stalls;
mod storage;
mod traffic;
mod workloads;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use shoal_actors::inspect::{Simulation, Task};
use shoal_actors::{Key, Resource};

pub use self::change::Change;
use self::drain::Drain;
pub use self::operator::OperatorModel;
pub use self::prediction::{Entry, Prediction, WarningType};
use self::remote::Remote;
use self::snapshot::Snapshot;
use self::traffic::Traffic;
use self::workloads::Availability;

/// A cluster as it would be.
struct Forecast {
    simulation: Rc<Simulation>,
    remote: Remote,
    snapshot: Snapshot,
    operator: OperatorModel,
    /// Reconciles and writes together.
    steps: usize,
    max_steps: usize,
    /// The keys whose surroundings have been read.
    reached: HashSet<Key>,
    /// The resources that the caller may not read.
    unreadable: HashSet<Resource>,
    /// What admission said about each template.
    admitted: HashMap<String, Result<Value, Value>>,
    /// The pods and claims that the stand-ins for nodes and provisioners have yet to deal with.
    unsettled: BTreeSet<Key>,

    /// The objects that the user deletes by name.
    named: Vec<Key>,
    /// The workloads that lacked pods before, and that the change leaves alone.
    already_stalled: HashSet<Key>,
    drain: Option<Drain>,
    traffic: Traffic,
    availability: Availability,
}

/// What `change` would do to the cluster of `config`.
pub async fn predict(
    config: kube::Config,
    change: Change,
    mut operator: OperatorModel,
    max_steps: usize,
) -> Result<Prediction> {
    let remote = Remote::new(config.clone())?;
    let simulation = Simulation::new(
        config,
        shoal_controllers::for_prediction(),
        std::mem::take(&mut operator.controllers),
    )
    .await
    .map_err(|error| anyhow!("{error}"));
    let mut forecast = Forecast {
        simulation: Rc::new(simulation.context("cannot ask the API server for its version and kinds")?),
        remote,
        snapshot: Snapshot::default(),
        operator,
        steps: 0,
        max_steps,
        reached: HashSet::new(),
        unreadable: HashSet::new(),
        admitted: HashMap::new(),
        unsettled: BTreeSet::new(),
        named: Vec::new(),
        already_stalled: HashSet::new(),
        drain: None,
        traffic: Traffic::default(),
        availability: Availability::default(),
    };
    let mut prediction = Prediction { updates: forecast.make(change).await?, ..Prediction::default() };
    forecast.settle().await?;
    forecast.describe(&mut prediction).await;
    // What an operator's finalizer holds up for now may be the worst of all.
    if forecast.lift_foreign_finalizers().await {
        forecast.settle().await?;
        forecast.describe_what_follows(&mut prediction);
    }
    forecast.simulation.gaps().into_iter().for_each(|gap| forecast.remote.note_gap(gap));
    prediction.partial = forecast.remote.gaps();
    prediction.warnings.sort_by_key(|warning| warning.kind);
    Ok(prediction)
}

impl Forecast {
    /// Runs until nothing changes.
    ///
    /// The controllers always go first, and pods start last. So each rollout shows its lowest availability.
    async fn settle(&mut self) -> Result<()> {
        loop {
            while let Some(task) = self.simulation.next_queued() {
                self.reconcile(task).await?;
            }
            self.traffic.observe(&self.snapshot);
            if self.evict_one().await
                || self.stop_pods().await
                || self.tend_storage().await
                || self.start_pods().await
            {
                self.simulation.note_progress();
                self.check()?;
            } else if let Some(task) = self.simulation.next_due() {
                self.reconcile(task).await?;
            } else if !self.retry_refused().await {
                return self.check();
            }
        }
    }

    async fn reconcile(&mut self, task: Task) -> Result<()> {
        self.steps += 1;
        if task.is_operators {
            self.reconcile_for_operator(task).await;
        } else {
            self.reach(&task).await;
            self.simulation.clone().reconcile(task, async |request| self.serve(request).await).await;
        }
        self.check()
    }

    fn check(&self) -> Result<()> {
        self.remote.check()?;
        ensure!(
            self.steps <= self.max_steps,
            "the cluster would not settle within {} steps, by when {} objects would have changed; plan a smaller part of the change, or raise --max-steps",
            self.max_steps,
            self.snapshot.changed().count()
        );
        Ok(())
    }
}
