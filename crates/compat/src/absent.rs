//! What stands behind the calls that softib does not have, or has no need for. Each is exported
//! under many names, and ignores whatever arguments it is given.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;

use softib_provider::Errno;

use crate::entry::{Code, fail};

#[unsafe(export_name = "softib_zero")]
extern "C" fn zero() -> isize {
    0
}

#[unsafe(export_name = "softib_errno")]
extern "C" fn errno() -> Code {
    fail(Errno::OPNOTSUPP)
}

/// As wide as `ssize_t`, which some of the calls return.
#[unsafe(export_name = "softib_minus_one")]
extern "C" fn minus_one() -> isize {
    fail::<()>(Errno::OPNOTSUPP);
    -1
}

#[unsafe(export_name = "softib_null")]
extern "C" fn null() -> *mut c_void {
    fail(Errno::OPNOTSUPP)
}

/// For rsockets.
#[unsafe(export_name = "softib_no_system")]
extern "C" fn no_system() -> isize {
    fail::<()>(Errno::NOSYS);
    -1
}

/// Vendors' libraries refer to this variable.
#[unsafe(export_name = "softib_verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: AtomicBool = AtomicBool::new(true);
