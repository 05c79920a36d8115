//! The feeds of one process, by resource.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use shoal_shard::Marks;

use super::Feed;
use crate::{Kind, Resource, Text};

/// Versions of one resource share their objects and revisions, and so their feed.
#[derive(Default)]
pub(crate) struct Feeds(RwLock<HashMap<(Text, Text), Arc<Feed>>>);

fn id(resource: &Resource) -> (Text, Text) {
    (resource.group().clone(), resource.plural().clone())
}

impl Feeds {
    /// The feed that holds views of type `K`; `None` if its resource already has another view.
    pub fn of<K: Kind>(&self) -> Option<Arc<Feed>> {
        let mut feeds = self.0.write();
        let feed = feeds.entry(id(&K::resource())).or_insert_with(|| Arc::new(Feed::of::<K>()));
        (feed.view == TypeId::of::<K>()).then(|| feed.clone())
    }

    pub fn get(&self, resource: &Resource) -> Option<Arc<Feed>> {
        self.0.read().get(&id(resource)).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Feed>> {
        self.0.read().values().cloned().collect()
    }

    pub fn marks(&self) -> Marks {
        self.all().iter().map(|feed| (feed.resource.name(), feed.mark())).collect()
    }
}
