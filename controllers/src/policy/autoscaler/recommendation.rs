//! How many replicas one metric asks for.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::autoscaling::v2::{self as api, MetricStatus, MetricTarget, MetricValueStatus};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use shoal_actors::{Name, Object, Scale};

use super::AutoscalerSettings;
use super::readings::{MetricSource, Sample, Samples, millis};
use super::selector::describe;
use crate::views::ConditionStatus;
use crate::views::pod::{Phase, Pod};
use crate::views::quantity::Quantity;
use crate::views::resources::RequestOrLimit;

/// The replica count that one metric asks for, with the metric's status.
pub struct Recommendation {
    pub replicas: i32,
    /// The metric, in words.
    pub label: String,
    pub status: MetricStatus,
}

/// Computes recommendations for one workload from its pods and metrics.
pub struct ReplicaCalculator<'a> {
    pub scale: &'a Scale,
    pub pods: &'a [Arc<Object<Pod>>],
    /// Whether a rollout or a change of scale is in progress, so that the number of pods is misleading.
    pub is_rolling_out: bool,
    /// The ratios of value to target that are within the tolerance.
    pub tolerated: RangeInclusive<f64>,
    pub settings: &'a AutoscalerSettings,
    pub now: Timestamp,
}

#[derive(Clone, Copy)]
enum TargetValue {
    /// A percentage of the pods' requests.
    Utilization(i128),
    Average(i128),
    Total(i128),
}

/// Some pods, with their metric values and requests summed.
#[derive(Clone, Copy, Default)]
struct PodGroup {
    pods: i128,
    used: i128,
    requested: i128,
}

impl PodGroup {
    fn and(self, other: Self) -> Self {
        let (pods, used) = (self.pods + other.pods, self.used + other.used);
        Self { pods, used, requested: self.requested + other.requested }
    }

    fn average(self) -> i128 {
        self.used / self.pods.max(1)
    }

    fn percent(self) -> i128 {
        self.used * 100 / self.requested.max(1)
    }
}

