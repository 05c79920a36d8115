//! How the inspection commands print.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use clap::ValueEnum;
use comfy_table::Table;
use serde::Serialize;

/// The value of `-o`.
#[derive(Clone, Copy, ValueEnum)]
pub enum OutputFormat {
    /// For people
    Table,
    /// For programs
    Json,
    /// The same fields as in JSON
    Yaml,
}

impl OutputFormat {
    /// Prints `value` to standard output.
    pub fn print<T: Serialize>(self, value: &T, as_text: impl FnOnce(&T) -> String) -> Result<()> {
        emit(&self.render(value, as_text)?).map(drop)
    }

    /// `value` in this format, without a final newline.
    pub(super) fn render<T: Serialize>(
        self,
        value: &T,
        as_text: impl FnOnce(&T) -> String,
    ) -> Result<String> {
        Ok(match self {
            Self::Table => as_text(value),
            Self::Json => serde_json::to_string(value)?,
            Self::Yaml => {
                let text = serde_saphyr::to_string(&serde_json::to_value(value)?)?;
                text.strip_suffix('\n').unwrap_or(&text).to_owned()
            }
        })
    }
}

/// Prints a line, and says whether anyone still reads.
pub fn emit(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{text}") {
        // `| head` has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Columns in kubectl's manner.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// Escapes the characters by which text from the cluster could control a terminal.
pub fn plain(text: &str) -> String {
    // Bidirectional control characters would reorder the text after them.
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_control(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}
