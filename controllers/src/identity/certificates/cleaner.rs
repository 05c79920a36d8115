//! Deletes a request an hour after it was decided, after a day if it was not, or when its certificate expires.
//!
//! The counterpart of KCM's `certificatesigningrequest-cleaner-controller`. Unlike KCM, which sweeps hourly, it acts
//! when the time is up. It also deletes a request that no signer has answered a day after its approval, which KCM
//! keeps for good.

use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Cache, Controller, ControllerDefinition, Error, Object, ReconcileRequest, Verb, Writer};

use super::x509::Certificate;
use super::{ACCOUNT, Csr};
use crate::identity::{Expiry, after};

const DECIDED_RETENTION: Duration = Duration::from_hours(1);
const PENDING_RETENTION: Duration = Duration::from_hours(24);

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("certificatesigningrequest-cleaner-controller", |setup| {
        setup.requires::<Csr>(&[Verb::DELETE]);
        CsrCleaner(setup.reconciles())
    })
    .account(ACCOUNT)
}

pub(super) fn end(csr: &Object<Csr>) -> Option<Timestamp> {
    if csr.conditions().is_empty() {
        return Some(after(csr.meta.created, PENDING_RETENTION));
    }
    let ends = csr.conditions().iter().filter_map(|condition| {
        let kept = match condition.type_.as_str() {
            "Approved" if csr.certificate().is_none() => PENDING_RETENTION,
            "Approved" | "Denied" | "Failed" => DECIDED_RETENTION,
            _ => return None,
        };
        Some(after(condition.last_update_time.as_ref()?.0, kept))
    });
    let issued = csr.certificate().filter(|_| csr.is("Approved")).and_then(Certificate::parse);
    ends.chain(issued.map(|it| it.not_after)).min()
}

struct CsrCleaner(Cache<Csr>);

impl Controller for CsrCleaner {
    type Facts = ();
    type Plan = Expiry;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Expiry, Error> {
        Ok(self.0.at(&request.key).map_or(Expiry::Never, |csr| Expiry::of(&csr.meta, end(&csr), request.now)))
    }

    async fn execute(&self, plan: Expiry, writer: &Writer) -> Result<(), Error> {
        plan.execute(writer).await
    }
}
