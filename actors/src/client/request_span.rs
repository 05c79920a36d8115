//! The span of one request, as OpenTelemetry's conventions for HTTP clients describe it.

use http::{StatusCode, Uri};
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};

use crate::api::{Request, RequestError};
use crate::trace::{SpanHandle, object_attributes};

/// Ends the span of a try that `resends` others came before. It has neither bodies nor the server's message, which
/// may quote one.
pub(super) fn end_span(
    span: &SpanHandle,
    server: &Uri,
    request: &Request,
    resends: u32,
    outcome: Result<StatusCode, &RequestError>,
) {
    span.end(SpanKind::Client, || {
        let (scheme, host) = (server.scheme_str().unwrap_or("https"), server.host().unwrap_or_default());
        let port = server.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
        let base = server.path().trim_end_matches('/');
        let mut attributes = vec![
            KeyValue::new("http.request.method", request.method.to_string()),
            KeyValue::new("server.address", host.trim_matches(['[', ']']).to_owned()),
            KeyValue::new("server.port", i64::from(port)),
            // It is built from its parts, because the server's URL may hold a password.
            KeyValue::new("url.full", format!("{scheme}://{host}:{port}{base}{}", request.uri)),
            KeyValue::new("url.path", format!("{base}{}", request.uri.split('?').next().unwrap_or_default())),
        ];
        attributes
            .extend((resends > 0).then(|| KeyValue::new("http.request.resend_count", i64::from(resends))));
        attributes
            .extend(request.reason.iter().map(|reason| KeyValue::new("shoal.reason", reason.to_string())));
        let code = outcome.map_or_else(|error| error.status, Some);
        attributes.extend(code.map(|it| KeyValue::new("http.response.status_code", i64::from(it.as_u16()))));
        // A conflict, for one, is how the protocol works, and no error.
        let error = outcome.err().filter(|error| !error.is_routine());
        attributes.extend(error.map(|error| {
            let kind = code.map_or_else(|| format!("{:?}", error.failure()), |it| it.as_str().to_owned());
            KeyValue::new("error.type", kind)
        }));
        let mut name = request.method.to_string();
        if let Some(target) = &request.target {
            let slash = if target.subresource.is_empty() { "" } else { "/" };
            name += &format!(" {}{slash}{}", target.resource, target.subresource);
            let (resource, object) = (&target.resource, target.name.as_deref().unwrap_or_default());
            attributes.extend(object_attributes(
                resource.group(),
                resource.kind(),
                &target.namespace,
                object,
            ));
        }
        (name.into(), attributes, if error.is_some() { Status::error("") } else { Status::Unset })
    });
}
