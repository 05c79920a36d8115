//! Issues the certificates of approved requests, or marks the requests as failed.
//!
//! The counterpart of KCM's `certificatesigningrequest-signing-controller`. Unlike KCM, it leaves alone a request
//! with an RSA key of over 16384 bits, or with several PEM blocks of which the first is not plainly a request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use shoal_actors::{Cache, Controller, ControllerDefinition, Error, Object, ReconcileRequest, Verb, Writer};
use tracing::{info, warn};

use super::authority::Authority;
use super::policy::Signer;
use super::{ACCOUNT, Csr, add_condition};
use crate::Settings;

const MIN_LIFETIME: Duration = Duration::from_mins(10);

pub fn definition(settings: &Settings) -> Option<ControllerDefinition> {
    let authorities = Some(settings.identity.authorities.clone()).filter(|it| !it.is_empty())?;
    let longest = settings.identity.certificate_lifetime;
    let definition =
        ControllerDefinition::new("certificatesigningrequest-signing-controller", move |setup| {
            setup.requires::<Csr>(&[Verb::UPDATE_STATUS]);
            if let Some(error) = authorities.values().find_map(|it| it.load().err()) {
                warn!(%error, "a signing CA is unusable, so its requests wait; mend its files");
            }
            CsrSigner { requests: setup.reconciles(), authorities, longest }
        });
    Some(definition.account(ACCOUNT))
}

struct CsrSigner {
    requests: Cache<Csr>,
    authorities: BTreeMap<Signer, Authority>,
    longest: Duration,
}

#[derive(Debug)]
enum Step {
    Issue(Authority, Duration),
    Fail(String),
}

pub(super) fn lifetime(requested: Option<i32>, longest: Duration) -> Duration {
    let requested = requested.map(|seconds| Duration::from_secs(seconds.try_into().unwrap_or(0)));
    requested.filter(|it| *it <= longest).map_or(longest, |it| it.max(MIN_LIFETIME))
}

impl Controller for CsrSigner {
    type Facts = ();
    type Plan = Option<(Arc<Object<Csr>>, Step)>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(csr) = self.requests.at(&request.key) else { return Ok(None) };
        let open =
            csr.is("Approved") && !csr.is("Denied") && !csr.is("Failed") && csr.certificate().is_none();
        let signer = Signer::named(&csr.spec.signer_name).filter(|_| open);
        let Some((signer, authority)) = signer.and_then(|it| self.authorities.get_key_value(&it)) else {
            return Ok(None);
        };
        let step = match signer.violation(&csr.request()?, &csr.usages()) {
            Some(violation) => Step::Fail(violation),
            None => Step::Issue(authority.clone(), lifetime(csr.spec.expiration_seconds, self.longest)),
        };
        Ok(Some((csr, step)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((csr, step)) = plan else { return Ok(()) };
        let mut answered = csr.json()?;
        match &step {
            Step::Fail(violation) => {
                add_condition(&mut answered, "Failed", "SignerValidationFailure", violation)
            }
            Step::Issue(authority, lifetime) => {
                // No watch event shows that the files were fixed, so retry within a minute.
                let issuer = authority
                    .load()
                    .map_err(|cause| Error::new(cause).retry_within(Duration::from_mins(1)))?;
                let pem = issuer.issue(&csr.request()?, &csr.usages(), *lifetime, Timestamp::now())?;
                answered["status"]["certificate"] = BASE64_STANDARD.encode(pem).into();
            }
        }
        let answer = |json: &mut serde_json::Value| {
            *json = answered;
            Ok(())
        };
        let reason = if matches!(step, Step::Issue(..)) {
            "it is approved, and so gets its certificate"
        } else {
            "its signer does not allow such a certificate"
        };
        writer.because(reason).update_subresource(&csr, "status", answer).await?;
        let (signer, user) = (&csr.spec.signer_name, &csr.spec.username);
        writer.report(|| match step {
            Step::Issue(..) => info!(?signer, ?user, "signed a certificate"),
            Step::Fail(violation) => info!(?signer, ?user, ?violation, "refused to sign a certificate"),
        });
        Ok(())
    }
}
