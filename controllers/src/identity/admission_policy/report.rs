//! Checks all of a policy's expressions within fixed limits, and words the warnings as KCM does.

use std::collections::HashMap;
use std::fmt::Write;
use std::{io, thread};

use cel::IdedExpr;
use cel::common::ast::SourceInfo;
use cel::parser::Parser;
use k8s_openapi::api::admissionregistration::v1::{ExpressionWarning, ValidatingAdmissionPolicySpec};
use shoal_actors::Resource;

use super::PolicySchemas;
use super::check::{Scope, TypeError, check};
use super::types::Type;

/// The most bytes that are parsed, of one expression and of one policy.
const MAX_EXPRESSION_BYTES: usize = 8 << 10;
const MAX_POLICY_BYTES: usize = 64 << 10;
const MAX_DEPTH: u16 = 64;
/// The parser recurses, with large frames.
const STACK_BYTES: usize = 64 << 20;
/// With these the status stays far below the size of an object.
const MAX_WARNINGS: usize = 64;
const MAX_WARNING_LEN: usize = 4 << 10;
const MAX_QUOTE_LEN: usize = 400;

#[derive(Debug, Default)]
pub struct TypeCheckResult {
    pub warnings: Vec<ExpressionWarning>,
    /// The fields that are past a limit, or that the parser does not read.
    pub unchecked: Vec<String>,
}

pub fn inspect(spec: &ValidatingAdmissionPolicySpec, schemas: &PolicySchemas) -> io::Result<TypeCheckResult> {
    thread::scope(|scope| {
        let checker = thread::Builder::new().name("type-check".into()).stack_size(STACK_BYTES);
        let outcome = checker.spawn_scoped(scope, || type_check(spec, schemas))?.join();
        outcome.map_err(|_| io::Error::other("the type check failed on an expression"))
    })
}

fn type_check(spec: &ValidatingAdmissionPolicySpec, schemas: &PolicySchemas) -> TypeCheckResult {
    let root = |kind: &Resource| schemas.documents.get(kind.api_version().as_str())?.root(kind);
    let params = schemas.params.as_ref().and_then(root).unwrap_or(Type::Dyn);
    let scope =
        |kind| Some((kind, Scope { object: root(kind)?, params: params.clone(), variables: HashMap::new() }));
    let mut scopes: Vec<_> = schemas.kinds.iter().filter_map(scope).collect();
    let (mut found, mut budget) = (TypeCheckResult::default(), MAX_POLICY_BYTES);
    if scopes.is_empty() {
        return found;
    }

    // An error in a variable brings no warning. The variable just becomes dynamic.
    for (at, variable) in spec.variables.iter().flatten().enumerate() {
        let Some((tree, _)) = parse(&variable.expression, &mut budget) else {
            found.unchecked.push(format!("spec.variables[{at}].expression"));
            continue;
        };
        for (_, scope) in &mut scopes {
            let (result, errors) = check(&tree, scope);
            scope.variables.extend(errors.is_empty().then(|| (variable.name.as_str(), result.as_variable())));
        }
    }
    for (at, validation) in spec.validations.iter().flatten().enumerate() {
        let message = validation.message_expression.as_deref().filter(|it| !it.is_empty());
        for (field, text) in
            [("expression", Some(validation.expression.as_str())), ("messageExpression", message)]
        {
            let Some(text) = text else { continue };
            let field_ref = format!("spec.validations[{at}].{field}");
            let parsed = (found.warnings.len() < MAX_WARNINGS).then(|| parse(text, &mut budget));
            let Some((tree, source)) = parsed.flatten() else {
                found.unchecked.push(field_ref);
                continue;
            };
            let reports = scopes
                .iter()
                .filter_map(|(kind, scope)| format_errors(kind, &check(&tree, scope).1, &source));
            let mut warning = reports.collect::<Vec<_>>().join("\n");
            warning.truncate(warning.floor_char_boundary(MAX_WARNING_LEN));
            found.warnings.extend((!warning.is_empty()).then_some(ExpressionWarning { field_ref, warning }));
        }
    }
    found
}

fn parse(text: &str, budget: &mut usize) -> Option<(IdedExpr, SourceInfo)> {
    *budget = budget.checked_sub(text.len()).filter(|_| text.len() <= MAX_EXPRESSION_BYTES)?;
    let parser = Parser::new().enable_optional_syntax(true).enable_ident_escape_syntax(true);
    parser.max_recursion_depth(MAX_DEPTH).parse_with_source_info(text).ok()
}

/// Formats the errors for one kind, each with its source line and a caret beneath it.
fn format_errors(kind: &Resource, errors: &[TypeError], source: &SourceInfo) -> Option<String> {
    let text = &source.source;
    let mut placed: Vec<_> = errors
        .iter()
        .map(|(id, why)| (source.offset_for(*id).map_or(0, |(start, _)| start as usize), why))
        .collect();
    placed.sort();
    let mut report = format!("{}/{}, Kind={}: ", kind.group(), kind.version(), kind.kind());
    for (offset, why) in placed {
        let before = &text[..text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |at| at + 1);
        let (line, column) = (before.matches('\n').count() + 1, before[start..].chars().count());
        _ = writeln!(report, "ERROR: <input>:{line}:{}: {why}", column + 1);
        if let Some(quote) = text[start..].lines().next().filter(|it| it.len() <= MAX_QUOTE_LEN) {
            _ = writeln!(report, " | {}\n | {}^", quote.replace('\t', " "), ".".repeat(column));
        }
        if report.len() > MAX_WARNING_LEN {
            break;
        }
    }
    (!errors.is_empty()).then_some(report)
}
