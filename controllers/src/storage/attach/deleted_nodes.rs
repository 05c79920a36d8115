//! The last volume status of each deleted Node. Deleting a Node does not stop its machine, so its disks may still be
//! mounted.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use shoal_actors::{Change, Name, Object};

use crate::views::disk::Disk;
use crate::views::node::Node;

/// As many nodes as a cluster can have.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(5000).unwrap();

/// The last version of each deleted Node that had a disk, as far as this replica saw.
#[derive(Clone)]
pub struct DeletedNodes(Arc<Mutex<LruCache<Name, LastNodeStatus>>>);

#[derive(Clone)]
pub struct LastNodeStatus {
    attached: Arc<[Name]>,
    in_use: Arc<[Name]>,
    pub out_of_service: bool,
}

impl LastNodeStatus {
    /// Whether the disk was mounted. `None` if the node did not mention it, since it may have come later.
    pub fn had_mounted(&self, disk: &Disk) -> Option<bool> {
        let lists = |names: &[Name]| names.iter().any(|name| name == disk.name());
        let in_use = lists(&self.in_use);
        (in_use || lists(&self.attached)).then_some(in_use)
    }
}

impl Default for DeletedNodes {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(LruCache::sparse(CAPACITY))))
    }
}

impl DeletedNodes {
    pub fn note(&self, change: &Change<'_, Object<Node>>) {
        match (change.old, change.new) {
            (None, Some(added)) => drop(self.0.lock().pop(&added.meta.name)),
            (Some(node), None) => {
                let last = LastNodeStatus {
                    attached: node.status.volumes_attached.iter().map(|it| it.name.clone()).collect(),
                    in_use: node.status.volumes_in_use.iter().cloned().collect(),
                    out_of_service: super::plan::is_out_of_service(node),
                };
                if last.out_of_service || !last.attached.is_empty() || !last.in_use.is_empty() {
                    self.0.lock().put(node.meta.name.clone(), last);
                }
            }
            _ => {}
        }
    }

    pub fn get(&self, node: &str) -> Option<LastNodeStatus> {
        self.0.lock().peek(&Name::from(node)).cloned()
    }

    /// Those that had the disk mounted. This is a scan, for disks that have no VolumeAttachment to find them by.
    pub fn that_mounted(&self, disk: &Disk) -> Vec<Name> {
        let nodes = self.0.lock();
        let mounted = nodes.iter().filter(|(_, last)| last.had_mounted(disk) == Some(true));
        mounted.map(|(name, _)| name.clone()).collect()
    }
}
