//! Approves a kubelet's request for a client certificate, if the API server says that its author may have one.
//!
//! The counterpart of KCM's `certificatesigningrequest-approving-controller`. Unlike KCM, it approves no request
//! that the signer would leave alone.

use std::sync::Arc;

use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use serde_json::{Value, json};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Object, Reader, ReconcileRequest, Resource, Verb, Writer,
};

use super::policy::Signer;
use super::{ACCOUNT, Csr, add_condition};

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("certificatesigningrequest-approving-controller", |setup| {
        setup.requires::<Csr>(&[Verb::UPDATE.on("approval")]);
        CsrApprover(setup.reconciles())
    })
    .account(ACCOUNT)
}

/// A permission that gets a request approved if its author has it.
#[derive(Debug)]
pub(super) struct ApprovalRule {
    pub subresource: &'static str,
    message: &'static str,
}

const RENEWAL: ApprovalRule = ApprovalRule {
    subresource: "selfnodeclient",
    message: "Auto approving self kubelet client certificate after SubjectAccessReview.",
};
const ANY_NODE: ApprovalRule = ApprovalRule {
    subresource: "nodeclient",
    message: "Auto approving kubelet client certificate after SubjectAccessReview.",
};

/// The rules under which a request could be approved, in the order to try them.
pub(super) fn approval_rules(csr: &Csr) -> Result<&'static [ApprovalRule], Error> {
    let open = !csr.is("Approved") && !csr.is("Denied") && csr.certificate().is_none();
    if !open || Signer::named(&csr.spec.signer_name) != Some(Signer::KubeletClient) {
        return Ok(&[]);
    }
    let request = csr.request()?;
    Ok(match Signer::KubeletClient.violation(&request, &csr.usages()) {
        Some(_) => &[],
        None if csr.spec.username.as_deref() == Some(request.common_name()) => &[RENEWAL, ANY_NODE],
        None => &[ANY_NODE],
    })
}

struct CsrApprover(Cache<Csr>);

impl Controller for CsrApprover {
    /// The exact version of the request that was reviewed, and the rule that allows it.
    type Facts = Option<(Arc<Object<Csr>>, Option<&'static ApprovalRule>)>;
    type Plan = Option<(Arc<Object<Csr>>, &'static ApprovalRule)>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let Some(csr) = self.0.at(&request.key) else { return Ok(None) };
        let (approval_rules, spec) = (approval_rules(&csr)?, &csr.spec);
        for rule in approval_rules {
            let resource = &csr.meta.resource;
            let question = json!({"spec": {
                "user": spec.username, "uid": spec.uid, "groups": spec.groups, "extra": spec.extra,
                "resourceAttributes": {
                    "verb": "create", "group": resource.group(), "version": "*",
                    "resource": resource.plural(), "subresource": rule.subresource,
                },
            }});
            let answer: Value = live.review(&Resource::of::<SubjectAccessReview>(), &question).await?;
            if answer["status"]["allowed"] == true {
                return Ok(Some((csr, Some(rule))));
            }
        }
        Ok((!approval_rules.is_empty()).then_some((csr, None)))
    }

    fn plan(&self, _: &ReconcileRequest, reviewed: Self::Facts) -> Result<Self::Plan, Error> {
        let Some((csr, rule)) = reviewed else { return Ok(None) };
        // Return an error so that the request is retried, because the permission may yet be granted.
        let refused = || {
            let user = csr.spec.username.as_deref().unwrap_or_default();
            Error::new(format!(
                "not approving, as {user:?} may not create certificatesigningrequests/nodeclient"
            ))
        };
        let rule = rule.ok_or_else(refused)?;
        Ok(Some((csr, rule)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((csr, rule)) = plan else { return Ok(()) };
        let approve = |json: &mut Value| {
            add_condition(json, "Approved", "AutoApproved", rule.message);
            Ok(())
        };
        writer
            .because(format!("its user may have such a certificate: {}", rule.message))
            .update_subresource(&csr, "approval", approve)
            .await?;
        Ok(())
    }
}
