//! Deletes a PodCertificateRequest 15 minutes after its creation, answered or not. The kubelet then makes a new one.
//!
//! The counterpart of KCM's `podcertificaterequest-cleaner-controller`. Unlike KCM, which sweeps every 5 minutes, it acts
//! when the time is up.

use std::time::Duration;

use serde::Deserialize;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Kind, ReconcileRequest, Resource, Slim, Verb, Writer,
};

use super::{Expiry, after};

const RETENTION: Duration = Duration::from_mins(15);

pub fn cleaner_definition() -> ControllerDefinition {
    ControllerDefinition::new("podcertificaterequest-cleaner-controller", |setup| {
        setup.requires::<PodCertificateRequest>(&[Verb::DELETE]);
        RequestCleaner(setup.reconciles())
    })
    .account("podcertificaterequestcleaner")
}

#[derive(Debug, Deserialize)]
struct PodCertificateRequest {}

impl Kind for PodCertificateRequest {
    type Keep = Slim;
    const IS_GATED: bool = true;

    fn resource() -> Resource {
        Resource::new("certificates.k8s.io", "v1", "PodCertificateRequest", "podcertificaterequests", true)
    }
}

struct RequestCleaner(Cache<PodCertificateRequest>);

impl Controller for RequestCleaner {
    type Facts = ();
    type Plan = Expiry;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Expiry, Error> {
        let Some(found) = self.0.at(&request.key) else { return Ok(Expiry::Never) };
        Ok(Expiry::of(&found.meta, Some(after(found.meta.created, RETENTION)), request.now))
    }

    async fn execute(&self, plan: Expiry, writer: &Writer) -> Result<(), Error> {
        plan.execute(writer).await
    }
}
