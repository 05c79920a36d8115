//! The CA bundle that pods are given.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// The text of `--root-ca-file`, which is published as it is.
pub fn read(file: &Path) -> Result<String> {
    let checked = std::fs::read_to_string(file).map_err(Into::into).and_then(check);
    checked.map_err(|cause| {
        anyhow::anyhow!("cannot use --root-ca-file {file:?}: {cause}; pass a PEM file of CA certificates")
    })
}

fn check(text: String) -> Result<String> {
    ensure!(!text.contains("PRIVATE KEY-----"), "it holds a private key, which every pod would get");
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
        // The parser's own message may quote the file.
        certificate.ok().and_then(|it| roots.add(it).ok()).context("a certificate in it is malformed")?;
    }
    ensure!(!roots.is_empty(), "it holds no certificate");
    Ok(text)
}

/// The certificates that the kubeconfig trusts, as PEM.
pub fn of_kubeconfig(kube: &kube::Config) -> Option<String> {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let encode = |der: &Vec<u8>| pem::encode_config(&Pem::new("CERTIFICATE", der.as_slice()), config);
    let text: String = kube.root_cert.iter().flatten().map(encode).collect();
    Some(text).filter(|text| !text.is_empty())
}
