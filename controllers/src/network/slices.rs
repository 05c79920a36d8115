//! Finding and writing the EndpointSlices that a controller keeps for one Service.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_actors::{Cache, Deletion, Key, Labels, Meta, Object, RequestError, Resource, Setup, Verb, Writer};

use super::objects::{Endpoint, EndpointSlice, Ports, set_trigger_time};
use super::write_history::WriteHistory;
use crate::parallel::write_all;
use crate::patch::OwnerReferences;
use crate::views::address::IpFamily;

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// Writes in flight for one Service.
const CONCURRENCY: usize = 8;

pub type Slice = Arc<Object<EndpointSlice>>;

/// The value of `managed-by` by which a controller knows its slices.
#[derive(Clone, Copy)]
pub struct ManagedBy(pub &'static str);

impl ManagedBy {
    /// The slice cache. This manager's slices trigger the object of `keyed_by` that has their Service's name.
    pub fn watch(self, setup: &mut Setup, keyed_by: Resource) -> Cache<EndpointSlice> {
        setup.requires::<EndpointSlice>(&[Verb::CREATE, Verb::UPDATE, Verb::DELETE]);
        setup.watches::<EndpointSlice>(move |change, keys| {
            let ours = change.sides().filter(|slice| slice.meta.labels.get(MANAGED_BY) == Some(self.0));
            keys.extend(ours.filter_map(|slice| {
                let service = slice.meta.labels.get(SERVICE_NAME)?;
                Some(Key::new(&keyed_by, &slice.meta.namespace, &service.into()))
            }));
        })
    }

    /// The labels that mark a slice as this manager's, for that Service.
    pub fn labels_for(self, key: &Key) -> [(&str, &str); 2] {
        [(MANAGED_BY, self.0), (SERVICE_NAME, &key.name)]
    }

    /// Its slices for that Service, without those that are terminating.
    pub fn slices(self, cache: &Cache<EndpointSlice>, key: &Key) -> Vec<Slice> {
        let mut slices = cache.select(&key.namespace, &Labels::from_iter(self.labels_for(key)).into());
        slices.retain(|slice| !slice.meta.is_terminating());
        slices
    }
}

/// The metadata that all slices of one Service have.
#[derive(Debug)]
pub struct SliceMetadata {
    pub owner: Meta,
    pub labels: Labels,
    pub annotations: Annotations,
}

#[derive(Debug)]
pub enum Annotations {
    /// These and no others.
    Exactly(Labels),
    /// Whatever the slice has, with this trigger time if it is written.
    WithTriggerTime(Option<Timestamp>),
}

impl SliceMetadata {
    pub fn owns(&self, slice: &Meta) -> bool {
        slice.owners.iter().any(|owner| owner.uid == self.owner.uid)
    }

    pub fn is_on(&self, slice: &Meta) -> bool {
        let annotated = match &self.annotations {
            Annotations::Exactly(annotations) => slice.annotations == *annotations,
            Annotations::WithTriggerTime(_) => true,
        };
        annotated && slice.labels == self.labels && self.owns(slice)
    }

    fn put_on(&self, slice: &mut Value) {
        slice["metadata"]["labels"] = json!(self.labels);
        match &self.annotations {
            Annotations::Exactly(annotations) => slice["metadata"]["annotations"] = json!(annotations),
            Annotations::WithTriggerTime(trigger_time) => set_trigger_time(slice, *trigger_time),
        }
    }
}

/// Endpoints of one family that have the same ports: the content of one slice, or of several.
#[derive(Debug, PartialEq, Hash)]
pub struct SliceContent {
    pub family: IpFamily,
    pub ports: Ports,
    pub endpoints: Vec<Endpoint>,
}

impl SliceContent {
    pub fn is_in(&self, slice: &EndpointSlice) -> bool {
        self.ports == slice.ports && self.endpoints == slice.endpoints
    }

    /// Writes it into the JSON of `slice`, or of a new one.
    pub fn put_in(&self, json: &mut Value, metadata: &SliceMetadata, slice: Option<&Slice>) {
        metadata.put_on(json);
        if slice.is_none_or(|slice| !metadata.owns(&slice.meta)) {
            OwnerReferences(&[metadata.owner.as_controller()]).apply_to(json);
        }
        json["ports"] = json!(self.ports);
        json["endpoints"] = json!(self.endpoints);
    }
}

/// The writes that bring a Service's slices up to date.
#[derive(Debug, Default)]
pub struct SliceWrites {
    /// Each content, and the slice that it goes into unless it gets a new one.
    pub writes: Vec<(Option<Slice>, SliceContent)>,
    pub deletions: Vec<Slice>,
}

impl SliceWrites {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty() && self.deletions.is_empty()
    }

    /// Sends every write, even if one fails, so that a refused slice does not keep dead endpoints in the others.
    /// Deletes only after all succeeded, so that an endpoint which moves between slices is never missing.
    pub async fn apply(
        &self,
        metadata: &SliceMetadata,
        write_history: &WriteHistory,
        writer: &Writer,
    ) -> Result<(), RequestError> {
        let listing = writer.because(format!("it must list the endpoints of {}", metadata.owner.key()));
        let writes = self
            .writes
            .iter()
            .map(|(slice, content)| write(slice.as_ref(), content, metadata, write_history, &listing));
        write_all(CONCURRENCY, writes).await.first_error()?;
        delete(&self.deletions, &writer.because(format!("{} no longer needs it", metadata.owner.key()))).await
    }
}

/// Deletes slices, unless they changed: one may just have been orphaned or given to another manager.
pub async fn delete(slices: &[Slice], writer: &Writer) -> Result<(), RequestError> {
    for slice in slices {
        writer.delete(&slice.meta, Deletion::default().if_unchanged()).await?;
    }
    Ok(())
}

/// Deletes the slices of an object that a cache lacks, if a live read does not find it either.
pub async fn delete_if_absent(
    source: &Resource,
    key: &Key,
    slices: &[Slice],
    writer: &Writer,
) -> Result<(), RequestError> {
    if !slices.is_empty()
        && let Some(evidence) =
            writer.live().lookup_metadata(source, &key.namespace, &key.name, None).await?.absent()
    {
        delete(slices, &writer.because(format!("what it was made for is gone: {evidence}"))).await?;
    }
    Ok(())
}

async fn write(
    slice: Option<&Slice>,
    content: &SliceContent,
    metadata: &SliceMetadata,
    write_history: &WriteHistory,
    writer: &Writer,
) -> Result<(), RequestError> {
    let fill = |json: &mut Value| content.put_in(json, metadata, slice);
    let Some(slice) = slice else {
        let prefix = format!("{}-", metadata.owner.name);
        let mut json = json!({"metadata": {"generateName": prefix}, "addressType": content.family});
        fill(&mut json);
        return writer.create::<EndpointSlice>(&metadata.owner.namespace, json).await.map(drop);
    };
    let wanted = (content, &metadata.labels, metadata.owner.revision);
    write_history
        .update(writer, slice, &wanted, fill, |stored| metadata.is_on(&stored.meta) && content.is_in(stored))
        .await
}
