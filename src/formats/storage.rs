//! Bytes that can be read in any order, by several threads at once.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::watch::Progress;
use crate::base::text::{excerpt_of, printable};
use crate::{Error, Place, Result};

/// Bytes that can be read only in order.
pub(crate) type Stream = Box<dyn Read + Send>;

/// A file is read, and not mapped: a map ends the whole process if another program shortens the file.
#[derive(Clone)]
pub(crate) enum Storage {
    Memory(Bytes),
    File { file: Arc<File>, range: Range<u64>, progress: Option<Progress> },
}

impl Storage {
    /// The rest of `stream`, from the input `name`: in memory if it is small, and otherwise in a file with no name.
    pub fn spool(name: &str, mut stream: impl Read) -> Result<Self> {
        const IN_MEMORY: usize = 4 << 20;
        let mut fill = |part: &mut Vec<u8>| {
            part.clear();
            stream.by_ref().take(IN_MEMORY as u64).read_to_end(part).map_err(|source| read_error(name, source))
        };
        let mut part = Vec::new();
        if fill(&mut part)? < IN_MEMORY {
            return Ok(Self::Memory(part.into()));
        }
        let failed = |source| temporary_error(name, source);
        let (mut file, mut length) = (tempfile::tempfile().map_err(failed)?, 0);
        while !part.is_empty() {
            file.write_all(&part).map_err(failed)?;
            length += part.len() as u64;
            fill(&mut part)?;
        }
        Ok(Self::File { file: Arc::new(file), range: 0..length, progress: None })
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { range, .. } => range.end - range.start,
        }
    }

    /// `length` of the bytes, from `start` on. Nothing is read yet.
    pub fn part(&self, start: u64, length: u64) -> io::Result<Self> {
        let end = start.checked_add(length).filter(|&end| end <= self.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(match self.clone() {
            Self::Memory(bytes) => Self::Memory(bytes.slice(start as usize..end as usize)),
            Self::File { file, range, progress } => {
                Self::File { file, range: range.start + start..range.start + end, progress }
            }
        })
    }

    pub fn read(&self, start: u64, length: usize) -> io::Result<Bytes> {
        let part = self.part(start, length as u64)?;
        if let Self::Memory(bytes) = part {
            return Ok(bytes);
        }
        let mut bytes = vec![0; length];
        part.reader().read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    pub fn reader(&self) -> StorageReader {
        StorageReader { storage: self.clone(), position: 0 }
    }
}

pub(crate) struct StorageReader {
    storage: Storage,
    position: u64,
}

impl Read for StorageReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.storage.len());
        let room = (self.storage.len() - start).min(buffer.len() as u64) as usize;
        let read = match &self.storage {
            Storage::Memory(bytes) => (&bytes[start as usize..]).read(buffer)?,
            Storage::File { file, range, progress } => {
                #[cfg(unix)]
                let read = std::os::unix::fs::FileExt::read_at(&**file, &mut buffer[..room], range.start + start)?;
                #[cfg(windows)]
                let read = std::os::windows::fs::FileExt::seek_read(&**file, &mut buffer[..room], range.start + start)?;
                progress.iter().for_each(|progress| progress(read as u64));
                read
            }
        };
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for StorageReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.storage.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// What messages call the file at `path`.
pub(crate) fn display_name(path: &Path) -> Arc<str> {
    if path == Path::new("-") { "standard input".into() } else { printable(&path.to_string_lossy()).into() }
}

/// The system's errors stay what they are. A decoder's are about the data.
pub(crate) fn read_error(name: &str, source: io::Error) -> Error {
    match source.raw_os_error() {
        Some(_) => Error::Io { path: name.into(), source },
        None => damaged(name, source),
    }
}

/// For an error that a format's library gives.
pub(crate) fn damaged(name: &str, error: impl std::fmt::Display) -> Error {
    let error = excerpt_of(&error.to_string(), 400);
    Place::whole(name).error(format!("the file is cut short or damaged ({error})"))
}

/// Blames the temporary folder, and not the file that `what` names.
pub(crate) fn temporary_error(what: &str, source: io::Error) -> Error {
    let folder = display_name(&std::env::temp_dir());
    Error::Io { path: format!("cannot hold {what} in the temporary folder {folder} (TMPDIR sets it)"), source }
}
