//! What programs look for outside the libraries: the adapters' files in `/sys` and `/dev`.
//!
//! The C library's calls that take a path are interposed. One that leads into the tree of
//! `softib-sysfs` is redirected to a stand-in in the fabric's folder, which is written at that
//! moment. Any other path is passed on unchanged.

mod candidates;
mod stand_ins;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use self::stand_ins::Use;
use crate::entry::keeping_errno;
use crate::interposing::{Arguments, Call};
use crate::waiting::attempt;

type Buffer = MaybeUninit<[u8; libc::PATH_MAX as usize]>;

/// What a call does with its path. Numbers are positions among its arguments.
#[derive(Clone, Copy)]
struct Shape {
    path: usize,
    /// The argument before the path is the folder that a relative one starts from.
    has_folder: bool,
    last_link: LastLink,
    opens: bool,
}

/// What a call does with a link that the path ends in.
#[derive(Clone, Copy)]
enum LastLink {
    Followed,
    Kept,
    /// It is kept if the argument at this position has this flag.
    KeptBy(usize, c_int),
}

impl Shape {
    const STAT: Self =
        Self { path: 0, has_folder: false, last_link: LastLink::Followed, opens: false };
    const LSTAT: Self = Self { last_link: LastLink::Kept, ..Self::STAT };
    const OPENDIR: Self = Self { opens: true, ..Self::STAT };
    const OPEN: Self = Self::OPENDIR.kept_by(1, libc::O_NOFOLLOW);

    const fn kept_by(self, position: usize, flag: c_int) -> Self {
        Self { last_link: LastLink::KeptBy(position, flag), ..self }
    }

    /// With another argument before all of them.
    const fn shifted(self) -> Self {
        let last_link = match self.last_link {
            LastLink::KeptBy(position, flag) => LastLink::KeptBy(position + 1, flag),
            other => other,
        };
        Self { path: self.path + 1, last_link, ..self }
    }

    const fn at(self) -> Self {
        Self { has_folder: true, ..self.shifted() }
    }

    fn use_in(self, arguments: &Arguments) -> Use {
        let keeps_link = match self.last_link {
            LastLink::Followed => false,
            LastLink::Kept => true,
            LastLink::KeptBy(position, flag) => arguments[position] as c_int & flag != 0,
        };
        Use { keeps_link, opens: self.opens }
    }
}

thread_local! {
    /// The thread is making a stand-in, with calls that must reach the real files.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Writes the path to use in place of `path` into `buffer`. False if there is none, or no fabric.
fn redirect(folder: c_int, path: &CStr, usage: Use, buffer: &mut Buffer) -> bool {
    let buffer = buffer.write([0; size_of::<Buffer>()]);
    let Some(absolute) = candidates::absolute(folder, path, buffer) else { return false };
    if INSIDE.replace(true) {
        return false;
    }
    // No cancellation point comes before this is dropped.
    let mut found = None;
    let find = || stand_ins::destination(absolute, usage).map(|destination| found = destination);
    let _ = keeping_errno(|| attempt(find));
    INSIDE.set(false);
    match found {
        Some(bytes) if bytes.len() < buffer.len() => {
            buffer[..bytes.len()].copy_from_slice(&bytes);
            buffer[bytes.len()] = 0;
            true
        }
        _ => false,
    }
}

/// This is a separate function, so that other paths need no room on the stack for a buffer.
#[inline(never)]
unsafe fn call_redirected(
    call: Call,
    mut arguments: Arguments,
    shape: Shape,
    path: &CStr,
) -> isize {
    let mut buffer = Buffer::uninit();
    let folder = if shape.has_folder { arguments[shape.path - 1] as c_int } else { libc::AT_FDCWD };
    if redirect(folder, path, shape.use_in(&arguments), &mut buffer) {
        arguments[shape.path] = buffer.as_ptr() as usize;
    }
    // SAFETY: the path is terminated, and the rest is the program's own call.
    unsafe { call.with(arguments) }
}

/// # Safety
///
/// The arguments must be the program's own for that call, which has this shape.
unsafe fn forward(call: Call, arguments: Arguments, shape: Shape) -> isize {
    let path = arguments[shape.path] as *const c_char;
    // SAFETY: the path is null or terminated, and the rest is passed on to the caller.
    unsafe {
        match (!path.is_null()).then(|| CStr::from_ptr(path)) {
            Some(path) if candidates::names_a_root(path) && !INSIDE.get() => {
                candidates::walk_real_names();
                call.with(arguments)
            }
            Some(path) if candidates::is_worth_a_look(path) => {
                call_redirected(call, arguments, shape, path)
            }
            _ => call.with(arguments),
        }
    }
}

/// For a call that returns an absolute path, or null: makes a stand-in's path the one that it stands for.
///
/// # Safety
///
/// `returned` must be null, or point to a terminated path that the caller may change.
unsafe fn disguised(returned: isize) -> isize {
    let path = returned as *mut c_char;
    // SAFETY: passed on to the caller. The shorter path is moved to the start, with its terminator.
    unsafe {
        if !path.is_null() && candidates::has_met_stand_ins() {
            let whole = CStr::from_ptr(path).to_bytes();
            if let Some(start) = candidates::start_in_stand_in(whole) {
                std::ptr::copy(path.add(start), path, whole.len() - start + 1);
            }
        }
    }
    returned
}

const FSTATAT: Shape = Shape::STAT.kept_by(2, libc::AT_SYMLINK_NOFOLLOW).at();

interpose! {
    |call, all| forward(call, all, Shape::OPEN) => open open64 __open_2 __open64_2;
    |call, all| forward(call, all, Shape::OPEN.at()) => openat openat64 __openat_2 __openat64_2;
    |call, all| forward(call, all, Shape::OPENDIR) => fopen fopen64 opendir scandir scandir64 chdir;
    |call, all| forward(call, all, Shape::STAT) => access eaccess euidaccess stat stat64 getxattr listxattr;
    |call, all| forward(call, all, Shape::LSTAT) => lstat lstat64 readlink __readlink_chk lgetxattr llistxattr;
    |call, all| forward(call, all, Shape::LSTAT.at()) => readlinkat __readlinkat_chk;
    |call, all| forward(call, all, FSTATAT) => faccessat fstatat fstatat64;
    |call, all| forward(call, all, Shape::STAT.kept_by(1, libc::AT_SYMLINK_NOFOLLOW).at()) => statx;
    |call, all| forward(call, all, Shape::STAT.shifted()) => __xstat __xstat64;
    |call, all| forward(call, all, Shape::LSTAT.shifted()) => __lxstat __lxstat64;
    |call, all| forward(call, all, FSTATAT.shifted()) => __fxstatat __fxstatat64;
    |call, all| disguised(forward(call, all, Shape::STAT)) => realpath __realpath_chk canonicalize_file_name;
    |call: Call, all| disguised(call.with(all)) => getcwd __getcwd_chk;
}
