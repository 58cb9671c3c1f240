//! What a fabric is started with.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use softib_adapters::Models;
use softib_device::protocol::ReportLayout;
use softib_fabric::status::Layout;
use softib_fabric::{Options, Roce};
use softib_hosts::Cluster;
use softib_provider::Provider;
use softib_provider::soft::{Connection, Soft};
use softib_topology::Topology;

use crate::arguments::{DataPath, HostCount, LinkLayer, Shape, SubnetManager};
use crate::fabrics::{Lifetime, Place};
use crate::status;

pub fn load(spec: &OsStr) -> Result<Topology> {
    let mut topology = Topology::load(spec)?;
    topology.warnings.drain(..).for_each(|warning| eprintln!("softib: warning: {warning}"));
    Ok(topology)
}

/// Reaches the fabric, and starts it if need be. It is an error if one is running that differs.
pub fn join(
    place: &Place,
    lifetime: Lifetime,
    shape: &Shape,
    path: Option<DataPath>,
) -> Result<(std::path::PathBuf, Connection)> {
    let is_ethernet = shape.link_layer == Some(LinkLayer::Ethernet);
    ensure!(!(is_ethernet && shape.sm.is_some()), "Ethernet has no subnet manager; leave out --sm");
    ensure!(
        shape.roce.is_empty() || shape.link_layer != Some(LinkLayer::Infiniband),
        "--roce is Ethernet, and cannot have --link-layer infiniband"
    );
    let fat_tree = shape.hosts.and_then(|count| Some(format!("fat-tree:{}", count.0?).into()));
    let spec = shape.topology.clone().or(fat_tree);
    let topology = spec.as_deref().map(load).transpose()?.unwrap_or_default();
    let options = Options {
        hosts: shape.hosts.map_or(Ok(Vec::new()), |count| topology.hosts(count.0))?,
        models: Models::load(
            shape.adapter.as_deref(),
            &topology,
            shape.topology.as_ref().map(Path::new),
        )?,
        topology,
        is_ethernet,
        unmanaged: shape.sm == Some(SubnetManager::None),
        packets_only: path == Some(DataPath::Packet),
        strict_seed: None,
        strict_memory_order: false,
        roce: Roce {
            interfaces: shape.roce.clone(),
            namespace: std::fs::metadata("/proc/self/ns/net").map_or(0, |found| found.ino()),
        },
    };
    let is_particular = shape.topology.is_some()
        || shape.hosts.is_some()
        || shape.adapter.is_some()
        || shape.link_layer.is_some()
        || shape.sm.is_some()
        || path.is_some()
        || !shape.roce.is_empty();
    place.join(lifetime, &options, |connection| {
        if is_particular {
            let running = status::fetch::<Layout>(connection, &ReportLayout {})?.options;
            let has_other_topology = || {
                let mut named = options.topology.clone();
                running.models.name_adapters(&mut named, !running.hosts.is_empty());
                running.topology != named || running.models.named != options.models.named
            };
            let has_other_hosts = |count: HostCount| {
                !running
                    .topology
                    .hosts(count.0)
                    .is_ok_and(|hosts| hosts.len() == running.hosts.len())
            };
            let differences = [
                ("--hosts", shape.hosts.is_some_and(has_other_hosts)),
                ("--topology", shape.topology.is_some() && has_other_topology()),
                (
                    "--adapter",
                    shape.adapter.is_some() && running.models.usual != options.models.usual,
                ),
                ("--link-layer", shape.link_layer.is_some() && running.is_ethernet != is_ethernet),
                ("--roce", !shape.roce.is_empty() && running.roce != options.roce),
                ("--sm", shape.sm.is_some() && running.unmanaged != options.unmanaged),
                ("--path", path.is_some() && running.packets_only != options.packets_only),
            ];
            for (option, differs) in differences {
                ensure!(
                    !differs,
                    "the fabric is up already with another {option}; `softib down` ends it, and \
                     --fabric NAME names another"
                );
            }
        }
        Ok(())
    })
}

pub fn check_node(folder: &Path, node: Option<&str>) -> Result<()> {
    let Some(node) = node else { return Ok(()) };
    match Soft::new(folder.into(), false).on_host(node).devices() {
        Err(error) if Cluster::reach(folder)?.is_none() => {
            bail!("{error}; this fabric was not started with --hosts")
        }
        found => Ok(found.map(drop)?),
    }
}
