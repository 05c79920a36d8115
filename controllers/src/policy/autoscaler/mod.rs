//! Scales workloads to what their metrics ask for.
//!
//! The counterpart of KCM's `horizontal-pod-autoscaler-controller`. It differs on purpose in these ways:
//!
//! - A new or edited autoscaler acts at once, not one period later.
//! - Its windows and rate policies go on when its key moves. If no peer has passed their history on, a rate policy
//!   allows no scale-down until one period after `lastScaleTime`, and no scale-up if the status says that its
//!   allowance is used up. KCM forgets all that when it restarts.
//! - During a rollout the scale changes only as far as every way to count the pods agrees. KCM multiplies by the
//!   pods of the moment, so a surge pod adds a replica and an unavailable one takes a replica away.
//! - `ScaledToZero` is stored before the scale-down, and turns false once the target is seen above 0.
//! - An external metric that is not found in lower case is asked for as it is written.
//! - Percentages in policies are worked out in whole numbers, so 10% of 100 is never 11.
//! - A pod that lacks the container of a `ContainerResource` metric counts as having no value, and a pod that is
//!   terminating or has ended is left out. Neither fails the metric.
//! - Two autoscalers are found to share pods through their targets, the pods' owners and the selectors of
//!   built-in workloads. The selector of another autoscaler's custom resource is not consulted. One whose
//!   target is at zero never counts, where KCM counts it if it has run since KCM started.

mod behavior;
mod outlook;
mod overlap;
mod plan;
mod readings;
mod recommendation;
mod rollout;
mod selector;
#[cfg(test)]
mod tests;
mod view;
mod zero;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Failure, Object, Reader, ReconcileRequest,
    RequestError, Scale, Selector, Setup, Verb, Writer,
};

use self::behavior::ScaleHistory;
use self::plan::{ABLE, Plan, Rescale};
use self::readings::{MetricSource, MetricsClient, Samples};
use self::view::Autoscaler;
use super::workloads::{ScaleError, Workloads, read_scale};
use crate::condition::Condition;
use crate::features::FeatureGates;
use crate::views::pod::Pod;

/// The tuning of the HorizontalPodAutoscaler controller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AutoscalerSettings {
    /// How often each autoscaler reads its metrics.
    pub sync_period: Duration,
    /// How long a higher recommendation prevents a scale-down, unless an autoscaler has a window of its own.
    pub downscale_stabilization: Duration,
    /// By what share a metric may miss its target without a change of scale.
    pub tolerance: f64,
    /// How long after a pod's start only CPU values from after it became ready count.
    pub cpu_initialization_period: Duration,
    /// A pod that last became unready this soon after its start is taken never to have been ready.
    pub initial_readiness_delay: Duration,
}

impl Default for AutoscalerSettings {
    fn default() -> Self {
        Self {
            sync_period: Duration::from_secs(15),
            downscale_stabilization: Duration::from_mins(5),
            tolerance: 0.1,
            cpu_initialization_period: Duration::from_mins(5),
            initial_readiness_delay: Duration::from_secs(30),
        }
    }
}

pub fn definition(settings: &AutoscalerSettings, gates: FeatureGates) -> ControllerDefinition {
    let settings = settings.clone();
    ControllerDefinition::new("horizontal-pod-autoscaler-controller", move |setup| {
        Autoscalers::new(setup, settings, gates)
    })
    .account("horizontal-pod-autoscaler")
    .event_source("horizontal-pod-autoscaler")
}

#[derive(Default)]
struct Autoscalers {
    autoscalers: Cache<Autoscaler>,
    pods: Cache<Pod>,
    workloads: Workloads,
    settings: AutoscalerSettings,
    gates: FeatureGates,
}

struct Facts {
    /// The version that the rest was read for.
    autoscaler: Arc<Object<Autoscaler>>,
    scale: Result<Scale, ScaleError>,
    /// One for each metric, if the scale is one that metrics may change.
    readings: Vec<Result<Samples, String>>,
}

impl Autoscalers {
    fn new(setup: &mut Setup, settings: AutoscalerSettings, gates: FeatureGates) -> Self {
        setup.requires::<Autoscaler>(&[Verb::UPDATE_STATUS]);
        // Reconciles mostly wait for metrics adapters, and a slow adapter must not hold up the users of another.
        setup.workers(64);
        setup.shares_memory();
        let autoscalers = setup.watches::<Autoscaler>(|change, keys| {
            if change.alters(|it| &it.spec) {
                keys.extend(change.sides().map(|it| it.meta.key()));
            }
        });
        let (tuning, version) = (settings.clone(), setup.cluster_version());
        setup.explains::<Autoscaler>(move |autoscaler, _| {
            outlook::outlook(autoscaler, &plan::tolerated(autoscaler, &tuning, gates.at(version.get())))
        });
        let workloads = Workloads {
            deployments: setup.reads(),
            replica_sets: setup.reads(),
            replication_controllers: setup.reads(),
            stateful_sets: setup.reads(),
        };
        Self { autoscalers, pods: setup.reads(), workloads, settings, gates }
    }
}

