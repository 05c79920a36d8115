//! The pool against servers on loopback. Each connection that they accept has its own number and health.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;

use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::*;

const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Faults {
    /// The connections below this number report that they are not ready.
    unready: AtomicUsize,
    /// The connections below this number stay open, and are never read again.
    silent: watch::Sender<usize>,
    checks: watch::Sender<usize>,
    /// The next check fails, and no other.
    flickers: AtomicBool,
}

impl Faults {
    async fn until_checks(&self, count: usize) {
        timeout(DEADLINE, self.checks.subscribe().wait_for(|checks| *checks >= count))
            .await
            .unwrap()
            .unwrap();
    }
}

async fn serve(protocol: &[u8], max_streams: u32) -> (Pool, Arc<Faults>) {
    let (config, faults) = start_server(protocol, max_streams, 0).await;
    (Pool::new(Connectors::new(&config).unwrap()), faults)
}

/// It numbers its connections from `first`.
async fn start_server(protocol: &[u8], max_streams: u32, first: usize) -> (kube::Config, Arc<Faults>) {
    static IDENTITY: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> =
        LazyLock::new(|| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (identity, key) = (&*IDENTITY, IDENTITY.signing_key.serialize_der().try_into().unwrap());
    let tls = rustls::ServerConfig::builder_with_provider(crate::provider());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut tls = tls.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
    tls.alpn_protocols = vec![protocol.into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config =
        kube::Config::new(format!("https://{}", listener.local_addr().unwrap()).parse().unwrap());
    config.root_cert = Some(vec![identity.cert.der().to_vec()]);
    let faults = Arc::new(Faults::default());
    let shared = faults.clone();
    tokio::spawn(async move {
        for number in first.. {
            let ((socket, _), acceptor, faults) =
                (listener.accept().await.unwrap(), acceptor.clone(), shared.clone());
            tokio::spawn(async move {
                let service = service_fn(|request| {
                    std::future::ready(Ok::<_, Infallible>(answer(&request, number, &faults)))
                });
                let mut server = auto::Builder::new(TokioExecutor::new());
                server.http2().max_concurrent_streams(max_streams);
                let mut connection = Box::pin(async {
                    server.serve_connection(TokioIo::new(acceptor.accept(socket).await?), service).await
                });
                let mut silent = faults.silent.subscribe();
                tokio::select! {
                    biased;
                    _ = silent.wait_for(|silent| number < *silent).map(drop) => std::future::pending().await,
                    _ = &mut connection => {}
                }
            });
        }
    });
    (config, faults)
}

/// The body of a watch never ends.
fn answer(
    request: &Request<Incoming>,
    number: usize,
    faults: &Faults,
) -> Response<BoxBody<Bytes, Infallible>> {
    let is_check = request.uri().path() == "/readyz";
    let is_unready =
        || number < faults.unready.load(Ordering::Relaxed) || faults.flickers.swap(false, Ordering::Relaxed);
    let status = if is_check && is_unready() { 500 } else { 200 };
    faults.checks.send_modify(|checks| *checks += usize::from(is_check));
    let frames =
        futures::stream::pending::<Result<Frame<Bytes>, _>>().take(request.uri().query().iter().len());
    let response = Response::builder().status(status).header("connection-number", number);
    response.body(BodyExt::boxed(StreamBody::new(frames))).unwrap()
}

/// The number of the connection that the watch is on, and its body.
async fn open_watch(pool: &Pool) -> (usize, ResponseBody) {
    let request = Request::get(format!("{}pods?watch=true", pool.0.connectors.server)).body(Body::empty());
    let response = timeout(DEADLINE, pool.send(request.unwrap())).await.unwrap().unwrap();
    (response.headers()["connection-number"].to_str().unwrap().parse().unwrap(), response.into_body())
}

async fn until_broken(mut watch: ResponseBody) {
    assert!(timeout(DEADLINE, watch.frame()).await.unwrap().unwrap().is_err());
}

#[tokio::test]
async fn watches_share_a_connection_up_to_the_servers_limit() {
    let (pool, _) = serve(b"h2", 151).await;
    let mut watches = Vec::new();
    for _ in 0..400 {
        watches.push(open_watch(&pool).await);
    }
    let on = |connection| watches.iter().filter(|(number, _)| *number == connection).count();
    assert_eq!([0, 1, 2].map(on), [150, 150, 100]);
}

#[tokio::test]
async fn a_server_without_http2_is_served_over_http1() {
    let (pool, _) = serve(b"http/1.1", 0).await;
    let (first, second) = (open_watch(&pool).await, open_watch(&pool).await);
    assert_ne!(first.0, second.0);
}

#[tokio::test]
async fn an_unready_server_is_left_only_for_a_ready_one() {
    let (pool, faults) = serve(b"h2", 100).await;
    faults.unready.store(usize::MAX, Ordering::Relaxed);
    let (_, mut watch) = open_watch(&pool).await;
    faults.until_checks(4).await;
    assert!(watch.frame().now_or_never().is_none());
    assert_eq!(open_watch(&pool).await.0, 0);

    faults.unready.store(1, Ordering::Relaxed);
    until_broken(watch).await;
    assert!(open_watch(&pool).await.0 > 0);
}

#[tokio::test]
async fn one_failed_check_costs_no_connection() {
    let (pool, faults) = serve(b"h2", 100).await;
    let _watch = open_watch(&pool).await;
    faults.until_checks(1).await;
    faults.flickers.store(true, Ordering::Relaxed);
    faults.until_checks(5).await;
    assert_eq!(open_watch(&pool).await.0, 0);
}

#[tokio::test]
async fn an_idle_connection_to_an_unready_server_is_left_before_it_is_needed() {
    let (pool, faults) = serve(b"h2", 100).await;
    drop(open_watch(&pool).await);
    faults.until_checks(1).await;
    faults.unready.store(1, Ordering::Relaxed);
    faults.until_checks(5).await;
    assert!(open_watch(&pool).await.0 > 0);
}

#[tokio::test]
async fn silent_servers_are_left_and_passed_over() {
    let (pool, faults) = serve(b"h2", 100).await;
    let (_, watch) = open_watch(&pool).await;
    faults.silent.send_replace(3);
    until_broken(watch).await;
    assert!(open_watch(&pool).await.0 >= 3);
}

#[tokio::test]
async fn the_preferred_server_is_used_only_while_it_works() {
    const USUAL: usize = 1000;
    let (usual, _) = start_server(b"h2", 100, USUAL).await;
    let (preferred, faults) = start_server(b"h2", 100, 0).await;
    // Its certificate is not for this name, but for that of the usual address.
    let address = format!("localhost:{}", preferred.cluster_url.port_u16().unwrap());
    let pool = || {
        let mut config = usual.clone();
        address.parse::<crate::PreferredServer>().unwrap().apply_to(&mut config);
        Pool::new(Connectors::new(&config).unwrap())
    };
    let first = pool();
    let (number, mut watch) = open_watch(&first).await;
    assert!(number < USUAL);
    // A cache that lags asks for another server, and later for another again.
    for is_usual in [true, false] {
        first.reconnect();
        until_broken(watch).await;
        let (number, next) = open_watch(&first).await;
        assert_eq!(number >= USUAL, is_usual);
        watch = next;
    }
    faults.unready.store(usize::MAX, Ordering::Relaxed);
    until_broken(watch).await;
    assert!(open_watch(&first).await.0 >= USUAL);

    faults.silent.send_replace(usize::MAX);
    assert!(open_watch(&pool()).await.0 >= USUAL);
}

#[tokio::test]
async fn a_reconnection_ends_the_watches() {
    let (pool, _) = serve(b"h2", 100).await;
    let (_, watch) = open_watch(&pool).await;
    pool.reconnect();
    until_broken(watch).await;
    assert!(open_watch(&pool).await.0 > 0);
}
