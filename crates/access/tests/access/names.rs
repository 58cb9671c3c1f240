//! The page of WinOF's names, against the aliases that the documentation is searched by.

use std::collections::BTreeMap;
use std::path::Path;

fn is_winof(name: &str) -> bool {
    name.starts_with("ib_") || name.starts_with("mlnx_") || name == "create_shmid"
}

fn sources(folder: &Path) -> Vec<String> {
    let read = |path: std::path::PathBuf| match path.is_dir() {
        true => sources(&path),
        false => vec![std::fs::read_to_string(path).unwrap()],
    };
    folder.read_dir().unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

/// The name that a line declares: a function's, a type's or a field's.
fn declared(line: &str) -> &str {
    let words = line.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let is_keyword = |word: &&str| ["", "pub", "fn", "struct", "enum"].contains(word);
    { words }.find(|word| !is_keyword(word)).unwrap()
}

/// Each alias, with the item that has it.
fn aliases() -> BTreeMap<String, String> {
    let (mut found, mut waiting) = (BTreeMap::new(), Vec::new());
    let sources = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    for line in sources.iter().flat_map(|source| source.lines()).map(str::trim) {
        let names = line.split("alias = \"").skip(1).filter_map(|rest| rest.split('"').next());
        waiting.extend(names.filter(|name| is_winof(name)));
        if line.starts_with(char::is_alphabetic) && !line.starts_with("alias = ") {
            for alias in waiting.drain(..) {
                assert_eq!(found.insert(alias.into(), declared(line).into()), None, "{alias}");
            }
        }
    }
    found
}

#[test]
fn the_page_has_every_alias_with_the_item_that_has_it() {
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let mut listed = BTreeMap::new();
    for row in include_str!("../../../../docs/winof.md").lines() {
        if let ["", theirs, ours, ..] = row.split('|').collect::<Vec<_>>()[..] {
            for name in quoted(theirs).filter(|name| is_winof(name)) {
                let item = quoted(ours).next().unwrap().rsplit("::").next().unwrap();
                assert_eq!(listed.insert(name.to_owned(), item.to_owned()), None, "{name}");
            }
        }
    }
    let aliases = aliases();
    assert_eq!(aliases["ib_create_qp"], "create_queue_pair");
    for name in aliases.keys().chain(listed.keys()) {
        assert_eq!(listed.get(name), aliases.get(name), "{name}");
    }
}
