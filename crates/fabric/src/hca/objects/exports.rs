//! Exports: the shared files that regions lie in, which the daemon holds so that posters can map them.
//!
//! The daemon maps none of them. A program may shorten its file, and a store past the end would be
//! fatal, so the engine reaches these regions by their addresses as it does private ones.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{FileType, OFlags};
use rustix::process::Resource;
use softib_device::protocol::{
    Backing, ExportId, ExportOpened, FileMapping, Message, MrHandle, OfferFile, OpenExport,
    ProcessHandle, has_record_locks,
};
use softib_device::shared::{Mr, reopen};
use softib_device::{Errno, Error, Result};

use super::process::duplicate;
use crate::reclaim;

/// Each needs a thread that is registering, in an honest client.
const MAX_BATCHES: usize = 1024;
const ENDED_IN_A_REPLY: usize = 4096;

/// A descriptor that counts against the daemon's allowance for them.
struct Held {
    file: Option<OwnedFd>,
    count: Rc<Cell<u64>>,
}

impl AsFd for Held {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("it is taken only on drop").as_fd()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.count.update(|count| count - 1);
        self.file.take().into_iter().for_each(reclaim::close);
    }
}

/// What makes two offers the same.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Piece {
    mapping: FileMapping,
    device: u64,
    inode: u64,
    page_size: u64,
    is_writable: bool,
}

type Batch = Result<Vec<(Piece, Held)>, Backing>;
type Identity = (ProcessHandle, Rc<[Piece]>);

struct Export {
    identity: Identity,
    files: Vec<Held>,
    mrs: u32,
    /// The processes that may have it mapped.
    openers: FxHashSet<ProcessHandle>,
}

#[derive(Default)]
pub struct Exports {
    /// For each process, the files that it has offered and not yet registered.
    batches: FxHashMap<ProcessHandle, FxHashMap<u32, Batch>>,
    live: FxHashMap<ExportId, Export>,
    /// Regions in one pool share an export, so that a poster maps the pool once.
    by_identity: FxHashMap<Identity, ExportId>,
    by_mr: FxHashMap<MrHandle, ExportId>,
    /// For each process, the exports that it is yet to unmap.
    ended: FxHashMap<ProcessHandle, Vec<u64>>,
    /// The processes whose list has grown since [`Exports::take_news`].
    news: Vec<ProcessHandle>,
    last_id: u64,
    held: Rc<Cell<u64>>,
}

/// Whether the mappings follow each other, and have all of the region's bytes between them.
fn covers(pieces: &[Piece], mr: &Mr) -> bool {
    let start = pieces.first().map_or(u64::MAX, |first| first.mapping.address);
    let end = pieces.iter().try_fold(start, |end, Piece { mapping, .. }| {
        end.checked_add(mapping.length).filter(|_| mapping.address == end)
    });
    start <= mr.address && end.is_some_and(|end| end >= mr.address + mr.length)
}

