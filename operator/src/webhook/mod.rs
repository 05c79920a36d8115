//! An operator's admission and conversion webhooks, which every replica serves.
//!
//! They are pure functions of a request, so they need no partition and no cache.

mod admission;
mod certificates;
mod conversion;
mod server;

use shoal_actors::RingId;

pub use self::admission::{AdmissionWebhook, Phase};
pub use self::certificates::secret_name;
pub use self::conversion::Conversions;
pub use self::server::{READY_PATH, serve};

/// All the webhooks of one program.
#[derive(Default)]
pub struct Webhooks {
    pub admission: Vec<AdmissionWebhook>,
    pub conversions: Conversions,
}

/// An object that tells the API server where to call, and whom to trust there.
pub struct Configuration {
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub name: String,
}

impl Webhooks {
    pub fn is_empty(&self) -> bool {
        self.admission.is_empty() && self.conversions.crds().is_empty()
    }

    /// Adds the steps of `webhook` to those of its kind and phase.
    pub fn add(&mut self, webhook: AdmissionWebhook) {
        match self.admission.iter_mut().find(|it| it.name() == webhook.name()) {
            Some(earlier) => earlier.extend(webhook),
            None => self.admission.push(webhook),
        }
    }

    /// The objects that name these webhooks.
    pub fn configurations(&self, ring: &RingId) -> Vec<Configuration> {
        let phases =
            Phase::ALL.into_iter().filter(|phase| self.admission.iter().any(|it| it.phase == *phase));
        let crds = self.conversions.crds().into_iter().map(|name| Configuration {
            group: "apiextensions.k8s.io",
            kind: "CustomResourceDefinition",
            plural: "customresourcedefinitions",
            name,
        });
        phases.map(|phase| phase.configuration(ring)).chain(crds).collect()
    }
}

/// Where the API server sends a `ConversionReview`. Rings can share a CRD, and this says which of them it calls.
pub fn conversion_path(ring: &RingId) -> String {
    format!("/convert.{}.{}", ring.name(), ring.namespace())
}

/// The Service in front of the replicas, in the ring's namespace.
pub fn service_name(ring: &RingId) -> String {
    format!("{}-webhooks", ring.name())
}
