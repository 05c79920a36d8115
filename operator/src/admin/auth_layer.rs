//! Authenticates and authorizes each request on `--grpc-bind`, before any of its body is read.
//!
//! Plaintext is accepted only for reads within loopback. Requests that a browser makes for another site are
//! refused, since they would otherwise carry the user's certificate or pass for loopback.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Extension, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, Method, StatusCode};
use shoal_shard::{Peering, RingId};
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tracing::info;

use crate::server::ConnectionPermit;
use crate::server::auth::{AccessRequest, AuthError, CertificateChain, DelegatedAuth};

/// From a request's headers to those of its answer.
const DEADLINE: Duration = Duration::from_secs(45);

/// The calls of `shoal.v1.Admin` that change nothing. One that is not listed counts as a change.
const READS: [&str; 6] = ["GetRing", "WatchRing", "Locate", "ListKeys", "DescribeKey", "Explain"];

/// The state of the middleware that checks users' requests.
#[derive(Clone)]
pub struct AuthState {
    pub auth: Arc<DelegatedAuth>,
    pub ring: RingId,
}

/// What is known of a request's connection.
#[derive(Clone)]
pub struct ConnectionInfo {
    pub transport: Transport,
    pub permit: ConnectionPermit,
}

/// How a caller is connected.
#[derive(Clone, Debug, PartialEq)]
pub enum Transport {
    Loopback,
    Plain,
    Tls(CertificateChain),
}

impl Transport {
    /// Both ends count, as a sidecar may pass outside callers on from a loopback address to the pod's own.
    pub fn plain(from: IpAddr, to: IpAddr) -> Self {
        if [from, to].iter().all(|ip| ip.to_canonical().is_loopback()) { Self::Loopback } else { Self::Plain }
    }
}

pub async fn users(
    State(layer): State<AuthState>,
    Extension(connection): Extension<ConnectionInfo>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let grpc = is_grpc(&head.headers);
    let served = async {
        match layer.check(&connection.transport, &head).await {
            Ok(()) => connection.permit.mark_authorized(),
            Err(error) if grpc => return error.into_grpc().into_http(),
            // The page holds no data, and asks for a token.
            Err(AuthError::Unauthenticated(_))
                if head.uri.path() == "/" && matches!(connection.transport, Transport::Tls(_)) =>
            {
                return (StatusCode::UNAUTHORIZED, super::page::document()).into_response();
            }
            Err(error) => return error.into_http().into_response(),
        }
        next.run(Request::from_parts(head, body)).await
    };
    timeout(DEADLINE, served).await.unwrap_or_else(|_| {
        let late = format!("the request did not end within {DEADLINE:?}");
        match grpc {
            true => Status::deadline_exceeded(late).into_http(),
            false => (StatusCode::GATEWAY_TIMEOUT, late).into_response(),
        }
    })
}

/// A connection can outlive its caller's membership.
pub async fn peers(
    State(peering): State<Peering>,
    Extension(caller): Extension<TlsConnectInfo<TcpConnectInfo>>,
    request: Request,
    next: Next,
) -> Response {
    if caller.peer_certs().is_some_and(|chain| chain.first().is_some_and(|it| peering.is_peer(it))) {
        return next.run(request).await;
    }
    Status::permission_denied("the caller is not a member of this ring").into_http()
}

pub async fn unknown(headers: HeaderMap) -> Response {
    match is_grpc(&headers) {
        true => Status::unimplemented("no such service").into_http(),
        false => (StatusCode::NOT_FOUND, "no such page\n").into_response(),
    }
}

impl AuthState {
    async fn check(&self, transport: &Transport, head: &Parts) -> Result<(), AuthError> {
        refuse_other_sites(head)?;
        let action = action(&self.ring, head.uri.path());
        let Transport::Tls(chain) = transport else {
            return allow_plaintext(transport, head, &action, self.auth.flags.loopback_reads);
        };
        let user = self.auth.authenticate(chain, &head.headers).await?.ok_or_else(|| {
            AuthError::Unauthenticated(
                "send a bearer token or a client certificate that the cluster accepts".into(),
            )
        })?;
        self.auth.authorize(&user, &action).await?;
        if matches!(action, AccessRequest::Change(..)) {
            info!(user = ?user.username.unwrap_or_default(), call = head.uri.path(), "allowed an admin call");
        }
        Ok(())
    }
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}

fn action<'a>(ring: &'a RingId, path: &str) -> AccessRequest<'a> {
    match path.strip_prefix("/shoal.v1.Admin/").filter(|call| !READS.contains(call)) {
        None => AccessRequest::Read(ring),
        Some("Reconcile") => AccessRequest::Change(ring, "reconcile"),
        Some(_) => AccessRequest::Change(ring, "drain"),
    }
}

fn authority(head: &Parts) -> Option<Authority> {
    head.uri.authority().cloned().or_else(|| head.headers.get(HOST)?.to_str().ok()?.parse().ok())
}

