//! A Job's pod failure policy and success policy.

use serde::Deserialize;
use shoal_actors::{Object, Text};

use super::indexes::Indexes;
use super::view::{JobSpec, Rules};
use crate::views::ConditionView;
use crate::views::pod::Pod;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FailureRule {
    action: FailureAction,
    on_exit_codes: Option<ExitCodes>,
    on_pod_conditions: Option<Box<[ConditionView]>>,
}

/// What a pod's failure means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum FailureAction {
    Count,
    Ignore,
    FailIndex,
    FailJob,
    /// Newer than this code.
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExitCodes {
    container_name: Option<Text>,
    operator: Text,
    values: Box<[i32]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SuccessRule {
    succeeded_indexes: Option<Box<str>>,
    succeeded_count: Option<i32>,
}

impl FailureRule {
    /// What about `pod` matches, in words.
    fn match_message(&self, pod: &Object<Pod>) -> Option<String> {
        let (namespace, name) = (&pod.meta.namespace, &pod.meta.name);
        let Some(codes) = &self.on_exit_codes else {
            let mut patterns = self.on_pod_conditions.iter().flatten();
            let found =
                patterns.find(|it| pod.condition(&it.kind).is_some_and(|has| has.status == it.status))?;
            return Some(format!("Pod {namespace}/{name} has condition {}", found.kind));
        };
        pod.container_statuses().find_map(|container| {
            let code = container.state.terminated.as_ref()?.exit_code;
            let matches = match codes.operator.as_str() {
                "In" => codes.values.contains(&code),
                "NotIn" => !codes.values.contains(&code),
                _ => false,
            };
            let container = &container.name;
            (matches && code != 0 && codes.container_name.as_ref().is_none_or(|only| only == container)).then(
                || format!("Container {container} for pod {namespace}/{name} failed with exit code {code}"),
            )
        })
    }
}

/// The action of the first rule that a failed pod matches, and why it does.
///
/// The API asks that a rule with an unknown action or operator be skipped. It may have been meant to excuse this failure,
/// so no later rule then fails the Job or the index.
pub fn first_match(spec: &JobSpec, pod: &Object<Pod>) -> Option<(FailureAction, String)> {
    let mut may_be_excused = false;
    for (at, rule) in Rules::of(&spec.pod_failure_policy) {
        may_be_excused |=
            rule.on_exit_codes.as_ref().is_some_and(|it| !matches!(it.operator.as_str(), "In" | "NotIn"));
        match (rule.match_message(pod), rule.action) {
            (None, _) => {}
            (_, FailureAction::Unknown) => may_be_excused = true,
            (_, FailureAction::FailJob | FailureAction::FailIndex) if may_be_excused => {}
            (Some(message), action) => {
                return Some((action, format!("{message} matching {action:?} rule at index {at}")));
            }
        }
    }
    None
}

/// What the failure of `pod` means.
pub fn action(spec: &JobSpec, pod: &Object<Pod>) -> FailureAction {
    first_match(spec, pod).map_or(FailureAction::Count, |(action, _)| action)
}

/// The position of the first success rule that these indexes meet.
pub fn met_success_rule(spec: &JobSpec, succeeded: &Indexes) -> Option<usize> {
    let limit = spec.indexes().filter(|_| succeeded.count() > 0)?;
    let is_met =
        |rule: &SuccessRule| match rule.succeeded_indexes.as_ref().map(|it| Indexes::parse(it, limit)) {
            Some(named) => {
                named.count() > 0 && named.common(succeeded) >= rule.succeeded_count.unwrap_or(named.count())
            }
            None => rule.succeeded_count.is_some_and(|count| succeeded.count() >= count),
        };
    Rules::of(&spec.success_policy).find_map(|(at, rule)| is_met(rule).then_some(at))
}
