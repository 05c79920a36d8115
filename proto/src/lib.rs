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

mod json;
mod key;

/// The `shoal.v1` package. Its messages serialize to the JSON of the commands and the live page.
pub mod v1 {
    tonic::include_proto!("shoal.v1");
}

/// The encoded `FileDescriptorSet` of all the protos, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
