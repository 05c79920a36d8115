//! A connection to a replica's pod through the API server, as `kubectl port-forward` makes.

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use shoal_shard::{MemberView, RingId};
use tokio::io::DuplexStream;

/// The wrong pod would do no harm, as it cannot show the member's certificate.
pub async fn open(client: &Client, ring: &RingId, member: &MemberView) -> Result<DuplexStream> {
    let (port, name) = (member.address.port(), member.identity.as_str());
    // A pod is usually named as its replica, and this way needs no right but to forward.
    let by_name = match forward(client, ring.namespace(), name, port).await {
        Ok(stream) => return Ok(stream),
        Err(fault) => fault,
    };
    let at_address =
        ListParams::default().fields(&format!("status.podIP={},status.phase=Running", member.address.ip()));
    for pods in [Api::<Pod>::namespaced(client.clone(), ring.namespace()), Api::all(client.clone())] {
        let pods = pods.list_metadata(&at_address).await.map(|list| list.items).unwrap_or_default();
        // Pods that share an address share their network, so any of them will do.
        if let Some(pod) = pods.first() {
            return forward(client, &pod.namespace().unwrap_or_default(), &pod.name_any(), port).await;
        }
    }
    Err(by_name)
}

async fn forward(client: &Client, namespace: &str, pod: &str, port: u16) -> Result<DuplexStream> {
    match Api::<Pod>::namespaced(client.clone(), namespace).portforward(pod, &[port]).await {
        Ok(mut forwarder) => forwarder.take_stream(port).ok_or_else(|| anyhow!("pod {pod} gave no stream")),
        Err(kube::Error::Api(status)) => Err(anyhow!("{}", status.message)),
        Err(error) => Err(anyhow!("{error}")),
    }
}
