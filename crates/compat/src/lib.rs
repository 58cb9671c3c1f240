//! libibverbs, librdmacm and libibumad as thin entry points over the provider interface.
//!
//! Each entry point has the symbol `softib_` + its C name. `exports.txt` says under which names
//! and versions the linked libraries export them.
//!
//! **Internal to softib:** any release may change this crate. Use `softib-access`.

#[macro_use]
mod entry;
#[macro_use]
mod layout;

mod absent;
mod adoption;
mod verbs;
mod waiting;
