//! Records that a ValidatingAdmissionPolicy's generation was seen.
//!
//! The counterpart of KCM's `validatingadmissionpolicy-status-controller`, less its type check of CEL expressions.
//! So `status.typeChecking`, whose presence says that the check was made, is left out.

use k8s_openapi::api::admissionregistration::v1 as admission;
use serde::Deserialize;
use serde_json::json;
use shoal_actors::{Cache, Controller, Definition, Error, Kind, Meta, Pass, Patch, Resource, Slim, Writer};

#[derive(Debug, Deserialize)]
struct Policy {
    status: Option<Status>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    observed_generation: Option<i64>,
}

impl Kind for Policy {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<admission::ValidatingAdmissionPolicy>()
    }
}

pub fn definition() -> Definition {
    Definition::new("validatingadmissionpolicy-status-controller", |setup| {
        setup.needs::<Policy>(&["patch status"]);
        Observer(setup.reconciles())
    })
}

struct Observer(Cache<Policy>);

impl Controller for Observer {
    type Facts = ();
    type Plan = Option<Meta>;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Self::Plan, Error> {
        let observed = |policy: &Policy| policy.status.as_ref().and_then(|it| it.observed_generation);
        let unseen = self.0.at(&pass.key).filter(|it| observed(it) < Some(it.meta.generation));
        Ok(unseen.map(|policy| policy.meta.clone()))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        if let Some(policy) = plan {
            // Warnings that KCM left are about an earlier generation.
            let status = json!({"status": {"observedGeneration": policy.generation, "typeChecking": null}});
            writer.patch(&policy, Patch::merge(status).of_status().if_unchanged()).await?;
        }
        Ok(())
    }
}
