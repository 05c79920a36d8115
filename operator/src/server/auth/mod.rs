//! Authentication and authorization of callers, both delegated to the API server, as in KCM.

mod certificates;
mod flags;
mod reviews;
mod tls;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::authentication::v1::UserInfo;
use rustls::pki_types::CertificateDer;
use shoal_shard::RingId;

use self::certificates::CertificateAuthenticator;
pub use self::flags::AuthFlags;
use self::reviews::ReviewClient;
pub use self::tls::ServerTls;

/// The certificates that a caller presented, its own first. Nothing has checked them yet.
#[derive(Clone, Debug, PartialEq)]
pub struct CertificateChain(Arc<[CertificateDer<'static>]>);

/// The API group of the `rings` that RBAC rules name. No such resource is served.
const GROUP: &str = "shoal.dev";

/// What a caller wants, in the terms of RBAC.
pub enum AccessRequest<'a> {
    /// To read a ring.
    Read(&'a RingId),
    /// To change it, through a subresource.
    Change(&'a RingId, &'static str),
    /// To get a path on the secure port.
    Get(&'a str),
}

impl fmt::Display for AccessRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ring, rule) = match self {
            Self::Read(ring) => (ring, format!("get rings.{GROUP}")),
            Self::Change(ring, subresource) => (ring, format!("create rings.{GROUP}/{subresource}")),
            Self::Get(path) => return write!(f, "get the path {path:?}"),
        };
        write!(f, "{rule} {:?} in namespace {}", ring.name(), ring.namespace())
    }
}

/// Why a request is not served.
#[derive(Clone, Debug)]
pub enum AuthError {
    /// The caller is unknown.
    Unauthenticated(String),
    /// The caller is known, and may not.
    Forbidden(String),
    /// Kubernetes could not be asked.
    Unavailable(String),
}

impl AuthError {
    pub fn into_http(self) -> (StatusCode, String) {
        match self {
            Self::Unauthenticated(why) => (StatusCode::UNAUTHORIZED, why + "\n"),
            Self::Forbidden(why) => (StatusCode::FORBIDDEN, why + "\n"),
            Self::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
        }
    }

    pub fn into_grpc(self) -> tonic::Status {
        match self {
            Self::Unauthenticated(why) => tonic::Status::unauthenticated(why),
            Self::Forbidden(why) => tonic::Status::permission_denied(why),
            Self::Unavailable(why) => tonic::Status::unavailable(why),
        }
    }
}

pub struct DelegatedAuth {
    pub flags: AuthFlags,
    certificates: CertificateAuthenticator,
    reviews: ReviewClient,
}

impl DelegatedAuth {
    /// Reads the files that the flags name, and asks the cluster nothing yet.
    pub fn new(flags: AuthFlags, own: &kube::Config) -> Result<Self> {
        Ok(Self {
            certificates: CertificateAuthenticator::new(&flags)?,
            reviews: ReviewClient::new(&flags, own)?,
            flags,
        })
    }

    /// The caller, or `None` if it brought no credentials. One valid credential is enough.
    pub async fn authenticate(
        &self,
        chain: &CertificateChain,
        headers: &HeaderMap,
    ) -> Result<Option<UserInfo>, AuthError> {
        let mut found = None;
        if !chain.0.is_empty() {
            found = Some(self.certificates.authenticate(chain, headers, &self.reviews).await);
        }
        if let Some(header) = headers.get(AUTHORIZATION).filter(|_| !matches!(found, Some(Ok(_)))) {
            found = Some(match header.to_str().unwrap_or_default().trim().split_once(' ') {
                Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                    self.reviews.token(token.trim()).await
                }
                _ => Err(AuthError::Unauthenticated("the Authorization header holds no bearer token".into())),
            });
        }
        let Some(mut user) = found.transpose()? else { return Ok(None) };
        if !is_in(&user, "system:authenticated") && !is_in(&user, "system:unauthenticated") {
            user.groups.get_or_insert_default().push("system:authenticated".into());
        }
        Ok(Some(user))
    }

    pub async fn authorize(&self, user: &UserInfo, action: &AccessRequest<'_>) -> Result<(), AuthError> {
        // The API server never refuses this group either. So an administrator still has access during an
        // outage.
        if is_in(user, "system:masters") || self.reviews.allows(user, action).await? {
            return Ok(());
        }
        let name = user.username.as_deref().unwrap_or_default();
        let advice = match action {
            AccessRequest::Read(_) => "; bind the ClusterRole shoal-viewer there, or a Role with that rule",
            AccessRequest::Change(..) => {
                "; bind the ClusterRole shoal-operator there, or a Role with that rule"
            }
            AccessRequest::Get(_) => "",
        };
        Err(AuthError::Forbidden(format!("user {name:?} may not {action}{advice}")))
    }
}

/// A caller without credentials, as the API server names it.
pub fn anonymous() -> UserInfo {
    let groups = Some(vec!["system:unauthenticated".into()]);
    UserInfo { username: Some("system:anonymous".into()), groups, ..UserInfo::default() }
}

fn is_in(user: &UserInfo, group: &str) -> bool {
    user.groups.iter().flatten().any(|it| it == group)
}
