//! The gRPC services of shoal.
//!
//! ```
//! use prost::Message;
//! use shoal_proto::v1::NudgeRequest;
//!
//! let bytes = NudgeRequest { revision: 7 }.encode_to_vec();
//! assert_eq!(NudgeRequest::decode(&*bytes)?.revision, 7);
//! # Ok::<(), prost::DecodeError>(())
//! ```

/// The `shoal.v1` package.
pub mod v1 {
    tonic::include_proto!("shoal.v1");
}
