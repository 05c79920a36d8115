//! Logs the API server's `Warning` headers, such as those about deprecated fields, once each.

use std::collections::BTreeSet;

use http::HeaderMap;
use http::header::WARNING;
use parking_lot::Mutex;
use tracing::warn;

/// A warning may quote an object's name, so there is no end to them. Past this many, the rest are dropped.
const MAX_WARNINGS: usize = 1000;
const MAX_BYTES: usize = 1024;

static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub(crate) fn log_new(headers: &HeaderMap) {
    for header in headers.get_all(WARNING) {
        let text = String::from_utf8_lossy(&header.as_bytes()[..header.len().min(MAX_BYTES)]);
        let warning = text.trim_start_matches("299 - ").trim_matches('"').replace("\\\"", "\"");
        let mut logged = LOGGED.lock();
        if logged.len() < MAX_WARNINGS && logged.insert(warning.clone()) {
            warn!(warning, "the API server sent a warning");
            if logged.len() == MAX_WARNINGS {
                warn!("the API server has sent {MAX_WARNINGS} different warnings; no more will be logged");
            }
        }
    }
}
