//! Asynchronous events.

use softib_provider::abi::verbs::{EVENTS, PORT_EVENTS, Subject};
use softib_provider::{AsyncEvent, Errno};

use super::abi::ibv_async_event;
use super::completions::CompletionQueue;
use super::devices::Context;
use super::queue_pairs::QueuePair;
use super::shared_receives::SharedReceiveQueue;
use crate::entry::{Object, Out, Value, fail, given};
use crate::waiting::wait_for;

fn event_type(event: AsyncEvent) -> Option<u32> {
    let of_port = PORT_EVENTS.iter().find(|(port, _)| port.code() == (event.kind, event.subtype));
    of_port
        .map(|row| row.1)
        .or_else(|| Some(EVENTS.iter().find(|(kind, ..)| *kind == event.kind)?.1))
}

#[unsafe(export_name = "softib_ibv_get_async_event")]
extern "C-unwind" fn ibv_get_async_event(
    context: Option<&Context>,
    into: Out<ibv_async_event>,
) -> Value {
    let (Some(context), Some(into)) = (context, into) else { return fail(Errno::INVAL) };
    loop {
        let event = match wait_for(context.c.async_fd, || context.inner.next_event()) {
            Ok(event) => event,
            Err(errno) => return fail(errno),
        };
        if let Some(event_type) = event_type(event) {
            into.write(ibv_async_event { element: event.token as usize, event_type });
            return Value(0);
        }
    }
}

entry! {
    data fn ibv_ack_async_event(event: Option<&ibv_async_event>) -> () {
        let event = given(event)?;
        let token = event.element as u64;
        let acknowledged = match EVENTS.iter().find(|(_, value, _)| *value == event.event_type).map(|row| row.2) {
            Some(Subject::CompletionQueue) => &Object::<CompletionQueue>::from_token(token).get()?.acknowledged,
            Some(Subject::QueuePair) => &Object::<QueuePair>::from_token(token).get()?.acknowledged,
            Some(Subject::SharedReceiveQueue) => &Object::<SharedReceiveQueue>::from_token(token).get()?.acknowledged,
            Some(Subject::Device) | None => return Ok(()),
        };
        acknowledged.add(1, 0);
        Ok(())
    }
}
