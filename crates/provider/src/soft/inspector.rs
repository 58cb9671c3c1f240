//! Looking at adapters as sysfs and netlink do. No fault counts these as calls of verbs.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use softib_device::protocol::{
    Command, DescribeDevice, DeviceDetails, GidEntry, ListDevices, ListResources, PortCounters,
    QueryCounters, QueryGids, QueryPkeys, QueryPort, Resource,
};
use softib_wire::{Guid, Pkey};

use super::attachment::Attachment;
use crate::{DeviceInfo, Errno, Error, PortInfo, Result};

/// It keeps the process attached while it lives.
#[derive(Clone)]
pub struct Inspector(pub(super) Arc<Attachment>);

fn port(device: Guid, port: u8) -> QueryPort {
    QueryPort { device, port, padding: Default::default() }
}

impl Inspector {
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut devices = Vec::new();
        loop {
            let (_, reply) =
                self.0.connection.exchange(&ListDevices { first: devices.len() as u32 })?;
            match reply.trailer::<DeviceInfo>("the list of devices")? {
                none if none.is_empty() => return Ok(devices),
                more => devices.extend(more),
            }
        }
    }

    pub fn details(&self, device: Guid) -> Result<DeviceDetails> {
        self.0.connection.call(&DescribeDevice { device })
    }

    pub fn port(&self, device: Guid, number: u8) -> Result<PortInfo> {
        self.0.connection.call(&port(device, number))
    }

    /// The whole table.
    pub fn gids(&self, device: &DeviceInfo, number: u8) -> Result<Vec<GidEntry>> {
        let (_, reply) =
            self.0.connection.exchange(&QueryGids { port: port(device.guid, number) })?;
        let mut entries = reply.trailer(QueryGids::NAME)?;
        entries.resize(device.gid_table_len.into(), GidEntry::default());
        Ok(entries)
    }

    pub fn pkeys(&self, device: Guid, number: u8) -> Result<Vec<Pkey>> {
        self.0
            .connection
            .exchange(&QueryPkeys { port: port(device, number) })?
            .1
            .trailer(QueryPkeys::NAME)
    }

    pub fn counters(&self, device: Guid, number: u8) -> Result<PortCounters> {
        self.0.connection.call(&QueryCounters { port: port(device, number) })
    }

    /// Sorted by kind, and then by id.
    pub fn resources(&self, device: Guid) -> Result<Vec<Resource>> {
        let (_, mut reply) = self.0.connection.exchange(&ListResources { device })?;
        let [file] = reply.take_descriptors()?;
        let read = File::from(file).read_to_end(&mut reply.trailer);
        read.map_err(|error| Error::new(Errno::IO, error.to_string()))?;
        reply.trailer(ListResources::NAME)
    }
}
