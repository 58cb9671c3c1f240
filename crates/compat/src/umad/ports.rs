//! Open ports, their agents, and sending and receiving.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use softib_provider::{AgentSetup, Envelope, Errno, Error, MadPort, Result, lock};
use softib_wire::mad::{self, class};

use super::abi::{ib_user_mad, umad_reg_attr};
use super::adapters::find_port;
use super::buffers::HEADER_LEN;
use crate::entry::{Code, Out, Text, fail, given};
use crate::waiting::{attempt, wait_until_readable};

const MAX_AGENTS: usize = 32;

/// The OUI for a vendor class that is registered without one.
const OPENFABRICS_OUI: u32 = 0x00_1405;

struct OpenPort {
    inner: Arc<dyn MadPort>,
    /// The port's agents. Programs use an agent's id as an index, so the id is its index here.
    agents: [Option<(u32, AgentSetup)>; MAX_AGENTS],
}

/// The open ports by descriptor, which is also the port's id.
static PORTS: Mutex<BTreeMap<c_int, OpenPort>> = Mutex::new(BTreeMap::new());

fn with_port<T>(id: c_int, act: impl FnOnce(&mut OpenPort) -> Result<T>) -> Result<T> {
    act(lock(&PORTS).get_mut(&id).ok_or(Error::invalid("the port is not open"))?)
}

fn find_agent(id: c_int, agent: c_int) -> Result<(Arc<dyn MadPort>, u32, AgentSetup)> {
    with_port(id, |port| {
        let found = port.agents.get(agent as usize).copied().flatten();
        found
            .map(|(agent, setup)| (port.inner.clone(), agent, setup))
            .ok_or(Error::invalid("there is no such agent"))
    })
}

fn register(id: c_int, setup: AgentSetup, rmpp_version: u8) -> Result<usize> {
    if rmpp_version > 1 {
        return Err(Error::invalid(format!("there is no version {rmpp_version} of RMPP")));
    }
    if class::has_oui(setup.class) && setup.oui == 0 {
        return Err(Error::invalid("a vendor's class needs an OUI"));
    }
    let inner = with_port(id, |port| Ok(port.inner.clone()))?;
    let agent = inner.register(setup)?;
    with_port(id, |port| {
        let slot = port
            .agents
            .iter()
            .position(Option::is_none)
            .ok_or(Error::new(Errno::NOMEM, "the port has too many agents"))?;
        port.agents[slot] = Some((agent, setup));
        Ok(slot)
    })
}

/// Registers an agent for the older calls, which report every refusal with the same error number.
fn register_or_deny(
    id: c_int,
    setup: AgentSetup,
    rmpp_version: u8,
    methods: Option<&[u64; 2]>,
) -> Result<isize> {
    with_port(id, |_| Ok(()))?;
    let registered = register(
        id,
        AgentSetup {
            methods: methods.copied().unwrap_or_default(),
            rmpp: rmpp_version != 0,
            ..setup
        },
        rmpp_version,
    );
    registered.map(|slot| slot as isize).map_err(|error| Error { errno: Errno::PERM, ..error })
}

