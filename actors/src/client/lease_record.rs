//! Small records that a controller keeps in Leases, beside the ring's own.
//!
//! A record is replaced by compare-and-swap. So a late write from a key's former owner fails, and cannot give
//! out an address or a range that the new owner has reserved.

use k8s_openapi::api::coordination::v1::Lease;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shoal_shard::RingId;

use super::{Reader, Writer};
use crate::api::{Failure, Request, RequestError};
use crate::object::{Name, Namespace, Resource};

const ANNOTATION: &str = "shoal.dev/record";

/// A value as it was stored at one moment, for state that must outlive a key's owner, such as a
/// reservation. Its JSON may have up to 250 KiB, and later versions of the controller must be able to read it.
#[derive(Debug)]
pub struct LeaseRecord<T> {
    /// The value; its default if none was ever stored.
    pub value: T,
    name: &'static str,
    lease: Option<Value>,
}

impl<T> LeaseRecord<T> {
    /// A record that is not stored yet, for testing a plan.
    pub fn new(name: &'static str, value: T) -> Self {
        Self { value, name, lease: None }
    }
}

/// Names the Leases that hold records. They are accessed as the replica, since the controllers' roles have no
/// Leases.
pub(crate) struct RecordLeases {
    pub ring: RingId,
}

impl RecordLeases {
    fn locate(&self, name: &str) -> (Resource, Namespace, Name) {
        (
            Resource::of::<Lease>(),
            self.ring.namespace().into(),
            format!("{}-record-{name}", self.ring.name()).into(),
        )
    }
}

impl Reader {
    /// The record of that name, as it is now. One that cannot be read is an error, never the default.
    pub async fn load_record<T: DeserializeOwned + Default>(
        &self,
        name: &'static str,
    ) -> Result<LeaseRecord<T>, RequestError> {
        let context = &self.context;
        let (leases, namespace, lease_name) = context.leases.locate(name);
        let request = Request::get(&leases, &namespace, &lease_name);
        let lease: Value = match self.send_through(&context.as_replica, &request).await {
            Err(error) if error.is(Failure::NotFound) => return Ok(LeaseRecord::new(name, T::default())),
            response => request.parse(&response?)?,
        };
        let text = lease["metadata"]["annotations"][ANNOTATION].as_str().unwrap_or_default();
        Ok(LeaseRecord { value: request.parse(text.as_bytes())?, name, lease: Some(lease) })
    }
}

impl Writer {
    /// Replaces a record's value by compare-and-swap: it fails if anyone stored another since `read`.
    pub async fn store_record<T: Serialize>(
        &self,
        read: &LeaseRecord<T>,
        value: T,
    ) -> Result<LeaseRecord<T>, RequestError> {
        let context = &self.live.context;
        let (leases, namespace, name) = context.leases.locate(read.name);
        let one = Request::get(&leases, &namespace, &name);
        let text = serde_json::to_string(&value).map_err(|error| one.malformed(error))?;
        // The UID in a Lease that was read keeps the PUT from recreating it.
        let mut lease = read.lease.clone().unwrap_or_else(|| json!({"metadata": {"name": name}}));
        lease["metadata"]["annotations"][ANNOTATION] = text.into();
        let request = if read.lease.is_some() {
            one.update(&lease)
        } else {
            Request::list(&leases, &namespace).create(&lease)
        };
        let lease = request.parse(&self.live.send_through(&context.as_replica, &request).await?)?;
        Ok(LeaseRecord { value, name: read.name, lease: Some(lease) })
    }
}
