//! The calls that a fault can make fail.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

macro_rules! verbs {
    ($($verb:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
        #[repr(u8)]
        pub enum Verb { $($verb),* }

        impl Verb {
            pub const ALL: &[Self] = &[$(Self::$verb),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$verb => $name),* }
            }
        }
    };
}

verbs! {
    ListDevices "ibv_get_device_list",
    OpenDevice "ibv_open_device",
    QueryPort "ibv_query_port",
    CreateDomain "ibv_alloc_pd",
    DestroyDomain "ibv_dealloc_pd",
    Register "ibv_reg_mr",
    Reregister "ibv_rereg_mr",
    Deregister "ibv_dereg_mr",
    CreateWindow "ibv_alloc_mw",
    DestroyWindow "ibv_dealloc_mw",
    CreateAddressHandle "ibv_create_ah",
    CreateChannel "ibv_create_comp_channel",
    CreateCompletionQueue "ibv_create_cq",
    ResizeCompletionQueue "ibv_resize_cq",
    DestroyCompletionQueue "ibv_destroy_cq",
    Poll "ibv_poll_cq",
    CreateSharedReceiveQueue "ibv_create_srq",
    DestroySharedReceiveQueue "ibv_destroy_srq",
    PostSharedReceive "ibv_post_srq_recv",
    CreateQueuePair "ibv_create_qp",
    ModifyQueuePair "ibv_modify_qp",
    QueryQueuePair "ibv_query_qp",
    DestroyQueuePair "ibv_destroy_qp",
    PostSend "ibv_post_send",
    PostReceive "ibv_post_recv",
    Attach "ibv_attach_mcast",
    Detach "ibv_detach_mcast",
    CreateCmChannel "rdma_create_event_channel",
    CreateId "rdma_create_id",
    Bind "rdma_bind_addr",
    Listen "rdma_listen",
    ResolveAddress "rdma_resolve_addr",
    ResolveRoute "rdma_resolve_route",
    Connect "rdma_connect",
    Accept "rdma_accept",
    Reject "rdma_reject",
    Disconnect "rdma_disconnect",
    Join "rdma_join_multicast",
}

impl Verb {
    /// In the word of verbs that some fault is counting.
    #[inline]
    pub const fn bit(self) -> u64 {
        1 << self as u8
    }

    pub fn has_adapter(self) -> bool {
        self != Self::ListDevices && self.name().starts_with("ibv_")
    }
}
