//! Reads Kubernetes' protobuf into any type that can read the same object's JSON.
//!
//! A [`Schema`] gives the JSON name and the type of each field that matters. The decoder shows those fields to serde
//! as the JSON would, and steps over all others without looking into them. So one view serves both encodings.

mod de;
#[cfg(test)]
mod tests;
mod wire;

use serde::Deserialize;

pub(crate) use self::wire::{map_entries, repeated};

/// The fields of a message that are read: each one's number, name in JSON, and type.
pub type Schema = &'static [(u32, &'static str, Type)];

/// The type of a field.
///
/// Protobuf has every plain field of a Go struct, where JSON leaves out those that are empty. So an empty string, a
/// zero or `false` counts as absent, unless the type is [`Type::Optional`].
#[derive(Clone, Copy, Debug)]
pub enum Type {
    /// Text.
    String,
    /// Bytes, which JSON has in base64.
    Bytes,
    /// An integer of 32 or 64 bits.
    Int,
    /// A boolean.
    Bool,
    /// A `Time` or a `MicroTime`.
    Time,
    /// A `Quantity`.
    Quantity,
    /// An `IntOrString`.
    IntOrString,
    /// A nested message.
    Message(Schema),
    /// A nested message whose fields JSON has in the outer one. It has no such message itself.
    Inline(Schema),
    /// A value that JSON has even when it is empty: a pointer in Go, or a field without `omitempty`.
    Optional(&'static Type),
    /// A repeated field.
    List(&'static Type),
    /// A map with string keys.
    Map(&'static Type),
}

/// The bytes are not a message of the schema, or do not fit the type. It says no more, as they may hold a secret.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("unexpected protobuf")]
pub struct Error;

impl serde::de::Error for Error {
    fn custom<T>(_: T) -> Self {
        Self
    }
}

/// Decodes one message.
pub fn decode<'a, T: Deserialize<'a>>(schema: Schema, message: &'a [u8]) -> Result<T, Error> {
    T::deserialize(de::Value { ty: Type::Message(schema), wire: wire::Value::Bytes(message) })
}

/// The message in a response or in a watch event, which comes wrapped in a `runtime.Unknown`. `None` if `body` is not
/// protobuf.
pub fn unwrap(body: &[u8]) -> Option<Result<&[u8], Error>> {
    body.strip_prefix(b"k8s\0").map(|unknown| field(unknown, 2))
}

/// The content of a string or message field; empty if it is absent.
pub(crate) fn field(message: &[u8], number: u32) -> Result<&[u8], Error> {
    repeated(message, number).next().unwrap_or(Ok(&[]))
}
