//! Confirms that a large cache is current, for a fraction of the cost of listing its objects again.
//!
//! The API server sends only their metadata, as protobuf, which spares it most of the encoding. The cache is
//! confirmed only if it has exactly the same names, UIDs and revisions. Any difference leads to a full list.

use shoal_shard::Revision;

use crate::api::{ApiServer, Pager, Representation};
use crate::cache::Informer;
use crate::object::decode::parse_revision;

/// The present revision, if the cache holds exactly the objects and versions that exist at it. The cache must not
/// change meanwhile.
pub(super) async fn confirm(informer: &Informer, api: &ApiServer) -> Option<Revision> {
    let resource = &informer.served();
    let list = &informer.list().accepting(Representation::Metadata);
    let (mut pager, mut next, mut counted) = (Pager::new(), String::new(), 0);
    loop {
        let (request, body) =
            pager.fetch(list, &next, |page| async move { api.call(&page).await }).await.ok()?;
        let page = request.parse_page(&body).ok()?;
        if !page.items.iter().all(|item| item.meta(resource).is_ok_and(|meta| informer.has(&meta))) {
            return None;
        }
        (counted, next) = (counted + page.items.len(), page.metadata.next);
        if next.is_empty() {
            let revision = parse_revision(&page.metadata.resource_version);
            return (counted == informer.store.read().len() && revision != Revision(0)).then_some(revision);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use k8s_openapi::api::core::v1::Secret;
    use serde_json::json;
    use shoal_connection::Connection;
    use shoal_sandbox::Sandbox;

    use super::*;
    use crate::api::PAGE_SIZE;
    use crate::metrics::Metrics;
    use crate::object::Resource;

    #[tokio::test]
    async fn only_an_exact_cache_is_confirmed() {
        let sandbox = Sandbox::builder().scheduler(false).nodes(0).start().await.unwrap();
        let (config, agent) = (sandbox.admin().config(), "test".try_into().unwrap());
        let api = ApiServer::new(config, Connection::new, agent, Arc::new(Metrics::new())).unwrap();
        let secrets = kube::Api::<Secret>::default_namespaced(sandbox.client());
        let create = async |name: &str| {
            let secret = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
            secrets.create(&Default::default(), &secret).await.unwrap()
        };
        let informer = Informer::discovered(Resource::of::<Secret>());
        let learn = |secret: &Secret| informer.seed_json(&json!(secret).to_string()).unwrap();
        for index in 0..PAGE_SIZE {
            learn(&create(&format!("secret-{index}")).await);
        }

        let mut last = create("last").await;
        assert_eq!(confirm(&informer, &api).await, None, "a creation was missed");
        let created = learn(&last).meta().revision;
        assert!(confirm(&informer, &api).await >= Some(created));

        last.string_data = Some([("new".into(), "data".into())].into());
        last = secrets.replace("last", &Default::default(), &last).await.unwrap();
        assert_eq!(confirm(&informer, &api).await, None, "an update was missed");
        let cached = learn(&last);
        assert!(confirm(&informer, &api).await > Some(created));

        secrets.delete("last", &Default::default()).await.unwrap();
        assert_eq!(confirm(&informer, &api).await, None, "a deletion was missed");
        informer.unseed(cached.meta());
        assert!(confirm(&informer, &api).await > Some(cached.meta().revision));
    }
}
