//! A CRD whose versions come and go, and whose objects each own a Secret and a claim.
//!
//! Other faults may be injected meanwhile, so every request is repeated until it has had its effect.

use anyhow::{Result, ensure};
use http::Method;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, until};

use super::round::{claim_spec, put, remove};
use crate::lifecycle::owned;

/// In the order in which an operator's releases would add them.
pub const VERSIONS: [&str; 3] = ["v1beta1", "v1", "v2"];

/// The namespaced kind `Widget` of one group.
pub struct WidgetCrd<'a> {
    cluster: &'a Cluster,
    pub group: String,
    namespace: String,
    /// For each of [`VERSIONS`] that the CRD has, whether it is served.
    pub served: Vec<bool>,
    pub storage: usize,
}

/// Gives `owner` a Secret and a claim, which have its name as theirs and as their label `app`.
pub async fn give_dependents(cluster: &Cluster, namespace: &str, owner: &Value) -> Result<()> {
    let mut dependent = owned(name(owner), &[owner]);
    dependent["metadata"]["labels"] = json!({"app": name(owner)});
    put::<Secret>(cluster, namespace, dependent.clone()).await?;
    dependent["spec"] = claim_spec("none");
    put::<Claim>(cluster, namespace, dependent).await.map(drop)
}

/// Waits until the dependents of an owner are gone.
pub async fn collected(cluster: &Cluster, namespace: &str, owner: &str) -> Result<()> {
    cluster.wait_gone::<Secret>(namespace, owner).await?;
    cluster.wait_gone::<Claim>(namespace, owner).await
}

impl<'a> WidgetCrd<'a> {
    /// Creates the CRD, with the first version alone.
    pub async fn define(cluster: &'a Cluster, group: &str, namespace: &str) -> Result<Self> {
        let (group, namespace) = (group.to_owned(), namespace.to_owned());
        let widgets = Self { cluster, group, namespace, served: vec![true], storage: 0 };
        let spec = json!({
            "group": widgets.group, "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": widgets.versions(),
        });
        put::<Crd>(cluster, "", json!({"metadata": {"name": widgets.name()}, "spec": spec})).await?;
        widgets.is_in_effect().await?;
        Ok(widgets)
    }

    /// The name of the CRD.
    pub fn name(&self) -> String {
        format!("widgets.{}", self.group)
    }

    /// The path of the namespace's Widgets in one of [`VERSIONS`].
    pub fn path(&self, version: usize) -> String {
        format!("/apis/{}/{}/namespaces/{}/widgets", self.group, VERSIONS[version], self.namespace)
    }

    /// The CRD's `spec.versions`.
    pub fn versions(&self) -> Value {
        let version = |(index, served): (usize, &bool)| {
            let schema = json!({"openAPIV3Schema": {"type": "object"}});
            json!({"name": VERSIONS[index], "served": served, "storage": index == self.storage, "schema": schema})
        };
        self.served.iter().enumerate().map(version).collect()
    }

    /// Serves one of [`VERSIONS`], or stops that. A version is added to the CRD only after those before it.
    pub async fn serve(&mut self, version: usize, served: bool) -> Result<()> {
        self.served.resize(self.served.len().max(version + 1), false);
        self.served[version] = served;
        self.apply().await
    }

    /// Writes the CRD's versions, and waits until the API server goes by them.
    pub async fn apply(&self) -> Result<()> {
        let patch = json!({"spec": {"versions": self.versions()}});
        until("the CRD to change", async || self.cluster.patch::<Crd>("", &self.name(), &patch).await)
            .await?;
        self.is_in_effect().await
    }

    async fn is_in_effect(&self) -> Result<()> {
        until("the CRD's versions to take effect", async || {
            for (version, served) in self.served.iter().enumerate() {
                match self.cluster.request(Method::GET, &self.path(version), None).await {
                    Ok(_) => ensure!(served, "{} is served", VERSIONS[version]),
                    Err(error) if !served && is_not_found(&error) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
        .await
    }

    /// Creates a Widget, in the first version that is served, with its dependents.
    pub async fn add_owner(&self, name: &str) -> Result<Value> {
        let version = self.served.iter().position(|served| *served).unwrap_or_default();
        let (path, api_version) = (self.path(version), format!("{}/{}", self.group, VERSIONS[version]));
        let widget = json!({"apiVersion": api_version, "kind": "Widget", "metadata": {"name": name}});
        let owner = until("a Widget to be created", async || {
            match self.cluster.request(Method::POST, &path, Some(&widget)).await {
                Err(_) => self.cluster.request(Method::GET, &format!("{path}/{name}"), None).await,
                created => created,
            }
        });
        let owner = owner.await?;
        give_dependents(self.cluster, &self.namespace, &owner).await?;
        Ok(owner)
    }

    /// Deletes the CRD, and waits until it is gone.
    pub async fn delete(&self) -> Result<()> {
        remove::<Crd>(self.cluster, "", &self.name(), "Background").await?;
        self.cluster.wait_gone::<Crd>("", &self.name()).await
    }
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404)
}
