//! CQs and their channels.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use softib_provider::profile::Features;
use softib_provider::{Errno, Error, Result};
use softib_transport::Completion;

use super::abi::{
    Function, ibv_comp_channel, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_modify_cq_attr, ibv_wc,
};
use super::devices::Context;
use super::domains::Users;
use super::handles::Handled;
use crate::entry::{Code, Object, Out, Value, fail, given};
use crate::waiting::{Acknowledgements, wait_for};

#[repr(C)]
pub struct Channel {
    c: ibv_comp_channel,
    inner: Arc<dyn softib_provider::Channel>,
}

#[repr(C)]
pub struct Cq {
    c: ibv_cq_ex,
    pub inner: Arc<dyn softib_provider::Cq>,
    pub acknowledged: Acknowledgements,
    /// The completion that the extended interface polled last. `c.mutex` is held from start to end
    /// of a batch.
    current: Cell<ibv_wc>,
    time: Cell<u64>,
    _domain: Option<Users>,
}

impl Handled for Cq {
    fn is_intact(&self) -> bool {
        self.c.handle == self.inner.handle()
    }
}

/// The function that reads one field of the current completion.
macro_rules! reader {
    ($field:ident) => {{
        extern "C" fn read(queue: &Cq) -> u32 {
            queue.current.get().$field.into()
        }
        read as Function
    }};
}

fn create(
    context: Object<Context>,
    entries: u32,
    user_context: *mut c_void,
    channel: Object<Channel>,
    vector: u32,
    domain: Option<Users>,
) -> Result<Object<Cq>> {
    // Vectors make no difference here, but programs spread their CQs over one for each core.
    if vector >= context.get()?.profile().limits.num_comp_vectors {
        return Err(Error::invalid(format!("there is no completion vector {vector}")));
    }
    Object::create(|token| {
        let inner_channel = channel.optional().map(|channel| channel.inner.clone());
        let inner = context.get()?.inner.clone().create_cq(entries, inner_channel, token)?;
        channel.optional().map(|channel| channel.c.refcnt.fetch_add(1, Relaxed));
        let c = ibv_cq_ex {
            context,
            channel,
            cq_context: user_context.into(),
            handle: inner.handle(),
            cqe: inner.capacity().into(),
            mutex: Default::default(),
            cond: Default::default(),
            _acknowledged: Default::default(),
            comp_mask: 0,
            status: 0.into(),
            wr_id: 0.into(),
            start_poll: start_poll as Function,
            next_poll: next_poll as Function,
            end_poll: end_poll as Function,
            read_opcode: reader!(opcode),
            read_vendor_err: reader!(vendor_err),
            read_byte_len: reader!(byte_len),
            read_imm_data: reader!(imm_data),
            read_qp_num: reader!(qp_num),
            read_src_qp: reader!(src_qp),
            read_wc_flags: reader!(wc_flags),
            read_slid: reader!(slid),
            read_sl: reader!(sl),
            read_dlid_path_bits: reader!(dlid_path_bits),
            read_completion_ts: read_time as Function,
            _absent_fields: Default::default(),
            read_completion_wallclock_ns: read_wall_time as Function,
        };
        Ok(Cq {
            c,
            inner,
            acknowledged: Default::default(),
            current: Cell::default(),
            time: 0.into(),
            _domain: domain,
        })
    })
}

