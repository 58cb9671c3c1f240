//! libibumad.

mod abi;
mod adapters;
mod buffers;
mod names;
mod ports;
