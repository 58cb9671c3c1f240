//! Describing adapters and ports, and choosing one where the caller names none.

use std::ffi::{CStr, c_int};
use std::ptr;

use softib_provider::{DeviceInfo, Errno, Error, Port, PortState, Provider, Result};

use super::abi::{MAX_PORTS, Name, PreferredPort, umad_ca, umad_device_node, umad_port};
use crate::entry::{Growing, Out, Text, Value, free, given, malloc_copy};
use crate::layout::c_text;
use crate::{devices, provider};

/// The adapter with this name, or all of them.
fn adapters(name: Text) -> Result<Vec<DeviceInfo>> {
    let mut found = devices()?;
    found.retain(|device| {
        name.get().is_none_or(|name| name.to_bytes() == device.name.to_string().as_bytes())
    });
    match found.is_empty() {
        true => Err(Error::new(Errno::NODEV, "there is no such adapter")),
        false => Ok(found),
    }
}

/// Chooses among the ports with this `number`, or all ports for zero: the first that is active, or
/// else the first with a link, or else the first. The port that a dump was made from comes first.
fn choose(devices: &[DeviceInfo], number: c_int) -> Result<(DeviceInfo, u8)> {
    let _attached = provider().stay_attached();
    let mut best = None::<(_, bool)>;
    let origin = devices.iter().map(|it| (it, it.origin_port)).filter(|&(_, port)| port > 0);
    let all = devices.iter().flat_map(|it| (1..=it.ports).map(move |port| (it, port)));
    for (device, port) in origin.chain(all).filter(|it| number == 0 || number == it.1.into()) {
        match provider().port(device.guid, port)?.info()?.state {
            PortState::Active => return Ok((*device, port)),
            state => {
                let has_link = state != PortState::Down;
                if best.is_none_or(|(_, had_link)| has_link && !had_link) {
                    best = Some(((*device, port), has_link));
                }
            }
        }
    }
    best.map(|(found, _)| found)
        .ok_or_else(|| Error::new(Errno::NODEV, format!("there is no port {number}")))
}

pub fn find_port(name: Text, number: c_int) -> Result<Box<dyn Port>> {
    let _attached = provider().stay_attached();
    let (device, number) = choose(&adapters(name)?, number)?;
    provider().port(device.guid, number)
}

fn name_of(device: &DeviceInfo) -> Name {
    c_text(&device.name.to_string())
}

fn describe(device: &DeviceInfo, number: u8) -> Result<umad_port> {
    let port = provider().port(device.guid, number)?;
    let info = port.info()?;
    let pkeys = port.pkeys()?;
    Ok(umad_port {
        ca_name: name_of(device),
        portnum: number.into(),
        base_lid: info.lid.0.into(),
        lmc: info.lmc.into(),
        sm_lid: info.sm_lid.0.into(),
        sm_sl: info.sm_service_level.into(),
        state: info.state as u32,
        phys_state: info.physical_state.into(),
        rate: info.gigabits.into(),
        capmask: info.capabilities.to_be(),
        gid_prefix: info.prefix.to_be(),
        port_guid: info.guid.0.to_be(),
        pkeys_size: pkeys.len() as u32,
        pkeys: malloc_copy(&pkeys)?.cast(),
        link_layer: c_text(device.link_layer.name()),
    })
}

/// Names the same port twice, since one adapter carries both SMPs and other MADs.
fn pair((device, port): (DeviceInfo, u8)) -> [PreferredPort; 2] {
    [PreferredPort { name: name_of(&device), port: port.into() }; 2]
}

/// The nodes of a list that the C caller passes.
fn nodes(head: *mut umad_device_node) -> Vec<*mut umad_device_node> {
    let present = |node: *mut umad_device_node| Some(node).filter(|node| !node.is_null());
    // SAFETY: each link of the list is null or leads to a live node.
    std::iter::successors(present(head), |&node| present(unsafe { (*node).next })).collect()
}

