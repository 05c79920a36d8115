//! The gRPC services of shoal.

/// The `shoal.v1` package.
pub mod v1 {
    tonic::include_proto!("shoal.v1");
}
