//! Asks each of a cluster's API servers for its version.
//!
//! During an upgrade they differ, and a replica's own connections stay with whichever server they reached. So these
//! requests each take a new connection: to every address that the servers publish, and through the usual address, where
//! a balancer may choose another server each time.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use http::header::{CONNECTION, USER_AGENT};
use k8s_openapi::List;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{ApiServer, Request, RequestError};
use crate::object::{KubernetesVersion, Resource};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const CONCURRENCY: usize = 4;
/// No cluster has more API servers.
const MAX_SERVERS: usize = 16;

impl ApiServer {
    /// The version of the server that this connection leads to; `None` if its answer names none.
    pub async fn version(&self) -> Result<Option<KubernetesVersion>, RequestError> {
        let answer = self.call(&Request::path("/version")).await?;
        Ok(KubernetesVersion::of_server(&String::from_utf8_lossy(&answer)))
    }

    /// The oldest version among the servers that answer. Unless each answers at its own address, the usual one is asked
    /// `samples` times.
    pub async fn oldest_version(&self, config: &kube::Config, samples: usize) -> Option<KubernetesVersion> {
        let ask_at = async |address| self.ask(&client(directed(config, address)?).await?).await;
        let mut answers = join_all(self.server_addresses().await.into_iter().map(ask_at)).await;
        if (answers.is_empty() || answers.contains(&None))
            && let Some(client) = client(config.clone()).await
        {
            let sampled = stream::iter(0..samples).map(|_| self.ask(&client)).buffer_unordered(CONCURRENCY);
            answers.extend(sampled.collect::<Vec<_>>().await);
        }
        answers.into_iter().flatten().min()
    }

    async fn server_addresses(&self) -> Vec<SocketAddr> {
        let request = Request::list(&Resource::of::<EndpointSlice>(), &"default".into())
            .query("fieldSelector", "metadata.name=kubernetes");
        let slices = self.call(&request).await.and_then(|body| request.parse::<List<EndpointSlice>>(&body));
        slices.ok().and_then(|slices| addresses(slices.items.first()?)).unwrap_or_default()
    }

    async fn ask(&self, client: &kube::Client) -> Option<KubernetesVersion> {
        let request = http::Request::get("/version").header(CONNECTION, "close");
        let request = request.header(USER_AGENT, &self.user_agent).body(Vec::new()).ok()?;
        KubernetesVersion::of_server(&timeout(ANSWER_TIMEOUT, client.request_text(request)).await.ok()?.ok()?)
    }
}

fn addresses(slice: &EndpointSlice) -> Option<Vec<SocketAddr>> {
    let port = u16::try_from(slice.ports.as_ref()?.first()?.port?).ok()?;
    let ips = slice.endpoints.iter().filter_map(|it| it.addresses.first()?.parse::<IpAddr>().ok());
    Some(ips.map(|ip| SocketAddr::new(ip, port)).take(MAX_SERVERS).collect())
}

/// `config` for the server at `address`. That address comes from an object in the cluster, so credentials go there only
/// if its certificate is verified, and for the usual name.
fn directed(config: &kube::Config, address: SocketAddr) -> Option<kube::Config> {
    if config.accept_invalid_certs || config.cluster_url.scheme_str() != Some("https") {
        return None;
    }
    let mut config = config.clone();
    let usual_name = config.cluster_url.host()?.trim_matches(['[', ']']).to_owned();
    config.tls_server_name.get_or_insert(usual_name);
    config.cluster_url = format!("https://{address}").parse().ok()?;
    Some(config)
}

/// kube's own client, as it speaks HTTP/1 and so can close each connection. It blocks while a plugin runs.
async fn client(config: kube::Config) -> Option<kube::Client> {
    spawn_blocking(move || kube::Client::try_from(config).ok()).await.ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_published_address_must_prove_to_be_the_usual_server() {
        let address = "[fd00::2]:6443".parse().unwrap();
        let config = |url: &str| kube::Config::new(url.parse().unwrap());
        let direct = directed(&config("https://api.example:443/prefix"), address).unwrap();
        assert_eq!(direct.cluster_url, "https://[fd00::2]:6443/");
        assert_eq!(direct.tls_server_name.as_deref(), Some("api.example"));
        assert!(directed(&config("http://api.example"), address).is_none());
        let mut unverified = config("https://api.example");
        unverified.accept_invalid_certs = true;
        assert!(directed(&unverified, address).is_none());
    }
}
