//! Fetches values from the resource, custom and external metrics APIs.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::autoscaling::v2::{MetricIdentifier, MetricSpec, MetricTarget, ObjectMetricSource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_actors::{Failure, Name, Namespace, Reader, RequestError, Text};

use super::selector::to_query;
use super::view::group;
use crate::policy::DISCOVERY_AGE;
use crate::policy::workloads::ScaleError;
use crate::views::quantity::Quantity;

/// One entry of `spec.metrics`, less its target.
#[derive(Clone, Copy, Debug)]
pub enum MetricSource<'a> {
    /// A resource of whole pods, or of one container in each.
    Resource(&'a str, Option<&'a str>),
    Pods(&'a MetricIdentifier),
    Object(&'a ObjectMetricSource),
    External(&'a MetricIdentifier),
}

impl<'a> MetricSource<'a> {
    /// `None` for a type that is newer than this code.
    pub fn of(spec: &'a MetricSpec) -> Option<(Self, &'a MetricTarget)> {
        match spec.type_.as_str() {
            "Resource" => spec.resource.as_ref().map(|it| (Self::Resource(&it.name, None), &it.target)),
            "ContainerResource" => {
                let source = spec.container_resource.as_ref();
                source.map(|it| (Self::Resource(&it.name, Some(&it.container)), &it.target))
            }
            "Pods" => spec.pods.as_ref().map(|it| (Self::Pods(&it.metric), &it.target)),
            "Object" => spec.object.as_ref().map(|it| (Self::Object(it), &it.target)),
            "External" => spec.external.as_ref().map(|it| (Self::External(&it.metric), &it.target)),
            _ => None,
        }
    }
}

/// One metric value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// In thousandths. It fits 64 bits, so no sum or product of such values overflows.
    pub value: i128,
    /// When the time that it covers began; known only for resources.
    pub began: Timestamp,
}

/// Figures by the name of their pod. Those about no pod are summed under the empty name.
pub type Samples = BTreeMap<Name, Sample>;

/// A quantity in thousandths, cut to 64 bits.
pub fn millis(amount: Quantity) -> i128 {
    amount.millis().clamp(i64::MIN.into(), i64::MAX.into())
}

#[derive(Deserialize)]
struct List<T> {
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectName {
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodUsage {
    metadata: ObjectName,
    timestamp: Option<Timestamp>,
    window: String,
    containers: Option<Vec<ContainerUsage>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerUsage {
    name: String,
    usage: Option<BTreeMap<String, Quantity>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MetricValue {
    described_object: ObjectName,
    value: Quantity,
}

/// The metrics of one namespace, and of the pods that one selector picks there.
pub struct MetricsClient<'a> {
    pub live: &'a Reader,
    pub namespace: &'a Namespace,
    pub pods: &'a str,
}

impl MetricsClient<'_> {
    /// The values of one source, of which there is at least one, or why there are none.
    pub async fn read(&self, source: MetricSource<'_>) -> Result<Samples, String> {
        let sample = |value| Sample { value: millis(value), ..Sample::default() };
        let total = |values: Vec<MetricValue>| {
            Samples::from([(Name::default(), sample(values.iter().map(|it| it.value).sum()))])
        };
        match source {
            MetricSource::Resource(resource, container) => self.usage(resource, container).await,
            MetricSource::Pods(metric) => {
                let values = self.custom(&["pods", "*"], metric, self.pods).await?;
                Ok(values.into_iter().map(|it| (it.described_object.name, sample(it.value))).collect())
            }
            MetricSource::Object(source) => self.of_object(source).await.map(total),
            MetricSource::External(metric) => self.external(metric).await.map(total),
        }
    }

    async fn usage(&self, resource: &str, container: Option<&str>) -> Result<Samples, String> {
        let query = [("labelSelector", self.pods)];
        let ask = |version| self.list("metrics.k8s.io", version, &["pods"], &query);
        let answer = match ask("v1beta1").await {
            Err(beta) if beta.is(Failure::NotServed) => ask("v1").await.map_err(|_| beta),
            answer => answer,
        };
        // A pod with a value for only some of its containers counts as having none.
        let sample = |pod: PodUsage| {
            let containers =
                pod.containers?.into_iter().filter(|it| container.is_none_or(|name| it.name == name));
            let amounts: Vec<_> =
                containers.map(|it| it.usage?.get(resource).copied()).collect::<Option<_>>()?;
            let window: SignedDuration = pod.window.parse().unwrap_or_default();
            let began = pod.timestamp.and_then(|end| end.checked_sub(window).ok()).unwrap_or_default();
            let value = amounts.into_iter().map(millis).reduce(|sum, it| sum + it)?;
            Some((pod.metadata.name, Sample { value, began }))
        };
        Ok(non_empty("resource", answer)?.into_iter().filter_map(sample).collect())
    }

    /// KCM's client puts the name in lower case, so that is what adapters know. Some know it only as written.
    async fn external(&self, metric: &MetricIdentifier) -> Result<Vec<MetricValue>, String> {
        let query = [("labelSelector", &*to_query(metric.selector.as_ref())?)];
        let ask = async |name: &str| self.list("external.metrics.k8s.io", "v1beta1", &[name], &query).await;
        let lower_case = metric.name.to_lowercase();
        let answer = ask(&lower_case).await;
        // Adapters report an unknown name in different ways, so try the other spelling after any error but a timeout.
        let may_be_unknown = match &answer {
            Ok(values) => values.is_empty(),
            Err(error) => !error.is(Failure::Unanswered),
        };
        if may_be_unknown
            && lower_case != metric.name
            && let Ok(values) = non_empty("external", ask(&metric.name).await)
        {
            return Ok(values);
        }
        non_empty("external", answer)
    }

    async fn of_object(&self, source: &ObjectMetricSource) -> Result<Vec<MetricValue>, String> {
        let object = &source.described_object;
        let (group, kind) =
            (group(object.api_version.as_deref().unwrap_or_default()), Text::from(&*object.kind));
        // Whichever namespace it names, an autoscaler sees only its own.
        if group.is_empty() && kind == "Namespace" {
            return self.custom(&["metrics"], &source.metric, "").await;
        }
        let discovery = self.live.discover(DISCOVERY_AGE).await.map_err(|error| error.to_string())?;
        let served = discovery.resolve(group, &kind).first();
        let served =
            served.ok_or_else(|| ScaleError::UnknownKind { group: group.into(), kind }.to_string())?;
        self.custom(&[&served.resource.to_string(), &object.name], &source.metric, "").await
    }

    async fn custom(
        &self,
        about: &[&str],
        metric: &MetricIdentifier,
        pods: &str,
    ) -> Result<Vec<MetricValue>, String> {
        let query = [("labelSelector", pods), ("metricLabelSelector", &to_query(metric.selector.as_ref())?)];
        let path = [about, &[metric.name.as_str()]].concat();
        let ask = |version| self.list("custom.metrics.k8s.io", version, &path, &query);
        let answer = match ask("v1beta2").await {
            // Many adapters serve only the older version. Of two errors, the longer message is the adapter's own.
            Err(newer) if newer.is(Failure::NotServed) => ask("v1beta1")
                .await
                .map_err(|older| if older.message().len() > newer.message().len() { older } else { newer }),
            answer => answer,
        };
        non_empty("custom", answer)
    }

    async fn list<T: DeserializeOwned>(
        &self,
        group: &str,
        version: &str,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Vec<T>, RequestError> {
        let path = [&["apis", group, version, "namespaces", self.namespace.as_str()][..], path].concat();
        Ok(self.live.get_path::<List<T>>(&path, query).await?.items.unwrap_or_default())
    }
}

fn non_empty<T>(api: &str, answer: Result<Vec<T>, RequestError>) -> Result<Vec<T>, String> {
    match answer {
        Ok(items) if items.is_empty() => Err(format!("no metrics returned from {api} metrics API")),
        Ok(items) => Ok(items),
        Err(error) => {
            // For an API that is not installed, the API server gives a bare status code, and from 1.38 its usual words.
            let absent = matches!(
                error.message(),
                "404 Not Found" | "the server could not find the requested resource"
            );
            let cause = if absent {
                "no APIService serves it; install a metrics server or adapter"
            } else {
                error.message()
            };
            Err(format!("unable to fetch metrics from {api} metrics API: {cause}"))
        }
    }
}
