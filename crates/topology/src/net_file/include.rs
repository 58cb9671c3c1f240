//! ibsim's `include "FILE"`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{line, recognize, with_unix_line_ends};
use crate::text::quoted;
use crate::{Error, MAX_FILE_BYTES, load, text};

const MAX_DEPTH: usize = 16;

/// A file's text, with each included file in place of its `include` line.
#[derive(Default)]
pub(super) struct Joined {
    pub text: String,
    line_count: usize,
    /// In the order of the text.
    runs: Vec<Run>,
    bytes_read: usize,
    seen: HashSet<PathBuf>,
}

/// Consecutive lines from one file.
struct Run {
    first_in_text: usize,
    first_in_file: usize,
    path: Rc<Path>,
}

pub(super) fn join(text: &str, path: &Path) -> Result<Joined, Error> {
    let mut joined = Joined { bytes_read: text.len(), ..Joined::default() };
    joined.seen.extend(path.canonicalize());
    joined.append(text, path.into(), 0)?;
    Ok(joined)
}

impl Joined {
    /// The file and line that a line of the text came from.
    pub fn origin(&self, line: usize) -> (&Path, usize) {
        let run = &self.runs[self.runs.partition_point(|run| run.first_in_text <= line) - 1];
        (&run.path, run.first_in_file + line - run.first_in_text)
    }

    fn append(&mut self, text: &str, path: Rc<Path>, depth: usize) -> Result<(), Error> {
        self.start_run(&path, 1);
        for (number, content) in (1..).zip(text.lines()) {
            let Some(name) = line::included_name(content) else {
                self.text.extend([content, "\n"]);
                self.line_count += 1;
                continue;
            };
            let (text, included) = self.open(name, &path, depth).map_err(|cause| {
                Error::at(number, format!("cannot include {}: {cause}", quoted(name)))
                    .in_file(&path)
            })?;
            self.append(&text, included.into(), depth + 1)?;
            self.start_run(&path, number + 1);
        }
        Ok(())
    }

    fn start_run(&mut self, path: &Rc<Path>, first_in_file: usize) {
        let first_in_text = self.line_count + 1;
        self.runs.push(Run { first_in_text, first_in_file, path: path.clone() });
    }

    fn open(&mut self, name: &str, from: &Path, depth: usize) -> Result<(String, PathBuf), String> {
        if depth == MAX_DEPTH {
            return Err(format!("files may include each other at most {MAX_DEPTH} deep"));
        }
        let (path, canonical) = locate(name, from)?;
        if !self.seen.insert(canonical) {
            return Err("it is already part of the topology".into());
        }
        let bytes = text::read(&path, MAX_FILE_BYTES).map_err(|error| error.to_string())?;
        self.bytes_read += bytes.len();
        load::check_size(self.bytes_read)?;
        let text = with_unix_line_ends(&text::decode(&bytes));
        let is_foreign = |content| matches!(line::parse(content), Ok(line::Line::Foreign));
        // Or an error would quote some unrelated file.
        if !recognize(&text) && text.lines().any(is_foreign) {
            return Err("it is not a net file".into());
        }
        Ok((text, path))
    }
}

/// The file's path, and its canonical one. ibsim looks in the current folder, where a set of
/// files that has been moved will not be, so the including file's folder counts too.
fn locate(name: &str, from: &Path) -> Result<(PathBuf, PathBuf), String> {
    let beside = from.parent().unwrap_or(from).join(name);
    let [beside, here] = [beside, name.into()].map(|path: PathBuf| {
        let canonical = path.canonicalize().ok().filter(|path| path.is_file())?;
        Some((path, canonical))
    });
    match (beside, here) {
        (Some(beside), Some(here)) if beside.1 != here.1 => Err("there is one beside this file \
                                                                 and another in the current \
                                                                 folder; give its full path"
            .into()),
        (beside, here) => beside
            .or(here)
            .ok_or_else(|| "no such file is beside this one or in the current folder".into()),
    }
}
