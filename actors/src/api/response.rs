//! Takes lists and watch streams apart, in JSON or in protobuf. The objects in them are decoded elsewhere.

use kube::core::Status;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::object::decode::{DecodeError, Encoded};
use crate::protobuf::Type::{List, Message, String as Text};
use crate::protobuf::{self, Schema};

const LIST_META: Schema = &[(2, "resourceVersion", Text), (3, "continue", Text)];
const CAUSE: Schema = &[(1, "reason", Text), (2, "message", Text), (3, "field", Text)];
const DETAILS: Schema = &[(1, "name", Text), (4, "causes", List(&Message(CAUSE)))];
const STATUS: Schema = &[(3, "message", Text), (4, "reason", Text), (5, "details", Message(DETAILS))];

/// The most bytes of one watch event in protobuf. etcd's own limit is far lower.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// One page of a list.
pub(crate) struct ListPage<'a> {
    pub metadata: ListMeta,
    pub items: Vec<Encoded<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ListMeta {
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next: String,
}

impl<'a> ListPage<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, DecodeError> {
        #[derive(Deserialize)]
        struct Json<'a> {
            metadata: ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        match Encoded::of(body)? {
            Encoded::Json(json) => {
                let Json { metadata, items } = serde_json::from_str(json)?;
                let items = items.into_iter().flatten().map(|item| Encoded::Json(item.get())).collect();
                Ok(Self { metadata, items })
            }
            Encoded::Protobuf(list) => {
                // A body that was cut short must not pass for an empty list.
                let metadata = protobuf::repeated(list, 1).next().ok_or(protobuf::Error)??;
                let items = protobuf::repeated(list, 2).map(|item| item.map(Encoded::Protobuf));
                Ok(Self {
                    metadata: protobuf::decode(LIST_META, metadata)?,
                    items: items.collect::<Result<_, _>>()?,
                })
            }
        }
    }
}

