//! The sandbox's certificate authorities, keys and users.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose as Purpose, IsCa, KeyPair, KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::{Result, error::ActionContext};

pub(crate) const CA_CERT: &str = "ca.crt";
pub(crate) const CA_KEY: &str = "ca.key";
pub(crate) const SERVICE_ACCOUNT_KEY: &str = "sa.key";
pub(crate) const SERVING_CERT: &str = "apiserver.crt";
pub(crate) const SERVING_KEY: &str = "apiserver.key";
pub(crate) const FRONT_PROXY_USER: &str = "front-proxy-client";

/// Someone who can call the sandbox's API server.
#[derive(Debug, Clone)]
pub struct User {
    kubeconfig: PathBuf,
    config: kube::Config,
}

impl User {
    /// The path of a self-contained kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The same settings for the `kube` crate.
    pub fn config(&self) -> kube::Config {
        self.config.clone()
    }

    /// A new client, which lives on the current Tokio runtime.
    pub fn client(&self) -> Result<kube::Client> {
        kube::Client::try_from(self.config()).during("build a client")
    }

    /// The settings for another API server of the same sandbox.
    pub(crate) fn config_at(&self, server: SocketAddr) -> kube::Config {
        let mut config = self.config();
        config.cluster_url =
            format!("https://{server}").parse().expect("a socket address is a valid authority");
        config.default_retry = false;
        config
    }
}

type Authority = CertifiedIssuer<'static, KeyPair>;

pub(crate) struct Pki {
    dir: PathBuf,
    ca: Authority,
    users: AtomicU32,
}

impl Pki {
    /// Writes every key and certificate that the control plane needs into `dir`, under kubeadm's names.
    pub(crate) fn create(dir: &Path) -> Result<Self> {
        // For the sandbox's own clients.
        shoal_connection::provider();
        let (ca, proxy_ca) = (authority("shoal-sandbox-ca")?, authority("shoal-sandbox-front-proxy-ca")?);
        let mut serving = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        serving.distinguished_name = subject("kube-apiserver", None);
        let (serving_cert, serving_key) = issue(&ca, serving, Purpose::ServerAuth)?;
        let (proxy_cert, proxy_key) = issue(&proxy_ca, named(FRONT_PROXY_USER, None), Purpose::ClientAuth)?;
        let accounts = new_key()?;
        for (name, pem) in [
            (CA_CERT, ca.pem()),
            (CA_KEY, ca.key().serialize_pem()),
            (SERVING_CERT, serving_cert),
            (SERVING_KEY, serving_key),
            ("front-proxy-ca.crt", proxy_ca.pem()),
            ("front-proxy-client.crt", proxy_cert),
            ("front-proxy-client.key", proxy_key),
            (SERVICE_ACCOUNT_KEY, accounts.serialize_pem()),
            ("sa.pub", accounts.public_key_pem()),
        ] {
            write(&dir.join(name), &pem)?;
        }
        Ok(Self { dir: dir.to_owned(), ca, users: AtomicU32::new(0) })
    }

    pub(crate) fn user(&self, server: &http::Uri, name: &str, group: Option<&str>) -> Result<User> {
        let (cert, key) = issue(&self.ca, named(name, group), Purpose::ClientAuth)?;
        let (cert, key) = (STANDARD.encode(cert), STANDARD.encode(key));
        let file_stem: String =
            name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let kubeconfig =
            self.dir.join(format!("{file_stem}-{}.kubeconfig", self.users.fetch_add(1, Ordering::Relaxed)));
        let cluster = json!({
            "server": server.to_string().trim_end_matches('/'),
            "certificate-authority-data": STANDARD.encode(self.ca.pem()),
        });
        let user = json!({"client-certificate-data": cert, "client-key-data": key});
        write(&kubeconfig, &self::kubeconfig(cluster, user))?;

        // Built directly, since loading a kubeconfig would also take a proxy from the environment.
        let mut config = kube::Config::new(server.clone());
        config.root_cert = Some(vec![self.ca.der().to_vec()]);
        config.auth_info.client_certificate_data = Some(cert);
        config.auth_info.client_key_data = Some(key.into());
        Ok(User { kubeconfig, config })
    }
}

pub(crate) fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).during(format_args!("write {}", path.display()))
}

fn subject(name: &str, group: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    if let Some(group) = group {
        subject.push(DnType::OrganizationName, group);
    }
    subject.push(DnType::CommonName, name);
    subject
}

fn named(name: &str, group: Option<&str>) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = subject(name, group);
    params
}

/// Uses P-256, since the default curve makes each handshake and each token many times slower.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// A kubeconfig with one context.
pub(crate) fn kubeconfig(cluster: Value, user: Value) -> String {
    let document = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
    });
    format!("{document:#}\n")
}

fn authority(name: &str) -> Result<Authority> {
    let mut params = named(name, None);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(CertifiedIssuer::self_signed(params, new_key()?)?)
}

/// Returns the certificate and its new key, as PEM.
fn issue(ca: &Authority, mut params: CertificateParams, purpose: Purpose) -> Result<(String, String)> {
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![purpose];
    params.use_authority_key_identifier_extension = true;
    let key = new_key()?;
    Ok((params.signed_by(&key, ca)?.pem(), key.serialize_pem()))
}
