//! The metric values that were set, as items of the metrics APIs.

use std::collections::BTreeMap;

use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Map, Value, json};

use super::ErrorResponse;

/// Values by namespace, by what is measured, and by the prefix or the labels of what they are about.
type ValueTable = BTreeMap<[String; 3], String>;

#[derive(Default)]
pub(super) struct MetricValues {
    /// By resource, for every pod.
    pub(super) default_usage: Map<String, Value>,
    pub(super) usage: ValueTable,
    pub(super) custom: ValueTable,
    pub(super) external: ValueTable,
}

/// What is measured of an object. The longest prefix comes last, and so wins.
fn values_of(table: &ValueTable, namespace: &str, name: &str) -> Map<String, Value> {
    let rows =
        table.iter().filter(|([within, _, prefix], _)| within == namespace && name.starts_with(prefix));
    rows.map(|([_, what, _], value)| (what.clone(), value.as_str().into())).collect()
}

/// What a pod says of itself in annotations such as `sandbox.shoal.dev/cpu-usage`.
fn annotated_usage(pod: &Pod) -> impl Iterator<Item = (String, Value)> {
    pod.metadata.annotations.iter().flatten().filter_map(|(key, value)| {
        let resource = key.strip_prefix("sandbox.shoal.dev/")?.strip_suffix("-usage")?;
        Some((resource.into(), value.trim().into()))
    })
}

impl MetricValues {
    pub(super) fn usage(&self, namespace: &str, pods: &[Pod]) -> Vec<Value> {
        let item = |pod: &Pod| {
            let name = pod.metadata.name.as_deref()?;
            let mut usage = self.default_usage.clone();
            usage.extend(values_of(&self.usage, namespace, name));
            usage.extend(annotated_usage(pod));
            let usage = Some(usage).filter(|usage| !usage.is_empty())?;
            let spec = pod.spec.as_ref()?;
            let sidecars = spec.init_containers.iter().flatten().filter(|it| it.restart_policy.is_some());
            let containers = spec.containers.iter().chain(sidecars);
            Some(json!({
                "metadata": {"namespace": namespace, "name": name}, "timestamp": Timestamp::now(), "window": "0s",
                "containers": Value::from_iter(containers.map(|it| json!({"name": it.name, "usage": usage}))),
            }))
        };
        pods.iter().filter_map(item).collect()
    }

    /// `None` if no object has the metric.
    pub(super) fn custom<'a>(
        &self,
        namespace: &str,
        resource: &str,
        names: impl IntoIterator<Item = &'a str>,
        metric: &str,
    ) -> Option<Vec<Value>> {
        let item = |name| {
            Some(json!({
                "describedObject": {"namespace": namespace, "name": name}, "metric": {"name": metric},
                "timestamp": Timestamp::now(),
                "value": values_of(&self.custom, namespace, name).get(&format!("{resource}/{metric}"))?,
            }))
        };
        Some(Vec::from_iter(names.into_iter().filter_map(item))).filter(|items| !items.is_empty())
    }

    pub(super) fn external(
        &self,
        namespace: &str,
        metric: &str,
        selector: &str,
    ) -> Result<Vec<Value>, ErrorResponse> {
        let wanted: Vec<_> = selector.split_terminator(',').collect();
        if !wanted.iter().all(|term| term.matches(['=', '!']).eq(["="])) {
            return Err((
                StatusCode::BAD_REQUEST,
                "the sandbox selects external metrics only by KEY=VALUE".into(),
            ));
        }
        let series = self.external.iter().filter(|([within, name, labels], _)| {
            within == namespace
                && name == metric
                && wanted.iter().all(|term| labels.split(',').any(|it| it == *term))
        });
        let item = |([.., labels], value): (&[String; 3], &String)| {
            let labels = BTreeMap::from_iter(labels.split(',').filter_map(|pair| pair.split_once('=')));
            json!({"metricName": metric, "metricLabels": labels, "timestamp": Timestamp::now(), "value": value})
        };
        Ok(series.map(item).collect())
    }
}
