//! How an autoscaler's metrics stand against their targets, and what holds its scale, for `shoal explain`.

use k8s_openapi::api::autoscaling::v2::{MetricSpec, MetricStatus, MetricValueStatus};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as QuantityText;
use shoal_actors::inspect::Outlook;

use super::behavior::{ACTIVE, LIMITED};
use super::plan::ABLE;
use super::readings::MetricSource;
use super::view::Autoscaler;
use crate::views::quantity::Quantity;

/// One metric, as the status last showed it.
struct Reading {
    text: String,
    /// The value divided by the target, if there is a value.
    ratio: Option<f64>,
}

/// `tolerated` has the ratios of value to target that change nothing.
pub fn outlook(autoscaler: &Autoscaler, tolerated: &std::ops::RangeInclusive<f64>) -> Outlook {
    let (spec, status) = (&autoscaler.spec, &autoscaler.status);
    let current = |at: usize| status.current_metrics.as_ref()?.get(at);
    let readings =
        Vec::from_iter(spec.metrics.iter().enumerate().filter_map(|(at, it)| reading(it, current(at))));
    let values = Vec::from_iter(readings.iter().map(|it| it.text.as_str())).join("; ");
    let has = |kind, reason| status.conditions.get(kind).is_some_and(|it| it.has_reason(reason));
    let highest = readings.iter().filter_map(|it| it.ratio).reduce(f64::max);
    let (scale, most) = (status.current_replicas, spec.max_replicas);
    // The other conditions stay as they were when the metrics last gave an answer.
    let Some(highest) = highest.filter(|_| status.conditions.holds(ACTIVE)) else {
        return Outlook { state: format!("has {values}"), obstacle: None };
    };
    if has(LIMITED, "TooManyReplicas") && scale >= most && highest > *tolerated.end() {
        let obstacle = format!("a higher maxReplicas, as it is at its maximum of {most}");
        return Outlook { state: format!("has {values}"), obstacle: Some(obstacle) };
    }
    let percent = |bound: &f64| ((bound - 1.0).abs() * 100.0).round();
    let hold = if status.desired_replicas != scale {
        format!("it is scaling from {scale} to {}", status.desired_replicas)
    } else if has(LIMITED, "ScaleUpLimit") || has(LIMITED, "ScaleDownLimit") {
        format!("its scaling policies hold it at {scale}")
    } else if has(ABLE, "ScaleDownStabilized")
        || has(LIMITED, "TooManyReplicas")
        || has(ABLE, "ScaleUpStabilized")
    {
        format!("its stabilization window holds it at {scale}")
    } else if tolerated.contains(&highest) {
        let bound = if highest < 1.0 { tolerated.start() } else { tolerated.end() };
        format!("that is within its tolerance of {}%, so it stays at {scale}", percent(bound))
    } else if highest < 1.0 && scale <= spec.min_replicas.unwrap_or(1) {
        format!("its minimum holds it at {scale}")
    } else {
        format!("it stays at {scale}, since it rounds up, and is cautious about pods without a value")
    };
    Outlook { state: format!("has {values}; {hold}"), obstacle: None }
}

fn reading(spec: &MetricSpec, status: Option<&MetricStatus>) -> Option<Reading> {
    let (source, target) = MetricSource::of(spec)?;
    let name = match source {
        MetricSource::Resource(resource, None) => resource.to_owned(),
        MetricSource::Resource(resource, Some(container)) => format!("{resource} in container {container}"),
        MetricSource::Pods(metric) | MetricSource::External(metric) => metric.name.clone(),
        MetricSource::Object(object) => object.metric.name.clone(),
    };
    let amount = |text: &Option<QuantityText>| {
        let amount = Quantity::parse(&text.as_ref()?.0)?;
        Some((amount.to_string(), amount.millis() as f64))
    };
    let share = |percent: Option<i32>| percent.map(|it| (format!("{it}%"), f64::from(it)));
    let current = status.and_then(value).cloned().unwrap_or_default();
    let (value, (goal_text, goal)) = [
        (amount(&current.average_value), amount(&target.average_value)),
        (amount(&current.value), amount(&target.value)),
        (share(current.average_utilization), share(target.average_utilization)),
    ]
    .into_iter()
    .find_map(|(value, goal)| Some((value, goal?)))?;
    Some(match value {
        Some((text, value)) => Reading {
            text: format!("{name} at {text} against a target of {goal_text}"),
            ratio: Some(value / goal),
        },
        None => Reading { text: format!("no value for {name}, whose target is {goal_text}"), ratio: None },
    })
}

fn value(status: &MetricStatus) -> Option<&MetricValueStatus> {
    (status.resource.as_ref().map(|it| &it.current))
        .or(status.container_resource.as_ref().map(|it| &it.current))
        .or(status.pods.as_ref().map(|it| &it.current))
        .or(status.object.as_ref().map(|it| &it.current))
        .or(status.external.as_ref().map(|it| &it.current))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn it_gives_each_value_against_its_target_and_what_holds_the_scale() {
        let cases = [
            // The use of CPU, the scale, a condition and its reason, what is said, and whether someone must act.
            (Some(95), 5, (LIMITED, "TooManyReplicas"), "cpu at 95% against a target of 50%", true),
            (
                Some(54),
                5,
                (LIMITED, "DesiredWithinRange"),
                "of 50%; that is within its tolerance of 10%",
                false,
            ),
            (Some(20), 5, (LIMITED, "TooManyReplicas"), "its stabilization window holds it at 5", false),
            (Some(20), 3, (ABLE, "ScaleDownStabilized"), "its stabilization window holds it at 3", false),
            (Some(95), 3, (LIMITED, "ScaleUpLimit"), "its scaling policies hold it at 3", false),
            (Some(20), 2, (LIMITED, "TooFewReplicas"), "its minimum holds it at 2", false),
            (Some(40), 3, (LIMITED, "DesiredWithinRange"), "since it rounds up", false),
            (None, 5, (LIMITED, "TooManyReplicas"), "no value for cpu, whose target is 50%", false),
        ];
        for (used, scale, (kind, reason), expected, is_stuck) in cases {
            let metric =
                |part: &str, value| json!({"type": "Resource", "resource": {"name": "cpu", part: value}});
            let target = json!({"type": "Utilization", "averageUtilization": 50});
            let autoscaler = json!({
                "spec": {"minReplicas": 2, "maxReplicas": 5, "metrics": [metric("target", target)]},
                "status": {
                    "currentReplicas": scale, "desiredReplicas": scale,
                    "currentMetrics": [metric("current", json!({"averageUtilization": used}))],
                    "conditions": [{"type": ACTIVE, "status": "True"}, {"type": kind, "status": "True", "reason": reason}],
                },
            });
            let outlook = outlook(&Autoscaler::deserialize(autoscaler).unwrap(), &(0.9..=1.1));
            assert!(
                outlook.state.contains(expected) && outlook.obstacle.is_some() == is_stuck,
                "{outlook:?}"
            );
        }
    }
}