entry! {
    control fn ibv_create_comp_channel(context: Object<Context>) -> Object<Channel> {
        let inner = context.get()?.inner.clone().create_channel()?;
        let c = ibv_comp_channel { context, fd: inner.descriptor().as_raw_fd(), refcnt: 0.into() };
        Object::create(|_| Ok(Channel { c, inner }))
    }

    control fn ibv_destroy_comp_channel(channel: Object<Channel>) -> Code {
        channel.destroy(|channel| channel.inner.destroy())
    }

    control fn ibv_create_cq(
        context: Object<Context>,
        entries: u32,
        user_context: *mut c_void,
        channel: Object<Channel>,
        vector: u32,
    ) -> Object<Cq> {
        create(context, entries, user_context, channel, vector, None)
    }

    control fn create_cq_ex(context: Object<Context>, attributes: Option<&ibv_cq_init_attr_ex>) -> Object<Cq> {
        /// The fields of `struct ibv_wc`.
        const STANDARD_FIELDS: u64 = 0x7f;
        const TIMES: u64 = 1 << 7 | 1 << 11;
        const HAS_FLAGS: u32 = 1;
        const HAS_DOMAIN: u32 = 2;
        const SINGLE_THREADED: u32 = 1;
        const IGNORE_OVERRUN: u32 = 2;
        let profile = context.get()?.profile();
        profile.require(Features::CQ_EX, "ibv_create_cq_ex")?;
        let attributes = given(attributes)?;
        if attributes.wc_flags & TIMES != 0 {
            profile.require(Features::TIMESTAMPS, "the times of completions")?;
        }
        let has = |field| attributes.comp_mask & field != 0;
        let flags = if has(HAS_FLAGS) { attributes.flags } else { 0 };
        if has(!(HAS_FLAGS | HAS_DOMAIN)) || flags & !(SINGLE_THREADED | IGNORE_OVERRUN) != 0 {
            return Err(Error::invalid("these completion queue options are not known"));
        }
        if attributes.wc_flags & !(STANDARD_FIELDS | TIMES) != 0 || flags & IGNORE_OVERRUN != 0 {
            return Err(Error::unsupported("these completion queue options"));
        }
        let domain = has(HAS_DOMAIN).then(|| attributes.parent_domain.get()).transpose()?;
        if domain.is_some_and(|domain| !domain.is_parent()) {
            return Err(Error::invalid("parent_domain is a plain protection domain"));
        }
        let domain = domain.map(|domain| domain.users.clone());
        let queue = create(context, attributes.cqe, attributes.cq_context, attributes.channel, attributes.comp_vector, domain)?;
        if attributes.wc_flags & TIMES != 0 {
            queue.get()?.inner.keep_times()?;
        }
        Ok(queue)
    }

    control fn ibv_resize_cq(queue: Object<Cq>, entries: u32) -> Code {
        let queue = queue.looked_up()?;
        queue.inner.resize(entries)?;
        queue.c.cqe.store(queue.inner.capacity(), Relaxed);
        Ok(Code(0))
    }

    control fn modify_cq(queue: Object<Cq>, change: Option<&ibv_modify_cq_attr>) -> Code {
        const MODERATE: u32 = 1;
        match given(change)? {
            ibv_modify_cq_attr { attr_mask: MODERATE, count, period } => queue.looked_up()?.inner.moderate(*count, *period).map(|()| Code(0)),
            _ => Err(Error::invalid("the mask must be IBV_CQ_ATTR_MODERATE")),
        }
    }

    data fn read_time(queue: Object<Cq>) -> u64 {
        Ok(queue.get()?.time.get())
    }

    data fn read_wall_time(queue: Object<Cq>) -> u64 {
        let queue = queue.get()?;
        let age = queue.c.context.get()?.inner.clock()?.saturating_sub(queue.time.get());
        Ok((UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64).saturating_sub(age))
    }

    control fn ibv_destroy_cq(queue: Object<Cq>) -> Code {
        queue.look_up_and_destroy(|queue| {
            queue.acknowledged.wait_for(queue.inner.destroy()?, format_args!("ibv_destroy_cq of completion queue {}", queue.c.handle));
            queue.c.channel.optional().map(|channel| channel.c.refcnt.fetch_sub(1, Relaxed));
            Ok(())
        })
    }

    data fn poll_cq(queue: Object<Cq>, most: c_int, into: Object<ibv_wc>) -> Value {
        let mut next = into.token() as *mut ibv_wc;
        let mut store = |completion: &Completion| {
            // SAFETY: the C caller has room for `most`, and this is called at most that often.
            unsafe { next.write(completion.into()) };
            next = next.wrapping_add(1);
        };
        let count = queue.get()?.inner.poll(most.max(0) as usize, &mut store)?;
        if count > 0 {
            crate::sanitizer::polled();
        }
        Ok(Value(count as c_int))
    }

    data fn start_poll(queue: Object<Cq>, options: Option<&u32>) -> Code {
        if options.is_some_and(|&mask| mask != 0) {
            return Err(Error::invalid("the polling options are not known"));
        }
        let mutex = &queue.get()?.c.mutex;
        mutex.lock();
        let outcome = next_poll(queue);
        if outcome.0 != 0 {
            mutex.unlock();
        }
        Ok(outcome)
    }

    data fn next_poll(queue: Object<Cq>) -> Code {
        let queue = queue.get()?;
        let Some((completion, time)) = queue.inner.poll_timed()? else { return Ok(Code(libc::ENOENT)) };
        crate::sanitizer::polled();
        queue.current.set((&completion).into());
        queue.time.set(time);
        queue.c.status.set(completion.status as u32);
        queue.c.wr_id.set(completion.id);
        Ok(Code(0))
    }

    data fn end_poll(queue: Object<Cq>) -> () {
        queue.get().map(|queue| queue.c.mutex.unlock())
    }

    data fn req_notify_cq(queue: Object<Cq>, solicited_only: c_int) -> Code {
        queue.get()?.inner.arm(solicited_only != 0);
        Ok(Code(0))
    }

    data fn ibv_ack_cq_events(queue: Object<Cq>, count: u32) -> () {
        queue.get().map(|queue| queue.acknowledged.add(0, count))
    }
}

#[unsafe(export_name = "softib_ibv_get_cq_event")]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<&Channel>,
    queue: Out<Object<Cq>>,
    user_context: Out<*mut c_void>,
) -> Value {
    let (Some(channel), Some(queue), Some(user_context)) = (channel, queue, user_context) else {
        return fail(Errno::INVAL);
    };
    match wait_for(channel.c.fd, || channel.inner.next_event()) {
        Ok(token) => {
            let found = queue.write(Object::from_token(token)).optional();
            user_context
                .write(found.map_or(std::ptr::null_mut(), |found| found.c.cq_context.get()));
            Value(0)
        }
        Err(errno) => fail(errno),
    }
}
