//! Where results go. A file is replaced whole, and only on success.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempPath;

use crate::formats::display_name;
use crate::formats::output::{Encoder, Encoding, Sink};
use crate::{Error, Result};

/// Files that are still being written, for an interrupt to remove.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub(crate) fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where lines of JSON go: a file, or standard output.
///
/// A name that ends in `.gz` or `.zst` is compressed, and one that ends in `.parquet` is converted. A file is as it
/// was until [`commit`](Destination::commit).
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("rollouts.parquet");
/// let mut destination = frontier_opd::io::Destination::create(&path)?;
/// destination.put("{\"student_logp\": [-1], \"teacher_logp\": [-3]}\n")?;
/// destination.commit()?;
/// assert_eq!(frontier_opd::io::read_rollouts(&[path], &Default::default())?[0].disagreement, 2.0);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
pub struct Destination {
    name: String,
    writer: BufWriter<Encoder>,
    /// The file being written, and the one that it will replace.
    replacement: Option<(File, TempPath, PathBuf)>,
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) is_terminal: bool,
}

impl Destination {
    /// Begins the file at `path`.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(Some(path.as_ref()), [])
    }

    /// For an HTML page, which must not replace one of its `inputs`. Without a path, standard output.
    pub fn for_page<'a>(path: Option<&Path>, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        let destination = Self::open(path, inputs)?;
        destination.expect_text("an HTML page").map(|()| destination)
    }

    /// Opens `path`, or standard output, unless it is one of the `inputs`.
    pub(crate) fn open<'a>(path: Option<&Path>, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        let path = path.filter(|path| !["-", "/dev/stdout"].map(Path::new).contains(path));
        let name = path.map_or("standard output".into(), |path| display_name(path).to_string());
        let target = identity(path.unwrap_or(Path::new("/dev/stdout")));
        let is_target =
            |input: &Path| identity(if input == Path::new("-") { Path::new("/dev/stdin") } else { input }) == target;
        if target.is_some() && inputs.into_iter().any(|input| is_target(input)) {
            return Err(Error::Argument(format!("{name} is also an input, and would be lost: write to another file")));
        }
        let encoding = path.map_or(Ok(Encoding::Plain), Encoding::of).map_err(|ending| {
            let written = "The output is plain text, or is compressed as .gz or .zst, or is .parquet";
            Error::Argument(format!("{name}: .{ending} is not written. {written}"))
        })?;
        let opened = match path {
            None => Ok((Box::new(io::stdout()) as Sink, None)),
            Some(path) => create(path),
        };
        let failed = |source| Error::Io { path: name.clone(), source };
        let (sink, replacement) = opened.map_err(failed)?;
        let writer = encoding.encoder(sink).map_err(failed)?;
        let is_terminal = path.is_none() && io::stdout().is_terminal();
        Ok(Self { name, writer: BufWriter::with_capacity(1 << 16, writer), replacement, is_terminal })
    }

    /// Whether what is written stays unseen unless `commit` is called.
    #[cfg(feature = "cli")]
    pub(crate) fn is_held_back(&self) -> bool {
        self.replacement.is_some()
    }

    pub(crate) fn error(&self, source: io::Error) -> Error {
        Error::Io { path: format!("cannot write {}", self.name), source }
    }

    /// Refuses a destination that takes only lines of JSON, for output that is `what` instead.
    pub(crate) fn expect_text(&self, what: &str) -> Result<()> {
        match self.writer.get_ref() {
            Encoder::Parquet(_) => Err(Error::Argument(format!("{}: Parquet cannot hold {what}", self.name))),
            _ => Ok(()),
        }
    }

    /// Appends text: whole lines, each with its newline.
    pub fn put(&mut self, text: &str) -> Result<()> {
        self.writer.write_all(text.as_bytes()).map_err(|source| self.error(source))
    }

    /// Finishes the output, and puts the file in place.
    pub fn commit(mut self) -> Result<()> {
        self.writer.flush().and_then(|()| self.writer.get_mut().finish()).map_err(|source| self.error(source))?;
        let Some((file, temporary, target)) = self.replacement.take() else { return Ok(()) };
        file.sync_all().map_err(|source| self.error(source))?;
        let mut unfinished = unfinished();
        unfinished.retain(|path| **path != *temporary);
        temporary.persist(target).map_err(|failure| self.error(failure.error))
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

type Created = (Sink, Option<(File, TempPath, PathBuf)>);

fn create(path: &Path) -> io::Result<Created> {
    let existing = fs::metadata(path).ok();
    let is_descriptor = ["/dev/fd", "/dev/stderr", "/proc"].iter().any(|start| path.starts_with(start));
    if let Some(existing) = &existing {
        // Also refuses a folder, and a file that may not be written.
        let file = OpenOptions::new().append(true).open(path)?;
        if is_descriptor || !existing.is_file() {
            return Ok((Box::new(file), None));
        }
    }
    // A link stays a link, even one whose file is yet to be made.
    let mut target = std::path::absolute(path)?;
    for _ in 0..40 {
        let Ok(next) = fs::read_link(&target) else { break };
        target = target.with_file_name("").join(next);
    }
    let mut unfinished = unfinished();
    let create = |path: &Path| OpenOptions::new().write(true).create_new(true).open(path);
    let folder = target.parent().unwrap_or(&target);
    let (file, temporary) = tempfile::Builder::new().prefix(".frontier-opd-").make_in(folder, create)?.into_parts();
    unfinished.push(temporary.to_path_buf());
    if let Some(existing) = existing {
        file.set_permissions(existing.permissions())?;
    }
    Ok((Box::new(file.try_clone()?), Some((file, temporary, target))))
}

/// What tells one regular file from another, whatever its name.
#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<PathBuf> {
    fs::canonicalize(path).ok()
}
