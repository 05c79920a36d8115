//! The types of CEL values, as far as shoal tells them apart.

use std::fmt;

use super::schema::Fields;

/// What is nested deeper than this is dynamic. Map keys never nest, so this also bounds a type's size.
pub const MAX_DEPTH: usize = 12;

#[derive(Clone, PartialEq)]
pub enum Type<'a> {
    /// Anything, or a type that shoal does not know.
    Dyn,
    /// The element type of an empty list or map literal, which unifies with any type.
    Unset,
    Null,
    Bool,
    Int,
    Uint,
    Double,
    String,
    Bytes,
    Duration,
    Timestamp,
    List(Box<Self>),
    Map(Box<Self>, Box<Self>),
    Optional(Box<Self>),
    Object(Fields<'a>),
}

impl Type<'_> {
    pub fn list(element: Self) -> Self {
        Self::List(element.boxed())
    }

    pub fn map(key: Self, value: Self) -> Self {
        Self::Map(Box::new(if key.depth() > 0 { Self::Dyn } else { key }), value.boxed())
    }

    pub fn optional(value: Self) -> Self {
        Self::Optional(value.boxed())
    }

    fn boxed(self) -> Box<Self> {
        Box::new(if self.depth() < MAX_DEPTH { self } else { Self::Dyn })
    }

    fn depth(&self) -> usize {
        match self {
            Self::List(inner) | Self::Map(_, inner) | Self::Optional(inner) => 1 + inner.depth(),
            _ => 0,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self, Self::Dyn | Self::Unset)
    }

    /// The type that holds values of both; `None` if they are sure not to mix.
    pub fn join(&self, other: &Self) -> Option<Self> {
        use Type::*;
        Some(match (self, other) {
            (Unset, it) | (it, Unset) => it.clone(),
            (Dyn, _) | (_, Dyn) => Dyn,
            (List(a), List(b)) => Self::list(a.join(b)?),
            (Optional(a), Optional(b)) => Self::optional(a.join(b)?),
            (Map(a, x), Map(b, y)) => Self::map(a.join(b)?, x.join(y)?),
            _ if self == other => self.clone(),
            (Object(_), Object(_)) => Dyn,
            (Null, it) | (it, Null) if matches!(it, Object(_) | Optional(_) | Duration | Timestamp) => Dyn,
            _ => return None,
        })
    }

    /// The type that a policy's variable has where it is used. Kubernetes keeps only primitives, lists and maps.
    pub fn as_variable(&self) -> Self {
        match self {
            Self::List(element) => Self::list(element.as_variable()),
            Self::Map(key, value) => Self::map(key.as_variable(), value.as_variable()),
            Self::Object(_) | Self::Optional(_) | Self::Unset | Self::Null => Self::Dyn,
            plain => plain.clone(),
        }
    }
}

impl fmt::Display for Type<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::List(element) => return write!(f, "list({element})"),
            Self::Map(key, value) => return write!(f, "map({key}, {value})"),
            Self::Optional(value) => return write!(f, "optional_type({value})"),
            Self::Dyn | Self::Unset => "dyn",
            Self::Null => "null",
            Self::Bool => "bool",
            Self::Int => "int",
            Self::Uint => "uint",
            Self::Double => "double",
            Self::String => "string",
            Self::Bytes => "bytes",
            Self::Duration => "duration",
            Self::Timestamp => "timestamp",
            Self::Object(_) => "object",
        })
    }
}
