//! Leases, of which the nodes' are their heartbeats.

use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use serde::Deserialize;
use shoal_actors::protobuf::Schema;
use shoal_actors::{Kind, Resource, Slim};

#[derive(Debug, Deserialize)]
pub struct Lease {
    #[serde(default)]
    pub spec: LeaseSpec,
    /// When this replica first saw this version. A node's own clock may be wrong.
    #[serde(skip, default = "Instant::now")]
    pub seen: Instant,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LeaseSpec {
    pub renew_time: Option<Timestamp>,
}

impl Kind for Lease {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::LEASE);

    fn resource() -> Resource {
        Resource::of::<coordination::Lease>()
    }
}
