//! Telling the few paths that may lead into the tree from all the others.
//!
//! Allocators and signal handlers open files too, so nothing here allocates or takes a lock.

use std::ffi::{CStr, c_int};
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::CWD;

/// The name of the folder that stands for `/` starts so, by which any path inside it is known.
pub const ROOT_PREFIX: &str = ".softib-root-";

/// Until then, no descriptor and no working folder can be a stand-in.
static HAS_MET_STAND_INS: AtomicBool = AtomicBool::new(false);

/// The program walks the stand-ins by their real names, as `find /tmp` or `rm -r` of a fabric's folder
/// does. It means those files themselves, and must not be led out of them into the real `/sys`.
static WALKS_REAL_NAMES: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = check_working_folder;

extern "C" fn check_working_folder() {
    if folder_path(libc::AT_FDCWD, &mut [0; libc::PATH_MAX as usize])
        .is_some_and(|it| start_in_stand_in(it).is_some())
    {
        meet_stand_ins();
    }
}

pub fn meet_stand_ins() {
    HAS_MET_STAND_INS.store(true, Relaxed);
}

pub fn has_met_stand_ins() -> bool {
    HAS_MET_STAND_INS.load(Relaxed)
}

/// Whether the path ends at the folder that stands for `/`, which every walk from above passes.
#[inline]
pub fn names_a_root(path: &CStr) -> bool {
    let mut parts = path.to_bytes().rsplit(|&byte| byte == b'/');
    parts.find(|part| !part.is_empty()).is_some_and(|it| it.starts_with(ROOT_PREFIX.as_bytes()))
}

pub fn walk_real_names() {
    WALKS_REAL_NAMES.store(true, Relaxed);
}

fn find(bytes: &[u8], wanted: &str) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted.as_bytes())
}

/// Where the path that a stand-in stands for starts, within its own.
pub fn start_in_stand_in(path: &[u8]) -> Option<usize> {
    let root = find(path, ROOT_PREFIX)?;
    Some(root + find(&path[root..], "/")?)
}

/// What a path has to do with the tree.
pub enum Concern<'a> {
    None,
    /// It concerns the tree if the machine claims this name.
    IfClaimed(&'a str),
    Likely,
}

/// For an absolute path.
pub fn concern(path: &str) -> Concern<'_> {
    let mut parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
    match [(); 5].map(|()| parts.next().unwrap_or_default()) {
        ["sys" | "dev", ..] if path.contains("infiniband") => Concern::Likely,
        ["sys", "class", "pci_bus", "", _] | ["sys", "bus", "pci", "devices", ""] => {
            Concern::Likely
        }
        ["sys", "bus", "pci", "drivers", name] if !name.is_empty() => Concern::Likely,
        ["sys", "class", "pci_bus" | "net", name, _] | ["sys", "bus", "pci", "devices", name]
            if !name.is_empty() =>
        {
            Concern::IfClaimed(name)
        }
        ["sys", "devices", bridge, ..] => {
            bridge.strip_prefix("pci").map_or(Concern::None, Concern::IfClaimed)
        }
        _ => Concern::None,
    }
}

#[inline]
pub fn is_worth_a_look(path: &CStr) -> bool {
    match path.to_bytes() {
        [] => false,
        [b'/', b's' | b'd' | b'/' | b'.', ..] => {
            path.to_str().is_ok_and(|it| !matches!(concern(it), Concern::None))
        }
        [b'/', ..] => false,
        relative => has_met_stand_ins() || find(relative, "infiniband").is_some(),
    }
}

/// The real path of a folder's descriptor, or of the working folder.
fn folder_path(folder: c_int, buffer: &mut [u8]) -> Option<&[u8]> {
    let mut name = [0; 40];
    match folder {
        libc::AT_FDCWD => write!(&mut name[..], "/proc/thread-self/cwd"),
        _ => write!(&mut name[..], "/proc/thread-self/fd/{folder}"),
    }
    .ok()?;
    // SAFETY: the call only stores initialised bytes.
    let space = unsafe { &mut *(buffer as *mut [u8] as *mut [MaybeUninit<u8>]) };
    Some(rustix::fs::readlinkat_raw(CWD, CStr::from_bytes_until_nul(&name).ok()?, space).ok()?.0)
}

/// An absolute path for the program's, and whether the program has it relative to a stand-in.
#[derive(Clone, Copy)]
pub struct Absolute<'a> {
    pub path: &'a str,
    pub is_from_stand_in: bool,
}

/// `None` if the path is no concern of the tree.
pub fn absolute<'a>(folder: c_int, path: &'a CStr, buffer: &'a mut [u8]) -> Option<Absolute<'a>> {
    let path = path.to_str().ok()?;
    if path.starts_with('/') {
        return Some(Absolute { path, is_from_stand_in: false });
    }
    let base = folder_path(folder, buffer)?;
    // Programs get the real `/` and `/dev`, so one that is in their stand-ins came by the real name.
    let start = start_in_stand_in(base).filter(|&start| {
        let place = str::from_utf8(&base[start..]).unwrap_or_default();
        !WALKS_REAL_NAMES.load(Relaxed) && !matches!(concern(place), Concern::None)
    });
    let end = base.len() + 1 + path.len();
    write!(buffer.get_mut(end - 1 - path.len()..end)?, "/{path}").ok()?;
    let path = str::from_utf8(&buffer[start.unwrap_or(0)..end]).ok()?;
    let is_from_stand_in = start.is_some();
    (is_from_stand_in || !matches!(concern(path), Concern::None))
        .then_some(Absolute { path, is_from_stand_in })
}
