//! Event channels, and what the library does about an event before the program sees it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softib_provider::cm::{CmChannel, CmEvent, CmEventKind as Kind, Received, Terms};
use softib_provider::{Errno, Error, Provider, Result, explain, lock};
use softib_transport::{Address, State};

use super::abi::{Parameters, rdma_cm_event, rdma_conn_param, rdma_event_channel, rdma_ud_param};
use super::ids::{self, Id};
use crate::entry::{List, Object, Out, Value, fail};
use crate::explanations;
use crate::waiting::wait_for;

#[repr(C)]
pub struct Channel {
    c: rdma_event_channel,
    pub inner: Arc<dyn CmChannel>,
}

/// The open channels, by descriptor. Programs destroy a channel while a thread still waits on it,
/// so that thread looks the channel up anew each time. A channel's lock is held while an event is
/// taken, so that a new id's second event cannot overtake its first.
static CHANNELS: Mutex<BTreeMap<c_int, Arc<Mutex<Listed>>>> = Mutex::new(BTreeMap::new());

/// A channel, the token of its C object, and the thread that last looked for an event on it.
type Listed = (Arc<dyn CmChannel>, u64, Option<libc::pthread_t>);

/// Programs such as rping destroy a channel while their event thread is on its way back to waiting on
/// it. On an adapter, destroying the other objects first takes long enough for that thread to get there.
const EVENT_THREADS_LEAD: Duration = Duration::from_millis(10);

#[repr(C)]
pub struct Event {
    pub c: rdma_cm_event,
    /// The id whose destruction waits for this event's acknowledgement, if any.
    counted: std::cell::Cell<Object<Id>>,
    _data: Vec<u8>,
}

impl Event {
    /// The event's status, as the result of a synchronous call.
    pub fn outcome(&self) -> Result<()> {
        let errno = match self.c.status {
            _ if self.c.event == Kind::DeviceRemoved as u32 => Errno::NODEV,
            0 => return Ok(()),
            _ if self.c.event == Kind::Rejected as u32 => Errno::CONNREFUSED,
            // Even the status of a SIDR reply is taken for an error number (`ucma_complete`).
            status => Errno::from_raw_os_error(status.saturating_abs().min(4095)),
        };
        Err(Error::new(errno, "the event says that the call failed"))
    }

    fn settle(&self) {
        if let Some(id) = self.counted.take().optional() {
            id.acknowledged.add(1, 0);
        }
    }
}

/// Converts the peer's terms to this end's point of view, which swaps the two read depths.
fn connection_parameters(terms: &Terms, data: &[u8]) -> Parameters {
    let conn = rdma_conn_param {
        private_data: List::at(if data.is_empty() { std::ptr::null() } else { data.as_ptr() }),
        private_data_len: data.len() as u8,
        responder_resources: terms.initiator_depth,
        initiator_depth: terms.responder_depth,
        flow_control: terms.flow_control.into(),
        retry_count: terms.retry_count,
        rnr_retry_count: terms.rnr_retry,
        srq: terms.srq.into(),
        qp_num: terms.qp.get(),
    };
    let mut parameters =
        datagram_parameters(&Terms::default(), &Address::default(), std::ptr::null(), 0);
    parameters.conn = conn;
    parameters
}

fn datagram_parameters(
    terms: &Terms,
    address: &Address,
    data: *const u8,
    len: usize,
) -> Parameters {
    let (private_data, private_data_len) = (List::at(data), len as u8);
    Parameters {
        ud: rdma_ud_param {
            private_data,
            private_data_len,
            ah_attr: address.into(),
            qp_num: terms.qp.get(),
            qkey: terms.qkey,
        },
    }
}

