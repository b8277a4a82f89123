//! One pass over files of any format, chunk by chunk and in order.

use std::path::Path;
use std::sync::Arc;

use super::arrays::{Array, read_safetensors};
use super::fields::Field;
use super::json::{Cursor, utf8};
use super::jsonl::Parser;
use super::meta::Meta;
use super::npz::read_npz;
use super::ordered::in_order;
use super::place::At;
use super::record::{Names, Object};
use super::response::Chunk;
use super::source::{Content, Source};
use super::split::Splitter;
use super::table::Table;
use super::{Fields, Place, ReadOptions, Role};
use crate::{Error, Result, base::threads};

/// Past this many, threads only wait for the one that reads.
const MOST_THREADS: usize = 16;

pub(crate) struct Scan<'a> {
    pub role: Role,
    pub options: &'a ReadOptions,
    /// Whether to go on after a bad record.
    pub every_problem: bool,
}

impl Scan<'_> {
    /// Passes every chunk of every file to `sink`. What ends one file early goes to `failed`, which may go on.
    pub fn files(
        &self,
        paths: &[impl AsRef<Path>],
        mut sink: impl FnMut(Chunk) -> Result<()> + Send,
        mut failed: impl FnMut(Error) -> Result<()>,
    ) -> Result<()> {
        self.options.scoring.device.describe()?;
        let (mut metas, mut complete) = (self.options.meta.iter(), true);
        for path in paths {
            let read = Source::open(path.as_ref(), self.options.progress.as_ref()).and_then(|source| {
                if matches!(source.content, Content::Json(_)) || self.options.meta.is_empty() {
                    return self.file(source, None, &mut sink);
                }
                self.file(source, Some(metas.next().ok_or_else(one_meta_each)?.as_path()), &mut sink)
            });
            complete &= read.is_ok();
            read.or_else(&mut failed)?;
        }
        if self.role == Role::Rollouts && complete && metas.next().is_some() { Err(one_meta_each()) } else { Ok(()) }
    }

    fn threads(&self, bytes: Option<u64>) -> usize {
        let useful = bytes.map_or(MOST_THREADS, |bytes| (bytes >> 20).min(MOST_THREADS as u64) as usize);
        threads::count(self.options.scoring.threads, useful)
    }

    fn file(&self, source: Source, meta: Option<&Path>, sink: impl FnMut(Chunk) -> Result<()> + Send) -> Result<()> {
        let Source { name, content, plain_size } = source;
        let Self { role, options, every_problem } = *self;
        let whole = Place::new(&name, At::File);
        let arrays = match content {
            Content::Json(stream) => {
                let names = Names::new(&options.fields, role == Role::Trials);
                let parser = Parser { name: &name, names, role, options, every_problem };
                let blocks = Splitter::new(name.clone(), stream);
                return in_order(self.threads(plain_size), blocks, |packed, block| parser.parse(packed, &block), sink);
            }
            _ if role == Role::Trials => return Err(whole.error("trials must be JSON Lines, and come last")),
            Content::Safetensors(bytes) => read_safetensors(bytes).map_err(|cause| whole.error(cause))?,
            Content::Zip(bytes) => read_npz(&name, &bytes, |array| {
                options.keep.json || Field::ALL.iter().any(|&field| options.fields.source(field) == array)
            })?,
        };
        self.arrays(&name, &arrays, plain_size.unwrap_or(0), meta, sink)
    }

    /// `uncounted` is the file's share of the progress, which is spread over its responses.
    fn arrays(
        &self,
        name: &Arc<str>,
        arrays: &[Array],
        uncounted: u64,
        meta: Option<&Path>,
        sink: impl FnMut(Chunk) -> Result<()> + Send,
    ) -> Result<()> {
        let table = Table::new(name, arrays, self.options).map_err(|cause| Place::new(name, At::File).error(cause))?;
        let progress = self.options.progress.as_ref();
        let mut meta = meta.map(|path| Meta::open(path, progress)).transpose()?;
        let jobs = table.stretches().map(|rows| {
            if let Some(progress) = progress {
                progress((uncounted as f64 * rows.len() as f64 / table.responses as f64) as u64);
            }
            let records = meta.as_mut().map(|meta| meta.take(rows.len(), name, table.responses)).transpose()?;
            // Before the last rows go out, so that a small file with the wrong meta file gives no output.
            if let (Some(meta), true) = (&mut meta, rows.end == table.responses) {
                meta.finish(name, table.responses)?;
            }
            Ok((rows, records.unwrap_or_default()))
        });
        let threads = self.threads(Some(arrays.iter().map(|array| array.range.len() as u64).sum()));
        in_order(threads, jobs, |offsets, (rows, records)| table.chunk(offsets, rows, &records), sink)?;
        meta.map_or(Ok(()), |mut meta| meta.finish(name, table.responses))
    }
}

fn one_meta_each() -> Error {
    Error::Argument("give --meta once for each safetensors or npz file, in the same order, or not at all".into())
}

/// Whether a file's first record is a trial. `None` if it has none to go by, or can be read only once.
pub fn holds_trials(path: &Path, fields: &Fields) -> Option<bool> {
    if path == Path::new("-") || !path.is_file() {
        return None;
    }
    let Source { name, content, .. } = Source::open(path, None).ok()?;
    let Content::Json(stream) = content else { return Some(false) };
    let block = Splitter::new(name, stream).next()?.ok()?;
    let first = utf8(&block.text[block.pieces.first()?.0.clone()]).ok()?;
    Some(Object::read(&mut Cursor::new(first), &Names::new(fields, true), None).ok()?.is_trial())
}
