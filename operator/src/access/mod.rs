//! Who is calling, and whether they may. Kubernetes decides both.

mod flags;
mod reviews;
mod tls;
mod trust;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::authentication::v1::UserInfo;
use rustls::pki_types::CertificateDer;
use shoal_shard::RingId;

pub use self::flags::AccessFlags;
use self::reviews::Reviews;
pub use self::tls::Tls;
use self::trust::Trust;

/// The certificates that a caller presented, its own first. Nothing has checked them yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain(Arc<[CertificateDer<'static>]>);

/// The API group of the `rings` that RBAC rules name. No such resource is served.
const GROUP: &str = "shoal.dev";

/// What a caller wants, in the terms of RBAC.
pub enum Action<'a> {
    /// To read a ring.
    Read(&'a RingId),
    /// To change it, through a subresource.
    Steer(&'a RingId, &'static str),
    /// To get a path on the secure port.
    Get(&'a str),
}

impl fmt::Display for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ring, rule) = match self {
            Self::Read(ring) => (ring, format!("get rings.{GROUP}")),
            Self::Steer(ring, subresource) => (ring, format!("create rings.{GROUP}/{subresource}")),
            Self::Get(path) => return write!(f, "get the path {path:?}"),
        };
        write!(f, "{rule} {:?} in namespace {}", ring.name(), ring.namespace())
    }
}

/// Why a request is not served.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// The caller is unknown.
    Unauthenticated(String),
    /// The caller is known, and may not.
    Forbidden(String),
    /// Kubernetes could not be asked.
    Unavailable(String),
}

impl Refusal {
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

pub struct Access {
    pub flags: AccessFlags,
    trust: Trust,
    reviews: Reviews,
}

impl Access {
    /// Reads the files that the flags name, and asks the cluster nothing yet.
    pub fn new(flags: AccessFlags, own: &kube::Config) -> Result<Self> {
        Ok(Self { trust: Trust::new(&flags)?, reviews: Reviews::new(&flags, own)?, flags })
    }

    /// The caller, or `None` if it brought no credentials. One credential that holds is enough.
    pub async fn identify(&self, chain: &Chain, headers: &HeaderMap) -> Result<Option<UserInfo>, Refusal> {
        let mut found = None;
        if !chain.0.is_empty() {
            found = Some(self.trust.identify(chain, headers, &self.reviews).await);
        }
        if let Some(header) = headers.get(AUTHORIZATION).filter(|_| !matches!(found, Some(Ok(_)))) {
            found = Some(match header.to_str().unwrap_or_default().trim().split_once(' ') {
                Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                    self.reviews.token(token.trim()).await
                }
                _ => Err(Refusal::Unauthenticated("the Authorization header holds no bearer token".into())),
            });
        }
        let Some(mut user) = found.transpose()? else { return Ok(None) };
        if !is_in(&user, "system:authenticated") && !is_in(&user, "system:unauthenticated") {
            user.groups.get_or_insert_default().push("system:authenticated".into());
        }
        Ok(Some(user))
    }

    pub async fn permit(&self, user: &UserInfo, action: &Action<'_>) -> Result<(), Refusal> {
        // The API server never refuses this group either. So it can still look during an outage.
        if is_in(user, "system:masters") || self.reviews.allows(user, action).await? {
            return Ok(());
        }
        let name = user.username.as_deref().unwrap_or_default();
        Err(Refusal::Forbidden(format!("user {name:?} may not {action}")))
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
