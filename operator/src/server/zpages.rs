//! `/flagz` and `/statusz`, in the forms in which Kubernetes' own components serve them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{ACCEPT, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_actors::{KubernetesVersion, RuntimeHandle};

const COMPONENT: &str = "kube-controller-manager";
const GROUP: &str = "config.k8s.io";
const VERSIONS: [&str; 2] = ["v1beta1", "v1alpha1"];

/// What the pages show.
pub struct ZPages {
    /// Every flag without its dashes, and its value. None may hold a secret.
    pub flags: BTreeMap<String, String>,
    /// What applies in a cluster of some version.
    pub settings: Box<dyn Fn(KubernetesVersion) -> ZPageSettings + Send + Sync>,
}

/// Which pages are served.
pub struct ZPageSettings {
    /// Whether `/flagz` is.
    pub has_flagz: bool,
    /// Whether `/statusz` is.
    pub has_statusz: bool,
    /// The release that the program acts as.
    pub emulated: KubernetesVersion,
}

pub fn routes(pages: ZPages, runtime: RuntimeHandle) -> Router {
    let (ZPages { flags, settings }, started, start_time) = (pages, Instant::now(), Timestamp::now());
    let settings = Arc::new(move || settings(runtime.kubernetes().unwrap_or_default()));
    let (flags, flagz_settings) = (Arc::new(flags), settings.clone());
    let flagz = async move |headers: HeaderMap| {
        if !flagz_settings().has_flagz {
            return StatusCode::NOT_FOUND.into_response();
        }
        let lines = flags.iter().map(|(name, value)| format!("{name}={}\n", value.escape_debug()));
        respond(&headers, "Flagz", json!({"flags": *flags}), lines.collect())
    };
    let statusz = async move |headers: HeaderMap| {
        let ZPageSettings { has_flagz, has_statusz: true, emulated } = settings() else {
            return StatusCode::NOT_FOUND.into_response();
        };
        let paths = has_flagz.then_some("/flagz").into_iter().chain([
            "/healthz",
            "/livez",
            "/metrics",
            "/metrics/slis",
            "/readyz",
        ]);
        let (paths, up, binary) =
            (Vec::from_iter(paths), started.elapsed().as_secs(), env!("CARGO_PKG_VERSION"));
        let text = format!(
            "\nStarted: {}\nUp: {} hr {:02} min {:02} sec\nBinary version: {binary}\nEmulation version: {emulated}\n\
             Paths: {}\n",
            start_time.strftime("%a %b %e %T UTC %Y"),
            up / 3600,
            up / 60 % 60,
            up % 60,
            paths.join(" "),
        );
        let fields = json!({
            "startTime": format!("{start_time:.0}"), "uptimeSeconds": up, "binaryVersion": binary,
            "emulationVersion": emulated.to_string(), "paths": paths,
        });
        respond(&headers, "Statusz", fields, text)
    };
    Router::new().route("/flagz", get(flagz)).route("/statusz", get(statusz))
}

fn respond(headers: &HeaderMap, kind: &str, mut fields: Value, text: String) -> Response {
    let accept = headers.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    match accept.split(',').find_map(|media_type| format_for(media_type, kind)) {
        Some(Format::Text) => {
            let name = kind.to_lowercase();
            let text = format!(
                "\n{COMPONENT} {name}\nWarning: This page is for people, and its layout may change.\n{text}"
            );
            ([(X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response()
        }
        Some(Format::Json { version }) => {
            (fields["kind"], fields["apiVersion"]) = (kind.into(), format!("{GROUP}/{version}").into());
            fields["metadata"] = json!({"name": COMPONENT});
            Json(fields).into_response()
        }
        None => {
            let message =
                format!("ask for text/plain, or application/json;g={GROUP};v={};as={kind}\n", VERSIONS[0]);
            (StatusCode::NOT_ACCEPTABLE, message).into_response()
        }
    }
}

enum Format {
    Text,
    Json { version: &'static str },
}

fn format_for(media_type: &str, kind: &str) -> Option<Format> {
    let mut parts = media_type.split(';').map(str::trim);
    let (name, parameters) = (parts.next()?, BTreeMap::from_iter(parts.filter_map(|it| it.split_once('='))));
    match (name, ["g", "as", "v"].map(|name| parameters.get(name).copied())) {
        ("" | "*/*" | "text/*" | "text/plain", [None, None, None]) => Some(Format::Text),
        ("application/json", [Some(GROUP), Some(wanted), Some(version)]) if wanted == kind => {
            Some(Format::Json { version: VERSIONS.into_iter().find(|it| *it == version)? })
        }
        _ => None,
    }
}
