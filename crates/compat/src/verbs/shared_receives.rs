//! Shared receive queues.

use std::sync::Arc;

use softib_provider::{Error, QueueSize};

use super::abi::{ibv_recv_wr, ibv_srq, ibv_srq_attr, ibv_srq_init_attr};
use super::memory::Domain;
use super::posting::post_receives;
use crate::entry::{Code, Object, Out, given};
use crate::waiting::Acknowledgements;

#[repr(C)]
pub struct SharedReceiveQueue {
    pub c: ibv_srq,
    pub inner: Arc<dyn softib_provider::SharedReceiveQueue>,
    pub acknowledged: Acknowledgements,
}

entry! {
    control fn ibv_create_srq(pd: Object<Domain>, setup: Option<&mut ibv_srq_init_attr>) -> Object<SharedReceiveQueue> {
        let (domain, setup) = (pd.get()?, given(setup)?);
        Object::create(|token| {
            let size = QueueSize { depth: setup.attr.max_wr, segments: setup.attr.max_sge };
            let inner = domain.inner.create_shared_receive_queue(size, token)?;
            (setup.attr.max_wr, setup.attr.max_sge) = (inner.size().depth, inner.size().segments);
            let c = ibv_srq {
                context: domain.c.context,
                srq_context: setup.srq_context.into(),
                pd,
                handle: inner.handle(),
                mutex: Default::default(),
                cond: Default::default(),
                events_completed: 0,
            };
            Ok(SharedReceiveQueue { c, inner, acknowledged: Default::default() })
        })
    }

    control fn ibv_modify_srq(queue: Object<SharedReceiveQueue>, attributes: Option<&ibv_srq_attr>, mask: u32) -> Code {
        const DEPTH: u32 = 1;
        const LIMIT: u32 = 2;
        match mask {
            0 => {}
            LIMIT => queue.get()?.inner.set_limit(given(attributes)?.srq_limit)?,
            _ if mask & !LIMIT == DEPTH => return Err(Error::unsupported("resizing a shared receive queue")),
            _ => return Err(Error::invalid(format!("the mask {mask:#x} is not known"))),
        }
        Ok(Code(0))
    }

    control fn ibv_query_srq(queue: Object<SharedReceiveQueue>, into: Out<ibv_srq_attr>) -> Code {
        let inner = &queue.get()?.inner;
        let size = inner.size();
        given(into)?.write(ibv_srq_attr { max_wr: size.depth, max_sge: size.segments, srq_limit: inner.limit() });
        Ok(Code(0))
    }

    control fn ibv_destroy_srq(queue: Object<SharedReceiveQueue>) -> Code {
        queue.destroy(|queue| queue.inner.destroy().map(|reported| queue.acknowledged.wait_for(reported)))
    }

    data fn post_srq_recv(queue: Object<SharedReceiveQueue>, first: Object<ibv_recv_wr>, refused: Out<Object<ibv_recv_wr>>) -> Code {
        let inner = &queue.get()?.inner;
        post_receives(first, refused, |id, segments| inner.post(id, segments))
    }
}
