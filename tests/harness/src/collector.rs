//! An OTLP receiver on loopback, for both protocols.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use http::StatusCode;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// A way to send spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Otlp {
    /// `grpc`
    Grpc,
    /// `http/protobuf`
    Http,
}

/// Keeps every span that it is sent, until it is dropped.
pub struct Collector {
    address: SocketAddr,
    store: SpanStore,
    server: JoinHandle<std::io::Result<()>>,
}

#[derive(Clone, Default)]
struct SpanStore(Arc<Mutex<Vec<(Otlp, Span)>>>);

impl SpanStore {
    fn add(&self, protocol: Otlp, export: ExportTraceServiceRequest) {
        let spans = export.resource_spans.into_iter().flat_map(|it| it.scope_spans).flat_map(|it| it.spans);
        self.0.lock().extend(spans.map(|span| (protocol, span)));
    }
}

#[tonic::async_trait]
impl TraceService for SpanStore {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        self.add(Otlp::Grpc, request.into_inner());
        Ok(tonic::Response::new(Default::default()))
    }
}

impl Collector {
    /// Listens on a free port.
    pub async fn start() -> Result<Self> {
        let (listener, store) = (TcpListener::bind("127.0.0.1:0").await?, SpanStore::default());
        let post = async |State(store): State<SpanStore>, body: Bytes| {
            let export = ExportTraceServiceRequest::decode(body).map_err(|_| StatusCode::BAD_REQUEST);
            export.map(|export| store.add(Otlp::Http, export))
        };
        let http = axum::Router::new().route("/v1/traces", axum::routing::post(post));
        let routes = tonic::service::Routes::new(TraceServiceServer::new(store.clone()))
            .into_axum_router()
            .merge(http.layer(DefaultBodyLimit::disable()).with_state(store.clone()));
        let address = listener.local_addr()?;
        Ok(Self { address, store, server: tokio::spawn(axum::serve(listener, routes).into_future()) })
    }

    /// The variables that make a replica send its spans here.
    pub fn variables(&self, protocol: Otlp) -> [(&'static str, String); 2] {
        let protocol = if protocol == Otlp::Grpc { "grpc" } else { "http/protobuf" };
        [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", self.address)),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol.into()),
        ]
    }

    /// The spans so far, each with the protocol that brought it.
    pub fn spans(&self) -> Vec<(Otlp, Span)> {
        self.store.0.lock().clone()
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.server.abort();
    }
}
