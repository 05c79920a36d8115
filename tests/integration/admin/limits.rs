//! Bad requests get an error, and bad clients keep nobody out.

use std::time::Duration;

use shoal_proto::v1::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::Code;

use super::*;

/// All that the replica sends before it closes the connection, which it must.
async fn read_until_closed(mut stream: TcpStream) -> Result<String> {
    let mut said = Vec::new();
    timeout(Duration::from_secs(90), stream.read_to_end(&mut said)).await.context("it stays open")?.ok();
    Ok(String::from_utf8_lossy(&said).into())
}

async fn send(address: SocketAddr, bytes: &[u8]) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    // It may close the connection before it has read the whole request.
    stream.write_all(bytes).await.ok();
    Ok(stream)
}

pub async fn hold(cluster: &Cluster) -> Result<()> {
    let address = address(cluster, 2).await?;
    let mut admin = plaintext(address).await?;
    let named = |name: String| LocateRequest { key: Some(Key::new("", "Pod", "a", &name)) };
    assert_eq!(admin.locate(named("x".repeat(1 << 20))).await.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(admin.locate(named(String::new())).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(admin.explain(ExplainRequest { key: None }).await.unwrap_err().code(), Code::InvalidArgument);
    for request in [
        ListKeysRequest { page_token: "made up".into(), ..Default::default() },
        ListKeysRequest { states: vec![99], ..Default::default() },
    ] {
        assert_eq!(admin.list_keys(request).await.unwrap_err().code(), Code::InvalidArgument);
    }
    let all = admin.list_keys(ListKeysRequest { page_size: u32::MAX, ..Default::default() }).await?;
    assert!((1..=1000).contains(&all.get_ref().keys.len()));
    for (namespace, name) in [("..", ".."), ("a b", "\0\n?#"), ("", "no-namespace")] {
        let answer =
            admin.explain(ExplainRequest { key: Some(Key::new("", "Pod", namespace, name)) }).await?;
        assert!([Health::Absent, Health::Unknown].contains(&answer.get_ref().health()), "{answer:?}");
    }

    let head = |line: &str, more: &str| {
        format!("{line} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{more}\r\n")
    };
    let call = head("POST /shoal.v1.Admin/Locate", "content-type: application/grpc\r\ncontent-length: 7\r\n");
    for (request, expected) in [
        (b"nonsense\r\n\r\n".to_vec(), " 400 "),
        (head("GET /api/keys?all=perhaps", "").into(), " 400 "),
        (head("GET /api/explain?name=%ff", "").into(), " 400 "),
        (head("GET /../../etc/passwd", "").into(), " 404 "),
        (head("PUT /", "").into(), " 403 "),
        (head("GET /", &"x: y\r\n".repeat(200)).into(), " 431 "),
        ([call.as_bytes(), b"\0\0\0\0\x02\xff\xff"].concat(), "grpc-status: 13"),
        ([call.as_bytes(), b"\0\xff\xff\xff\xff\0\0"].concat(), "grpc-status: 11"),
    ] {
        let said = read_until_closed(send(address, &request).await?).await?;
        assert!(said.contains(expected), "{}: {said}", String::from_utf8_lossy(&request));
    }
    let huge = head("GET /", &format!("x: {}\r\n", "y".repeat(1 << 20)));
    assert!(!read_until_closed(send(address, huge.as_bytes()).await?).await?.contains(" 200 "));

    // More connections than its limit allows, each of which stops halfway through a request.
    let starts: [&[u8]; 4] =
        [b"", b"GET / HTTP/1.1\r\n", b"\x16\x03\x01\x02\x00\x01", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"];
    let mut crowd = Vec::new();
    for start in starts.iter().cycle().take(200) {
        crowd.push(send(address, start).await?);
    }
    for admin in [&mut plaintext(address).await?, &mut admin] {
        assert_eq!(admin.get_ring(GetRingRequest {}).await?.get_ref().unreachable, []);
    }
    for stream in crowd {
        read_until_closed(stream).await?;
    }
    Ok(admin.get_ring(GetRingRequest {}).await.map(drop)?)
}
