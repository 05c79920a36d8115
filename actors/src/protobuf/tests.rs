//! Messages built by hand. The controllers' tests compare both decoders on what a real API server sends.

use serde_json::{Value, json};

use super::Type::*;
use super::*;

const INNER: Schema = &[(1, "text", String)];
const ALL: Schema = &[
    (1, "text", String),
    (2, "kept", Optional(&Int)),
    (3, "number", Int),
    (4, "inner", Message(INNER)),
    (5, "", Inline(&[(1, "flag", Bool)])),
    (6, "list", List(&String)),
    (7, "map", Map(&Bytes)),
    (8, "time", Time),
    (9, "amount", Quantity),
    (10, "port", IntOrString),
];

#[test]
fn fields_appear_as_in_json() {
    let cases: [(&[u8], Value); _] = [
        (b"", json!({})),
        (b"\x0a\x02hi", json!({"text": "hi"})),
        (b"\x0a\x02h\xff", json!({"text": "h\u{fffd}"})),
        (b"\x0a\x00\x10\x00\x18\x00\x42\x00", json!({"kept": 0})),
        (b"\x18\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", json!({"number": -1})),
        (b"\x22\x00", json!({"inner": {}})),
        (b"\x2a\x02\x08\x01\x18\x07", json!({"flag": true, "number": 7})),
        (b"\x32\x01a\x32\x00\x18\x07", json!({"list": ["a", ""], "number": 7})),
        (b"\x3a\x06\x0a\x01k\x12\x01v\x3a\x03\x0a\x01l", json!({"map": {"k": "dg==", "l": ""}})),
        (b"\x42\x04\x08\x3c\x10\x00", json!({"time": "1970-01-01T00:01:00Z"})),
        (b"\x4a\x04\x0a\x021m", json!({"amount": "1m"})),
        (b"\x52\x06\x08\x00\x10\x50\x1a\x00", json!({"port": 80})),
        (b"\x52\x07\x08\x01\x10\x00\x1a\x01p", json!({"port": "p"})),
        // A newer server's fields, of each wire type.
        (b"\x78\x01\x7a\x01\xff\x7d1234\x7912345678\x18\x07", json!({"number": 7})),
    ];
    for (message, expected) in cases {
        assert_eq!(decode(ALL, message), Ok(expected), "{message:?}");
    }
}

#[test]
fn damaged_messages_are_refused() {
    let cases: [(&str, &[u8]); _] = [
        ("a length beyond the end", b"\x0a\x05hi"),
        ("a huge length", b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"),
        ("a number without an end", b"\x18\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"),
        ("a group", b"\x0b"),
        ("a number for text", b"\x08\x01"),
        ("text for a number", b"\x1a\x01a"),
        ("a time beyond any calendar", b"\x42\x0a\x08\xff\xff\xff\xff\xff\xff\xff\xff\x7f"),
    ];
    for (fault, message) in cases {
        assert_eq!(decode::<Value>(ALL, message), Err(Error), "{fault}");
    }
}