entry! {
    control fn umad_get_cas_names(into: Growing<Name>, room: c_int) -> Value {
        Ok(Value(into.store_all(devices()?.iter().take(room.max(0) as usize).map(name_of))? as c_int))
    }

    /// The first entry is reserved for a switch's port 0.
    control fn umad_get_ca_portguids(name: Text, into: Growing<u64>, room: c_int) -> isize {
        let (device, _) = choose(&adapters(name)?, 0)?;
        if !into.is_null() {
            if c_int::from(device.ports) >= room {
                return Err(Error::new(Errno::NOMEM, "the adapter has more ports than there is room for"));
            }
            let guid = |port| Ok(provider().port(device.guid, port)?.info()?.guid.0.to_be());
            into.store_all([Ok(0)].into_iter().chain((1..=device.ports).map(guid)).collect::<Result<Vec<_>>>()?)?;
        }
        Ok(isize::from(device.ports) + 1)
    }

    control fn umad_get_ca(name: Text, into: Out<umad_ca>) -> isize {
        let (device, _) = choose(&adapters(name)?, 0)?;
        let identity = provider().inspect()?.details(device.guid)?.profile.identity;
        let count = device.ports.min(MAX_PORTS as u8 - 1);
        let adapter = given(into)?.write(umad_ca {
            ca_name: name_of(&device),
            node_type: 1,
            numports: count.into(),
            fw_ver: c_text(identity.fw_ver.as_str()),
            ca_type: c_text(identity.hca_type.as_str()),
            hw_ver: c_text(&format!("{:x}", identity.hw_ver)),
            node_guid: device.guid.0.to_be(),
            system_guid: device.system_guid.0.to_be(),
            ports: [ptr::null_mut(); MAX_PORTS],
        });
        for number in 1..=count {
            let port = describe(&device, number).and_then(|port| malloc_copy(&[port]));
            adapter.ports[usize::from(number)] = port.inspect_err(|_| _ = umad_release_ca(Some(adapter)))?;
        }
        Ok(0)
    }

    data fn umad_release_ca(adapter: Option<&mut umad_ca>) -> isize {
        for port in &mut adapter.ok_or(Error::new(Errno::NODEV, "no adapter is given"))?.ports {
            // SAFETY: the port is null, or as `umad_get_ca` left it.
            unsafe {
                port.as_mut().map(|port| umad_release_port(Some(port)));
                free(port);
            }
        }
        Ok(0)
    }

    control fn umad_get_port(name: Text, number: c_int, into: Out<umad_port>) -> isize {
        let (device, number) = choose(&adapters(name)?, number)?;
        given(into)?.write(describe(&device, number)?);
        Ok(0)
    }

    data fn umad_release_port(port: Option<&mut umad_port>) -> isize {
        let port = port.ok_or(Error::new(Errno::NODEV, "no port is given"))?;
        port.pkeys_size = 0;
        // SAFETY: `pkeys` is null, or as `describe` left it.
        unsafe { free(&mut port.pkeys) };
        Ok(0)
    }

    /// On Linux, a subnet manager holds this file open to announce itself. In softib its MAD agents
    /// do that, so the path is `/dev/null`.
    control fn umad_get_issm_path(name: Text, number: c_int, into: Growing<u8>, room: c_int) -> isize {
        find_port(name, number)?;
        let path = b"/dev/null".iter().copied().take((room.max(1) - 1) as usize);
        into.store_all(path.chain([0]).take(room.max(0) as usize)).map(|_| 0)
    }

    control fn umad_get_ca_device_list() -> *mut umad_device_node {
        devices()?.iter().rev().try_fold(ptr::null_mut(), |next, device| {
            let node = malloc_copy(&name_of(device)).and_then(|ca_name| malloc_copy(&[umad_device_node { next, ca_name }]));
            node.inspect_err(|_| umad_free_ca_device_list(next))
        })
    }

    data fn umad_free_ca_device_list(head: *mut umad_device_node) -> () {
        for mut node in nodes(head) {
            // SAFETY: the node and its name came from `umad_get_ca_device_list`.
            unsafe {
                free(&mut (*node).ca_name);
                free(&mut node);
            }
        }
        Ok(())
    }

    /// Unlike the other calls, this one returns a positive error number.
    data fn umad_sort_ca_device_list(head: Option<&mut *mut umad_device_node>, size: usize) -> crate::entry::Code {
        let head = given(head)?;
        let mut sorted = nodes(*head);
        if size != 0 && size != sorted.len() {
            return Err(Error::invalid("the list does not have that many entries"));
        }
        // SAFETY: the nodes are live, and their names are terminated.
        unsafe {
            sorted.sort_by_key(|&node| CStr::from_ptr((*node).ca_name.cast()));
            *head = sorted.into_iter().rfold(ptr::null_mut(), |next, node| {
                (*node).next = next;
                node
            });
        }
        Ok(crate::entry::Code(0))
    }

    control fn umad_get_smi_gsi_pairs(into: Growing<[PreferredPort; 2]>, room: usize) -> Value {
        let pairs = devices()?.into_iter().take(room).map(|device| choose(&[device], 0).map(pair));
        Ok(Value(into.store_all(pairs.collect::<Result<Vec<_>>>()?)? as c_int))
    }

    control fn umad_get_smi_gsi_pair_by_ca_name(name: Text, number: u8, into: Out<[PreferredPort; 2]>, _needs_smi: u32) -> isize {
        given(into)?.write(pair(choose(&adapters(name)?, number.into())?));
        Ok(0)
    }
}
