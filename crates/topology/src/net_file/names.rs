//! Derives names and hosts from descriptions, which are all that a net file has.

use std::collections::{HashMap, HashSet};

use crate::{Node, NodeKind};

/// First words of descriptions that no host has set, or that one with no name has.
const GENERIC_WORDS: [&str; 12] = [
    "(none)",
    "hca",
    "ibm",
    "infiniband",
    "intel",
    "localhost",
    "localhost.localdomain",
    "mellanox",
    "nvidia",
    "qlogic",
    "unknown",
    "voltaire",
];

pub(super) fn assign(nodes: &mut [Node]) {
    let (mut adapters, mut others): (Vec<_>, Vec<_>) =
        nodes.iter_mut().partition(|node| node.kind == NodeKind::Adapter);
    let mut taken = HashSet::new();
    name_adapters(&mut adapters, &mut taken);
    label(&mut others, &mut taken);
}

fn name_adapters(adapters: &mut [&mut Node], taken: &mut HashSet<String>) {
    let uses = count(adapters.iter().map(|node| node.description.clone()));
    for node in adapters.iter_mut() {
        let mut words = node.description.split_whitespace();
        let Some(host) = words.next().filter(|word| !is_generic(word)) else { continue };
        // A host tells its adapters apart, so "ubuntu mlx5_0" twice is two hosts.
        if words.next().is_none() || uses[&node.description] == 1 {
            node.host = host.to_owned();
            taken.insert(host.to_owned());
        }
    }
    for (number, node) in adapters.iter_mut().enumerate() {
        node.name = format!("softib{number}");
        if node.host.is_empty() {
            node.host = claim(node.name.clone(), taken);
        }
        taken.insert(node.name.clone());
    }
}

fn is_generic(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let is_part_number = word.strip_prefix("mt").is_some_and(|digits| {
        digits.len() >= 4 && digits.bytes().all(|digit| digit.is_ascii_digit())
    });
    let products = ["connectx", "connectib", "infinihost", "hca-", "mlx4_", "mlx5_"];
    is_part_number
        || GENERIC_WORDS.contains(&word.as_str())
        || products.iter().any(|product| word.starts_with(product))
}

/// Gives each switch and router the shortest name that is its alone.
fn label(nodes: &mut [&mut Node], taken: &mut HashSet<String>) {
    let uses = count(nodes.iter().flat_map(|node| candidates(&node.description)));
    for node in nodes {
        let unique = candidates(&node.description)
            .find(|name| !name.is_empty() && uses[name] == 1 && !taken.contains(name));
        let letter = if node.kind == NodeKind::Switch { 'S' } else { 'R' };
        node.name = claim(unique.unwrap_or_else(|| format!("{letter}-{:016x}", node.guid)), taken);
    }
}

/// A managed switch calls itself `MF0;NAME:MODEL/U1`.
fn candidates(description: &str) -> impl Iterator<Item = String> {
    let managed = description.strip_prefix("MF0;").and_then(|rest| rest.split_once(':'));
    managed.map(|(name, _)| name).into_iter().chain([description]).map(|name| name.trim().into())
}

fn count(names: impl Iterator<Item = String>) -> HashMap<String, usize> {
    let mut uses = HashMap::new();
    names.for_each(|name| *uses.entry(name).or_default() += 1);
    uses
}

fn claim(mut name: String, taken: &mut HashSet<String>) -> String {
    while !taken.insert(name.clone()) {
        name.push('_');
    }
    name
}