impl Controller for Autoscalers {
    type Facts = Option<Facts>;
    type Plan = Option<Plan>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Option<Facts>, Error> {
        let Some(autoscaler) = self.autoscalers.at(&request.key) else { return Ok(None) };
        let (namespace, target) = (&autoscaler.meta.namespace, &autoscaler.spec.scale_target_ref);
        let scale =
            read_scale(live, (view::group(&target.api_version), &target.kind), namespace, &target.name).await;
        let mut readings = Vec::new();
        if let Some(scale) =
            scale.as_ref().ok().filter(|it| plan::follows_metrics(&autoscaler, it, self.gates.of(request)))
            && Selector::parse(&scale.selector).is_ok()
        {
            let client = MetricsClient { live, namespace, pods: &scale.selector };
            readings =
                join_all(autoscaler.spec.metrics.iter().map(async |metric| match MetricSource::of(metric) {
                    Some((source, _)) => client.read(source).await,
                    None => Ok(Samples::new()),
                }))
                .await;
        }
        Ok(Some(Facts { autoscaler, scale, readings }))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Option<Facts>) -> Result<Option<Plan>, Error> {
        let Some((facts, latest)) = facts.zip(self.autoscalers.at(&request.key)) else { return Ok(None) };
        // Reading metrics can take long, and the write to the scale cannot be conditional on the autoscaler. So check
        // that it has not changed meanwhile.
        if latest.spec != facts.autoscaler.spec || latest.meta.uid != facts.autoscaler.meta.uid {
            return Ok(Some(Plan::idle(latest, request)));
        }
        Ok(Some(self.decide(Facts { autoscaler: latest, ..facts }, request)))
    }

    async fn execute(&self, plan: Option<Plan>, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { mut autoscaler, mut status, mut able, rescale, mut events, mut history, now }) = plan
        else {
            return Ok(());
        };
        writer.requeue_after(self.settings.sync_period);
        let pass_on = |history: Option<ScaleHistory>, version: &Object<Autoscaler>| {
            let Some(history) = history else { return };
            writer.share(&history.to_shared(
                version,
                self.settings.downscale_stabilization,
                Timestamp::now(),
            ));
            writer.remember(history);
        };
        if let Some(Rescale { from, to, reason, scaled_to_zero }) = rescale {
            // A target at 0 without this condition would stay there for good, so the condition is stored first.
            if let Some(condition) = scaled_to_zero.clone().filter(Condition::holds) {
                let mut marked = autoscaler.status.clone();
                marked.conditions.replace_in_place(condition.clone());
                autoscaler = writer.update_status(&autoscaler, &marked).await?.map_or(autoscaler, Arc::new);
                status.conditions.replace_in_place(condition);
            }
            let why = format!("{} takes it from {} to {to}: {reason}", autoscaler.meta.key(), from.wanted);
            let scaling = if to < from.wanted { writer.destroying_because(why) } else { writer.because(why) };
            let outcome = scaling.rescale(&from, to).await;
            if let Some(history) =
                history.as_mut().filter(|_| outcome.as_ref().err().is_none_or(may_have_landed))
            {
                history.note_change(&autoscaler.spec, from.wanted, to, now);
            }
            match outcome {
                Ok(()) => {
                    let message = format!("the HPA controller was able to update the target scale to {to}");
                    let done = Condition::new(ABLE, true, "SucceededRescale", &message, now);
                    history.iter_mut().for_each(|history| history.scale = to);
                    (status.desired_replicas, status.last_scale_time) = (to, done.last_transition_time);
                    able = Some(done);
                    scaled_to_zero.into_iter().for_each(|it| status.conditions.replace_in_place(it));
                    events.push(Event::normal(
                        "SuccessfulRescale",
                        format!("New size: {to}; reason: {reason}"),
                    ));
                }
                Err(error) if error.is_routine() => {
                    pass_on(history, &autoscaler);
                    return Err(error.into());
                }
                Err(error) => {
                    let cause = error.message();
                    let message =
                        format!("the HPA controller was unable to update the target scale: {cause}");
                    able = Some(Condition::new(ABLE, false, "FailedUpdateScale", &message, now));
                    let message = format!("New size: {to}; reason: {reason}; error: {cause}");
                    events.push(Event::warning("FailedRescale", message));
                }
            }
        }
        events.into_iter().for_each(|event| writer.record_event(&autoscaler.meta, event));
        able.into_iter().for_each(|able| status.conditions.replace_in_place(able));
        let written = writer.update_status(&autoscaler, &status).await;
        pass_on(history, written.as_ref().ok().and_then(Option::as_ref).unwrap_or(&autoscaler));
        Ok(written.map(drop)?)
    }
}

fn may_have_landed(error: &RequestError) -> bool {
    matches!(error.failure(), Failure::ServerError | Failure::Unanswered)
}
