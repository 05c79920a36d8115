//! The serde deserializer. It descends only where the schema does, so no input can make it nest deeply.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeSeed, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::wire::{self, Fields, text};
use super::{Error, Schema, Type};

/// One value. That of a list or a map is the run of fields that holds its items.
pub(super) struct Value<'a> {
    pub ty: Type,
    pub wire: wire::Value<'a>,
}

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let fields = || self.wire.bytes().map(Fields);
        match self.ty {
            Type::String => visit_text(text(Some(self.wire))?, visitor),
            Type::Bytes => visitor.visit_string(BASE64_STANDARD.encode(self.wire.bytes()?)),
            Type::Int => visitor.visit_i64(self.wire.int()?),
            Type::Bool => visitor.visit_bool(self.wire.int()? != 0),
            Type::Time => visitor.visit_str(&time(fields()?)?.to_string()),
            Type::Quantity => visit_text(text(fields()?.pair()?[0])?, visitor),
            Type::IntOrString => match fields()?.pair()?.map(int) {
                [Ok(0), number] => visitor.visit_i64(number?),
                _ => visit_text(text(Some(wire::Value::Bytes(super::field(fields()?.0, 3)?)))?, visitor),
            },
            Type::Message(schema) | Type::Inline(schema) => {
                visitor.visit_map(Message { fields: fields()?, schema, outer: None, value: None })
            }
            Type::Optional(&ty) => Self { ty, ..self }.deserialize_any(visitor),
            Type::List(&ty) => visitor.visit_seq(Items { fields: fields()?, ty, value: None }),
            Type::Map(&ty) => visitor.visit_map(Items { fields: fields()?, ty, value: None }),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_enum(text(Some(self.wire))?.into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map struct identifier
    }
}

fn visit_text<'de, V: Visitor<'de>>(text: Cow<'de, str>, visitor: V) -> Result<V::Value, Error> {
    match text {
        Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
        Cow::Owned(text) => visitor.visit_string(text),
    }
}

fn int(value: Option<wire::Value<'_>>) -> Result<i64, Error> {
    value.map_or(Ok(0), wire::Value::int)
}

fn time(fields: Fields<'_>) -> Result<Timestamp, Error> {
    let [seconds, nanos] = fields.pair()?.map(int);
    Timestamp::new(seconds?, nanos?.try_into().map_err(|_| Error)?).map_err(|_| Error)
}

/// The fields of a message that its schema names.
struct Message<'a> {
    fields: Fields<'a>,
    schema: Schema,
    /// Where to go on after an inline message.
    outer: Option<(Fields<'a>, Schema)>,
    /// The value of the key that was given last.
    value: Option<Value<'a>>,
}

impl<'a> Message<'a> {
    /// Finds the next field that JSON would have, and returns its name.
    fn advance(&mut self) -> Result<Option<&'static str>, Error> {
        loop {
            let start = self.fields.0;
            let Some((number, mut wire)) = self.fields.next()? else {
                let Some(outer) = self.outer.take() else { return Ok(None) };
                (self.fields, self.schema) = outer;
                continue;
            };
            let Some(&(_, name, ty)) = self.schema.iter().find(|field| field.0 == number) else { continue };
            match ty {
                Type::Inline(schema) => {
                    self.outer = Some((self.fields, self.schema));
                    (self.fields, self.schema) = (Fields(wire.bytes()?), schema);
                    continue;
                }
                // The API server writes the items one after the other.
                Type::List(_) | Type::Map(_) => {
                    self.fields.skip_all(number)?;
                    wire = wire::Value::Bytes(&start[..start.len() - self.fields.0.len()]);
                }
                Type::Message(_) | Type::Optional(_) => {}
                _ if wire.is_empty() => continue,
                _ => {}
            }
            self.value = Some(Value { ty, wire });
            return Ok(Some(name));
        }
    }
}

impl<'de> MapAccess<'de> for Message<'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.advance()?.map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.value.take().ok_or(Error)?)
    }
}

/// The items of a list, or the entries of a map.
struct Items<'a> {
    fields: Fields<'a>,
    ty: Type,
    /// The value of the key that was given last.
    value: Option<wire::Value<'a>>,
}

impl<'de> SeqAccess<'de> for Items<'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.fields.next()?.map(|(_, wire)| seed.deserialize(Value { ty: self.ty, wire })).transpose()
    }
}

impl<'de> MapAccess<'de> for Items<'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((_, entry)) = self.fields.next()? else { return Ok(None) };
        let key;
        [key, self.value] = Fields(entry.bytes()?).pair()?;
        seed.deserialize(Value { ty: Type::String, wire: key.unwrap_or(wire::Value::Bytes(&[])) }).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(Value { ty: self.ty, wire: self.value.take().unwrap_or(wire::Value::Bytes(&[])) })
    }
}
