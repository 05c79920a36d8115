//! Decides each request on `--grpc-bind` before any of its body is read.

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

use crate::access::{Access, Action, Chain, Refusal};
use crate::server::Seat;

/// From a request's headers to those of its answer.
const DEADLINE: Duration = Duration::from_secs(45);

/// The calls of `shoal.v1.Admin` that change nothing. One that is not listed counts as a change.
const READS: [&str; 6] = ["GetRing", "WatchRing", "Locate", "ListKeys", "DescribeKey", "Explain"];

#[derive(Clone)]
pub struct Guard {
    pub access: Arc<Access>,
    pub ring: RingId,
}

/// What is known of a request's connection.
#[derive(Clone)]
pub struct Visit {
    pub link: Link,
    pub seat: Seat,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Link {
    Loopback,
    Plain,
    Tls(Chain),
}

impl Link {
    /// Both ends count, as a sidecar may pass strangers on from a loopback address to the pod's own.
    pub fn plain(from: IpAddr, to: IpAddr) -> Self {
        if [from, to].iter().all(|ip| ip.to_canonical().is_loopback()) { Self::Loopback } else { Self::Plain }
    }
}

pub async fn users(
    State(guard): State<Guard>,
    Extension(visit): Extension<Visit>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let grpc = is_grpc(&head.headers);
    let served = async {
        match guard.check(&visit.link, &head).await {
            Ok(()) => visit.seat.know(),
            Err(refusal) if grpc => return refusal.into_grpc().into_http(),
            // The page holds no data, and asks for a token.
            Err(Refusal::Unauthenticated(_))
                if head.uri.path() == "/" && matches!(visit.link, Link::Tls(_)) =>
            {
                return (StatusCode::UNAUTHORIZED, crate::page::document()).into_response();
            }
            Err(refusal) => return refusal.into_http().into_response(),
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

impl Guard {
    async fn check(&self, link: &Link, head: &Parts) -> Result<(), Refusal> {
        refuse_other_sites(head)?;
        let action = action(&self.ring, head.uri.path());
        let Link::Tls(chain) = link else {
            return allow_plaintext(link, head, &action, self.access.flags.loopback_reads);
        };
        let user = self.access.identify(chain, &head.headers).await?.ok_or_else(|| {
            Refusal::Unauthenticated(
                "send a bearer token or a client certificate that the cluster accepts".into(),
            )
        })?;
        self.access.permit(&user, &action).await?;
        if matches!(action, Action::Steer(..)) {
            info!(user = ?user.username.unwrap_or_default(), call = head.uri.path(), "allowed an admin call");
        }
        Ok(())
    }
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}

fn action<'a>(ring: &'a RingId, path: &str) -> Action<'a> {
    match path.strip_prefix("/shoal.v1.Admin/").filter(|call| !READS.contains(call)) {
        None => Action::Read(ring),
        Some("Reconcile") => Action::Steer(ring, "reconcile"),
        Some(_) => Action::Steer(ring, "drain"),
    }
}

fn authority(head: &Parts) -> Option<Authority> {
    head.uri.authority().cloned().or_else(|| head.headers.get(HOST)?.to_str().ok()?.parse().ok())
}

/// A browser lends its place on loopback, and its client certificate, to every site that it shows.
fn refuse_other_sites(head: &Parts) -> Result<(), Refusal> {
    let header = |name: &str| head.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let is_own = |origin: &str| {
        origin.split_once("://").zip(authority(head)).is_some_and(|((_, from), own)| own == *from)
    };
    let follows_link = head.uri.path() == "/" && header("sec-fetch-dest") == Some("document");
    let is_foreign = header(ORIGIN.as_str()).is_some_and(|origin| !is_own(origin))
        || header("sec-fetch-site")
            .is_some_and(|site| !["same-origin", "none"].contains(&site) && !follows_link);
    if is_foreign {
        return Err(Refusal::Forbidden("requests from other sites are refused".into()));
    }
    // No form can send gRPC's content type.
    let is_call = head.method == Method::POST && is_grpc(&head.headers);
    let is_page =
        [Method::GET, Method::HEAD].contains(&head.method) && !head.uri.path().starts_with("/shoal.v1.");
    (is_call || is_page)
        .then_some(())
        .ok_or_else(|| Refusal::Forbidden("only gRPC calls and the page are served".into()))
}

fn allow_plaintext(link: &Link, head: &Parts, action: &Action, loopback_reads: bool) -> Result<(), Refusal> {
    // Any site can point its own name at 127.0.0.1.
    let names_loopback = authority(head).is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    });
    let what = match action {
        _ if *link != Link::Loopback => "a caller that is not on loopback",
        Action::Steer(..) => "a call that changes something",
        _ if !loopback_reads => "with --loopback-reads=false, every caller",
        _ if !names_loopback => "a request for a host other than localhost",
        _ => return Ok(()),
    };
    Err(Refusal::Unauthenticated(format!("{what} needs TLS, and a bearer token or a client certificate")))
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
            ("127.0.0.1", "127.0.0.1", Link::Loopback),
            ("::1", "::1", Link::Loopback),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", Link::Loopback),
            ("127.0.0.6", "192.0.2.1", Link::Plain),
            ("192.0.2.2", "127.0.0.1", Link::Plain),
            ("192.0.2.1", "192.0.2.1", Link::Plain),
        ] {
            assert_eq!(Link::plain(from.parse().unwrap(), to.parse().unwrap()), expected, "{from} to {to}");
        }
    }

    #[test]
    fn plaintext_may_only_read_on_loopback_under_its_own_name() {
        let ring = RingId::default();
        for (link, host, call, enabled, expected) in [
            (Link::Loopback, "localhost:1", "GetRing", true, true),
            (Link::Loopback, "[::1]:1", "Explain", true, true),
            (Link::Loopback, "127.0.0.9", "ListKeys", true, true),
            (Link::Loopback, "localhost:1", "GetRing", false, false),
            (Link::Plain, "localhost:1", "GetRing", true, false),
            (Link::Loopback, "localhost.site.example", "GetRing", true, false),
            (Link::Loopback, "localhost:1", "Reconcile", true, false),
            (Link::Loopback, "localhost:1", "Drain", true, false),
            (Link::Loopback, "localhost:1", "Undrain", true, false),
            (Link::Loopback, "localhost:1", "NotYetInvented", true, false),
        ] {
            let head = head(&format!("POST http://{host}/shoal.v1.Admin/{call}"), &[]);
            let allowed = allow_plaintext(&link, &head, &action(&ring, head.uri.path()), enabled);
            assert_eq!(allowed.is_ok(), expected, "{link:?} {host} {call}");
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
