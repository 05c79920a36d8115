//! Accounts, credentials and roles.

pub mod admission_policy;
pub mod aggregation;
pub mod bootstrap;
pub mod certificates;
mod curve;
mod der;
mod key;
pub mod legacy_token;
pub mod pod_certificates;
mod private_key;
pub mod root_ca;
pub mod service_account;
#[cfg(test)]
mod tests;
pub mod token;
pub mod trust_bundle;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Deletion, Error, Meta, Writer};

pub use self::certificates::authority::Authority;
pub use self::certificates::policy::Signer;
pub use self::key::{CredentialError, SigningKey};

const YEAR: Duration = Duration::from_hours(365 * 24);

/// The keys and lifetimes of tokens and certificates.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IdentitySettings {
    /// Signs the tokens in Secrets. Without it they are not managed.
    pub token_key: Option<SigningKey>,
    /// How long a generated token may go unused before it is invalidated, and then before it is deleted.
    pub legacy_token_period: Duration,
    /// The CA of each signer that is served.
    pub authorities: BTreeMap<Signer, Authority>,
    /// The longest life of an issued certificate.
    pub certificate_lifetime: Duration,
}

impl Default for IdentitySettings {
    fn default() -> Self {
        Self {
            token_key: None,
            legacy_token_period: YEAR,
            authorities: BTreeMap::new(),
            certificate_lifetime: YEAR,
        }
    }
}

/// The plan for an object that is deleted at a set time.
#[derive(Debug, PartialEq)]
enum Expiry {
    Never,
    At(Timestamp),
    Now(Meta),
}

impl Expiry {
    fn of(object: &Meta, end: Option<Timestamp>, now: Timestamp) -> Self {
        match end.filter(|_| !object.is_terminating()) {
            None => Self::Never,
            Some(end) if now < end => Self::At(end),
            Some(_) => Self::Now(object.clone()),
        }
    }

    async fn execute(self, writer: &Writer) -> Result<(), Error> {
        match self {
            Self::Never => {}
            Self::At(end) => writer.requeue_at(end),
            Self::Now(object) => {
                _ = writer
                    .because("it has expired, or has been kept for long enough")
                    .delete(&object, Deletion::default().if_unchanged())
                    .await?
            }
        }
        Ok(())
    }
}

fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

fn before(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_sub(span).unwrap_or(Timestamp::MIN)
}
