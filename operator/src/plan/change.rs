//! The changes that can be planned, and how each begins.

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use shoal_actors::{Key, Propagation};
use shoal_connection::manifest::Document;

use super::remote::{Scope, Write};
use super::snapshot::{self, CRD, NAMESPACE, kind_of, text};
use super::storage::defined_by;
use super::{Entry, Forecast};

/// What someone is about to do.
pub enum Change {
    /// `kubectl apply`, with the namespace of the objects that name none.
    Apply(Vec<Document>, Option<String>),
    /// `kubectl delete`.
    Delete(Vec<Key>, Propagation),
    /// `kubectl drain` of the node of that name.
    Drain(String),
}

impl Forecast {
    /// Makes the change in the simulation, and returns the existing objects that it edits.
    pub(super) async fn make(&mut self, change: Change) -> Result<Vec<Entry>> {
        match change {
            Change::Apply(documents, namespace) => return self.apply(documents, namespace).await,
            Change::Delete(keys, propagation) => self.delete_all(&keys, propagation).await?,
            Change::Drain(node) => self.cordon(&node).await?,
        }
        Ok(Vec::new())
    }

    async fn delete_all(&mut self, keys: &[Key], propagation: Propagation) -> Result<()> {
        let (options, mut owners) = (json!({"propagationPolicy": propagation}), Vec::new());
        for key in keys {
            let resource = self.resource(kind_of(key)).with_context(|| format!("{key} is not an object"))?;
            let answer = self
                .remote
                .dry_run(&resource, &key.namespace, Write::Delete { name: &key.name, options: &options })
                .await;
            answer.map_err(|status| anyhow!("cannot delete {key}: {}", text(&status["message"])))?;
            let object = self.fetch(key).await.with_context(|| format!("cannot read {key}"))?;
            match kind_of(key) {
                // Its controller lists what is in it.
                NAMESPACE => {}
                CRD => {
                    let crd = snapshot::json(&object);
                    self.load(defined_by(&crd), "", Scope::All).await;
                    owners
                        .extend(self.snapshot.list(defined_by(&crd), &"".into()).map(|it| it.meta().clone()));
                    owners.push(object.meta().clone());
                }
                _ => owners.push(object.meta().clone()),
            }
        }
        self.named = keys.to_vec();
        if !owners.is_empty() {
            self.load_dependents(&owners).await;
        }
        for key in keys {
            self.reach_from(key).await;
            self.delete(key, &options).await;
        }
        Ok(())
    }
}
