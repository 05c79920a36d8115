//! The HTTP stack beneath a `kube` client.

use kube::client::retry::RetryPolicy;
use kube::client::{ClientBuilder, ConfigExt};
use tower::retry::RetryLayer;
use tower::util::MapResponseLayer;
use tower::{BoxError, ServiceBuilder};

use crate::pool::Pool;
use crate::warnings;

/// Builds kube's usual stack on shoal's own connections. Only kube's own can go through a proxy.
pub(crate) fn client(config: &kube::Config, pool: Pool) -> Result<kube::Client, kube::Error> {
    if config.proxy_url.is_some() {
        let log = MapResponseLayer::new(|response: http::Response<_>| {
            warnings::log_new(response.headers());
            response
        });
        return Ok(ClientBuilder::try_from(config.clone())?.with_layer(&log).build());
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
