//! What the kernel says of this process's mappings.
//!
//! It is asked through the calling thread: `/proc/self` shows nothing once the first thread has ended.

use std::fs::File;
use std::io::{BufRead, BufReader};

use arrayvec::ArrayString;
use rustix::mm::MprotectFlags;

use super::{Pages, overlap, page_size};

#[derive(Clone, Debug)]
pub struct Mapping {
    pub pages: Pages,
    pub protection: MprotectFlags,
    pub shared: bool,
    pub offset: u64,
    pub inode: u64,
    pub name: String,
    /// The kernel's two-letter flags. Only [`detailed`] fills these in.
    flags: ArrayString<192>,
    pub protection_key: bool,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (rights, offset, _device, inode) =
            (fields.next()?, fields.next()?, fields.next()?, fields.next()?);
        let mut protection = MprotectFlags::empty();
        protection.set(MprotectFlags::READ, rights.contains('r'));
        protection.set(MprotectFlags::WRITE, rights.contains('w'));
        protection.set(MprotectFlags::EXEC, rights.contains('x'));
        Some(Self {
            pages: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            protection,
            shared: rights.ends_with('s'),
            offset: u64::from_str_radix(offset, 16).ok()?,
            inode: inode.parse().ok()?,
            name: fields.next().unwrap_or_default().trim().to_owned(),
            flags: ArrayString::new(),
            protection_key: false,
        })
    }

    pub fn flags(&self) -> impl Iterator<Item = &str> {
        self.flags.split_whitespace()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags().any(|found| found == flag)
    }

    /// As a forked child has it, and with nothing on the heap.
    pub fn inherited(self) -> Self {
        let flags = ArrayString::from(&self.flags.replace("lo", "")).unwrap_or_default();
        Self { flags, name: String::new(), ..self }
    }

    pub fn is_anonymous(&self) -> bool {
        !self.shared && self.inode == 0
    }

    /// The part of it that lies in `pages`.
    pub fn within(&self, pages: &Pages) -> Option<Self> {
        let part = overlap(&self.pages, pages)?;
        Some(Self {
            offset: self.offset + (part.start - self.pages.start) as u64,
            pages: part,
            ..self.clone()
        })
    }
}

fn read(path: &str, end: usize) -> Option<Vec<Mapping>> {
    let mut mappings = Vec::<Mapping>::new();
    // The kernel works only as far ahead as the buffer asks for.
    for line in BufReader::with_capacity(2048, File::open(path).ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            mappings.last_mut()?.flags = ArrayString::from(flags).ok()?;
        } else if let Some(key) = line.strip_prefix("ProtectionKey:") {
            mappings.last_mut()?.protection_key = key.trim() != "0";
        } else if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            match Mapping::parse(&line)? {
                mapping if mapping.pages.start >= end => break,
                mapping => mappings.push(mapping),
            }
        }
    }
    Some(mappings).filter(|mappings| !mappings.is_empty() || end == 0)
}

pub fn all() -> Option<Vec<Mapping>> {
    read("/proc/thread-self/maps", usize::MAX)
}

/// Those that start below `end`, with their flags. The kernel walks their page tables for this.
pub fn detailed(end: usize) -> Option<Vec<Mapping>> {
    read("/proc/thread-self/smaps", end)
}

/// The parts of `mappings`, which are in order, that lie in `pages`.
pub fn within<'a>(mappings: &'a [Mapping], pages: &'a Pages) -> impl Iterator<Item = Mapping> + 'a {
    let first = mappings.partition_point(|mapping| mapping.pages.end <= pages.start);
    mappings[first..].iter().map_while(|mapping| mapping.within(pages))
}

/// `msync` could tell in one call, but valgrind would blame the program for every byte in the pages.
pub fn is_mapped(pages: &Pages) -> bool {
    let mut residence = [0u8; 4096];
    let step = residence.len() * page_size();
    pages.clone().step_by(step).all(|start| {
        let len = step.min(pages.end - start);
        // SAFETY: the kernel writes a byte for each page, and there is room for those of a step.
        unsafe { libc::mincore(start as *mut _, len, residence.as_mut_ptr()) == 0 }
    })
}

/// What `/proc/self/status` says that bears on moving pages.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub alone: bool,
    /// A driver holds some pages, and there is no telling which.
    pub pinned: bool,
}

pub fn status() -> Option<Status> {
    let status = std::fs::read("/proc/thread-self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let value =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Some(Status { alone: value("Threads:")? == "1", pinned: value("VmPin:")? != "0" })
}