/// What the API server says of a failure; empty if the body is something else.
pub(crate) fn status(body: Encoded<'_>) -> Status {
    match body {
        Encoded::Json(json) => serde_json::from_str(json).unwrap_or_default(),
        Encoded::Protobuf(message) => protobuf::decode(STATUS, message).unwrap_or_default(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum WatchEventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

#[derive(Deserialize)]
struct WatchEvent<O> {
    #[serde(rename = "type")]
    event_type: WatchEventType,
    object: O,
}

/// How the events of a watch are told apart.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Framing {
    /// Each is a line of JSON.
    Lines,
    /// Each is a protobuf message after its length, in four bytes.
    LengthPrefixed,
}

/// The bytes of a watch that have come, and are not yet applied.
pub(crate) struct EventBuffer {
    framing: Framing,
    bytes: Vec<u8>,
    /// How much of `bytes` is whole events.
    complete: usize,
}

impl EventBuffer {
    pub fn new(framing: Framing) -> Self {
        Self { framing, bytes: Vec::new(), complete: 0 }
    }

    /// How many bytes of whole events it holds.
    pub fn complete(&self) -> usize {
        self.complete
    }

    pub fn push(&mut self, data: &[u8]) -> Result<(), DecodeError> {
        let before = self.bytes.len();
        self.bytes.extend_from_slice(data);
        match self.framing {
            Framing::Lines => {
                self.complete = memchr::memrchr(b'\n', data).map_or(self.complete, |at| before + at + 1)
            }
            Framing::LengthPrefixed => {
                while let Some((_, rest)) = split_frame(&self.bytes[self.complete..])? {
                    self.complete = self.bytes.len() - rest.len();
                }
            }
        }
        Ok(())
    }

    /// Shows each whole event to `handle`, and forgets them.
    pub fn drain<E: From<DecodeError>>(
        &mut self,
        mut handle: impl FnMut(WatchEventType, Encoded<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut events = &self.bytes[..self.complete];
        match self.framing {
            Framing::Lines => {
                for line in
                    str::from_utf8(events).map_err(DecodeError::from)?.lines().filter(|it| !it.is_empty())
                {
                    let (event_type, object) = parse_line(line)?;
                    handle(event_type, Encoded::Json(object))?;
                }
            }
            Framing::LengthPrefixed => {
                while let Some((frame, rest)) = split_frame(events)? {
                    let (event_type, object) = parse_frame(frame)?;
                    handle(event_type, object)?;
                    events = rest;
                }
            }
        }
        self.bytes.drain(..std::mem::take(&mut self.complete));
        // Most resources are quiet again after a burst, and there may be hundreds of them.
        self.bytes.shrink_to(16 << 10);
        Ok(())
    }
}

/// A message, and the bytes after it.
type Split<'a> = (&'a [u8], &'a [u8]);

/// `None` until the whole message has come.
fn split_frame(bytes: &[u8]) -> Result<Option<Split<'_>>, DecodeError> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    match u32::from_be_bytes(*length) as usize {
        length @ ..=MAX_FRAME_BYTES => Ok(rest.split_at_checked(length)),
        _ => Err(protobuf::Error.into()),
    }
}

fn parse_line(line: &str) -> Result<(WatchEventType, &str), DecodeError> {
    // This is how the API server spells nearly every event. Parsing it would take a second pass over the object.
    let common = [
        (r#"{"type":"MODIFIED","object":"#, WatchEventType::Modified),
        (r#"{"type":"ADDED","object":"#, WatchEventType::Added),
    ];
    let found = common.iter().find_map(|(head, it)| Some((*it, line.strip_prefix(head)?.strip_suffix('}')?)));
    if let Some(event) = found {
        return Ok(event);
    }
    let event: WatchEvent<&RawValue> = serde_json::from_str(line)?;
    Ok((event.event_type, event.object.get()))
}

fn parse_frame(frame: &[u8]) -> Result<(WatchEventType, Encoded<'_>), DecodeError> {
    let event: WatchEvent<Option<()>> = protobuf::decode(&[(1, "type", Text)], frame)?;
    let raw_extension = protobuf::field(frame, 2)?;
    Ok((event.event_type, Encoded::of(protobuf::field(raw_extension, 1)?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_found_wherever_the_stream_is_cut() {
        let json = br#"{"type":"ADDED","object":{"metadata":{"resourceVersion":"7"}}}
"#;
        let protobuf = b"\0\0\0\x16\x0a\x05ADDED\x12\x0d\x0a\x0bk8s\0\x12\x05\x0a\x03\x32\x017";
        for (framing, event) in [(Framing::Lines, &json[..]), (Framing::LengthPrefixed, protobuf)] {
            let stream = event.repeat(3);
            for size in 1..=stream.len() {
                let (mut buffer, mut seen) = (EventBuffer::new(framing), Vec::new());
                for chunk in stream.chunks(size) {
                    buffer.push(chunk).unwrap();
                    let note = |event_type, object: Encoded<'_>| {
                        object.resource_version().map(|version| seen.push((event_type, version)))
                    };
                    buffer.drain(note).unwrap();
                }
                assert_eq!(seen, vec![(WatchEventType::Added, "7".to_owned()); 3], "{framing:?} {size}");
            }
        }
    }

    #[test]
    fn an_absurd_length_is_refused_before_its_bytes_come() {
        assert!(EventBuffer::new(Framing::LengthPrefixed).push(b"{\"ty").is_err());
    }

    #[test]
    fn a_list_that_was_cut_short_is_not_an_empty_one() {
        let list = b"k8s\0\x12\x09\x0a\x03\x12\x017\x12\x02\x0a\x00";
        assert_eq!(ListPage::parse(list).unwrap().items.len(), 1);
        (0..list.len()).for_each(|length| assert!(ListPage::parse(&list[..length]).is_err(), "{length}"));
    }
}