impl ReplicaCalculator<'_> {
    /// The error is in KCM's words.
    pub fn recommendation(
        &self,
        source: MetricSource,
        target: &MetricTarget,
        read: &Result<Samples, String>,
    ) -> Result<Recommendation, String> {
        let amount =
            |it: &Option<ApiQuantity>| Some(millis(Quantity::parse(&it.as_ref()?.0)?)).filter(|it| *it > 0);
        let average = amount(&target.average_value).map(TargetValue::Average);
        let total = amount(&target.value).map(TargetValue::Total);
        let utilization =
            target.average_utilization.filter(|it| *it > 0).map(|it| TargetValue::Utilization(it.into()));
        let goal = match source {
            _ if !matches!(target.type_.as_str(), "" | "Utilization" | "Value" | "AverageValue") => None,
            MetricSource::Resource(..) => average.or(utilization),
            MetricSource::Pods(_) => average,
            MetricSource::Object(_) if target.type_ == "Value" => total,
            MetricSource::Object(_) => average,
            MetricSource::External(_) => average.or(total),
        };
        let goal =
            goal.ok_or_else(|| format!("the target of type {:?} has no usable value", target.type_))?;
        let samples = |what: String| read.as_ref().map_err(|cause| format!("unable to get {what}: {cause}"));
        let namespace = &self.scale.meta.namespace;
        let external = |metric: &api::MetricIdentifier| {
            format!("external metric {}({})", metric.name, describe(metric.selector.as_ref()))
        };
        let mut status = MetricStatus::default();
        let (replicas, label, kind) = match source {
            MetricSource::Resource(resource, container) => {
                let is_relative = matches!(goal, TargetValue::Utilization(_));
                let (replicas, current) = samples(format!("metrics for resource {resource}"))
                    .and_then(|samples| self.per_pod(samples, goal, resource, container))
                    .map_err(|cause| {
                        format!(
                            "failed to get {resource} {}: {cause}",
                            if is_relative { "utilization" } else { "usage" }
                        )
                    })?;
                let label = match (is_relative, container) {
                    (false, _) => format!("{resource} resource"),
                    (true, None) => format!("{resource} resource utilization (percentage of request)"),
                    (true, Some(_)) => {
                        format!("{resource} container resource utilization (percentage of request)")
                    }
                };
                let name = resource.to_owned();
                if let Some(container) = container.map(str::to_owned) {
                    status.container_resource =
                        Some(api::ContainerResourceMetricStatus { name, container, current });
                    (replicas, label, "ContainerResource")
                } else {
                    status.resource = Some(api::ResourceMetricStatus { name, current });
                    (replicas, label, "Resource")
                }
            }
            MetricSource::Pods(metric) => {
                let (replicas, current) =
                    self.per_pod(samples(format!("metric {}", metric.name))?, goal, "", None)?;
                status.pods = Some(api::PodsMetricStatus { metric: metric.clone(), current });
                (replicas, format!("pods metric {}", metric.name), "Pods")
            }
            MetricSource::Object(api::ObjectMetricSource { described_object: object, metric, .. }) => {
                let what = format!("metric {}: {} on {namespace} {}", metric.name, object.kind, object.name);
                let (replicas, current) = self.overall(samples(what)?, goal)?;
                let label = match goal {
                    TargetValue::Total(_) => format!("{} metric {}", object.kind, metric.name),
                    _ => external(metric),
                };
                let described_object = object.clone();
                status.object =
                    Some(api::ObjectMetricStatus { described_object, metric: metric.clone(), current });
                (replicas, label, "Object")
            }
            MetricSource::External(metric) => {
                let what = format!(
                    "external metric {namespace}/{}/{}",
                    metric.name,
                    describe(metric.selector.as_ref())
                );
                let (replicas, current) = self.overall(samples(what)?, goal)?;
                status.external = Some(api::ExternalMetricStatus { metric: metric.clone(), current });
                (replicas, external(metric), "External")
            }
        };
        status.type_ = kind.into();
        Ok(Recommendation { replicas, label, status })
    }

    /// For a metric with a value for each pod. Pods without a usable value can only dampen the change.
    fn per_pod(
        &self,
        samples: &Samples,
        goal: TargetValue,
        resource: &str,
        container: Option<&str>,
    ) -> Result<(i32, MetricValueStatus), String> {
        let (TargetValue::Utilization(target) | TargetValue::Average(target) | TargetValue::Total(target)) =
            goal;
        let is_relative = matches!(goal, TargetValue::Utilization(_));
        let [mut measured, mut starting, mut missing] = [PodGroup::default(); 3];
        // The measured pods that have served traffic, and whether a ready pod's value still covers its startup.
        let (mut serving, mut is_warming_up) = (PodGroup::default(), false);
        for pod in self.some_pods()?.iter().filter(|it| !it.meta.is_terminating() && !it.is_finished()) {
            let requested = if is_relative { request(pod, resource, container)? } else { 0 };
            let (group, used) = match samples.get(&pod.meta.name) {
                _ if pod.status.phase == Phase::Pending => (&mut starting, 0),
                None if is_relative => (&mut missing, requested * target.max(100) / 100),
                None => (&mut missing, target),
                Some(sample) if resource == "cpu" && self.is_warming_up(pod, sample) => {
                    is_warming_up |= pod.is_ready();
                    (&mut starting, 0)
                }
                Some(sample) => {
                    if self.has_served(pod) {
                        serving = serving.and(PodGroup { pods: 1, used: sample.value, requested });
                    }
                    (&mut measured, sample.value)
                }
            };
            *group = group.and(PodGroup { pods: 1, used, requested });
        }
        if measured.pods == 0 {
            return Err("did not receive metrics for targeted pods (pods might be unready)".into());
        }
        if is_relative && measured.requested == 0 {
            return Err(format!("the pods request no {resource}"));
        }
        let ratio =
            |group: PodGroup| if is_relative { group.percent() } else { group.average() } as f64 / target as f64;
        let direction = ratio(measured).total_cmp(&1.0);
        // When scaling up, starting pods and pods without a value count as idle. When scaling down, pods without a
        // value count as busy.
        let all = match direction {
            Ordering::Greater => measured.and(starting).and(PodGroup { used: 0, ..missing }),
            Ordering::Less => measured.and(missing),
            Ordering::Equal => measured,
        };
        let (current, replicas) = (self.scale.wanted, ceil_replicas(ratio(all) * all.pods as f64));
        let reverses_direction = all.pods != measured.pods
            && (ratio(all).total_cmp(&1.0) != direction || replicas.cmp(&current) != direction);
        let average = Quantity::from_millis(measured.average());
        let average = if resource == "memory" { average.in_binary() } else { average };
        let status = MetricValueStatus {
            average_value: Some(ApiQuantity(average.to_string())),
            average_utilization: is_relative.then(|| measured.percent().try_into().unwrap_or(i32::MAX)),
            value: None,
        };
        let replicas =
            if reverses_direction || self.tolerated.contains(&ratio(all)) { current } else { replicas };
        if self.is_rolling_out || is_warming_up {
            let typical = if serving.pods > 0 { serving } else { measured };
            return Ok((self.limit_during_rollout(replicas, ratio(typical), typical.pods as f64), status));
        }
        Ok((replicas, status))
    }

    /// Limits the change to `proposed` to what the load justifies, given the ratio that was `measured` on so many pods.
    ///
    /// A metric such as CPU is divided among the pods that serve, while one such as memory stays the same however many
    /// there are. We cannot tell which kind this is, nor whether the pods without a value serve. So the scale changes
    /// only as far as both the lowest and the highest count of pods call for.
    fn limit_during_rollout(&self, proposed: i32, ratio: f64, measured: f64) -> i32 {
        let (current, wanted) = (self.scale.wanted, f64::from(self.scale.wanted));
        let by_count = |pods: f64| {
            if self.tolerated.contains(&(ratio * (pods / wanted))) {
                current
            } else {
                ceil_replicas(ratio * pods)
            }
        };
        let (fewest, most) = (wanted.min(measured), wanted.max(measured).max(self.ready_pods()));
        current.clamp(by_count(fewest).min(proposed), by_count(most).max(proposed))
    }

    fn ready_pods(&self) -> f64 {
        self.pods.iter().filter(|pod| pod.status.phase == Phase::Running && pod.is_ready()).count() as f64
    }

    /// For a metric with a single value.
    fn overall(&self, samples: &Samples, goal: TargetValue) -> Result<(i32, MetricValueStatus), String> {
        let value = samples.get(&Name::default()).map_or(0, |sample| sample.value);
        let Scale { wanted, actual, .. } = *self.scale;
        let mut status = MetricValueStatus::default();
        let replicas = match goal {
            TargetValue::Total(target) => {
                status.value = api_quantity(value);
                match value as f64 / target as f64 {
                    ratio if wanted == 0 => ceil_replicas(ratio),
                    ratio if self.tolerated.contains(&ratio) => wanted,
                    ratio => {
                        self.some_pods().map_err(|it| format!("unable to calculate ready pods: {it}"))?;
                        let ready = self.ready_pods();
                        let replicas = ceil_replicas(ratio * ready);
                        if self.is_rolling_out {
                            self.limit_during_rollout(replicas, ratio, ready)
                        } else {
                            replicas
                        }
                    }
                }
            }
            TargetValue::Average(target) | TargetValue::Utilization(target) => {
                status.average_value = api_quantity((value as f64 / f64::from(actual.max(1))).ceil() as i128);
                // The actual count includes a rollout's surge, so the tolerance is applied to the desired count.
                let ratio = value as f64 / (target as f64 * f64::from(wanted));
                if self.tolerated.contains(&ratio) {
                    wanted
                } else {
                    ceil_replicas(value as f64 / target as f64)
                }
            }
        };
        Ok((replicas, status))
    }

    fn some_pods(&self) -> Result<&[Arc<Object<Pod>>], String> {
        let none = || "no pods returned by selector while calculating replica count".to_owned();
        Some(self.pods).filter(|pods| !pods.is_empty()).ok_or_else(none)
    }

    /// Whether it is ready, or was for a while. A pod that became unready under load must still count.
    fn has_served(&self, pod: &Pod) -> bool {
        let changed = pod.condition("Ready").and_then(|ready| ready.last_transition_time);
        let started =
            pod.status.start_time.and_then(|at| at.checked_add(self.settings.initial_readiness_delay).ok());
        pod.is_ready() || started.zip(changed).is_some_and(|(started, changed)| changed >= started)
    }

    /// Whether a CPU value may reflect the pod's startup and not its load.
    fn is_warming_up(&self, pod: &Pod, sample: &Sample) -> bool {
        let Some((ready, started)) = pod.condition("Ready").zip(pod.status.start_time) else { return true };
        let (is_unready, changed) =
            (ready.status == ConditionStatus::False, ready.last_transition_time.unwrap_or_default());
        let within =
            |time: Timestamp, period: Duration| started.checked_add(period).map_or(true, |end| time < end);
        if within(self.now, self.settings.cpu_initialization_period) {
            is_unready || sample.began < changed
        } else {
            is_unready && within(changed, self.settings.initial_readiness_delay)
        }
    }
}