impl Exports {
    fn hold(&self, offer: OfferFile, file: Option<OwnedFd>) -> Result<(Piece, Held), Backing> {
        // The rest of the daemon's descriptors are for what cannot do without.
        let allowance =
            rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let file = file.filter(|_| self.held.get() < allowance).ok_or(Backing::TooManyFiles)?;
        let status = rustix::fs::fstat(&file).map_err(|_| Backing::NoFile)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
            return Err(Backing::NoFile);
        }
        let piece = Piece {
            mapping: offer.mapping,
            device: status.st_dev,
            inode: status.st_ino,
            // For hugetlbfs this is the size of its pages. Elsewhere it does no harm.
            page_size: status.st_blksize as u64,
            is_writable: offer.is_writable,
        };
        self.held.update(|count| count + 1);
        Ok((piece, Held { file: Some(file), count: self.held.clone() }))
    }

    pub fn offer(&mut self, process: ProcessHandle, offer: OfferFile, file: Option<OwnedFd>) {
        let held = self.hold(offer, file);
        let batches = self.batches.entry(process).or_default();
        if batches.len() >= MAX_BATCHES {
            batches.clear();
        }
        match (batches.entry(offer.batch).or_insert(Ok(Vec::new())), held) {
            (Ok(files), Ok(held)) => files.push(held),
            (batch @ Ok(_), Err(reason)) => *batch = Err(reason),
            (Err(_), _) => {}
        }
    }

    pub fn discard(&mut self, process: ProcessHandle, batch: u32) {
        self.batches.entry(process).and_modify(|batches| _ = batches.remove(&batch));
    }

    /// Puts the region `handle` into the export that a batch of offers makes up, or says why not.
    pub fn admit(&mut self, handle: MrHandle, mr: &Mr, batch: u32) -> Result<ExportId, Backing> {
        let offered = self.batches.get_mut(&mr.process).and_then(|batches| batches.remove(&batch));
        let (pieces, files): (Vec<_>, Vec<_>) =
            offered.ok_or(Backing::NoFile)??.into_iter().unzip();
        if !covers(&pieces, mr) {
            return Err(Backing::NoFile);
        }
        let identity = (mr.process, pieces.into());
        let id = match self.by_identity.get(&identity) {
            Some(&id) => id,
            None => self.create(identity, files)?,
        };
        self.live.entry(id).and_modify(|export| export.mrs += 1);
        self.by_mr.insert(handle, id);
        Ok(id)
    }

    fn create(&mut self, identity: Identity, mut files: Vec<Held>) -> Result<ExportId, Backing> {
        for (piece, held) in identity.1.iter().zip(&mut files) {
            // The program's own description would carry its `flock` into every peer.
            let access = if piece.is_writable { OFlags::RDWR } else { OFlags::RDONLY };
            let opened =
                reopen(&*held, access | OFlags::NONBLOCK).map_err(|errno| match errno {
                    Errno::MFILE | Errno::NFILE => Backing::TooManyFiles,
                    _ => Backing::NoFile,
                })?;
            held.file = Some(opened);
            if has_record_locks(held.as_fd()) {
                return Err(Backing::RecordLocks);
            }
        }
        let id = ExportId::MIN.saturating_add(self.last_id);
        self.last_id += 1;
        self.by_identity.insert(identity.clone(), id);
        self.live.insert(id, Export { identity, files, mrs: 0, openers: FxHashSet::default() });
        Ok(id)
    }

    /// For a region that no poster is using any more. Posters unmap an export that has ended.
    pub fn release(&mut self, mr: MrHandle) {
        let Some(id) = self.by_mr.remove(&mr) else { return };
        self.live.entry(id).and_modify(|export| export.mrs -= 1);
        if self.live.get(&id).is_some_and(|export| export.mrs == 0)
            && let Some(Export { identity, openers, .. }) = self.live.remove(&id)
        {
            self.by_identity.remove(&identity);
            for opener in openers {
                self.ended.entry(opener).and_modify(|ended| ended.push(id.get()));
                self.news.push(opener);
            }
        }
    }

    pub fn open(
        &mut self,
        caller: ProcessHandle,
        OpenExport { export, index }: OpenExport,
    ) -> Result<Message> {
        let missing = || Error::new(Errno::NOENT, "there is no such export");
        let export =
            ExportId::new(export).and_then(|id| self.live.get_mut(&id)).ok_or_else(missing)?;
        export.openers.insert(caller);
        self.ended.entry(caller).or_default();
        let pieces = &export.identity.1;
        let (piece, file) =
            pieces.get(index as usize).zip(export.files.get(index as usize)).ok_or_else(missing)?;
        if has_record_locks(file.as_fd()) {
            return Err(Error::new(Errno::BUSY, "the file has fcntl locks"));
        }
        let opened = ExportOpened {
            mapping: piece.mapping,
            address: pieces[0].mapping.address,
            length: pieces.iter().map(|piece| piece.mapping.length).sum(),
            count: pieces.len() as u64,
            alignment: pieces.iter().map(|piece| piece.page_size).fold(1, u64::max),
            is_writable: piece.is_writable,
            padding: Default::default(),
        };
        Ok(Message::reply(&opened).with_descriptors([duplicate(file)?]))
    }

    /// Reads or writes `length` bytes at `address` through the files themselves, as an adapter
    /// reaches pinned pages whatever protection the program has given its mapping since. `copy` gets
    /// each file with an offset in it, and the part of the bytes that lies there.
    pub fn through_files(
        &self,
        export: ExportId,
        address: u64,
        length: usize,
        mut copy: impl FnMut(BorrowedFd<'_>, u64, Range<usize>) -> rustix::io::Result<usize>,
    ) -> Option<()> {
        let export = self.live.get(&export)?;
        for (Piece { mapping, .. }, file) in export.identity.1.iter().zip(&export.files) {
            let start = address.max(mapping.address);
            let end = (address + length as u64).min(mapping.address + mapping.length);
            if start < end {
                let offset = mapping.offset.checked_add(start - mapping.address)?;
                let part = (start - address) as usize..(end - address) as usize;
                // A write past the end would lengthen a file that the program has shortened.
                let size = rustix::fs::fstat(file).ok()?.st_size as u64;
                if size.checked_sub(offset)? < end - start
                    || copy(file.as_fd(), offset, part.clone()) != Ok(part.len())
                {
                    return None;
                }
            }
        }
        Some(())
    }

    /// As many as fit into a reply, and whether more are left.
    pub fn take_ended(&mut self, process: ProcessHandle) -> (Vec<u64>, bool) {
        let ended = self.ended.entry(process).or_default();
        (ended.split_off(ended.len().saturating_sub(ENDED_IN_A_REPLY)), !ended.is_empty())
    }

    /// The processes that have more to unmap than when this was last called.
    pub fn take_news(&mut self) -> Vec<ProcessHandle> {
        std::mem::take(&mut self.news)
    }

    pub fn forget_process(&mut self, process: ProcessHandle) {
        self.batches.remove(&process);
        if self.ended.remove(&process).is_some() {
            self.live.values_mut().for_each(|export| _ = export.openers.remove(&process));
        }
    }
}
