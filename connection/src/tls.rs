//! What all of shoal's TLS has in common.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, kx_group};

/// The process's crypto provider. Unless the program has chosen its own, this installs shoal's.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "it is the provider that the Kubernetes client is built with")]
    let mut provider = ring::default_provider();
    // The provider's default first choice, P-384, makes a handshake many times slower for both ends.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    match provider.clone().install_default() {
        Ok(()) => provider.into(),
        Err(_) => CryptoProvider::get_default().cloned().unwrap_or_else(|| provider.into()),
    }
}

/// The methods that both of rustls's verifier traits have, for a type with a field `algorithms`.
#[macro_export]
macro_rules! verify_signatures {
    () => {
        $crate::verify_signatures!(verify_tls12_signature);
        $crate::verify_signatures!(verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
    ($method:ident) => {
        fn $method(
            &self,
            message: &[u8],
            certificate: &rustls::pki_types::CertificateDer<'_>,
            signature: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            rustls::crypto::$method(message, certificate, signature, &self.algorithms)
        }
    };
}