/// A browser would let any site that it shows use its loopback address and its client certificate.
fn refuse_other_sites(head: &Parts) -> Result<(), AuthError> {
    let header = |name: &str| head.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let is_own = |origin: &str| {
        origin.split_once("://").zip(authority(head)).is_some_and(|((_, from), own)| own == *from)
    };
    let follows_link = head.uri.path() == "/" && header("sec-fetch-dest") == Some("document");
    let is_foreign = header(ORIGIN.as_str()).is_some_and(|origin| !is_own(origin))
        || header("sec-fetch-site")
            .is_some_and(|site| !["same-origin", "none"].contains(&site) && !follows_link);
    if is_foreign {
        return Err(AuthError::Forbidden("requests from other sites are refused".into()));
    }
    // No form can send gRPC's content type.
    let is_call = head.method == Method::POST && is_grpc(&head.headers);
    let is_page =
        [Method::GET, Method::HEAD].contains(&head.method) && !head.uri.path().starts_with("/shoal.v1.");
    (is_call || is_page)
        .then_some(())
        .ok_or_else(|| AuthError::Forbidden("only gRPC calls and the page are served".into()))
}

fn allow_plaintext(
    transport: &Transport,
    head: &Parts,
    action: &AccessRequest,
    loopback_reads: bool,
) -> Result<(), AuthError> {
    // Any site can point its own name at 127.0.0.1.
    let names_loopback = authority(head).is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    });
    let what = match action {
        _ if *transport != Transport::Loopback => "a caller that is not on loopback",
        AccessRequest::Change(..) => "a call that changes something",
        _ if !loopback_reads => "with --loopback-reads=false, every caller",
        _ if !names_loopback => "a request for a host other than localhost",
        _ => return Ok(()),
    };
    Err(AuthError::Unauthenticated(format!("{what} needs TLS, and a bearer token or a client certificate")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(line: &str, headers: &[(&str, &str)]) -> Parts {
        let (method, uri) = line.split_once(' ').unwrap();
        let request = http::Request::builder().method(method).uri(uri);
        headers
            .iter()
            .fold(request, |it, (name, value)| it.header(*name, *value))
            .body(())
            .unwrap()
            .into_parts()
            .0
    }

    #[test]
    fn only_a_connection_within_loopback_is_loopback() {
        for (from, to, expected) in [
            ("127.0.0.1", "127.0.0.1", Transport::Loopback),
            ("::1", "::1", Transport::Loopback),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", Transport::Loopback),
            ("127.0.0.6", "192.0.2.1", Transport::Plain),
            ("192.0.2.2", "127.0.0.1", Transport::Plain),
            ("192.0.2.1", "192.0.2.1", Transport::Plain),
        ] {
            assert_eq!(
                Transport::plain(from.parse().unwrap(), to.parse().unwrap()),
                expected,
                "{from} to {to}"
            );
        }
    }

    #[test]
    fn plaintext_may_only_read_on_loopback_under_its_own_name() {
        let ring = RingId::default();
        for (transport, host, call, enabled, expected) in [
            (Transport::Loopback, "localhost:1", "GetRing", true, true),
            (Transport::Loopback, "[::1]:1", "Explain", true, true),
            (Transport::Loopback, "127.0.0.9", "ListKeys", true, true),
            (Transport::Loopback, "localhost:1", "GetRing", false, false),
            (Transport::Plain, "localhost:1", "GetRing", true, false),
            (Transport::Loopback, "localhost.site.example", "GetRing", true, false),
            (Transport::Loopback, "localhost:1", "Reconcile", true, false),
            (Transport::Loopback, "localhost:1", "Drain", true, false),
            (Transport::Loopback, "localhost:1", "Undrain", true, false),
            (Transport::Loopback, "localhost:1", "NotYetInvented", true, false),
        ] {
            let head = head(&format!("POST http://{host}/shoal.v1.Admin/{call}"), &[]);
            let allowed = allow_plaintext(&transport, &head, &action(&ring, head.uri.path()), enabled);
            assert_eq!(allowed.is_ok(), expected, "{transport:?} {host} {call}");
        }
    }

    #[test]
    fn other_sites_can_only_link_to_the_page() {
        let (site, grpc) = (|it| ("sec-fetch-site", it), ("content-type", "application/grpc"));
        for (line, headers, expected) in [
            ("GET /", vec![site("cross-site"), ("sec-fetch-dest", "document")], true),
            ("GET /", vec![site("cross-site"), ("sec-fetch-dest", "iframe")], false),
            ("GET /api/ring", vec![site("same-origin"), ("origin", "http://localhost:1")], true),
            ("GET /api/ring", vec![site("same-site")], false),
            ("GET /api/ring", vec![("origin", "http://localhost:2")], false),
            ("GET /api/ring", vec![("origin", "null")], false),
            ("POST /shoal.v1.Admin/Drain", vec![grpc], true),
            ("POST /shoal.v1.Admin/Drain", vec![("content-type", "text/plain")], false),
            ("GET /shoal.v1.Admin/Drain", vec![], false),
        ] {
            let head = head(line, &[&headers[..], &[("host", "localhost:1")]].concat());
            assert_eq!(refuse_other_sites(&head).is_ok(), expected, "{line} {headers:?}");
        }
    }
}
