//! Replaces a kubeconfig's file references and exec plugin with the credentials that they give.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use kube::client::{ClientBuilder, ConfigExt};

use crate::connector::Connectors;
use crate::source::KubeconfigOrigin;
use crate::{Error, plugin};

/// A configuration from which a client is made at once, with no file read and no program run.
pub(crate) struct ResolvedConfig {
    pub config: kube::Config,
    pub connectors: Connectors,
    /// When 80% of the credentials' lifetime has passed, if their expiry is known.
    pub renew_at: Option<Instant>,
}

impl ResolvedConfig {
    pub fn new(mut config: kube::Config) -> Result<Self, Error> {
        let user = &mut config.auth_info;
        if let Some(file) = user.token_file.take() {
            match read("token", &file) {
                Ok(token) => user.token = Some(String::from_utf8_lossy(&token).trim().into()),
                Err(_) if user.token.is_some() => {}
                Err(error) => return Err(error),
            }
        }
        if let (Some(file), None) = (user.client_certificate.take(), &user.client_certificate_data) {
            user.client_certificate_data = Some(STANDARD.encode(read("client certificate", &file)?));
        }
        if let (Some(file), None) = (user.client_key.take(), &user.client_key_data) {
            user.client_key_data = Some(STANDARD.encode(read("client key", &file)?).into());
        }
        let mut renew_at = None;
        // As in kubectl, credentials in the kubeconfig take precedence over a plugin.
        let has_own =
            user.token.is_some() || user.client_certificate_data.is_some() || user.password.is_some();
        if let Some(exec) = user.exec.take().filter(|_| !has_own) {
            let issued = plugin::run(&exec)?;
            user.token = issued.token.map(Into::into);
            user.client_certificate_data = issued.client_certificate_data.map(|it| STANDARD.encode(it));
            user.client_key_data = issued.client_key_data.map(|it| STANDARD.encode(it).into());
            renew_at = issued.expiration_timestamp.and_then(|expiry| {
                let life =
                    Duration::try_from(expiry.duration_since(jiff::Timestamp::now())).unwrap_or_default();
                Instant::now().checked_add(life.mul_f64(0.8))
            });
        }
        // What would keep a client from being made is reported now, and not with the first request.
        config.auth_layer()?;
        config.extra_headers_layer()?;
        let connectors = Connectors::new(&config)?;
        if config.proxy_url.is_some() {
            ClientBuilder::try_from(config.clone())?;
        }
        Ok(Self { connectors, config, renew_at })
    }

    /// Whether both have the same credentials and CA.
    pub fn equals(&self, other: &kube::Config) -> bool {
        let user = |config: &kube::Config| serde_json::to_value(&config.auth_info).ok();
        self.config.root_cert == other.root_cert && user(&self.config) == user(other)
    }
}

fn read(what: &'static str, file: &str) -> Result<Vec<u8>, Error> {
    let failed = |cause: String| Error::File { what, file: file.into(), cause };
    let content = std::fs::read(file).map_err(|cause| failed(cause.to_string()))?;
    if content.trim_ascii().is_empty() { Err(failed("it is empty".into())) } else { Ok(content) }
}

/// The files whose change may change the credentials.
pub(crate) fn files(config: &kube::Config) -> Vec<PathBuf> {
    let user = &config.auth_info;
    let named = [&user.token_file, &user.client_certificate, &user.client_key];
    let origin = KubeconfigOrigin::of(config)
        .into_iter()
        .flat_map(|it| it.source.files.into_iter().chain(it.authority));
    named.into_iter().flatten().map(PathBuf::from).chain(origin).collect()
}
