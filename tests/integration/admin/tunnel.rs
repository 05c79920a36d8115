//! A replica whose address leads elsewhere is reached through the real API server and a stand-in kubelet.

use std::convert::Infallible;

use axum::serve::Listener;
use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::{Node, Pod};
use shoal_harness::pod_template;
use shoal_sandbox::{Signal, TlsListener, free_port};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};

use super::*;

/// One port-forward, as a kubelet serves it: channel 0 has the data, and each channel starts with the port.
async fn forward(stream: impl AsyncRead + AsyncWrite + Unpin, port: u16, to: SocketAddr) -> Result<()> {
    let agree = |request: &Request, mut response: Response| {
        assert_eq!(request.uri().query(), Some(&*format!("port={port}")));
        response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let mut socket = tokio_tungstenite::accept_hdr_async(stream, agree).await?;
    let (mut pod, mut buffer) = (TcpStream::connect(to).await?, [0; 4096]);
    for channel in [0, 1] {
        socket.send(Message::binary([&[channel][..], &port.to_le_bytes()].concat())).await?;
    }
    loop {
        tokio::select! {
            message = socket.next() => {
                pod.write_all(message.context("closed")??.into_data().get(1..).unwrap_or_default()).await?;
            }
            read = pod.read(&mut buffer[1..]) => match read? {
                0 => return Ok(()),
                length => socket.send(Message::binary(buffer[..=length].to_vec())).await?,
            },
        }
    }
}

pub async fn reaches_a_pod(cluster: &Cluster) -> Result<()> {
    let (grpc, mut kubelet, mut other) =
        (free_port()?, TlsListener::bind().await?, TlsListener::bind().await?);
    let (advertised, kubelet_port) = (other.local_addr()?, kubelet.local_addr()?.port());
    let flags = format!(
        "--ring=far --leader-elect=false --controllers=ttl --grpc-bind={grpc} --advertise-address={advertised}"
    );
    let replica = cluster.start_replica("far-0", &Vec::from_iter(flags.split(' ')))?;
    let checks = async {
        until("the ring", async || {
            ensure!(run(cluster, "shards --ring=far").await?.contains("256 of 256"));
            Ok(())
        })
        .await?;
        fails(
            run(cluster, "keys --ring=far").await,
            "its certificate is not the one in its Lease, and by port-forward",
        );

        let status = json!({
            "addresses": [{"type": "ExternalDNS", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
        });
        cluster.create::<Node>("", &json!({"metadata": {"name": "far"}, "status": status})).await?;
        // It is found by its name in the ring's namespace, or else by its address anywhere.
        let at_address = json!({"status": {"phase": "Running", "podIP": "127.0.0.1"}});
        for (namespace, name, status) in
            [("kube-system", "far-0", json!({})), ("default", "static", at_address)]
        {
            let mut pod = pod_template(name);
            (pod["metadata"]["name"], pod["spec"]["nodeName"]) = (name.into(), "far".into());
            pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
            cluster.create::<Pod>(namespace, &pod).await?;
            cluster.patch::<Pod>(namespace, &format!("{name}/status"), &status).await?;
            assert!(
                run(cluster, "explain node node-0 --ring=far").await?.starts_with("Node node-0 is healthy.")
            );
            cluster.delete::<Pod>(namespace, name).await?;
        }
        replica.stop(Signal::Term).await?;
        fails(run(cluster, "keys --ring=far").await, "has no running replica");
        Ok(())
    };
    let serve = async {
        loop {
            tokio::spawn(forward(kubelet.accept().await.0, advertised.port(), grpc.addr()));
        }
    };
    tokio::select! {
        result = checks => result,
        never = serve => { let never: Infallible = never; match never {} }
        _ = other.accept() => anyhow::bail!("a command finished a handshake with a server that is not the replica"),
    }
}
