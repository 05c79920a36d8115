//! The API server's record of who wrote what.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;

use crate::{Result, error::ActionContext};

/// Only a create's response reveals a generated name, so bodies are logged there, unless they hold secrets.
pub(crate) const POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
omitManagedFields: true
rules:
- {level: None, users: ['system:apiserver']}
- level: Metadata
  verbs: [create]
  resources:
  - {group: '', resources: [secrets, serviceaccounts/token, pods/binding]}
  - {group: authentication.k8s.io}
- {level: RequestResponse, verbs: [create]}
- {level: Metadata, verbs: [update, patch, delete, deletecollection]}
";

/// One write request, successful or not.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AuditEvent {
    /// `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub verb: String,
    /// The authenticated user's name.
    pub user: String,
    /// The request's `User-Agent`.
    pub user_agent: String,
    /// What was written.
    pub object: AuditObject,
    /// The controlling owner of a created object.
    pub owner: Option<OwnerReference>,
    /// Whether its URL asks for a dry run.
    pub is_dry_run: bool,
    /// The response's HTTP status.
    pub code: u16,
    /// When the request arrived.
    pub received: Timestamp,
    /// When the response was complete.
    pub completed: Timestamp,
}

impl AuditEvent {
    /// Whether the API server accepted the write.
    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// Whether it made an object of a resource such as `pods`.
    pub fn creates(&self, resource: &str) -> bool {
        self.verb == "create"
            && self.succeeded()
            && self.object.resource == resource
            && self.object.subresource.is_empty()
    }
}

/// The target of a write. Parts that do not apply are empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AuditObject {
    /// The API group, such as `apps`.
    pub api_group: String,
    /// The plural resource name, such as `deployments`.
    pub resource: String,
    /// The subresource, such as `status`.
    pub subresource: String,
    /// The namespace.
    pub namespace: String,
    /// The name, also when the API server generated it (except for Secrets).
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LogLine {
    verb: String,
    #[serde(rename = "requestURI")]
    request_uri: String,
    user: UserInfo,
    user_agent: String,
    object_ref: AuditObject,
    response_status: ResponseStatus,
    response_object: ResponseObject,
    request_received_timestamp: Timestamp,
    stage_timestamp: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseStatus {
    code: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseObject {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    owner_references: Vec<OwnerReference>,
}

impl From<LogLine> for AuditEvent {
    fn from(line: LogLine) -> Self {
        let (mut object, created) = (line.object_ref, line.response_object.metadata);
        if object.name.is_empty() {
            object.name = created.name;
        }
        Self {
            verb: line.verb,
            user: line.user.username,
            user_agent: line.user_agent,
            object,
            owner: created.owner_references.into_iter().find(|owner| owner.controller == Some(true)),
            is_dry_run: line.request_uri.contains("dryRun=All"),
            code: line.response_status.code,
            received: line.request_received_timestamp,
            completed: line.stage_timestamp,
        }
    }
}

/// The events from a byte offset on, and the offset of the next.
pub(crate) fn read(path: &Path, from: u64) -> Result<(Vec<AuditEvent>, u64)> {
    let events = || -> io::Result<_> {
        let (mut file, mut log) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(from))?;
        file.read_to_end(&mut log)?;
        // A last line without its newline is still being written.
        log.truncate(log.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1));
        let lines = serde_json::Deserializer::from_slice(&log).into_iter::<LogLine>();
        Ok((lines.map(|line| line.map(Into::into)).collect::<Result<_, _>>()?, from + log.len() as u64))
    };
    events().during(format_args!("read {}", path.display()))
}
