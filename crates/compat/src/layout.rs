//! Declares C structures, and tests them against the installed headers.

use std::cell::UnsafeCell;

/// A field whose name starts with `_` stands for members that are not used here. `as "a.b"` gives
/// the name in C of one that lies in a union.
macro_rules! c_structs {
    ($header:literal $($(#[$meta:meta])* struct $name:ident {
        $($field:ident $(as $c_name:literal)?: $type:ty),* $(,)?
    })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[allow(non_camel_case_types)]
            pub struct $name { $(pub $field: $type),* }
        )*

        #[test]
        fn layouts_match_the_installed_header() {
            let mut facts = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                facts.push((format!("sizeof({name})"), size_of::<$name>() as u64));
                $(
                    let field = [$($c_name,)? stringify!($field)][0];
                    if !field.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field);
                        facts.push((format!("offsetof({name}, {field})"), offset as u64));
                        facts.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$type>() as u64));
                    }
                )*
            )*
            $crate::layout::assert_in_c($header, facts);
        }
    };
}

/// A `pthread_mutex_t` in a structure that C can see.
#[repr(transparent)]
pub struct CMutex(UnsafeCell<libc::pthread_mutex_t>);

impl CMutex {
    pub fn lock(&self) {
        // SAFETY: it is initialised, and does not move while it is in use.
        unsafe { libc::pthread_mutex_lock(self.0.get()) };
    }

    pub fn unlock(&self) {
        // SAFETY: as for `lock`. The C caller pairs the calls that lead to each.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

impl Default for CMutex {
    fn default() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER))
    }
}

/// A `pthread_cond_t` in a structure that C can see.
#[repr(transparent)]
pub struct CCondition(UnsafeCell<libc::pthread_cond_t>);

impl Default for CCondition {
    fn default() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_COND_INITIALIZER))
    }
}

/// `text` in a C array, cut short if need be to leave room for the terminator.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| {
        text.as_bytes().get(index).copied().filter(|_| index < N - 1).unwrap_or(0)
    })
}

/// Has the C compiler check that each expression has its value.
#[cfg(test)]
pub fn assert_in_c(header: &str, facts: impl IntoIterator<Item = (impl std::fmt::Display, u64)>) {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    for (expression, value) in facts {
        source +=
            &format!("_Static_assert({expression} == {value}, \"{expression} is not {value}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
