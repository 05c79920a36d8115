//! The signatures of CEL's operators and of the functions that Kubernetes adds.
//!
//! A function is listed with all its overloads or not at all, since a missing one would bring a false warning.

use super::types::Type;

/// A type in a signature.
#[derive(Clone, Copy)]
enum ParamType {
    Any,
    /// The type parameters.
    A,
    B,
    Bool,
    Int,
    Uint,
    Double,
    Text,
    Bytes,
    Duration,
    Time,
    List(&'static ParamType),
    Map(&'static ParamType, &'static ParamType),
    Optional(&'static ParamType),
}

use ParamType::*;

/// The arguments, a receiver first, and then the result.
type Overload = &'static [ParamType];

/// A method's name starts with a dot.
#[rustfmt::skip]
fn overloads(name: &str) -> &'static [Overload] {
    match name {
        "!_" | "@not_strictly_false" => &[&[Bool, Bool]],
        "_&&_" | "_||_" => &[&[Bool, Bool, Bool]],
        "_?_:_" => &[&[Bool, A, A, A]],
        "_==_" | "_!=_" => &[&[A, A, Bool]],
        "_<_" | "_<=_" | "_>_" | "_>=_" => &[
            &[Int, Int, Bool], &[Int, Uint, Bool], &[Int, Double, Bool],
            &[Uint, Int, Bool], &[Uint, Uint, Bool], &[Uint, Double, Bool],
            &[Double, Int, Bool], &[Double, Uint, Bool], &[Double, Double, Bool],
            &[Bool, Bool, Bool], &[Text, Text, Bool], &[Bytes, Bytes, Bool], &[Duration, Duration, Bool], &[Time, Time, Bool],
        ],
        "-_" => &[&[Int, Int], &[Double, Double]],
        "_+_" => &[
            &[Int, Int, Int], &[Uint, Uint, Uint], &[Double, Double, Double], &[Text, Text, Text],
            &[Bytes, Bytes, Bytes], &[List(&A), List(&A), List(&A)],
            &[Duration, Duration, Duration], &[Duration, Time, Time], &[Time, Duration, Time],
        ],
        "_-_" => &[
            &[Int, Int, Int], &[Uint, Uint, Uint], &[Double, Double, Double],
            &[Duration, Duration, Duration], &[Time, Duration, Time], &[Time, Time, Duration],
        ],
        "_*_" | "_/_" => &[&[Int, Int, Int], &[Uint, Uint, Uint], &[Double, Double, Double]],
        "_%_" => &[&[Int, Int, Int], &[Uint, Uint, Uint]],
        "@in" => &[&[A, List(&A), Bool], &[A, Map(&A, &B), Bool]],
        "_[_]" => &[
            &[List(&A), Int, A], &[Map(&A, &B), A, B],
            &[Optional(&List(&A)), Int, Optional(&A)], &[Optional(&Map(&A, &B)), A, Optional(&B)],
        ],
        "_[?_]" => &[
            &[List(&A), Int, Optional(&A)], &[Map(&A, &B), A, Optional(&B)],
            &[Optional(&List(&A)), Int, Optional(&A)], &[Optional(&Map(&A, &B)), A, Optional(&B)],
        ],
        "size" | ".size" => &[&[Text, Int], &[Bytes, Int], &[List(&A), Int], &[Map(&A, &B), Int]],

        "bool" => &[&[Bool, Bool], &[Text, Bool]],
        "bytes" => &[&[Bytes, Bytes], &[Text, Bytes]],
        "double" => &[&[Int, Double], &[Uint, Double], &[Double, Double], &[Text, Double]],
        "uint" => &[&[Int, Uint], &[Uint, Uint], &[Double, Uint], &[Text, Uint]],
        "int" => &[&[Int, Int], &[Uint, Int], &[Double, Int], &[Text, Int], &[Duration, Int], &[Time, Int]],
        "string" => &[
            &[Bool, Text], &[Int, Text], &[Uint, Text], &[Double, Text],
            &[Text, Text], &[Bytes, Text], &[Duration, Text], &[Time, Text],
        ],
        "duration" => &[&[Text, Duration], &[Duration, Duration], &[Int, Duration]],
        "timestamp" => &[&[Text, Time], &[Time, Time], &[Int, Time]],
        ".getFullYear" | ".getMonth" | ".getDate" | ".getDayOfYear" | ".getDayOfMonth" | ".getDayOfWeek" => {
            &[&[Time, Int], &[Time, Text, Int]]
        }
        ".getHours" | ".getMinutes" | ".getSeconds" | ".getMilliseconds" => {
            &[&[Time, Int], &[Time, Text, Int], &[Duration, Int]]
        }

        ".contains" | ".startsWith" | ".endsWith" | ".matches" | "matches" => &[&[Text, Text, Bool]],
        ".lowerAscii" | ".upperAscii" | ".trim" | "strings.quote" => &[&[Text, Text]],
        ".charAt" => &[&[Text, Int, Text]],
        ".find" => &[&[Text, Text, Text]],
        ".format" => &[&[Text, List(&Any), Text]],
        ".split" | ".findAll" => &[&[Text, Text, List(&Text)], &[Text, Text, Int, List(&Text)]],
        ".replace" => &[&[Text, Text, Text, Text], &[Text, Text, Text, Int, Text]],
        ".substring" => &[&[Text, Int, Text], &[Text, Int, Int, Text]],
        ".join" => &[&[List(&Text), Text], &[List(&Text), Text, Text]],
        ".indexOf" | ".lastIndexOf" => &[&[Text, Text, Int], &[Text, Text, Int, Int], &[List(&A), A, Int]],
        ".min" | ".max" | ".sum" => &[&[List(&A), A]],
        ".isSorted" => &[&[List(&A), Bool]],
        "sets.contains" | "sets.equivalent" | "sets.intersects" => &[&[List(&A), List(&A), Bool]],

        "optional.of" | "optional.ofNonZeroValue" => &[&[A, Optional(&A)]],
        ".hasValue" => &[&[Optional(&A), Bool]],
        ".value" => &[&[Optional(&A), A]],
        ".or" => &[&[Optional(&A), Optional(&A), Optional(&A)]],
        ".orValue" => &[&[Optional(&A), A, A]],

        "quantity" | "url" | "ip" | "cidr" => &[&[Text, Any]],
        "isQuantity" | "isURL" | "isIP" | "isCIDR" => &[&[Text, Bool]],
        _ => &[],
    }
}

pub fn is_known(name: &str) -> bool {
    !overloads(name).is_empty()
}

/// The type of a call; `None` if no overload takes such arguments.
pub fn result<'a>(name: &str, arguments: &[Type<'a>]) -> Option<Type<'a>> {
    let mut candidates = overloads(name).iter().filter(|it| it.len() == arguments.len() + 1).peekable();
    if candidates.peek().is_none() {
        return Some(Type::Dyn);
    }
    let results = candidates.filter_map(|overload| {
        let mut bound = [Type::Unset, Type::Unset];
        let fits = overload.iter().zip(arguments).all(|(shape, given)| shape.takes(given, &mut bound));
        fits.then(|| overload[arguments.len()].filled(&bound))
    });
    results.reduce(|one, other| if one == other { one } else { Type::Dyn })
}

