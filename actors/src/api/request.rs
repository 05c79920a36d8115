//! One request to the API server, as data.
//!
//! Names come from users' objects, so they are escaped, and one that would still change the path is refused.

use std::fmt::{Display, Write as _};
use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderValue, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::response::ListPage;
use super::{Failure, RequestError, Verb};
use crate::object::decode::{self, DecodeError, Encoded};
use crate::object::{Key, Kind, Meta, Name, Namespace, Resource, Text};

/// Objects per page of a list.
pub(crate) const PAGE_SIZE: usize = 500;
const JSON: &str = "application/json";
// An aggregated API may not know the short forms, so each falls back on the whole object.
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// An `Accept` header for these media types without `managedFields`, and then plain JSON. A server that cannot drop
/// those ignores the parameter.
macro_rules! compact {
    ($($media_type:literal),*) => {
        concat!($($media_type, ";drop=metadata.managedFields,",)* "application/json")
    };
}

/// Names of some kinds may hold `?`, `#` or spaces, and an owner reference may hold anything.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// How much of an object a response must have, which decides the most compact form that it can come in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Representation {
    /// All but `managedFields`, with the names of its fields.
    Json,
    /// The fields that some schema numbers.
    Protobuf,
    Metadata,
    /// All of the metadata, with the names of its fields.
    MetadataJson,
}

impl Representation {
    /// What the view `K` needs.
    pub fn of<K: Kind>() -> Self {
        if decode::schema::<K>().is_some() { Self::Protobuf } else { Self::Json }
    }
}

/// The object or collection that a request is about.
#[derive(Clone)]
pub(crate) struct RequestSubject {
    pub resource: Resource,
    pub namespace: Namespace,
    pub name: Option<Name>,
    pub subresource: String,
}

#[derive(Clone)]
pub(crate) struct Request {
    pub method: Method,
    pub verb: Verb,
    pub target: Option<RequestSubject>,
    /// Whether it can change anything. A review is a POST that cannot.
    pub is_write: bool,
    /// In a dry run, the object that an update replaces.
    pub before: Option<Arc<Value>>,
    /// Why a write is made.
    pub reason: Option<Text>,
    /// What the request is about, in words.
    subject: String,
    pub uri: String,
    /// A name in the path would lead somewhere else, such as to a `proxy` subresource.
    has_unsafe_segment: bool,
    pub body: Bytes,
    pub content_type: &'static str,
    pub accept: &'static str,
    /// The most bytes that its response may have.
    pub(super) max_response_bytes: Option<usize>,
    pub user_agent: Option<HeaderValue>,
    pub authorization: Option<HeaderValue>,
    pub traceparent: Option<HeaderValue>,
}

impl Request {
    /// A GET of a path outside any resource.
    pub fn path(path: &str) -> Self {
        Self {
            method: Method::GET,
            verb: Verb::GET,
            target: None,
            is_write: false,
            before: None,
            reason: None,
            subject: path.to_owned(),
            uri: path.to_owned(),
            has_unsafe_segment: false,
            body: Bytes::new(),
            content_type: JSON,
            accept: JSON,
            user_agent: None,
            authorization: None,
            traceparent: None,
            max_response_bytes: None,
        }
    }

    /// A GET of the path that has these segments.
    pub fn segments(segments: &[&str]) -> Self {
        let mut request = Self::path("");
        segments.iter().for_each(|segment| request.push(segment));
        request.subject.clone_from(&request.uri);
        request
    }

    /// A list in one namespace, or in all if `namespace` is empty.
    pub fn list(resource: &Resource, namespace: &Namespace) -> Self {
        let root = if resource.group().is_empty() { "api" } else { "apis" };
        let mut request = Self::path(&format!("/{root}/{}", resource.api_version()));
        request.verb = Verb::LIST;
        request.subject = resource.to_string();
        if resource.is_namespaced() && !namespace.is_empty() {
            request.push("namespaces");
            request.push(namespace);
            let _ = write!(request.subject, " in {namespace}");
        }
        request.push(resource.plural());
        let (resource, namespace) = (resource.clone(), namespace.clone());
        request.target = Some(RequestSubject { resource, namespace, name: None, subresource: String::new() });
        request
    }

    /// A list of the object of one name.
    pub fn named(resource: &Resource, namespace: &Namespace, name: &Name) -> Self {
        let name = name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        Self::list(resource, namespace).query("fieldSelector", format!("metadata.name={name}"))
    }

    pub fn get(resource: &Resource, namespace: &Namespace, name: &Name) -> Self {
        let mut request = Self::list(resource, namespace);
        request.push(name);
        request.verb = Verb::GET;
        request.target.iter_mut().for_each(|target| target.name = Some(name.clone()));
        request.subject = Key::new(resource, namespace, name).to_string();
        request
    }

    pub fn for_object(object: &Meta) -> Self {
        Self::get(&object.resource, &object.namespace, &object.name)
    }

    /// Must come before any query parameter.
    pub fn subresource(mut self, subresource: Option<&str>) -> Self {
        if let Some(subresource) = subresource {
            self.push(subresource);
            self.target.iter_mut().for_each(|target| target.subresource = subresource.into());
            self.subject = format!("the {subresource} of {}", self.subject);
        }
        self
    }

    pub fn query(mut self, name: &str, value: impl Display) -> Self {
        let separator = if self.uri.contains('?') { '&' } else { '?' };
        let _ = write!(self.uri, "{separator}{name}={}", utf8_percent_encode(&value.to_string(), ESCAPED));
        self
    }

    /// Adds a query parameter, unless the request has one of that name.
    pub fn default_query(self, name: &str, value: impl Display) -> Self {
        let mut pairs = self.uri.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
        if pairs.any(|(present, _)| present == name) { self } else { self.query(name, value) }
    }

