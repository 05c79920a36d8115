//! Shows that a large cache is current, for a fraction of the cost of listing its objects again.
//!
//! The API server sends only their metadata, as protobuf, which spares it most of the encoding.

use bytes::Bytes;
use prost::Message;
use shoal_shard::Revision;

use super::Feed;
use crate::api::{Api, Pager, Request};
use crate::object::decode::parse_revision;

const ACCEPT: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    content: Bytes,
}

#[derive(Message)]
struct Page {
    #[prost(message, required, tag = 1)]
    metadata: PageMeta,
    #[prost(message, repeated, tag = 2)]
    items: Vec<Item>,
}

#[derive(Message)]
struct PageMeta {
    #[prost(string, tag = 2)]
    resource_version: String,
    #[prost(string, tag = 3)]
    next: String,
}

#[derive(Message)]
struct Item {
    #[prost(message, required, tag = 1)]
    metadata: ItemMeta,
}

#[derive(Message)]
struct ItemMeta {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 3)]
    namespace: String,
    #[prost(string, tag = 5)]
    uid: String,
    #[prost(string, tag = 6)]
    resource_version: String,
}

/// The present revision, if the cache holds exactly the objects and versions that exist at it. The cache must not
/// change meanwhile.
pub(super) async fn confirm(feed: &Feed, api: &Api) -> Option<Revision> {
    let mut list = Request::list(&feed.resource, &Default::default());
    list.accept = ACCEPT;
    let (mut pager, mut next, mut counted) = (Pager::new(), String::new(), 0);
    loop {
        let (_, body) = pager.fetch(&list, &next, |page| async move { api.call(&page).await }).await.ok()?;
        let envelope = Envelope::decode(body.slice_ref(body.strip_prefix(MAGIC)?)).ok()?;
        let page = Page::decode(envelope.content).ok()?;
        let store = feed.store.read();
        for ItemMeta { name, namespace, uid, resource_version } in page.items.iter().map(|it| &it.metadata) {
            let cached = store.get(&namespace.as_str().into(), &name.as_str().into())?.meta();
            if cached.uid != **uid || cached.revision != Revision(resource_version.parse().ok()?) {
                return None;
            }
        }
        (counted, next) = (counted + page.items.len(), page.metadata.next);
        if next.is_empty() {
            let revision = parse_revision(&page.metadata.resource_version);
            return (counted == store.len() && revision != Revision(0)).then_some(revision);
        }
    }
}
