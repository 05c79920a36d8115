//! One autoscaler's next scale and status.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::MetricStatus;
use shoal_actors::{Event, Object, Pass, Scale};

use super::demand::{Demand, Load};
use super::pace::{History, LIMITED};
use super::readings::{Samples, Source};
use super::view::{Autoscaler, Rules, Status};
use super::{Autoscalers, Facts, rollout, selector};
use crate::condition::Condition;
use crate::views::pod::Pod;

pub const ABLE: &str = "AbleToScale";
const ACTIVE: &str = "ScalingActive";

#[derive(Debug)]
pub struct Plan {
    pub autoscaler: Arc<Object<Autoscaler>>,
    /// As it is before any change of scale. Its `AbleToScale` condition is set once that is done.
    pub status: Status,
    pub able: Option<Condition>,
    pub rescale: Option<Rescale>,
    pub events: Vec<Event>,
    pub history: Option<History>,
    pub now: Timestamp,
}

#[derive(Debug)]
pub struct Rescale {
    pub from: Scale,
    pub to: i32,
    pub reason: String,
}

impl Plan {
    /// Changes nothing, and keeps the history.
    pub fn idle(autoscaler: Arc<Object<Autoscaler>>, pass: &Pass) -> Self {
        Self {
            status: autoscaler.status.clone(),
            history: pass.memory::<History>().filter(|it| it.autoscaler == autoscaler.meta.uid).cloned(),
            autoscaler,
            able: None,
            rescale: None,
            events: Vec::new(),
            now: pass.now,
        }
    }

    fn set(&mut self, kind: &str, holds: bool, (reason, message): (&str, &str)) {
        self.status.conditions.put(Condition::new(kind, holds, reason, message, self.now));
    }

    /// Reports why the metrics give no answer.
    fn fail(&mut self, reason: &str, message: &str, summary: impl Into<String>) {
        self.set(ACTIVE, false, (reason, message));
        self.events.push(Event::warning("FailedComputeMetricsReplicas", summary));
    }
}

/// Whether the scale is one that metrics may change.
pub fn is_in_bounds(autoscaler: &Autoscaler, scale: &Scale) -> bool {
    (autoscaler.spec.min_replicas.unwrap_or(1)..=autoscaler.spec.max_replicas).contains(&scale.wanted)
}

impl Autoscalers {
    pub(super) fn decide(&self, facts: Facts, pass: &Pass) -> Plan {
        let (Facts { autoscaler, scale, readings }, now) = (facts, pass.now);
        let mut plan = Plan::idle(autoscaler.clone(), pass);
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
        let fresh = || History::new(autoscaler.meta.uid.clone(), current, &autoscaler.status, now);
        let mut history = plan.history.take().unwrap_or_else(fresh);
        let found = "the HPA controller was able to get the target's current scale";
        let able = plan.able.insert(Condition::new(ABLE, true, "SucceededGetScale", found, now));
        // It comes first in the list.
        if plan.status.conditions.get(ABLE).is_none() {
            plan.status.conditions.put(able.clone());
        }
        (plan.status.current_replicas, plan.status.current_metrics) = (current, None);
        let goal = if is_in_bounds(&autoscaler, &scale) {
            self.weigh(&mut plan, &scale, &readings).map(|Demand { replicas, label, .. }| {
                let paced =
                    history.follow(spec, current, replicas, self.settings.downscale_stabilization, now);
                plan.able = Some(Condition::new(ABLE, true, paced.stability.0, paced.stability.1, now));
                plan.set(LIMITED, paced.is_limited, paced.limit);
                let is_up = paced.replicas > current;
                (
                    paced.replicas,
                    if is_up { format!("{label} above target") } else { "All metrics below target".into() },
                )
            })
        } else if current == 0 {
            let message = "scaling is disabled since the replica count of the target is zero";
            plan.set(ACTIVE, false, ("ScalingDisabled", message));
            Some((0, String::new()))
        } else if current > spec.max_replicas {
            Some((spec.max_replicas, "Current number of replicas above Spec.MaxReplicas".into()))
        } else {
            Some((spec.min_replicas.unwrap_or(1), "Current number of replicas below Spec.MinReplicas".into()))
        };
        match goal {
            Some((to, reason)) if to != current => plan.rescale = Some(Rescale { from: scale, to, reason }),
            Some(_) => plan.status.desired_replicas = current,
            None => {}
        }
        Plan { history: Some(history), ..plan }
    }

    /// The highest demand of any metric. While one of them fails, it is never a demand to shrink.
    fn weigh(&self, plan: &mut Plan, scale: &Scale, readings: &[Result<Samples, String>]) -> Option<Demand> {
        let autoscaler = plan.autoscaler.clone();
        let pods = self.pods_of(plan, scale)?;
        let tolerance = |rules: Option<&Rules>| {
            rules
                .and_then(|it| it.tolerance)
                .map_or(self.settings.tolerance, |it| it.millis() as f64 / 1000.0)
        };
        let (up, down) = autoscaler.spec.behavior.as_ref().map(|it| (&it.scale_up, &it.scale_down)).unzip();
        let tolerated = 1.0 - tolerance(down)..=1.0 + tolerance(up);
        let is_rolling_out = rollout::is_in_progress(&self.workloads, scale, &pods);
        let load =
            Load { scale, pods: &pods, is_rolling_out, tolerated, settings: &self.settings, now: plan.now };

        let (mut highest, mut failures, mut statuses) = (None::<Demand>, Vec::new(), Vec::new());
        for (metric, read) in autoscaler.spec.metrics.iter().zip(readings) {
            let source = Source::of(metric);
            let unknown = || Err(format!("unknown metric source type {:?}", metric.type_));
            match source.map_or_else(unknown, |(source, target)| load.demand(source, target, read)) {
                Ok(demand) => {
                    statuses.push(demand.status.clone());
                    highest = highest.filter(|it| it.replicas >= demand.replicas).or(Some(demand));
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
        if let Some(Demand { label, .. }) = &highest {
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
        let (reason, message) = match selector::parse(&scale.selector) {
            Ok(selector) => {
                let pods = self.pods.select(&plan.autoscaler.meta.namespace, &selector);
                let claimants = self.claimants(&plan.autoscaler.meta, &scale.meta, &pods);
                if claimants.len() == 1 || pods.is_empty() {
                    return Some(pods);
                }
                let (selector, claimants) = (&scale.selector, Vec::from_iter(claimants).join(" "));
                (
                    "AmbiguousSelector",
                    format!("pods by selector {selector} are controlled by multiple HPAs: [{claimants}]"),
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
fn failure(source: Option<Source>) -> (&'static str, String) {
    match source {
        Some(Source::Resource(resource, None)) => ("FailedGetResourceMetric", format!("{resource} resource")),
        Some(Source::Resource(resource, _)) => {
            ("FailedGetContainerResourceMetric", format!("{resource} container"))
        }
        Some(Source::Pods(_)) => ("FailedGetPodsMetric", "pods".into()),
        Some(Source::Object(_)) => ("FailedGetObjectMetric", "object".into()),
        Some(Source::External(metric)) => ("FailedGetExternalMetric", format!("{} external", metric.name)),
        None => ("InvalidMetricSourceType", "a".into()),
    }
}
