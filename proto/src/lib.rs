//! The gRPC services of shoal.