entry! {
    control fn umad_open_port(name: Text, number: c_int) -> isize {
        let inner = find_port(name, number)?.open_management()?;
        let id = inner.descriptor().as_raw_fd();
        // If the program closed an earlier port's descriptor itself, that must not be closed again.
        std::mem::forget(lock(&PORTS).insert(id, OpenPort { inner, agents: [None; MAX_AGENTS] }));
        Ok(id as isize)
    }

    control fn umad_open_smi_port(name: Text, number: c_int) -> isize {
        Ok(umad_open_port(name, number))
    }

    control fn umad_close_port(id: c_int) -> isize {
        let closed = lock(&PORTS).remove(&id);
        closed.map(|_| 0).ok_or(Error::invalid("the port is not open"))
    }

    data fn umad_get_fd(id: c_int) -> isize {
        with_port(id, |_| Ok(id as isize))
    }

    control fn umad_register(id: c_int, class: c_int, version: c_int, rmpp_version: u8, methods: Option<&[u64; 2]>) -> isize {
        let setup = AgentSetup::new(class as u8, version as u8, 0);
        register_or_deny(id, AgentSetup { oui: OPENFABRICS_OUI, ..setup }, rmpp_version, methods)
    }

    control fn umad_register_oui(
        id: c_int,
        class: c_int,
        rmpp_version: u8,
        oui: Option<&[u8; 3]>,
        methods: Option<&[u64; 2]>,
    ) -> isize {
        let class = u8::try_from(class).ok().filter(|&class| class::has_oui(class));
        let class = class.ok_or(Error::invalid("the class is not a vendor's"))?;
        let &[high, middle, low] = given(oui)?;
        let oui = u32::from_be_bytes([0, high, middle, low]);
        register_or_deny(id, AgentSetup { oui, ..AgentSetup::new(class, 1, 0) }, rmpp_version, methods)
    }

    control fn umad_register2(id: c_int, attributes: Option<&mut umad_reg_attr>, into: Out<u32>) -> Code {
        const OWN_RMPP: u32 = 1;
        let attributes = given(attributes)?;
        let into = given(into)?;
        if attributes.flags & !OWN_RMPP != 0 {
            attributes.flags = OWN_RMPP;
            return Err(Error::invalid("the flags are not all known"));
        }
        let umad_reg_attr { mgmt_class: class, mgmt_class_version: version, method_mask: methods, oui, .. } = *attributes;
        if class::has_oui(class) && oui >> 24 != 0 {
            return Err(Error::invalid("an OUI has 24 bits"));
        }
        let rmpp = attributes.rmpp_version != 0 && attributes.flags != OWN_RMPP;
        let registered = register(id, AgentSetup { methods, oui, class, version, rmpp, padding: 0 }, attributes.rmpp_version);
        let taken = |error: Error| if error.errno == Errno::BUSY { Error::invalid(error.reason) } else { error };
        into.write(registered.map_err(taken)? as u32);
        Ok(Code(0))
    }

    control fn umad_unregister(id: c_int, slot: c_int) -> isize {
        let (inner, agent, _) = find_agent(id, slot)?;
        with_port(id, |port| Ok(port.agents[slot as usize].take()))?;
        inner.unregister(agent).map(|()| 0)
    }

    data fn umad_send(id: c_int, slot: c_int, buffer: *mut ib_user_mad, length: c_int, timeout_ms: c_int, retries: c_int) -> isize {
        let (inner, agent, setup) = find_agent(id, slot)?;
        let length = usize::try_from(length).ok().filter(|&length| length >= mad::rmpp::LEN && !buffer.is_null());
        let length = length.ok_or(Error::invalid("a datagram is shorter than its headers"))?;
        // SAFETY: the C caller vouches for the header, and for `length` bytes after it.
        let (header, message) = unsafe { (&mut *buffer, std::slice::from_raw_parts(buffer.add(1).cast::<u8>(), length)) };
        if length > mad::MAD_LEN && !(setup.rmpp && mad::is_rmpp(message)) {
            return Err(Error::invalid("only a multi-packet transfer can be longer than a packet"));
        }
        // As an unsigned number, a negative timeout is as good as for ever.
        (header.agent_id, header.timeout_ms, header.retries) = (slot as u32, timeout_ms as u32, retries as u32);
        let envelope = Envelope::new(agent, (&header.addr).into());
        inner.send(&Envelope { timeout_ms: header.timeout_ms, retries: header.retries, ..envelope }, message).map(|()| 0)
    }
}

fn wait(id: c_int, timeout_ms: c_int) -> Result<(), Errno> {
    attempt(|| with_port(id, |_| Ok(())))?;
    wait_until_readable(id, timeout_ms)?.then_some(()).ok_or(Errno::TIMEDOUT)
}

/// A wait that a signal ends returns `-EIO`, and leaves `EINTR` in `errno`.
fn fail_wait(errno: Errno) -> isize {
    let negated = fail(errno);
    if errno == Errno::INTR { -libc::EIO as isize } else { negated }
}

#[unsafe(export_name = "softib_umad_poll")]
extern "C-unwind" fn umad_poll(id: c_int, timeout_ms: c_int) -> isize {
    wait(id, timeout_ms).map_or_else(fail_wait, |()| 0)
}

/// The header of the next message for an agent that is still there.
fn next_message(id: c_int, into: &mut [u8]) -> Result<Option<ib_user_mad>> {
    let inner = with_port(id, |port| Ok(port.inner.clone()))?;
    while let Some((envelope, length)) = inner.receive(into)? {
        let is_meant = |slot: &Option<(u32, AgentSetup)>| {
            slot.is_some_and(|(agent, _)| agent == envelope.agent)
        };
        match with_port(id, |port| Ok(port.agents.iter().position(is_meant)))? {
            Some(slot) => return Ok(Some(ib_user_mad::of(slot as u32, envelope, length))),
            None if length > into.len() => drop(inner.receive(&mut vec![0; length])?),
            None => {}
        }
    }
    Ok(None)
}

#[unsafe(export_name = "softib_umad_recv")]
extern "C-unwind" fn umad_recv(
    id: c_int,
    buffer: *mut ib_user_mad,
    length: Option<&mut c_int>,
    timeout_ms: c_int,
) -> isize {
    let Some(length) = length.filter(|length| **length >= 0 && !buffer.is_null()) else {
        return fail(Errno::INVAL);
    };
    let room = *length as usize;
    // SAFETY: the C caller vouches for the header, and for `length` bytes after it.
    let into = unsafe { std::slice::from_raw_parts_mut(buffer.add(1).cast::<u8>(), room) };
    let header = loop {
        match attempt(|| next_message(id, into)) {
            Ok(Some(header)) => break header,
            Ok(None) if timeout_ms == 0 => return fail(Errno::AGAIN),
            Ok(None) => {}
            Err(errno) => return fail(errno),
        }
        if let Err(errno) = wait(id, timeout_ms) {
            return fail_wait(errno);
        }
    };
    // SAFETY: as above.
    unsafe { buffer.write(header) };
    *length = (header.length as usize - HEADER_LEN) as c_int;
    match *length as usize <= room {
        true => header.agent_id as isize,
        false => fail(if room < mad::MAD_LEN { Errno::INVAL } else { Errno::NOSPC }),
    }
}
