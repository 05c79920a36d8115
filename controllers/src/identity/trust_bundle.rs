//! Publishes the cluster's CA as the one ClusterTrustBundle of the signer `kubernetes.io/kube-apiserver-serving`.
//!
//! The counterpart of KCM's `kube-apiserver-serving-clustertrustbundle-publisher-controller`. Without a CA it does nothing.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Index, Key, Kind, Meta, Name, Namespace,
    Object, ReconcileRequest, Resource, Terms, Verb, Whole, Writer,
};

use crate::Settings;
use crate::parallel::in_parallel;
use crate::views::namespace::NamespaceView;

const SIGNER: &str = "kubernetes.io/kube-apiserver-serving";
/// Finds the bundles of that signer.
const OF_SIGNER: Index<str> = Index::new("signer");

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let root_ca = settings.root_ca.clone();
    ControllerDefinition::new("kube-apiserver-serving-clustertrustbundle-publisher-controller", |setup| {
        setup.requires::<Bundle>(&[Verb::CREATE, Verb::UPDATE, Verb::DELETE]);
        let key = || Key::synthetic("TrustBundleSigner", "kube-apiserver-serving");
        // The key must run while there is no bundle at all, so it follows from an object that always exists.
        setup.watches::<NamespaceView>(move |change, keys| {
            keys.extend(change.new.filter(|namespace| namespace.meta.name == "kube-system").map(|_| key()));
        });
        let bundles = setup.watches::<Bundle>(move |change, keys| {
            keys.extend(change.sides().find(|bundle| bundle.spec.signer_name == SIGNER).map(|_| key()));
        });
        BundlePublisher { bundles, root_ca }
    })
    .account("kube-apiserver-serving-clustertrustbundle-publisher")
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Bundle {
    spec: BundleSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BundleSpec {
    signer_name: String,
    trust_bundle: String,
}

impl Kind for Bundle {
    type Keep = Whole;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::new("certificates.k8s.io", "v1", "ClusterTrustBundle", "clustertrustbundles", false)
    }

    fn index(bundle: &Object<Self>, terms: &mut Terms) {
        terms.add(&OF_SIGNER, &bundle.spec.signer_name);
    }
}

struct BundlePublisher {
    bundles: Cache<Bundle>,
    root_ca: Option<String>,
}

#[derive(Debug)]
enum Step {
    Create(Name),
    Update(Arc<Object<Bundle>>),
    /// Deletes the signer's other bundles, now that pods have the right one.
    Delete(Vec<Meta>),
}

impl Controller for BundlePublisher {
    type Facts = ();
    type Plan = Option<Step>;

    fn plan(&self, _: &ReconcileRequest, (): ()) -> Result<Option<Step>, Error> {
        let Some(root_ca) = &self.root_ca else { return Ok(None) };
        let digest = hex::encode(&Sha256::digest(root_ca)[..12]);
        let name = Name::from(format!("{}:{digest}", SIGNER.replace('/', ":")));
        let (own, others): (Vec<_>, Vec<_>) =
            self.bundles.find(&OF_SIGNER, SIGNER).into_iter().partition(|bundle| bundle.meta.name == name);
        Ok(Some(match own.into_iter().next() {
            None => Step::Create(name),
            Some(bundle) if bundle.spec.trust_bundle != *root_ca => Step::Update(bundle),
            Some(_) => Step::Delete(
                others.iter().map(|it| it.meta.clone()).filter(|it| !it.is_terminating()).collect(),
            ),
        }))
    }

    async fn execute(&self, plan: Option<Step>, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => {}
            Some(Step::Create(name)) => {
                let spec = json!({"signerName": SIGNER, "trustBundle": self.root_ca});
                writer
                    .because("the root CA had no bundle")
                    .create::<Bundle>(
                        &Namespace::default(),
                        json!({"metadata": {"name": name}, "spec": spec}),
                    )
                    .await?;
            }
            Some(Step::Update(bundle)) => {
                writer
                    .because("it must hold the root CA")
                    .update(&bundle, |json| json["spec"]["trustBundle"] = json!(self.root_ca))
                    .await?;
            }
            Some(Step::Delete(others)) => {
                in_parallel(others.iter().map(async |it| {
                    writer
                        .because("it holds an earlier root CA")
                        .delete(it, Deletion::default())
                        .await
                        .map(drop)
                }))
                .await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{object, time};

    #[test]
    fn other_bundles_go_only_once_the_right_one_is_there() {
        let own = "kubernetes.io:kube-apiserver-serving:9f86d081884c7d659a2feaa0";
        let (old, foreign) = (("old", SIGNER, "old"), ("foreign", "example.com/signer", "old"));
        let cases = [
            (Some("test"), vec![old, foreign], format!("create {own}")),
            (Some("test"), vec![old, (own, SIGNER, "edited")], "update".into()),
            (Some("test"), vec![old, foreign, (own, SIGNER, "test")], "delete old".into()),
            (None, vec![old], "nothing".into()),
        ];
        for (root_ca, bundles, expected) in cases {
            let bundle = |(name, signer, text)| {
                object(
                    json!({"metadata": {"name": name}, "spec": {"signerName": signer, "trustBundle": text}}),
                )
            };
            let publisher = BundlePublisher {
                bundles: bundles.into_iter().map(bundle).collect(),
                root_ca: root_ca.map(Into::into),
            };
            let step = match publisher
                .plan(&ReconcileRequest::new(Key::synthetic("a", "b"), time(0)), ())
                .unwrap()
            {
                None => "nothing".into(),
                Some(Step::Create(name)) => format!("create {name}"),
                Some(Step::Update(_)) => "update".into(),
                Some(Step::Delete(others)) => {
                    format!("delete {}", String::from_iter(others.iter().map(|it| &*it.name)))
                }
            };
            assert_eq!(step, expected);
        }
    }
}
