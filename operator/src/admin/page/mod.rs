//! The live page: one document with nothing from elsewhere, and the JSON that it polls.

use std::sync::LazyLock;

use axum::extract::{Query, State};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shoal_proto::v1::admin_server::Admin as _;
use shoal_proto::v1::diagnostics_server::Diagnostics as _;
use shoal_proto::v1::{ExplainRequest, GetRingRequest, Key, KeyState, ListKeysRequest, ListProblemsRequest};
use tonic::{Code, Request, Status};

use super::AdminService;

/// The document, and a policy under which nothing runs or loads but its own script and style.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    // A browser hashes them as it has parsed them, without carriage returns.
    let [style, script] = [include_str!("page.css"), include_str!("page.js")].map(|it| it.replace('\r', ""));
    let hash = |text: &str| format!("'sha256-{}'", STANDARD.encode(Sha256::digest(text)));
    let policy = format!(
        "default-src 'none'; style-src {}; script-src {}; connect-src 'self'; img-src data:; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
        hash(&style),
        hash(&script)
    );
    (include_str!("page.html").replace("/* page.css */", &style).replace("/* page.js */", &script), policy)
});

#[derive(Default, Deserialize)]
#[serde(default)]
struct QueryParameters {
    group: String,
    kind: String,
    namespace: String,
    name: String,
    all: bool,
}

pub fn routes(admin: AdminService) -> Router {
    let ring =
        async |State(admin): State<AdminService>| json(admin.get_ring(Request::new(GetRingRequest {})).await);
    let keys = async |State(admin): State<AdminService>, Query(query): Query<QueryParameters>| {
        let states = if query.all { Vec::new() } else { vec![KeyState::Failing.into()] };
        let request =
            ListKeysRequest { namespace: query.namespace, states, page_size: 200, ..Default::default() };
        json(admin.list_keys(Request::new(request)).await)
    };
    let explain = async |State(admin): State<AdminService>, Query(query): Query<QueryParameters>| {
        let key = Some(Key::new(&query.group, &query.kind, &query.namespace, &query.name));
        json(admin.explain(Request::new(ExplainRequest { key })).await)
    };
    let problems = async |State(admin): State<AdminService>| {
        json(admin.list_problems(Request::new(ListProblemsRequest::default())).await)
    };
    Router::new()
        .route("/", get(async || document()))
        .route("/api/problems", get(problems))
        .route("/api/ring", get(ring))
        .route("/api/keys", get(keys))
        .route("/api/explain", get(explain))
        .with_state(admin)
}

pub fn document() -> Response {
    let (html, policy) = &*PAGE;
    ([(CONTENT_SECURITY_POLICY, policy.as_str()), (CACHE_CONTROL, "no-store")], Html(html.as_str()))
        .into_response()
}

fn json(response: Result<tonic::Response<impl Serialize>, Status>) -> Response {
    let response = response.map(|it| Json(it.into_inner())).map_err(|status| {
        let is_callers = status.code() == Code::InvalidArgument;
        (
            if is_callers { StatusCode::BAD_REQUEST } else { StatusCode::SERVICE_UNAVAILABLE },
            status.message().to_owned(),
        )
    });
    ([(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")], response).into_response()
}