/// Updates the id and its QP for an event, and returns the kind of event that the program is to
/// see.
fn react(id: &Id, event: &CmEvent) -> Result<Kind> {
    match event.kind {
        _ if event.is_injected => {}
        Kind::AddressResolved => id.show(&event.ends)?,
        Kind::RouteResolved | Kind::Request => {
            id.show(&event.ends)?;
            id.show_path(&event.ends.path);
            lock(&id.state).requested = event.terms;
        }
        Kind::Reply if id.has_queue_pair() => {
            // The peer hears of a failure only when the id is destroyed (`ucma_process_conn_resp`).
            id.inner.establish(&[]).inspect_err(|_| id.fail_queue_pair())?;
            id.show_state(State::ReadyToSend);
            return Ok(Kind::Established);
        }
        Kind::Rejected if id.has_queue_pair() => {
            _ = id.inner.disconnect(&[]);
            id.show_state(State::Error);
        }
        Kind::Joined => id.attach(event)?,
        Kind::DeviceRemoved => super::devices::forget(id.c.verbs.get()),
        _ => {}
    }
    Ok(event.kind)
}

/// Builds the C event for an event that was taken from `channel`. A listener that is migrating to
/// `channel` may not point to it yet.
fn present(
    channel: Object<Channel>,
    Received { event, mut data, new_id, .. }: Received,
) -> Result<Object<Event>> {
    let listen_id = ids::claim(event.listener.0);
    let object = match new_id {
        Some(inner) => {
            let listener @ Id { c, space, .. } = listen_id.get()?;
            let new = ids::wrap(inner, channel, c.context.get(), *space, c.qp_type)?;
            if lock(&listener.state).is_synchronous
                && let Err(error) = new.get()?.migrate(Object::NULL)
            {
                listener.acknowledged.add(1, 0);
                return ids::destroy(new).and(Err(error));
            }
            new
        }
        None => ids::claim(event.id.0),
    };
    let id = object.get()?;
    let (kind, status) = match (react(id, &event), event.kind) {
        (Ok(kind), _) => (kind, event.status),
        (Err(error), kind) => {
            let failure = match kind {
                Kind::AddressResolved => Kind::AddressError,
                Kind::RouteResolved => Kind::RouteError,
                Kind::Joined => Kind::MulticastError,
                _ => Kind::ConnectError,
            };
            // librdmacm passes on the -1 that its own call has returned.
            (failure, if kind == Kind::Reply { -1 } else { -error.errno.raw_os_error() })
        }
    };
    let fault =
        event.names_fault.then(|| String::from_utf8_lossy(&std::mem::take(&mut data)).into_owned());
    let terms = &event.terms;
    let address = &event.ends.path.address;
    let param = match event.kind {
        Kind::User => Parameters { arg: event.argument },
        Kind::Joined | Kind::MulticastError => {
            datagram_parameters(terms, address, id.group_context(event.argument), 0)
        }
        Kind::Request | Kind::Established | Kind::Unreachable if id.is_datagram() => {
            datagram_parameters(terms, address, data.as_ptr(), data.len())
        }
        Kind::Request | Kind::Reply => connection_parameters(terms, &data),
        other => {
            data.truncate(if other == Kind::Rejected { usize::MAX } else { 0 });
            connection_parameters(&Terms::default(), &data)
        }
    };
    let counted = if event.listener.some().is_some() { listen_id } else { object };
    if explain::is_on() {
        let name = NAMES.get(kind as usize).map_or("an event", |name| name.trim_end_matches('\0'));
        counted.get()?.acknowledged.hand_out(name);
        explanations::connection_event(name, kind, status, &event, fault.as_deref());
    }
    let c = rdma_cm_event { id: object, listen_id, event: kind as u32, status, param };
    Object::create(|_| Ok(Event { c, counted: counted.into(), _data: data }))
}

