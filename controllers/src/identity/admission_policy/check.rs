//! Infers the type of one parsed expression, and finds its type errors. It visits each node once.

use std::collections::HashMap;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

use super::functions;
use super::types::Type;

/// What an expression can refer to.
pub struct Scope<'a> {
    pub object: Type<'a>,
    pub params: Type<'a>,
    pub variables: HashMap<&'a str, Type<'a>>,
}

/// The ID of a node, and what is wrong with it in cel-go's words.
pub type TypeError = (u64, String);

pub fn check<'a>(expression: &IdedExpr, scope: &Scope<'a>) -> (Type<'a>, Vec<TypeError>) {
    let mut checker = Checker { scope, locals: Vec::new(), errors: Vec::new(), may_mix: false };
    (checker.visit(expression), checker.errors)
}

struct Checker<'s, 'a> {
    scope: &'s Scope<'a>,
    /// The variables of the enclosing macros, the innermost last.
    locals: Vec<(&'s str, Type<'a>)>,
    errors: Vec<TypeError>,
    /// Whether a literal may hold several types, as in the arguments of `format`.
    may_mix: bool,
}

fn identifier(node: &IdedExpr) -> Option<&str> {
    if let Expr::Ident(name) = &node.expr { Some(name) } else { None }
}

impl<'s, 'a> Checker<'s, 'a> {
    /// An expression with an error gets the dynamic type, so that one mistake is reported once.
    fn error(&mut self, id: u64, message: String) -> Type<'a> {
        self.errors.push((id, message));
        Type::Dyn
    }

    fn local(&self, name: &str) -> Option<Type<'a>> {
        self.locals.iter().rfind(|(local, _)| *local == name).map(|(_, it)| it.clone())
    }

    fn lookup(&self, name: &str) -> Option<Type<'a>> {
        self.local(name).or_else(|| match name {
            "object" | "oldObject" => Some(self.scope.object.clone()),
            "params" => Some(self.scope.params.clone()),
            _ => None,
        })
    }

    fn visit(&mut self, node: &'s IdedExpr) -> Type<'a> {
        match &node.expr {
            Expr::Ident(name) => self.lookup(name).unwrap_or(Type::Dyn),
            Expr::Literal(literal) => match literal {
                LiteralValue::Boolean(_) => Type::Bool,
                LiteralValue::Bytes(_) => Type::Bytes,
                LiteralValue::Double(_) => Type::Double,
                LiteralValue::Int(_) => Type::Int,
                LiteralValue::Null => Type::Null,
                LiteralValue::String(_) => Type::String,
                LiteralValue::UInt(_) => Type::Uint,
            },
            Expr::Select(select) => {
                let found = self.select(node.id, &select.operand, &select.field);
                if select.test { Type::Bool } else { found }
            }
            Expr::Call(call) => self.call(node.id, call),
            Expr::Comprehension(comprehension) => self.comprehension(comprehension),
            Expr::List(list) => {
                let optional = |at| list.optional_indices.binary_search(&at).is_ok();
                Type::list(
                    self.common_type(list.elements.iter().enumerate().map(|(at, it)| (it, optional(at)))),
                )
            }
            Expr::Map(map) => {
                let entries = map.entries.iter().filter_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => Some(entry),
                    EntryExpr::StructField(_) => None,
                });
                let key = self.common_type(entries.clone().map(|it| (&it.key, false)));
                Type::map(key, self.common_type(entries.map(|it| (&it.value, it.optional))))
            }
            Expr::Struct(_) | Expr::Unspecified => Type::Dyn,
        }
    }

    /// The one type of a literal's members, each of which may be marked optional.
    fn common_type(&mut self, members: impl Iterator<Item = (&'s IdedExpr, bool)>) -> Type<'a> {
        let mut common = Type::Unset;
        for (member, optional) in members {
            let found = match (self.visit(member), optional) {
                (Type::Optional(value), true) => *value,
                (_, true) => Type::Dyn,
                (found, false) => found,
            };
            common = match common.join(&found) {
                Some(joined) => joined,
                None if self.may_mix => Type::Dyn,
                None => self.error(member.id, format!("expected type '{common}' but found '{found}'")),
            };
        }
        common
    }

    fn select(&mut self, id: u64, operand: &'s IdedExpr, field: &str) -> Type<'a> {
        if identifier(operand) == Some("variables") && self.local("variables").is_none() {
            return self.scope.variables.get(field).cloned().unwrap_or(Type::Dyn);
        }
        match self.visit(operand) {
            Type::Optional(value) => Type::optional(self.field(id, *value, field)),
            whole => self.field(id, whole, field),
        }
    }

    fn field(&mut self, id: u64, whole: Type<'a>, name: &str) -> Type<'a> {
        match whole {
            Type::Dyn | Type::Unset => Type::Dyn,
            Type::Map(_, value) => *value,
            Type::Object(fields) => {
                fields.get(name).unwrap_or_else(|| self.error(id, format!("undefined field '{name}'")))
            }
            other => self.error(id, format!("type '{other}' does not support field selection")),
        }
    }

    fn call(&mut self, id: u64, call: &'s CallExpr) -> Type<'a> {
        let (function, mut receiver) = (call.func_name.as_str(), call.target.as_deref());
        if let (operators::OPT_SELECT, [operand, field]) = (function, &call.args[..]) {
            let Expr::Literal(LiteralValue::String(field)) = &field.expr else { return Type::Dyn };
            return match self.select(id, operand, field.inner()) {
                found @ Type::Optional(_) => found,
                found => Type::optional(found),
            };
        }
        // In `sets.contains(a, b)` the receiver is a part of the function's name.
        let library = receiver.and_then(identifier).filter(|it| self.lookup(it).is_none());
        let name = match (library, receiver) {
            (Some(library), _) => {
                receiver = None;
                format!("{library}.{function}")
            }
            (None, Some(_)) => format!(".{function}"),
            (None, None) => function.to_owned(),
        };
        if !functions::is_known(&name) {
            return self.unknown_call(function, receiver, &call.args);
        }
        let mixed = self.may_mix;
        self.may_mix |= function == "format";
        let arguments: Vec<_> = receiver.into_iter().chain(&call.args).map(|it| self.visit(it)).collect();
        self.may_mix = mixed;
        functions::result(&name, &arguments).unwrap_or_else(|| {
            let mut names = arguments.iter().map(ToString::to_string);
            let receiver = receiver.and_then(|_| names.next()).map(|it| it + ".").unwrap_or_default();
            let rest = names.collect::<Vec<_>>().join(", ");
            self.error(
                id,
                format!("found no matching overload for '{function}' applied to '{receiver}({rest})'"),
            )
        })
    }

    /// A function without a signature here, or a macro that the parser does not expand. Leading arguments that are
    /// bare names may be a macro's variables, so they hide what else has those names.
    fn unknown_call(
        &mut self,
        function: &str,
        receiver: Option<&'s IdedExpr>,
        args: &'s [IdedExpr],
    ) -> Type<'a> {
        let over = receiver.map(|it| (it.id, self.visit(it)));
        let leading = args.split_last().map_or(&[][..], |(_, leading)| leading);
        let names: Vec<_> = leading.iter().map_while(identifier).take(2).collect();
        let is_test = ["all", "exists", "existsOne", "exists_one"].contains(&function);
        let types = match (over, names.len()) {
            (Some((id, over)), 2) if is_test || function.starts_with("transform") => self.members(id, over),
            (Some((_, Type::Optional(value))), 1) if ["optMap", "optFlatMap"].contains(&function) => {
                [*value, Type::Dyn]
            }
            _ => [Type::Dyn, Type::Dyn],
        };
        let outer = self.locals.len();
        self.locals.extend(names.iter().copied().zip(types));
        args[names.len()..].iter().for_each(|argument| _ = self.visit(argument));
        self.locals.truncate(outer);
        if is_test { Type::Bool } else { Type::Dyn }
    }

    /// The types of the indexes or keys, and of the values, of what a macro runs over.
    fn members(&mut self, id: u64, over: Type<'a>) -> [Type<'a>; 2] {
        match over {
            Type::List(element) => [Type::Int, *element],
            Type::Map(key, value) => [*key, *value],
            Type::Dyn | Type::Unset => [Type::Dyn, Type::Dyn],
            other => {
                let why = "cannot be range of a comprehension (must be list, map, or dynamic)";
                [self.error(id, format!("expression of type '{other}' {why}")), Type::Dyn]
            }
        }
    }

    fn comprehension(&mut self, it: &'s ComprehensionExpr) -> Type<'a> {
        let over = self.visit(&it.iter_range);
        let is_map = matches!(over, Type::Map(..));
        let [key, value] = self.members(it.iter_range.id, over);
        let start = self.visit(&it.accu_init);
        let outer = self.locals.len();
        self.locals.push((&it.accu_var, start.clone()));
        match &it.iter_var2 {
            Some(second) => self.locals.extend([(it.iter_var.as_str(), key), (second.as_str(), value)]),
            None => self.locals.push((&it.iter_var, if is_map { key } else { value })),
        }
        let step = self.visit(&it.loop_step);
        self.locals.truncate(outer);
        self.locals.push((&it.accu_var, start.join(&step).unwrap_or(Type::Dyn)));
        let result = self.visit(&it.result);
        self.locals.truncate(outer);
        result
    }
}
