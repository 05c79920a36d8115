//! The ways into the decoders, for a fuzzer and for the test that compares them.

use crate::api::response::{EventBuffer, Framing, ListPage, status};
use crate::object::decode::{DecodeError, Encoded};
use crate::object::{Kind, Object, Terms};

/// Decodes an object from the body of a response, in JSON or in protobuf.
pub fn decode<K: Kind>(body: &[u8]) -> Option<Object<K>> {
    Encoded::of(body).ok()?.object(&K::resource()).ok()
}

/// Reads `body` as an object, as a list and as a watch, and indexes each object that it finds.
pub fn read_every_way<K: Kind>(body: &[u8]) {
    let resource = K::resource();
    let read = |encoded: Encoded<'_>| {
        let _ = (encoded.resource_version(), encoded.meta(&resource), status(encoded));
        let _ = encoded.object::<K>(&resource).map(|object| Terms::of(&object));
    };
    let _ = Encoded::of(body).map(read);
    let _ = ListPage::parse(body).map(|page| page.items.into_iter().for_each(read));
    for framing in [Framing::Lines, Framing::LengthPrefixed] {
        let mut buffer = EventBuffer::new(framing);
        let _ = buffer.push(body).and_then(|()| {
            buffer.drain(|_, object| {
                read(object);
                Ok::<_, DecodeError>(())
            })
        });
    }
}
