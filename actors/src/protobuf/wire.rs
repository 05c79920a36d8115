//! Splits a protobuf message into its fields.

use std::borrow::Cow;

use super::Error;

/// A field's value as it is encoded.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Varint(u64),
    /// A string, bytes or a message. A number of fixed width comes as its bytes too, as no schema has one.
    Bytes(&'a [u8]),
}

impl<'a> Value<'a> {
    pub fn is_empty(self) -> bool {
        matches!(self, Self::Varint(0) | Self::Bytes([]))
    }

    pub fn int(self) -> Result<i64, Error> {
        match self {
            Self::Varint(number) => Ok(number.cast_signed()),
            Self::Bytes(_) => Err(Error),
        }
    }

    pub fn bytes(self) -> Result<&'a [u8], Error> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Varint(_) => Err(Error),
        }
    }
}

/// The fields of a message that are yet to be read.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The next field's number and value. Nothing follows an error.
    pub fn next(&mut self) -> Result<Option<(u32, Value<'a>)>, Error> {
        if self.0.is_empty() {
            return Ok(None);
        }
        self.field().map(Some).inspect_err(|_| self.0 = &[])
    }

    /// Steps over the fields with this number that come next.
    pub fn skip_all(&mut self, number: u32) -> Result<(), Error> {
        let mut ahead = *self;
        while ahead.next()?.is_some_and(|(next, _)| next == number) {
            *self = ahead;
        }
        Ok(())
    }

    /// The values of the fields 1 and 2, which are all that a time, a quantity or a map's entry has.
    pub fn pair(mut self) -> Result<[Option<Value<'a>>; 2], Error> {
        let mut pair = [None; 2];
        while let Some((number, value)) = self.next()? {
            if let 1 | 2 = number {
                pair[number as usize - 1] = Some(value);
            }
        }
        Ok(pair)
    }

    fn field(&mut self) -> Result<(u32, Value<'a>), Error> {
        let tag = self.varint()?;
        let number = u32::try_from(tag >> 3).map_err(|_| Error)?;
        let length = match tag & 7 {
            0 => return Ok((number, Value::Varint(self.varint()?))),
            1 => 8,
            2 => usize::try_from(self.varint()?).map_err(|_| Error)?,
            5 => 4,
            _ => return Err(Error),
        };
        Ok((number, Value::Bytes(self.0.split_off(..length).ok_or(Error)?)))
    }

    fn varint(&mut self) -> Result<u64, Error> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = *self.0.split_off_first().ok_or(Error)?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Error)
    }
}

/// A protobuf client can store any bytes in a string. JSON has those that are not UTF-8 replaced too.
pub(super) fn text(value: Option<Value<'_>>) -> Result<Cow<'_, str>, Error> {
    let bytes = value.map_or(Ok(&[][..]), Value::bytes)?;
    // The strict check is several times faster.
    Ok(str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed))
}

/// The content of each string or message with this number.
pub(crate) fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8], Error>> {
    let mut fields = Fields(message);
    std::iter::from_fn(move || fields.next().transpose()).filter_map(move |field| match field {
        Ok((found, value)) => (found == number).then(|| value.bytes()),
        Err(error) => Some(Err(error)),
    })
}

/// A key and its value.
type MapEntry<'a> = (Cow<'a, str>, Cow<'a, str>);

/// The entries of a map of strings whose key is `wanted`. The other values are not looked at.
pub(crate) fn map_entries<'a>(
    message: &'a [u8],
    number: u32,
    wanted: impl Fn(&str) -> bool,
) -> Result<Vec<MapEntry<'a>>, Error> {
    let mut entries = Vec::new();
    for entry in repeated(message, number) {
        let [key, value] = Fields(entry?).pair()?;
        let key = text(key)?;
        if wanted(&key) {
            entries.push((key, text(value)?));
        }
    }
    Ok(entries)
}
