//! From a command-line argument or a file's bytes to a topology.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::quoted;
use crate::{Error, MAX_FILE_BYTES, Topology, net_file, preset, toml_file};

impl Topology {
    /// Builds the preset `fat-tree:HOSTS`, or reads the file at `spec`.
    pub fn load(spec: &OsStr) -> Result<Self, Error> {
        let text = spec.to_string_lossy();
        if let Some(hosts) = text.strip_prefix("fat-tree:") {
            return match hosts.parse() {
                Ok(hosts @ 1..) => preset::fat_tree(hosts),
                _ => Err(Error::new(format!(
                    "fat-tree:HOSTS needs a number of hosts, such as 64, not {}",
                    quoted(hosts)
                ))),
            };
        }
        let path = Path::new(spec);
        let unreadable = |error: io::Error| {
            let meant_as_preset = text.contains(':') || text.starts_with("fat");
            let hint = if meant_as_preset { "; the one preset is fat-tree:HOSTS" } else { "" };
            Error::new(format!("{error}{hint}"))
        };
        read_limited(path)
            .map_err(unreadable)
            .and_then(|bytes| Self::parse(&bytes))
            .map_err(|error| error.in_file(path))
    }

    /// Reads TOML, `ibnetdiscover` output or an ibsim net file, in UTF-8 or in UTF-16 with a
    /// byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > MAX_FILE_BYTES {
            let limit = MAX_FILE_BYTES >> 20;
            return Err(Error::new(format!("a topology file may have at most {limit} MiB")));
        }
        // Bad bytes do no harm in a comment. Names and descriptions are checked later.
        let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
        if net_file::recognize(&text) {
            net_file::parse(&text)
        } else if toml_file::recognize(&text) {
            toml_file::parse(&text)
        } else {
            Err(Error::new(
                "not a topology: expected TOML, or the Switch and Ca records of ibnetdiscover \
                 (without --list or --ports) or ibsim",
            ))
        }
    }
}

/// Stops one byte past the limit, since pipes and devices do not tell their size.
fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
