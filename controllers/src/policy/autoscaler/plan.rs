//! One autoscaler's next scale and status.

use std::ops::RangeInclusive;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::MetricStatus;
use shoal_actors::{Event, Object, ReconcileRequest, Scale, Selector};

use super::behavior::{ACTIVE, LIMITED, ScaleHistory};
use super::readings::{MetricSource, Samples};
use super::recommendation::{Recommendation, ReplicaCalculator};
use super::view::{Autoscaler, ScalingRules, Status};
use super::{AutoscalerSettings, Autoscalers, Facts, rollout, zero};
use crate::condition::Condition;
use crate::features::{Features, Gate};
use crate::views::pod::Pod;

pub const ABLE: &str = "AbleToScale";

#[derive(Debug)]
pub struct Plan {
    pub autoscaler: Arc<Object<Autoscaler>>,
    /// As it is before any change of scale. Its `AbleToScale` condition is set once that is done.
    pub status: Status,
    pub able: Option<Condition>,
    pub rescale: Option<Rescale>,
    pub events: Vec<Event>,
    pub history: Option<ScaleHistory>,
    pub now: Timestamp,
}

#[derive(Debug)]
pub struct Rescale {
    pub from: Scale,
    pub to: i32,
    pub reason: String,
    /// The condition that tells whether it goes to 0, in the versions that have it.
    pub scaled_to_zero: Option<Condition>,
}

impl Plan {
    /// Changes nothing, and keeps the history.
    pub fn idle(autoscaler: Arc<Object<Autoscaler>>, request: &ReconcileRequest) -> Self {
        Self {
            status: autoscaler.status.clone(),
            history: request
                .memory::<ScaleHistory>()
                .filter(|it| it.autoscaler == autoscaler.meta.uid)
                .cloned(),
            autoscaler,
            able: None,
            rescale: None,
            events: Vec::new(),
            now: request.now,
        }
    }

    fn set(&mut self, kind: &str, holds: bool, (reason, message): (&str, &str)) {
        self.status.conditions.replace_in_place(Condition::new(kind, holds, reason, message, self.now));
    }

    /// Reports why the metrics give no answer.
    fn fail(&mut self, reason: &str, message: &str, summary: impl Into<String>) {
        self.set(ACTIVE, false, (reason, message));
        self.events.push(Event::warning("FailedComputeMetricsReplicas", summary));
    }
}

/// Whether the scale is one that metrics may change.
pub fn follows_metrics(autoscaler: &Autoscaler, scale: &Scale, features: Features) -> bool {
    if scale.wanted == 0 {
        return zero::may_wake(autoscaler, features);
    }
    (autoscaler.spec.min_replicas.unwrap_or(1)..=autoscaler.spec.max_replicas).contains(&scale.wanted)
}

/// The ratios of a metric to its target that change nothing.
pub fn tolerated(
    autoscaler: &Autoscaler,
    settings: &AutoscalerSettings,
    features: Features,
) -> RangeInclusive<f64> {
    let tolerance = |rules: Option<&ScalingRules>| {
        rules
            .and_then(|it| it.tolerance)
            .filter(|_| features.has(Gate::HPAConfigurableTolerance))
            .map_or(settings.tolerance, |it| it.millis() as f64 / 1000.0)
    };
    let (up, down) = autoscaler.spec.behavior.as_ref().map(|it| (&it.scale_up, &it.scale_down)).unzip();
    1.0 - tolerance(down)..=1.0 + tolerance(up)
}

impl Autoscalers {
    pub(super) fn decide(&self, facts: Facts, request: &ReconcileRequest) -> Plan {
        let (Facts { autoscaler, scale, readings }, now) = (facts, request.now);
        let mut plan = Plan::idle(autoscaler.clone(), request);
        let scale = match scale {
            Ok(scale) => scale,
            Err(error) => {
                let message =
                    format!("the HPA controller was unable to get the target's current scale: {error}");
                plan.able = Some(Condition::new(ABLE, false, "FailedGetScale", &message, now));
                plan.events.push(Event::warning("FailedGetScale", error.to_string()));
                return plan;
            }
        };
        let (spec, current) = (&autoscaler.spec, scale.wanted);
        let inherited = || {
            let (shared, age) = request.shared()?;
            ScaleHistory::from_shared(shared, age, &autoscaler, current, self.settings.sync_period, now)
        };
        let fresh = || ScaleHistory::new(autoscaler.meta.uid.clone(), current, &autoscaler.status, now);
        let mut history = plan.history.take().or_else(inherited).unwrap_or_else(fresh);
        history.scale = current;
        let found = "the HPA controller was able to get the target's current scale";
        let able = plan.able.insert(Condition::new(ABLE, true, "SucceededGetScale", found, now));
        // It comes first in the list.
        if plan.status.conditions.get(ABLE).is_none() {
            plan.status.conditions.replace_in_place(able.clone());
        }
        (plan.status.current_replicas, plan.status.current_metrics) = (current, None);
        let features = self.gates.of(request);
        plan.status.observed_generation =
            features.has(Gate::HPAGeneration).then_some(autoscaler.meta.generation);
        zero::note_scale(&autoscaler, &mut plan.status.conditions, current, features, now);
        let goal = if follows_metrics(&autoscaler, &scale, features) {
            self.highest_recommendation(&mut plan, &scale, &readings, features).map(
                |Recommendation { replicas, label, .. }| {
                    let normalized = history.normalize(
                        spec,
                        current,
                        replicas,
                        self.settings.downscale_stabilization,
                        now,
                    );
                    plan.able =
                        Some(Condition::new(ABLE, true, normalized.stability.0, normalized.stability.1, now));
                    plan.set(LIMITED, normalized.is_limited, normalized.limit);
                    let is_up = normalized.replicas > current;
                    (
                        normalized.replicas,
                        if is_up {
                            format!("{label} above target")
                        } else {
                            "All metrics below target".into()
                        },
                    )
                },
            )
        } else if current == 0 && !zero::was_scaled_down(&autoscaler, features) {
            let message = "scaling is disabled since the replica count of the target is zero";
            plan.set(ACTIVE, false, (zero::DISABLED, message));
            Some((0, String::new()))
        } else if current > spec.max_replicas {
            Some((spec.max_replicas, "Current number of replicas above Spec.MaxReplicas".into()))
        } else {
            Some((spec.min_replicas.unwrap_or(1), "Current number of replicas below Spec.MinReplicas".into()))
        };
        match goal {
            Some((to, reason)) if to != current => {
                let scaled_to_zero = zero::condition(to == 0, features, now);
                plan.rescale = Some(Rescale { from: scale, to, reason, scaled_to_zero });
            }
            Some(_) => plan.status.desired_replicas = current,
            None => {}
        }
        Plan { history: Some(history), ..plan }
    }

