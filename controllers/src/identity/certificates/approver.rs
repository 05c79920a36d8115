//! Approves a kubelet's request for a client certificate, if the API server says that its author may have one.
//!
//! The counterpart of KCM's `certificatesigningrequest-approving-controller`. Unlike KCM, it approves no request
//! that the signer would leave alone.

use std::sync::Arc;

use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use serde_json::{Value, json};
use shoal_actors::{Cache, Controller, Definition, Error, Object, Pass, Reader, Resource, Writer};

use super::policy::Signer;
use super::{ACCOUNT, Csr, add_condition};

pub fn definition() -> Definition {
    Definition::new("certificatesigningrequest-approving-controller", |setup| {
        setup.needs::<Csr>(&["update approval"]);
        Approver(setup.reconciles())
    })
    .account(ACCOUNT)
}

/// A permission that earns approval.
#[derive(Debug)]
pub(super) struct Ground {
    pub subresource: &'static str,
    message: &'static str,
}

const RENEWAL: Ground = Ground {
    subresource: "selfnodeclient",
    message: "Auto approving self kubelet client certificate after SubjectAccessReview.",
};
const ANY_NODE: Ground = Ground {
    subresource: "nodeclient",
    message: "Auto approving kubelet client certificate after SubjectAccessReview.",
};

/// The grounds on which a request could be approved, in the order to try them.
pub(super) fn grounds(csr: &Csr) -> Result<&'static [Ground], Error> {
    let open = !csr.is("Approved") && !csr.is("Denied") && csr.certificate().is_none();
    if !open || Signer::named(&csr.spec.signer_name) != Some(Signer::KubeletClient) {
        return Ok(&[]);
    }
    let request = csr.request()?;
    Ok(match Signer::KubeletClient.objection(&request, &csr.usages()) {
        Some(_) => &[],
        None if csr.spec.username.as_deref() == Some(request.common_name()) => &[RENEWAL, ANY_NODE],
        None => &[ANY_NODE],
    })
}

struct Approver(Cache<Csr>);

impl Controller for Approver {
    /// The very request that was reviewed, and the ground that holds for it.
    type Facts = Option<(Arc<Object<Csr>>, Option<&'static Ground>)>;
    type Plan = Option<(Arc<Object<Csr>>, &'static Ground)>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Self::Facts, Error> {
        let Some(csr) = self.0.at(&pass.key) else { return Ok(None) };
        let (grounds, spec) = (grounds(&csr)?, &csr.spec);
        for ground in grounds {
            let resource = &csr.meta.resource;
            let question = json!({"spec": {
                "user": spec.username, "uid": spec.uid, "groups": spec.groups, "extra": spec.extra,
                "resourceAttributes": {
                    "verb": "create", "group": resource.group(), "version": "*",
                    "resource": resource.plural(), "subresource": ground.subresource,
                },
            }});
            let answer: Value = live.review(&Resource::of::<SubjectAccessReview>(), &question).await?;
            if answer["status"]["allowed"] == true {
                return Ok(Some((csr, Some(ground))));
            }
        }
        Ok((!grounds.is_empty()).then_some((csr, None)))
    }

    fn plan(&self, _: &Pass, reviewed: Self::Facts) -> Result<Self::Plan, Error> {
        let Some((csr, ground)) = reviewed else { return Ok(None) };
        // An error is retried, and the permission may yet be granted.
        let refused = || {
            let user = csr.spec.username.as_deref().unwrap_or_default();
            Error::new(format!(
                "not approving, as {user:?} may not create certificatesigningrequests/nodeclient"
            ))
        };
        let ground = ground.ok_or_else(refused)?;
        Ok(Some((csr, ground)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((csr, ground)) = plan else { return Ok(()) };
        let approve = |json: &mut Value| {
            add_condition(json, "Approved", "AutoApproved", ground.message);
            Ok(())
        };
        writer.update_subresource(&csr, "approval", approve).await?;
        Ok(())
    }
}
