//! Errors that fit on one line.

use std::path::Path;

use crate::text::without_controls;

/// Why a file was refused, or a name not found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}{}", self.place(), self.other_place())]
pub struct Error {
    file: Option<String>,
    line: Option<usize>,
    cause: String,
    /// The line that this one conflicts with, which ends the message.
    other_line: Option<usize>,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { file: None, line: None, cause: cause.into(), other_line: None }
    }

    pub fn at(line: usize, cause: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::new(cause) }
    }

    /// `cause` leads up to the words "line `other`".
    pub(crate) fn conflict(line: usize, cause: impl Into<String>, other: usize) -> Self {
        Self { other_line: Some(other), ..Self::at(line, cause) }
    }

    /// Names the file, unless an included one is named already.
    pub fn in_file(self, path: &Path) -> Self {
        Self { file: self.file.or_else(|| Some(printable(path))), ..self }
    }

    /// Turns lines of a text that was joined from several files into lines of those files.
    pub(crate) fn relocate<'a>(mut self, origin: impl Fn(usize) -> (&'a Path, usize)) -> Self {
        let Some((path, line)) = self.line.map(&origin) else { return self };
        match self.other_line.take().map(origin) {
            Some((other_path, other)) if other_path != path => {
                self.cause += &format!(" line {other} of {}", printable(other_path));
            }
            other => self.other_line = other.map(|(_, line)| line),
        }
        Self { line: Some(line), ..self }.in_file(path)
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

    fn other_place(&self) -> String {
        self.other_line.map(|line| format!(" line {line}")).unwrap_or_default()
    }
}

fn printable(path: &Path) -> String {
    without_controls(&path.to_string_lossy())
}
