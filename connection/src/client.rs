//! The HTTP stack beneath a `kube` client.

use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use tower::retry::RetryLayer;
use tower::{BoxError, ServiceBuilder};

use crate::pool::Pool;
use crate::warnings;

/// Builds kube's usual stack on shoal's own connections.
pub(crate) fn client(config: &kube::Config, pool: Pool) -> Result<kube::Client, kube::Error> {
    if config.proxy_url.is_some() {
        return config.clone().try_into();
    }
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then(|| RetryLayer::new(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service_fn(move |request| {
            let pool = pool.clone();
            async move { pool.send(request).await.inspect(|response| warnings::log_new(response.headers())) }
        });
    Ok(kube::Client::new(service, &config.default_namespace))
}
