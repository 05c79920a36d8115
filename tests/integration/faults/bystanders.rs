//! Checks that nothing is deleted by mistake: an object that no action of the test names must keep its UID.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, ReplicaSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret};
use serde_json::Value;
use shoal_harness::{Cluster, Kind, name, until};

use crate::differential::normalise::{items, text};

/// An object that is expected to stay.
#[derive(Clone, Debug)]
pub struct Bystander {
    pub kind: String,
    pub name: String,
    /// Its label `app`, by which an action names all that belongs to a workload. It may be empty.
    pub app: String,
    /// The name of its first owner. It may be empty.
    pub owner: String,
}

impl fmt::Display for Bystander {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// The bystanders of one namespace: its Secrets, claims and healthy pods, and its other objects that have owners.
pub struct Bystanders<'a> {
    cluster: &'a Cluster,
    namespace: String,
    by_uid: BTreeMap<String, Bystander>,
}

impl<'a> Bystanders<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &str) -> Self {
        Self { cluster, namespace: namespace.into(), by_uid: BTreeMap::new() }
    }

    /// Stops expecting the objects that an action is about to name.
    pub fn excuse(&mut self, named: impl Fn(&Bystander) -> bool) {
        self.by_uid.retain(|_, bystander| !named(bystander));
    }

    /// Returns the bystanders that are gone or terminating, and from now on also expects those that have come.
    pub async fn lost(&mut self) -> Result<Vec<Bystander>> {
        let living = until("a look at the bystanders", async || self.living().await).await?;
        let lost = self.by_uid.extract_if(.., |uid, _| !living.contains_key(uid));
        let lost = Vec::from_iter(lost.map(|(_, bystander)| bystander));
        self.by_uid.extend(living.into_iter().filter_map(|(uid, bystander)| Some((uid, bystander?))));
        Ok(lost)
    }

    /// Like [`Self::lost`], where any loss is a failure.
    pub async fn check(&mut self) -> Result<()> {
        let lost = Vec::from_iter(self.lost().await?.iter().map(Bystander::to_string));
        ensure!(lost.is_empty(), "{} bystanders in {} were deleted: {lost:?}", lost.len(), self.namespace);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.by_uid.len()
    }

    /// The UID of each object that is not terminating, and the bystander that it is, if it is one.
    async fn living(&self) -> Result<BTreeMap<String, Option<Bystander>>> {
        let is_owned = |object: &Value| !items(&object["metadata"]["ownerReferences"]).is_empty();
        let is_healthy = |pod: &Value| {
            let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
            items(&pod["status"]["conditions"]).iter().any(is_ready)
        };
        let mut living = self.of::<Secret>(|_| true).await?;
        living.extend(self.of::<PersistentVolumeClaim>(|_| true).await?);
        living.extend(self.of::<Pod>(is_healthy).await?);
        living.extend(self.of::<ConfigMap>(is_owned).await?);
        living.extend(self.of::<ReplicaSet>(is_owned).await?);
        living.extend(self.of::<ControllerRevision>(is_owned).await?);
        living.extend(self.of::<Job>(is_owned).await?);
        Ok(living)
    }

    async fn of<K: Kind>(&self, counts: fn(&Value) -> bool) -> Result<BTreeMap<String, Option<Bystander>>> {
        let mut objects = self.cluster.list::<K>(&self.namespace, "").await?;
        objects.retain(|object| object["metadata"]["deletionTimestamp"].is_null());
        let describe = |object: &Value| {
            let metadata = &object["metadata"];
            let bystander = Bystander {
                kind: K::kind(&()).into(),
                name: name(object).into(),
                app: text(&metadata["labels"]["app"]).into(),
                owner: text(&metadata["ownerReferences"][0]["name"]).into(),
            };
            (text(&metadata["uid"]).into(), counts(object).then_some(bystander))
        };
        Ok(objects.iter().map(describe).collect())
    }
}