    /// Asks for no more than metadata, for a caller that reads only JSON or shows `managedFields`.
    pub fn metadata_only(self) -> Self {
        Self { accept: if self.verb == Verb::LIST { METADATA_LIST } else { METADATA }, ..self }
    }

    /// Asks for the most compact form that has `representation`. Call it once the verb is settled.
    pub fn accepting(self, representation: Representation) -> Self {
        let accept = match representation {
            Representation::Json => compact!("application/json"),
            Representation::MetadataJson => return self.metadata_only(),
            Representation::Protobuf => compact!("application/vnd.kubernetes.protobuf"),
            Representation::Metadata if self.verb == Verb::LIST => compact!(
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
            ),
            Representation::Metadata => compact!(
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
                "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
            ),
        };
        Self { accept, ..self }
    }

    pub fn page(self, limit: usize, next: &str) -> Self {
        let request = self.query("limit", limit);
        if next.is_empty() { request } else { request.query("continue", next) }
    }

    pub fn watch(mut self, from: &str, seconds: u32) -> Self {
        self.verb = Verb::WATCH;
        self.query("watch", true)
            .query("allowWatchBookmarks", true)
            .query("resourceVersion", from)
            .query("timeoutSeconds", seconds)
    }

    pub fn create(self, body: &dyn Display) -> Self {
        self.with_body(Method::POST, Verb::CREATE, JSON, body)
    }

    pub fn update(self, body: &Value) -> Self {
        self.with_body(Method::PUT, Verb::UPDATE, JSON, body)
    }

    pub fn patch(self, content_type: &'static str, body: &Value) -> Self {
        self.with_body(Method::PATCH, Verb::PATCH, content_type, body)
    }

    pub fn delete(self, options: &Value) -> Self {
        self.with_body(Method::DELETE, Verb::DELETE, JSON, options)
    }

    fn with_body(self, method: Method, verb: Verb, content_type: &'static str, body: &dyn Display) -> Self {
        Self { method, verb, is_write: true, content_type, body: body.to_string().into(), ..self }
    }

    fn push(&mut self, segment: &str) {
        self.has_unsafe_segment |= matches!(segment, "" | "." | "..") || segment.contains(['/', '%']);
        let _ = write!(self.uri, "/{}", utf8_percent_encode(segment, ESCAPED));
    }

    pub fn action(&self) -> String {
        format!("{} {}", self.verb, self.subject)
    }

    pub fn error(&self, failure: Failure, message: impl Display) -> RequestError {
        RequestError::new(failure, self.action(), message.to_string())
    }

    pub fn parse<'a, T: Deserialize<'a>>(&self, response: &'a [u8]) -> Result<T, RequestError> {
        self.decode(response, serde_json::from_str)
    }

    pub fn decode<'a, T>(
        &self,
        response: &'a [u8],
        decode: impl FnOnce(&'a str) -> serde_json::Result<T>,
    ) -> Result<T, RequestError> {
        let text = str::from_utf8(response).map_err(|error| self.malformed(error))?;
        decode(text).map_err(|error| self.malformed(error))
    }

    /// Like [`Request::decode`], for a response that may be protobuf.
    pub fn decode_any<'a, T>(
        &self,
        response: &'a [u8],
        decode: impl FnOnce(Encoded<'a>) -> Result<T, DecodeError>,
    ) -> Result<T, RequestError> {
        Encoded::of(response).and_then(decode).map_err(|error| self.malformed(error))
    }

    pub fn parse_page<'a>(&self, response: &'a [u8]) -> Result<ListPage<'a>, RequestError> {
        ListPage::parse(response).map_err(|error| self.malformed(error))
    }

    pub fn malformed(&self, error: impl Into<DecodeError>) -> RequestError {
        self.error(Failure::Malformed, error.into())
    }

    pub(super) fn to_http(
        &self,
        user_agent: &HeaderValue,
    ) -> Result<http::Request<kube::client::Body>, RequestError> {
        if self.has_unsafe_segment {
            return Err(self.error(Failure::Invalid, "no object can have that name"));
        }
        let mut builder = http::Request::builder()
            .method(&self.method)
            .uri(&self.uri)
            .header(ACCEPT, self.accept)
            .header(USER_AGENT, self.user_agent.as_ref().unwrap_or(user_agent));
        if !self.body.is_empty() {
            builder = builder.header(CONTENT_TYPE, self.content_type);
        }
        if let Some(authorization) = &self.authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        if let Some(traceparent) = &self.traceparent {
            builder = builder.header("traceparent", traceparent);
        }
        builder.body(self.body.clone().into()).map_err(|error| self.error(Failure::Malformed, error))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1::Pod, rbac::v1::ClusterRole};

    use super::*;

    #[test]
    fn names_stay_inside_their_path_segment() {
        let role = Request::get(&Resource::of::<ClusterRole>(), &"ignored".into(), &"a?b=c#é".into());
        assert_eq!(role.uri, "/apis/rbac.authorization.k8s.io/v1/clusterroles/a%3Fb%3Dc%23%C3%A9");
        let pods = Request::list(&Resource::of::<Pod>(), &"shop".into()).page(2, "a&b");
        assert_eq!(pods.uri, "/api/v1/namespaces/shop/pods?limit=2&continue=a%26b");
        for name in ["", "..", "web/proxy", "web%2Fproxy"] {
            let request = Request::get(&Resource::of::<Pod>(), &"shop".into(), &name.into());
            assert!(request.to_http(&HeaderValue::from_static("test")).is_err(), "{name}");
        }
    }
}
