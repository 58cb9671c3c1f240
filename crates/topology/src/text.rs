//! Users' text: reading it from files, and showing it again. Fault files go through here too.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use toml::Spanned;
use toml::de::DeTable;

use crate::Error;

/// Stops one byte past the limit, since pipes and devices do not tell their size.
pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Bad bytes do no harm in a comment. Names and descriptions are checked later.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Counted from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

pub fn parse_toml(text: &str) -> Result<Spanned<DeTable<'_>>, Error> {
    DeTable::parse(text).map_err(|error| toml_error(text, &error, true))
}

pub(crate) fn toml_error(text: &str, error: &toml::de::Error, with_line: bool) -> Error {
    let cause = without_controls(&error.message().chars().take(300).collect::<String>());
    let Some(line) = error.span().map(|span| line_at(text, span.start)) else {
        return Error::new(cause);
    };
    // Quoting shows what an editor hides, such as a no-break space.
    match text.lines().nth(line - 1).filter(|_| with_line) {
        Some(content) => Error::at(line, format!("{cause}, in {}", quoted(content))),
        None => Error::at(line, cause),
    }
}

/// The user's text in quotes, escaped, and cut short if it would drown the message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Text that cannot break the line or steer a terminal.
pub fn without_controls(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}