    /// The highest recommendation of any metric. While one metric fails, it never recommends a scale-down.
    fn highest_recommendation(
        &self,
        plan: &mut Plan,
        scale: &Scale,
        readings: &[Result<Samples, String>],
        features: Features,
    ) -> Option<Recommendation> {
        let autoscaler = plan.autoscaler.clone();
        let pods = self.pods_of(plan, scale)?;
        let tolerated = tolerated(&autoscaler, &self.settings, features);
        let is_rolling_out = rollout::is_in_progress(&self.workloads, scale, &pods);
        let calculator = ReplicaCalculator {
            scale,
            pods: &pods,
            is_rolling_out,
            tolerated,
            settings: &self.settings,
            now: plan.now,
        };

        let (mut highest, mut failures, mut statuses) = (None::<Recommendation>, Vec::new(), Vec::new());
        for (metric, read) in autoscaler.spec.metrics.iter().zip(readings) {
            let source = MetricSource::of(metric);
            let unknown = || Err(format!("unknown metric source type {:?}", metric.type_));
            match source
                .map_or_else(unknown, |(source, target)| calculator.recommendation(source, target, read))
            {
                Ok(recommendation) => {
                    statuses.push(recommendation.status.clone());
                    highest =
                        highest.filter(|it| it.replicas >= recommendation.replicas).or(Some(recommendation));
                }
                Err(cause) => {
                    let (reason, what) = failure(source.map(|it| it.0));
                    statuses.push(MetricStatus::default());
                    plan.events.push(Event::warning(reason, &cause));
                    failures.push((reason, what, cause));
                }
            }
        }
        let total = statuses.len();
        plan.status.current_metrics = Some(statuses).filter(|it| !it.is_empty());
        let highest = highest.filter(|it| failures.is_empty() || it.replicas >= scale.wanted);
        if let Some(Recommendation { label, .. }) = &highest {
            let message = format!("the HPA was able to successfully calculate a replica count from {label}");
            plan.set(ACTIVE, true, ("ValidMetricFound", &message));
        } else if let Some((reason, what, cause)) = failures.first() {
            let summary = format!(
                "invalid metrics ({} invalid out of {total}), first error is: failed to get {what} metric value: {cause}",
                failures.len()
            );
            plan.fail(reason, &format!("the HPA was unable to compute the replica count: {cause}"), summary);
        }
        highest
    }

    /// The target's pods, unless its selector is of no use.
    fn pods_of(&self, plan: &mut Plan, scale: &Scale) -> Option<Vec<Arc<Object<Pod>>>> {
        if scale.selector.is_empty() {
            plan.events.push(Event::warning("SelectorRequired", "selector is required"));
            plan.fail(
                "InvalidSelector",
                "the HPA target's scale is missing a selector",
                "selector is required",
            );
            return None;
        }
        let (reason, message) = match Selector::parse(&scale.selector) {
            Ok(selector) => {
                let pods = self.pods.select(&plan.autoscaler.meta.namespace, &selector);
                let overlapping_autoscalers =
                    self.overlapping_autoscalers(&plan.autoscaler.meta, &scale.meta, &pods);
                if overlapping_autoscalers.len() == 1 || pods.is_empty() {
                    return Some(pods);
                }
                let (selector, overlapping_autoscalers) =
                    (&scale.selector, Vec::from_iter(overlapping_autoscalers).join(" "));
                (
                    "AmbiguousSelector",
                    format!(
                        "pods by selector {selector} are controlled by multiple HPAs: [{overlapping_autoscalers}]"
                    ),
                )
            }
            Err(cause) => (
                "InvalidSelector",
                format!("couldn't convert selector into a corresponding internal selector object: {cause}"),
            ),
        };
        plan.events.push(Event::warning(reason, &message));
        plan.fail(reason, &message, &message);
        None
    }
}

/// The reason given when a source fails, and the source in words.
fn failure(source: Option<MetricSource>) -> (&'static str, String) {
    match source {
        Some(MetricSource::Resource(resource, None)) => {
            ("FailedGetResourceMetric", format!("{resource} resource"))
        }
        Some(MetricSource::Resource(resource, _)) => {
            ("FailedGetContainerResourceMetric", format!("{resource} container"))
        }
        Some(MetricSource::Pods(_)) => ("FailedGetPodsMetric", "pods".into()),
        Some(MetricSource::Object(_)) => ("FailedGetObjectMetric", "object".into()),
        Some(MetricSource::External(metric)) => {
            ("FailedGetExternalMetric", format!("{} external", metric.name))
        }
        None => ("InvalidMetricSourceType", "a".into()),
    }
}