impl ParamType {
    fn takes<'a>(self, given: &Type<'a>, bound: &mut [Type<'a>; 2]) -> bool {
        match (self, given) {
            (A | B, _) => {
                let slot = &mut bound[usize::from(matches!(self, B))];
                slot.join(given).map(|joined| *slot = joined).is_some()
            }
            (List(shape), Type::List(inner)) | (Optional(shape), Type::Optional(inner)) => {
                shape.takes(inner, bound)
            }
            (Map(keys, values), Type::Map(key, value)) => {
                keys.takes(key, bound) && values.takes(value, bound)
            }
            (List(shape) | Optional(shape), _) if given.is_open() => shape.takes(&Type::Dyn, bound),
            (Map(keys, values), _) if given.is_open() => {
                keys.takes(&Type::Dyn, bound) && values.takes(&Type::Dyn, bound)
            }
            _ => self.filled(bound).join(given).is_some(),
        }
    }

    fn filled<'a>(self, bound: &[Type<'a>; 2]) -> Type<'a> {
        match self {
            Any => Type::Dyn,
            A => bound[0].clone(),
            B => bound[1].clone(),
            Bool => Type::Bool,
            Int => Type::Int,
            Uint => Type::Uint,
            Double => Type::Double,
            Text => Type::String,
            Bytes => Type::Bytes,
            Duration => Type::Duration,
            Time => Type::Timestamp,
            List(element) => Type::list(element.filled(bound)),
            Map(key, value) => Type::map(key.filled(bound), value.filled(bound)),
            Optional(value) => Type::optional(value.filled(bound)),
        }
    }
}
