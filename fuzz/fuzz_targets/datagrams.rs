//! Management datagrams from a fuzzer's bytes.

use softib_wire::mad::{MAD_LEN, Mad};

/// Each follows its length less one, and a byte that is the target's to use. Zeros fill it up.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = (Mad, u8)> {
    std::iter::from_fn(move || {
        let (&[last, choice], rest) = bytes.split_first_chunk()?;
        let (mut mad, len) = ([0; MAD_LEN], rest.len().min(usize::from(last) + 1));
        mad[..len].copy_from_slice(&rest[..len]);
        bytes = &rest[len..];
        Some((mad, choice))
    })
}
