//! Finding adapters by what a user calls them.

use crate::error::quoted;
use crate::{Error, NodeKind, Topology};

impl Topology {
    /// The indexes of a host's adapters, or of the one adapter with this name or GUID.
    pub fn find_host(&self, name: &str) -> Result<Vec<usize>, Error> {
        let adapters =
            || self.nodes.iter().enumerate().filter(|(_, node)| node.kind == NodeKind::Adapter);
        let of_host: Vec<usize> =
            adapters().filter(|(_, node)| node.host == name).map(|(index, _)| index).collect();
        if !of_host.is_empty() {
            return Ok(of_host);
        }
        let by_guid = || {
            let guid = parse_guid(name)?;
            adapters().find(|(_, node)| {
                node.guid == guid || node.ports.iter().skip(1).any(|port| port.guid == guid)
            })
        };
        match adapters().find(|(_, node)| node.name == name).or_else(by_guid) {
            Some((index, _)) => Ok(vec![index]),
            None => {
                let names = adapters().flat_map(|(_, node)| [&*node.host, &*node.name]);
                let hint = suggest(name, names);
                Err(Error::new(format!("no host or adapter is named {}{hint}", quoted(name))))
            }
        }
    }
}

/// A GUID as `ibstat` prints it (`0x` first) or as `ibv_devinfo` does (with colons).
pub(crate) fn parse_guid(text: &str) -> Option<u64> {
    let digits = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => digits.to_owned(),
        None => Some(text.replace(':', "")).filter(|digits| digits.len() == 16)?,
    };
    u64::from_str_radix(&digits, 16).ok()
}

/// The end of an error message, with the few `names` that are most like `wrong`.
pub(crate) fn suggest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> String {
    // Comparing costs the product of the lengths.
    let wrong = wrong.chars().take(64).collect::<String>().to_lowercase();
    let mut scored: Vec<(f64, &str)> =
        names.map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    let nearest: Vec<String> = scored.iter().take(3).map(|(_, name)| quoted(name)).collect();
    if nearest.is_empty() { String::new() } else { format!("; nearest: {}", nearest.join(", ")) }
}
