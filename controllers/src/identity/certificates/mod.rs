//! CertificateSigningRequests: approving, signing and cleaning up.

pub mod approver;
pub mod authority;
pub mod cleaner;
pub mod policy;
mod signature;
pub mod signer;
#[cfg(test)]
mod tests;
mod x509;

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1 as certificates;
use serde::Deserialize;
use serde_json::Value;
use shoal_actors::{Error, Kind, Resource, Whole};

use self::x509::Request;
use crate::condition::whole_seconds;
use crate::patch::ConditionPatch;
use crate::views::ConditionStatus;

const ACCOUNT: &str = "certificate-controller";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Csr {
    spec: certificates::CertificateSigningRequestSpec,
    status: certificates::CertificateSigningRequestStatus,
}

impl Kind for Csr {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<certificates::CertificateSigningRequest>()
    }
}

impl Csr {
    fn conditions(&self) -> &[certificates::CertificateSigningRequestCondition] {
        self.status.conditions.as_deref().unwrap_or_default()
    }

    /// The API server lets `Approved`, `Denied` and `Failed` be nothing but true.
    fn is(&self, condition: &str) -> bool {
        self.conditions().iter().any(|it| it.type_ == condition)
    }

    fn certificate(&self) -> Option<&[u8]> {
        self.status.certificate.as_ref().map(|it| &it.0[..]).filter(|it| !it.is_empty())
    }

    fn usages(&self) -> Vec<&str> {
        self.spec.usages.iter().flatten().map(String::as_str).collect()
    }

    /// The spec never changes, so a request that cannot be read is not tried again.
    fn request(&self) -> Result<Request, Error> {
        Request::verified(&self.spec.request.0)
            .map_err(|cause| Error::new(format!("leaving the request alone, as {cause}")).terminal())
    }
}

fn add_condition(csr: &mut Value, kind: &'static str, reason: &'static str, message: &str) {
    let now = whole_seconds(Timestamp::now());
    ConditionPatch::new(kind, ConditionStatus::True)
        .reason(reason, message)
        .last_update_time(now)
        .append_to(csr);
}