/// Once the daemon has gone, gives each id on the channel one `DEVICE_REMOVAL` event.
fn farewell(channel: u64) -> Option<Result<Object<Event>>> {
    let id = ids::claim_first(|id| {
        id.c.channel.get().token() == channel
            && !std::mem::replace(&mut lock(&id.state).is_removed, true)
    })?;
    let param = connection_parameters(&Terms::default(), &[]);
    let c = rdma_cm_event {
        id,
        listen_id: Object::NULL,
        event: Kind::DeviceRemoved as u32,
        status: 0,
        param,
    };
    Some(Object::create(|_| Ok(Event { c, counted: id.into(), _data: Vec::new() })))
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

fn next(descriptor: c_int) -> Result<Option<Object<Event>>> {
    let channel = lock(&CHANNELS)
        .get(&descriptor)
        .cloned()
        .ok_or(Error::new(Errno::BADF, "the channel has been destroyed"))?;
    let (channel, token, reader) = &mut *lock(&channel);
    *reader = Some(this_thread());
    match channel.next_event() {
        Err(error) if error.errno == Errno::IO => farewell(*token).unwrap_or(Err(error)).map(Some),
        received => received?.map(|taken| present(Object::from_token(*token), taken)).transpose(),
    }
}

/// Waits for the next event of a synchronous id. The event counts as acknowledged at once.
///
/// The thread may be cancelled here, unless the caller has disabled cancellation.
pub fn take_settled(channel: Object<Channel>) -> Result<Object<Event>, Errno> {
    let descriptor = channel.optional().ok_or(Errno::INVAL)?.c.fd;
    let event = wait_for(descriptor, || next(descriptor))?;
    event.optional().map(Event::settle);
    Ok(event)
}

#[unsafe(export_name = "softib_rdma_get_cm_event")]
extern "C-unwind" fn rdma_get_cm_event(
    channel: Object<Channel>,
    into: Out<Object<Event>>,
) -> Value {
    let (Some(descriptor), Some(into)) = (channel.optional().map(|channel| channel.c.fd), into)
    else {
        return fail(Errno::INVAL);
    };
    match wait_for(descriptor, || next(descriptor)) {
        Ok(event) => {
            into.write(event);
            Value(0)
        }
        Err(errno) => fail(errno),
    }
}

macro_rules! event_names {
    ($($name:ident)*) => { &[$(concat!("RDMA_CM_EVENT_", stringify!($name), "\0")),*] };
}

const NAMES: &[&str] = event_names! {
    ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST CONNECT_RESPONSE CONNECT_ERROR
    UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL MULTICAST_JOIN MULTICAST_ERROR ADDR_CHANGE
    TIMEWAIT_EXIT ADDRINFO_RESOLVED ADDRINFO_ERROR USER INTERNAL
};

entry! {
    control fn rdma_create_event_channel() -> Object<Channel> {
        let inner = crate::provider().create_cm_channel()?;
        let fd = inner.descriptor().as_raw_fd();
        Object::create(|token| {
            lock(&CHANNELS).insert(fd, Arc::new(Mutex::new((inner.clone(), token, None))));
            Ok(Channel { c: rdma_event_channel { fd }, inner })
        })
    }

    control fn rdma_destroy_event_channel(channel: Object<Channel>) -> () {
        let descriptor = channel.get()?.c.fd;
        let listed = lock(&CHANNELS).get(&descriptor).cloned();
        if listed.and_then(|it| lock(&it).2).is_some_and(|reader| reader != this_thread()) {
            std::thread::sleep(EVENT_THREADS_LEAD);
        }
        lock(&CHANNELS).remove(&descriptor);
        channel.destroy(|channel| channel.inner.destroy()).map(drop)
    }

    data fn rdma_ack_cm_event(event: Object<Event>) -> Value {
        event.get()?.settle();
        event.destroy(|_| Ok(())).map(|_| Value(0))
    }

    control fn rdma_write_cm_event(id: Object<Id>, kind: u32, status: c_int, argument: u64) -> Value {
        if kind != Kind::User as u32 {
            return Err(Error::invalid("a program can write only its own kind of event"));
        }
        id.get()?.inner.post_event(Kind::User, status, argument).map(|()| Value(0))
    }

    data fn rdma_event_str(kind: u32) -> *const c_char {
        const UNKNOWN: &CStr = c"UNKNOWN EVENT";
        Ok(NAMES.get(kind as usize).map_or(UNKNOWN.as_ptr(), |name| name.as_ptr().cast()))
    }
}
