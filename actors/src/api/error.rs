//! Why a request failed, sorted by what the caller does about it.

use std::fmt;
use std::time::Duration;

use http::StatusCode;

use super::response::status;
use crate::object::decode::Encoded;

/// The kinds of failure that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// The key's partition is no longer this replica's, so nothing was sent.
    NotOwner,
    /// The object changed after it was read. Routine: plan again.
    Conflict,
    /// An object of that name exists.
    AlreadyExists,
    /// The object, or its namespace, does not exist.
    NotFound,
    /// The API server does not serve that resource, which says nothing of the object.
    NotServed,
    /// The namespace is being deleted and takes no new objects.
    NamespaceTerminating,
    /// Validation failed.
    Invalid,
    /// Authorisation failed: a role lacks the verb.
    NotAllowed,
    /// The credentials were not accepted.
    Unauthenticated,
    /// The API server asked for a pause.
    Throttled,
    /// The revision or page token is too old or too new.
    Expired,
    /// The resource does not have that verb.
    Unsupported,
    /// Refused for another reason, such as a quota or a webhook.
    Refused,
    /// The server failed while it worked on the request. A write may have been applied.
    ServerError,
    /// No response came. A write may have been applied.
    Unanswered,
    /// The request or its response was not valid JSON of the expected shape.
    Malformed,
}

/// A request that failed. It names the action, the object and the cause.
#[derive(Clone, Debug)]
pub struct RequestError {
    failure: Failure,
    action: String,
    message: String,
    /// The status code, if that is what says that it failed.
    pub(crate) status: Option<StatusCode>,
    pub(crate) retry_after: Option<Duration>,
    /// The response was dropped for its size.
    pub(super) is_too_large: bool,
}

impl RequestError {
    pub(crate) fn new(failure: Failure, action: String, message: String) -> Self {
        Self { failure, action, message, status: None, retry_after: None, is_too_large: false }
    }

    pub(crate) fn from_response(action: String, code: StatusCode, body: &[u8]) -> Self {
        let status = Encoded::of(body).map(status).unwrap_or_default();
        let causes = status.details.iter().flat_map(|details| &details.causes);
        let caused_by = |reason: &str| causes.clone().any(|cause| cause.reason == reason);
        let failure = match code.as_u16() {
            401 => Failure::Unauthenticated,
            403 if caused_by("NamespaceTerminating") => Failure::NamespaceTerminating,
            403 if status.message.contains("forbidden: User \"") => Failure::NotAllowed,
            404 if status.details.as_ref().is_some_and(|details| !details.name.is_empty()) => {
                Failure::NotFound
            }
            404 => Failure::NotServed,
            405 => Failure::Unsupported,
            409 if status.reason == "AlreadyExists" => Failure::AlreadyExists,
            409 => Failure::Conflict,
            410 => Failure::Expired,
            // A patch names the UID that it is meant for; this is how the server says that it differs.
            422 if causes.clone().any(|cause| cause.field == "metadata.uid") => Failure::Conflict,
            422 => Failure::Invalid,
            429 => Failure::Throttled,
            504 if caused_by("ResourceVersionTooLarge") => Failure::Expired,
            // Admission runs before storage, so this write surely was not applied.
            500 if status.message.contains("failed calling webhook") => Failure::Refused,
            500.. => Failure::ServerError,
            _ => Failure::Refused,
        };
        let message = if status.message.is_empty() { code.to_string() } else { status.message };
        Self { status: Some(code), ..Self::new(failure, action, message) }
    }

    /// The kind of failure.
    pub fn failure(&self) -> Failure {
        self.failure
    }

    /// Whether it is of that kind.
    pub fn is(&self, failure: Failure) -> bool {
        self.failure == failure
    }

    /// The cause alone, in the API server's words, as Events and conditions quote it.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether it only shows that the plan was overtaken, and so is nothing to tell a user about.
    pub fn is_routine(&self) -> bool {
        use Failure::*;
        matches!(self.failure, NotOwner | Conflict | AlreadyExists | NotFound | NamespaceTerminating)
    }

    /// The same, fit to be shown in a status or an Event.
    pub(crate) fn redacted(self) -> Self {
        Self { message: super::without_quoted_objects(&self.message), ..self }
    }

    pub(crate) fn may_have_applied(&self) -> bool {
        matches!(self.failure, Failure::ServerError | Failure::Unanswered)
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.action, self.message)?;
        match self.failure {
            Failure::NotAllowed => f.write_str("; grant that verb in a role bound to this user"),
            Failure::Unauthenticated => f.write_str("; check the credentials in the kubeconfig"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for RequestError {}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn answers_are_sorted_by_what_the_caller_does() {
        let cause =
            |field: &str, reason: &str| json!({"details": {"causes": [{"field": field, "reason": reason}]}});
        let cases = [
            (
                403,
                json!({"message": "pods is forbidden: User \"u\" cannot create resource"}),
                Failure::NotAllowed,
            ),
            (403, json!({"message": "pods \"a\" is forbidden: exceeded quota: q"}), Failure::Refused),
            (403, cause("metadata.namespace", "NamespaceTerminating"), Failure::NamespaceTerminating),
            (404, json!({"details": {"name": "a", "kind": "pods"}}), Failure::NotFound),
            (404, json!({"message": "the server could not find the requested resource"}), Failure::NotServed),
            (409, json!({"reason": "AlreadyExists"}), Failure::AlreadyExists),
            (409, json!({"reason": "Conflict"}), Failure::Conflict),
            (422, cause("metadata.uid", "FieldValueInvalid"), Failure::Conflict),
            (422, cause("spec.replicas", "FieldValueInvalid"), Failure::Invalid),
            (
                500,
                json!({"message": "Internal error occurred: failed calling webhook \"w\""}),
                Failure::Refused,
            ),
            (500, json!({"message": "etcdserver: request timed out"}), Failure::ServerError),
            (502, json!("a proxy's page"), Failure::ServerError),
        ];
        for (code, body, expected) in cases {
            let code = StatusCode::from_u16(code).unwrap();
            let error = RequestError::from_response("act".into(), code, body.to_string().as_bytes());
            assert_eq!(error.failure(), expected, "{body}");
        }
    }
}
