//! Secrets. The cache holds facts about their data, and never the data.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::protobuf::Schema;
use shoal_actors::{Index, Kind, Meta, Object, Resource, Slim, Terms};
use xxhash_rust::xxh3::xxh3_64;

/// The annotation that names a token's ServiceAccount.
pub const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
/// The annotation with that account's UID.
pub const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";
/// The type of bootstrap tokens.
pub const BOOTSTRAP_TYPE: &str = "bootstrap.kubernetes.io/token";

/// Finds the tokens of the account `namespace/name`.
pub const OF_ACCOUNT: Index<str> = Index::new("account");

/// A Secret, by its type.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "RawSecret")]
pub enum Secret {
    /// A ServiceAccount's token: whether it has its token and namespace, and the [`digest`] of its CA.
    Token { filled: bool, ca: u64 },
    /// A bootstrap token. An expiry that cannot be read is long past.
    Bootstrap { expires: Option<Timestamp> },
    /// Any other.
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawSecret {
    r#type: String,
    data: Option<Data>,
}

#[derive(Default, Deserialize)]
struct Data {
    token: Option<String>,
    namespace: Option<String>,
    #[serde(rename = "ca.crt")]
    ca: Option<String>,
    expiration: Option<String>,
}

/// Tells apart values of `data`, given in base64.
pub fn digest(encoded: &str) -> u64 {
    xxh3_64(encoded.as_bytes())
}

/// When a bootstrap token with this `expiration` ends; `None` for never.
pub fn expiry(expiration: &[u8]) -> Option<Timestamp> {
    let time = str::from_utf8(expiration).ok().and_then(|text| text.parse().ok());
    (!expiration.is_empty()).then(|| time.unwrap_or(Timestamp::UNIX_EPOCH))
}

impl From<RawSecret> for Secret {
    fn from(wire: RawSecret) -> Self {
        let data = wire.data.unwrap_or_default();
        match wire.r#type.as_str() {
            "kubernetes.io/service-account-token" => Self::Token {
                filled: [data.token, data.namespace]
                    .iter()
                    .all(|it| it.as_ref().is_some_and(|it| !it.is_empty())),
                ca: digest(&data.ca.unwrap_or_default()),
            },
            BOOTSTRAP_TYPE => {
                let expiration = data.expiration.and_then(|it| BASE64_STANDARD.decode(it).ok());
                Self::Bootstrap { expires: expiry(&expiration.unwrap_or_default()) }
            }
            _ => Self::Other,
        }
    }
}

impl Secret {
    /// Whether it is a ServiceAccount's token.
    pub fn is_token(&self) -> bool {
        matches!(self, Self::Token { .. })
    }
}

/// The name of the account that a token is for.
pub fn account_name(token: &Meta) -> &str {
    token.annotations.get(ACCOUNT_NAME).unwrap_or_default()
}

/// Whether a token is for this account, and not for an earlier one of the same name.
pub fn belongs_to(token: &Meta, account: &Meta) -> bool {
    account.name == account_name(token)
        && token.annotations.get(ACCOUNT_UID).is_none_or(|uid| uid.is_empty() || account.uid == uid)
}

impl Kind for Secret {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::SECRET);
    const ANNOTATIONS: &'static [&'static str] = &[ACCOUNT_NAME, ACCOUNT_UID];

    fn resource() -> Resource {
        Resource::of::<core::Secret>()
    }

    fn index(secret: &Object<Self>, terms: &mut Terms) {
        if secret.is_token() {
            terms.add(&OF_ACCOUNT, &format!("{}/{}", secret.meta.namespace, account_name(&secret.meta)));
        }
    }
}
