//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::c_int;

use softib_provider::cm::{CmEventKind, Patience, PortSpace, Terms};
use softib_provider::{Errno, Error, Result, lock};
use softib_transport::State;
use softib_wire::Qpn;
use softib_wire::mad::cm::reason;

use super::abi::rdma_conn_param;
use super::events::{Channel, Event, rdma_ack_cm_event, take_settled};
use super::ids::{self, Held, Id};
use super::queue_pairs;
use crate::entry::{List, Object, Out, Value, fail};
use crate::waiting::attempt;

/// The read depth that asks for the most available: `RDMA_MAX_RESP_RES` and `RDMA_MAX_INIT_DEPTH`.
const MOST: u8 = 0xff;

/// Reads the terms and the private data from `parameters`. `most` has the depths that replace
/// [`MOST`].
fn read(id: &Id, parameters: Option<&rdma_conn_param>, most: [u8; 2]) -> Result<(Terms, Vec<u8>)> {
    let limit = id.c.verbs.get().get()?.inner.limits().read_depth;
    let asked =
        parameters.map_or([MOST; 2], |given| [given.responder_resources, given.initiator_depth]);
    // The other port spaces are not checked (`ucma_valid_param`).
    let is_checked = id.space == PortSpace::Tcp;
    if is_checked && parameters.is_none() && !id.has_queue_pair() {
        return Err(Error::invalid("an id with no queue pair needs parameters, with a qp_num"));
    }
    if is_checked && asked.iter().any(|&depth| depth != MOST && depth > limit) {
        return Err(Error::invalid(format!("a read depth is above the limit of {limit}")));
    }
    let [responder_depth, initiator_depth] = [0, 1]
        .map(|index| if asked[index] == MOST { most[index].min(limit) } else { asked[index] });
    // The fabric does not know a datagram QP that the program has put into the id.
    let own = id.c.qp.get().optional().map(|queue_pair| queue_pair.inner.number());
    let terms = Terms {
        qp: own.or(parameters.map(|given| Qpn::new(given.qp_num))).unwrap_or_default(),
        responder_depth,
        initiator_depth,
        retry_count: 7,
        rnr_retry: 7,
        ..Terms::default()
    };
    id.adopt_queue_pair()?;
    let Some(given) = parameters else { return Ok((terms, Vec::new())) };
    let terms = Terms {
        retry_count: given.retry_count,
        rnr_retry: given.rnr_retry_count,
        flow_control: given.flow_control != 0,
        srq: given.srq != 0,
        ..terms
    };
    Ok((terms, given.private_data.first(given.private_data_len).unwrap_or_default().to_vec()))
}

fn reject(id: Object<Id>, reason: u16, data: List<u8>, len: u8) -> Result<Value> {
    id.get()?.inner.reject(reason, &[], data.first(len).unwrap_or_default()).map(|()| Value(0))
}

entry! {
    control fn rdma_connect(id: Object<Id>, parameters: Option<&rdma_conn_param>) -> Value {
        let id = &*Held::new(id)?;
        let (terms, data) = read(id, parameters, [MOST; 2])?;
        id.inner.connect(terms, Patience::default(), false, &data)?;
        id.finish()
    }

    control fn rdma_accept(id: Object<Id>, parameters: Option<&rdma_conn_param>) -> Value {
        let id = &*Held::new(id)?;
        let requested = lock(&id.state).requested;
        let (terms, data) = read(id, parameters, [requested.initiator_depth, requested.responder_depth])?;
        let accepted = id.inner.accept(terms, &data);
        if accepted.is_err() && id.is_datagram() {
            id.fail_queue_pair();
        }
        accepted?;
        if id.is_datagram() {
            if lock(&id.state).is_synchronous {
                id.drop_event();
            }
            return Ok(Value(0));
        }
        id.show_state(State::ReadyToSend);
        id.finish()
    }

    control fn rdma_establish(id: Object<Id>) -> Value {
        if id.get()?.has_queue_pair() {
            return Err(Error::invalid("an id with a queue pair establishes its connection by itself"));
        }
        id.get()?.inner.establish(&[]).map(|()| Value(0))
    }

    control fn rdma_reject(id: Object<Id>, data: List<u8>, len: u8) -> Value {
        reject(id, reason::CONSUMER, data, len)
    }

    control fn rdma_reject_ece(id: Object<Id>, data: List<u8>, len: u8) -> Value {
        reject(id, reason::VENDOR_OPTION, data, len)
    }

    control fn rdma_notify(id: Object<Id>, event: c_int) -> Value {
        const ESTABLISHED: c_int = 4;
        const MIGRATED: c_int = 6;
        match event {
            ESTABLISHED => id.get()?.inner.notice_traffic()?,
            MIGRATED => id.get()?.inner.notice_migration()?,
            _ => return Err(Error::invalid("that event is no concern of the connection manager")),
        }
        Ok(Value(0))
    }

    control fn rdma_disconnect(id: Object<Id>) -> Value {
        let id = &*Held::new(id)?;
        id.flush_foreign_queue_pair()?;
        let outcome = id.inner.disconnect(&[]);
        id.show_state(State::Error);
        outcome?;
        id.finish()
    }
}

/// Returns the channel on which a synchronous listener's requests arrive.
fn ready_for_request(listener: &Id) -> Result<Object<Channel>> {
    if !lock(&listener.state).is_synchronous {
        return Err(Error::invalid("the id is not synchronous"));
    }
    listener.drop_event();
    Ok(listener.c.channel.get())
}

/// Returns the new id of a connection request. That id keeps the event.
fn id_of_request(listener: &Id, event: Object<Event>) -> Result<Object<Id>> {
    let new = event.get()?.c.id;
    let kind = event.get()?.c.event;
    if kind != CmEventKind::Request as u32 {
        listener.c.event.set(event);
        event.get()?.outcome()?;
        return Err(Error::invalid("the event is not a request"));
    }
    let template = lock(&listener.state).template;
    if let Some(mut setup) = template
        && let Err(error) = queue_pairs::create(new, listener.c.pd.get(), &mut setup)
    {
        rdma_ack_cm_event(event);
        return ids::destroy(new).and(Err(error));
    }
    new.get()?.c.event.set(event);
    Ok(new)
}

/// Servers cancel the thread that waits here, so it holds nothing that needs dropping.
#[unsafe(export_name = "softib_rdma_get_request")]
extern "C-unwind" fn rdma_get_request(listener: Object<Id>, into: Out<Object<Id>>) -> Value {
    let Some(into) = into else { return fail(Errno::INVAL) };
    let take = || {
        let event = take_settled(attempt(|| ready_for_request(listener.get()?))?)?;
        attempt(|| id_of_request(listener.get()?, event))
    };
    match take() {
        Ok(new) => {
            into.write(new);
            Value(0)
        }
        Err(errno) => fail(errno),
    }
}
