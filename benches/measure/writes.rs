//! Counts a manager's writes from the API server's request metrics, which cost nothing until they are read.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use shoal_harness::Cluster;

/// What the simulated nodes write; Leases, which follow time and not work; and POSTs that store nothing.
const NOT_COUNTED: &[&str] = &[
    "pods/binding",
    "pods/status",
    "nodes/status",
    "leases",
    "selfsubjectaccessreviews",
    "selfsubjectrulesreviews",
    "serviceaccounts/token",
];

/// Requests by what they did, such as `PUT deployments/status`, and by whether they succeeded.
#[derive(Clone, Default)]
pub struct Writes(BTreeMap<(String, bool), u64>);

impl Writes {
    /// All since the API server started.
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let text = cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        let mut writes = Self::default();
        for series in text.lines().filter_map(|line| line.strip_prefix("apiserver_request_total{")) {
            let (labels, count) = series.rsplit_once("} ").context("a metric without a value")?;
            let label = |name: &str| {
                let value = labels.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
                value.unwrap_or_default().trim_matches('"')
            };
            let (verb, target) = (label("verb"), format!("{}/{}", label("resource"), label("subresource")));
            let target = target.trim_end_matches('/');
            if ["POST", "PUT", "PATCH", "APPLY", "DELETE"].contains(&verb) && !NOT_COUNTED.contains(&target) {
                let key = (format!("{verb} {target}"), label("code").starts_with('2'));
                *writes.0.entry(key).or_default() += count.parse::<f64>()? as u64;
            }
        }
        ensure!(!writes.0.is_empty(), "the API server reports no apiserver_request_total");
        Ok(writes)
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        self.0.iter_mut().for_each(|(key, count)| *count -= earlier.0.get(key).unwrap_or(&0));
        self.0.retain(|_, count| *count > 0);
        self
    }

    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|(kind, _)| kind.as_str())
    }

    /// Each kind of write, with its number for each of `units`.
    pub fn breakdown(&self, units: u32) -> String {
        let describe = |((kind, ok), count): (&(String, bool), &u64)| {
            format!("{kind}{} {:.2}", if *ok { "" } else { " (refused)" }, *count as f64 / f64::from(units))
        };
        Vec::from_iter(self.0.iter().map(describe)).join(", ")
    }

    /// How many fit `wanted`, which is given the kind of write and whether it succeeded.
    pub fn count(&self, wanted: impl Fn(&str, bool) -> bool) -> u64 {
        self.0.iter().filter(|((kind, ok), _)| wanted(kind, *ok)).map(|(_, count)| count).sum()
    }
}