/// What a pod requests of a resource, in all the containers that keep running or in one of them.
fn request(pod: &Object<Pod>, resource: &str, container: Option<&str>) -> Result<i128, String> {
    let name = &pod.meta.name;
    if container.is_none() && pod.spec.resources.as_ref().is_some_and(|it| !it.requests.is_empty()) {
        let total = Some(millis(pod.total(RequestOrLimit::Request, resource))).filter(|total| *total > 0);
        return total.ok_or_else(|| format!("missing pod-level request for {resource} in Pod {name}"));
    }
    let sidecars = pod.spec.init_containers.iter().filter(|it| it.is_sidecar());
    let counted =
        pod.spec.containers.iter().chain(sidecars).filter(|it| container.is_none_or(|only| it.name == only));
    let requests = counted.map(|candidate| {
        let missing =
            || format!("missing request for {resource} in container {} of Pod {name}", candidate.name);
        candidate.resources.requests.get(resource).map(millis).ok_or_else(missing)
    });
    requests.sum()
}

/// Rounds up. The cast saturates.
fn ceil_replicas(replicas: f64) -> i32 {
    (replicas.ceil() as i32).max(0)
}

fn api_quantity(millis: i128) -> Option<ApiQuantity> {
    Some(ApiQuantity(Quantity::from_millis(millis).to_string()))
}
