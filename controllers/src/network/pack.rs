//! Distributes endpoints over slices. Every write is sent to every node, so few writes matter more than full slices.

use std::collections::HashMap;

use super::objects::Endpoint;
use super::slices::{Slice, SliceContent, SliceMetadata, SliceWrites};

/// The changes after which `slices` hold exactly `wanted`, at most `limit` to a slice that grows.
///
/// An endpoint stays in its slice. An empty content gets one empty slice. No two contents may have the same
/// family and ports.
pub fn pack(
    slices: &[Slice],
    wanted: &[SliceContent],
    metadata: &SliceMetadata,
    limit: usize,
) -> SliceWrites {
    let mut alike: HashMap<_, Vec<_>> = HashMap::new();
    for slice in slices {
        alike.entry((slice.address_type, &slice.ports)).or_default().push(slice);
    }
    let mut bins = Vec::new();
    for content in wanted {
        let slices = alike.remove(&(content.family, &content.ports)).unwrap_or_default();
        bins.extend(fill(&slices, content, metadata, limit.max(1)).into_iter().map(|bin| (bin, content)));
    }

    let mut spare: Vec<_> = alike.into_values().flatten().collect();
    spare.extend(bins.iter().filter(|(bin, _)| bin.is_spare).filter_map(|(bin, _)| bin.slice));
    spare.sort_by_key(|slice| &slice.meta.name);
    let mut changes = SliceWrites::default();
    for (bin, content) in bins.into_iter().filter(|(bin, _)| bin.is_dirty && !bin.is_spare) {
        // One update does the work of a creation and a deletion. A slice's family cannot change.
        let slice = bin.slice.or_else(|| {
            let at = spare.iter().position(|slice| slice.address_type == content.family)?;
            Some(spare.remove(at))
        });
        // A terminating owner may be waiting for its dependents to go.
        if slice.is_some() || !metadata.owner.is_terminating() {
            let endpoints = bin.endpoints.into_iter().cloned().collect();
            let content = SliceContent { family: content.family, ports: content.ports.clone(), endpoints };
            changes.writes.push((slice.cloned(), content));
        }
    }
    changes.deletions = spare.into_iter().cloned().collect();
    changes
}

/// A slice as it will be.
#[derive(Default)]
struct PlannedSlice<'a> {
    slice: Option<&'a Slice>,
    endpoints: Vec<&'a Endpoint>,
    is_dirty: bool,
    is_spare: bool,
}

fn fill<'a>(
    slices: &[&'a Slice],
    content: &'a SliceContent,
    metadata: &SliceMetadata,
    limit: usize,
) -> Vec<PlannedSlice<'a>> {
    let mut unplaced: HashMap<_, _> = content.endpoints.iter().map(|it| (it.identity(), it)).collect();
    let mut bins = Vec::new();
    for &slice in slices {
        let endpoints: Vec<_> =
            slice.endpoints.iter().filter_map(|it| unplaced.remove(&it.identity())).collect();
        let is_dirty = !metadata.is_on(&slice.meta) || !endpoints.iter().copied().eq(&slice.endpoints);
        bins.push(PlannedSlice { slice: Some(slice), is_spare: endpoints.is_empty(), endpoints, is_dirty });
    }
    if content.endpoints.is_empty() {
        match bins.iter_mut().min_by_key(|bin| bin.is_dirty) {
            Some(bin) => bin.is_spare = false,
            None => bins.push(PlannedSlice { is_dirty: true, ..PlannedSlice::default() }),
        }
    }
    if unplaced.is_empty() {
        return bins;
    }

    let mut new: Vec<_> =
        content.endpoints.iter().filter(|it| unplaced.contains_key(&it.identity())).collect();
    for bin in bins.iter_mut().filter(|bin| bin.is_dirty && !bin.is_spare) {
        let room = limit.saturating_sub(bin.endpoints.len()).min(new.len());
        bin.endpoints.extend(new.drain(..room));
    }
    for chunk in new.chunks(limit) {
        let roomy = bins.iter_mut().filter(|bin| !bin.is_spare && bin.endpoints.len() + chunk.len() <= limit);
        if let Some(bin) = roomy.max_by_key(|bin| bin.endpoints.len()) {
            bin.endpoints.extend(chunk);
            bin.is_dirty = true;
        } else {
            bins.push(PlannedSlice { endpoints: chunk.to_vec(), is_dirty: true, ..PlannedSlice::default() });
        }
    }
    bins
}
