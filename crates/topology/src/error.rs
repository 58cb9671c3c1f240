//! Errors that fit on one line.

use std::path::Path;

/// Why a topology was refused, or a host not found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", self.place())]
pub struct Error {
    file: Option<String>,
    line: Option<usize>,
    cause: String,
}

impl Error {
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self { file: None, line: None, cause: cause.into() }
    }

    pub(crate) fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::new(cause) }
    }

    pub(crate) fn in_file(self, path: &Path) -> Self {
        Self { file: Some(without_controls(&path.to_string_lossy())), ..self }
    }

    /// The line of the file that is at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    fn place(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}, line {line}: "),
            (Some(file), None) => format!("{file}: "),
            (None, Some(line)) => format!("line {line}: "),
            (None, None) => String::new(),
        }
    }
}

/// The user's text in quotes, escaped, and cut short if it would drown the message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Text that cannot break the line or steer a terminal.
pub(crate) fn without_controls(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}
