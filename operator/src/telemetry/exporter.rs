//! The OTLP exporter, and its connection to a collector.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::runtime::Runtime;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
use tracing::{info, warn};

use super::traces::variable;

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Grpc,
    Http,
}

/// Sends batches from the batch processor's thread, on a runtime that nothing else uses.
#[derive(Debug)]
pub struct OtlpExporter {
    exporter: opentelemetry_otlp::SpanExporter,
    runtime: Runtime,
    failing: AtomicBool,
}

fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// The PEM files that the variables name. The exporter reads the other variables itself.
struct CollectorTls {
    roots: Option<Vec<u8>>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl CollectorTls {
    fn from_env() -> Result<Self> {
        let read = |name: &str| {
            let error = |file: &str| format!("cannot read {file:?}, which OTEL_EXPORTER_OTLP_{name} names");
            setting(name).map(|file| std::fs::read(&file).with_context(|| error(&file))).transpose()
        };
        let identity = match (read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together"),
        };
        Ok(Self { roots: read("CERTIFICATE")?, identity })
    }

    fn for_grpc(self) -> ClientTlsConfig {
        let config = match self.roots {
            Some(roots) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(roots)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        self.identity
            .into_iter()
            .fold(config, |config, (chain, key)| config.identity(Identity::from_pem(chain, key)))
    }

    fn for_http(self) -> Result<rustls::ClientConfig> {
        let certificates = |pem| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(match &self.roots {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let config = rustls::ClientConfig::builder_with_provider(shoal_connection::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let Some((chain, key)) = &self.identity else { return Ok(config.with_no_client_auth()) };
        // The parser's own message may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok().context("the client key is not PEM")?;
        Ok(config.with_client_auth_cert(certificates(chain)?, key)?)
    }
}

impl OtlpExporter {
    pub fn new(protocol: Protocol) -> Result<Self> {
        // A runtime cannot be dropped inside another, as it would be on an error here.
        let build = std::thread::spawn(move || Self::build(protocol));
        let built = build.join().map_err(|_| anyhow!("the exporter panicked"))?;
        built.context("cannot export traces as the OTEL_EXPORTER_OTLP_* variables say")
    }

    fn build(protocol: Protocol) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (entered, tls) = (runtime.enter(), CollectorTls::from_env()?);
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let exporter = match protocol {
            // Without a scheme the exporter chooses TLS, unless a variable says `insecure`.
            Protocol::Grpc if setting("ENDPOINT").is_none_or(|it| it.starts_with("http://")) => {
                builder.with_tonic().build()?
            }
            Protocol::Grpc => builder.with_tonic().with_tls_config(tls.for_grpc()).build()?,
            Protocol::Http => {
                let millis = setting("TIMEOUT").map_or(Ok(10_000), |text| text.parse());
                let timeout =
                    Duration::from_millis(millis.context("the timeout is not a number of milliseconds")?);
                let connector = HttpsConnectorBuilder::new().with_tls_config(tls.for_http()?);
                let client =
                    HyperClient::new(connector.https_or_http().enable_http1().build(), timeout, None);
                builder.with_http().with_http_client(client).build()?
            }
        };
        drop(entered);
        Ok(Self { exporter, runtime, failing: AtomicBool::new(false) })
    }
}

impl SpanExporter for OtlpExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.exporter.export(batch));
        match (self.failing.swap(result.is_err(), Ordering::Relaxed), &result) {
            (false, Err(error)) => warn!(%error, "cannot export traces; dropping them until it works"),
            (true, Ok(())) => info!("the collector takes traces again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
